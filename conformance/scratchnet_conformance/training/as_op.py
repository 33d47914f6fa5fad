"""A wrong backward in a loop, seen as that of one op: from the parameters to the loss.

Each step that was followed is an example, so every bug of the chain rule can be tried on it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..core.call import Call
from ..core.candidate import Step
from ..core.example import Choices, Example
from ..core.report import Cause
from ..core.variant import Variants, changed
from ..engine.attempt import Reference
from ..engine.check import Check
from ..explain.diagnosis import Evidence, diagnose
from ..ops import chain, symptoms
from ..ops.planter import Planter
from ..ops.row import Row
from ..ops.torch_op import TorchOp
from .side import Setting, Side

MOST_EXAMPLES = 6


@dataclass(frozen=True)
class _Steps(Check):
    op: TorchOp

    def example(self, choices: Choices) -> Example:
        return choices["example"]  # type: ignore[no-any-return]

    def reference(self, example: Example) -> Reference:
        answer = changed(Row(self.op.twin, ()), self.variants).predict or self.op.expected
        return Reference(lambda step: answer(example))


def _as_it_was(call: Call, variants: Variants, example: Example) -> Iterator[Step]:
    yield Step(None, example.choices["results"])


def in_the_chain(setting: Setting, batches: Any, evidence: Evidence) -> Cause | None:
    side, names = Side(setting), [*evidence.failure.failing[0].step.before]
    model = side.model.double()

    def loss(*tensors: torch.Tensor, x: Any, y: Any) -> Any:
        output = torch.func.functional_call(model, dict(zip(names, tensors)), (x,))
        return side.twin.loss(output, y) * side.twin.descended_share

    learns = [name for name, p in side.trained.items() if p.requires_grad]
    examples = []
    for step, *_ in evidence.failure.failing[:MOST_EXAMPLES]:
        results = {key: array for key, array in step.results.items() if key.stage == "backward"}
        options = dict(zip("xy", batches[(step.number or 1) - 1]))
        examples.append(
            Example(step.before, options, [[np.ones(())]], {"results": results}, learns=learns)
        )
    op = TorchOp(loss, None, setting.precision, setting.device)
    check = _Steps(evidence.check.call, _as_it_was, (), {}, 0, op)
    steps = Evidence(check, check.attempt(examples[0]), examples)
    if steps.key is None:
        return None
    bugs = chain.bugs(Row(loss, ()), Planter(op, steps.key, examples[0]))
    return diagnose(steps, bugs) or diagnose(steps, symptoms.of_repeats(steps))
