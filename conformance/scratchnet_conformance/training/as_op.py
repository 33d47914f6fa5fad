"""The steps of a loop that went wrong, seen as examples of one op: from the weights to the loss.

So every bug of the chain rule can be tried on them, and the layer at fault be found.
"""

from dataclasses import replace
from functools import partial
from operator import is_not
from typing import Any

import numpy as np
import torch

from ..core.example import Example
from ..core.expected import OUTPUT, Key, Results
from ..core.precision import FLOAT64
from ..core.report import Cause, Place
from ..engine.attempt import ENOUGH, Comparison
from ..explain.diagnosis import Evidence, diagnose
from ..ops import chain, symptoms
from ..ops.layers.locating import place_in
from ..ops.layers.model import Case, Model, length
from ..ops.planter import Planter
from ..ops.row import Row
from ..ops.torch_op import TorchOp
from .candidate import LOSS
from .dropout import dropouts
from .side import Setting, Side, applied

MOST_EXAMPLES = 6


def _as_an_ops(tensors: dict[Key, Any]) -> dict[Key, Any]:
    gradients = {key: value for key, value in tensors.items() if key.stage == "backward"}
    return {OUTPUT: tensors[LOSS], **gradients}


def _unclipped(op: TorchOp, last: Key, example: Example, results: Results) -> Results:
    """One wrong gradient changes the norm, and so all the others. This takes that out again."""
    true = replace(op, precision=FLOAT64).plain(example)[last]
    share = float(np.vdot(results[last], true) / np.vdot(true, true))
    share = share if 0 < share < 1 else 1.0
    return {k: a if k == OUTPUT else a.astype(float) / share for k, a in results.items()}


def _before_clipping(model: Model, last: Key) -> Model:
    unclipped, rerun = partial(_unclipped, model.op, last), model.rerun

    def restored(case: Case) -> Case:
        values = unclipped(case.example, {key: e.value for key, e in case.expected.items()})
        growth = length(values[last]) / length(case.expected[last].value)
        if not growth > 1 + 1e-9:
            return case
        expected = {
            key: e if key == OUTPUT else replace(e, value=values[key], bound=e.bound * growth)
            for key, e in case.expected.items()
        }
        return Case(case.example, unclipped(case.example, case.yours), expected)

    def again(example: Example) -> Results:
        assert rerun
        return unclipped(example, rerun(example))

    cases = [*map(restored, model.cases)]
    clipped = any(map(is_not, cases, model.cases))
    return replace(model, cases=cases, rerun=again if rerun and clipped else rerun)


def _model(setting: Setting, batches: Any, evidence: Evidence, most: int) -> Model:
    side, failure, masks = Side(setting), evidence.failure, setting.masks
    module, names = side.model.double(), [*failure.failing[0].step.before]

    def loss(*tensors: torch.Tensor, y: Any, step: Any, **inputs: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(module, dict(zip(names, tensors)), args, kwargs)

        masks.begin(step, afresh=True)
        return side.twin.loss(applied(call, setting.example.packing, [*inputs.values()]), y)

    def case(comparison: Comparison) -> Case:
        *inputs, y = batches[(comparison.step.number or 1) - 1]
        options = {f"x{place or ''}": x for place, x in enumerate(inputs)}
        example = Example(
            comparison.step.before,
            options | {"y": y, "step": comparison.step},
            [[np.array(side.twin.descended_share)]],
            learns=[*side.trained],
            parameters=[*side.trained],
        )
        return Case(example, _as_an_ops(comparison.step.results), _as_an_ops(comparison.expected))

    def rerun(example: Example) -> Results:
        first = failure.example.batches[example.options["step"].number - 1 :]
        inputs = failure.example.inputs | example.inputs
        inputs |= {alias: inputs[name] for alias, name in failure.example.aliases.items()}
        again = replace(failure.example, inputs=inputs, batches=first)
        return _as_an_ops(next(evidence.check.run(again)).results)

    op = TorchOp(loss, None, setting.precision, setting.device)
    cases = [*map(case, [c for c in failure.failing if c.wrong][:most])]
    return Model(evidence.check.call, module, op, cases, None if dropouts(module) else rerun)


def in_the_chain(setting: Setting, batches: Any, evidence: Evidence) -> Cause | None:
    model = _model(setting, batches, evidence, MOST_EXAMPLES)
    if (steps := model.evidence).key is None:
        return None
    bugs = chain.bugs(Row(model.op.twin, ()), Planter(model.op, steps.key, steps.failure.example))
    return diagnose(steps, bugs) or diagnose(steps, symptoms.of_repeats(steps))


def place_of(setting: Setting, batches: Any, evidence: Evidence) -> Place | None:
    first = evidence.failure.failing[0]
    culprit, learns = first.wrong[0], setting.example.learns
    if not any(setting.twin.model.children()):
        return None
    if culprit.stage == "update":
        moves = culprit.name not in learns and first.expected[culprit].value.any()
        return Place([culprit.layer], "forward", "") if moves else None
    model = _model(setting, batches, evidence, ENOUGH)
    if setting.clip is not None and not callable(setting.clip):
        keys = (Key("backward", name) for name in reversed(model.graphs[0].leaves))
        if last := next((key for key in keys if key in first.step.results), None):
            model = _before_clipping(model, last)
    seen = Case(model.cases[0].example, first.step.results, first.expected)
    keys = (key for key in first.outcomes if key.stage == "forward" and key != LOSS)
    outputs, statistics = {key.layer: not seen.off(key) for key in keys}, dict[str, bool]()
    for key in (key for key in first.outcomes if key.stage == "update" and key.name not in learns):
        if first.expected[key].value.any():
            statistics[key.layer] = statistics.get(key.layer, True) and not seen.off(key)
    return place_in(model, outputs, statistics)
