"""A module, seen as one op from its parameters to its output, with the examples that it fails."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import nn

from scratchnet.ops import Array

from ...core.call import Call
from ...core.candidate import Step
from ...core.example import Choices, Example
from ...core.expected import Expectations, Key, Results, agrees, like
from ...core.variant import Variant, Variants, changed
from ...engine.attempt import Reference
from ...engine.check import Check
from ...explain.diagnosis import Evidence
from ..row import Row
from ..torch_op import TorchOp
from .graph import Graph

# The probes' bound is for single elements. Over a whole tensor, correct code stays far inside.
USUAL_SHARE = 1 / 25


def length(array: Array) -> float:
    return float(np.linalg.norm(array))


class Case(NamedTuple):
    example: Example
    yours: Results
    expected: Expectations

    def noise(self, key: Key) -> float:
        """How long the error of correct code could be."""
        expected = self.expected[key]
        return length(expected.bound) * (USUAL_SHARE if expected.probed else 1)

    def gap(self, key: Key) -> Array:
        return np.asarray(self.yours[key] - self.expected[key].value)

    def off(self, key: Key) -> bool:
        """A slight fault reaches some tensors too thinned out to fail them. Those count too."""
        wrong = not agrees(self.yours[key], self.expected[key])
        return wrong or length(self.gap(key)) > self.noise(key)


@dataclass(frozen=True)
class _Seen(Check):
    """Gives the cases again, so that the diagnosis loop can try bugs on them."""

    op: TorchOp
    cases: Sequence[Case]

    def example(self, choices: Choices) -> Example:
        return replace(self.cases[choices["case"]].example, choices=choices)

    def reference(self, example: Example) -> Reference:
        predict = changed(Row(self.op.twin, ()), self.variants).predict
        true = self.cases[example.choices["case"]].expected
        return Reference(lambda step: predict(example) if predict else true)


@dataclass(frozen=True)
class Model:
    call: Call
    module: nn.Module  # the one that the op's twin calls
    op: TorchOp
    cases: Sequence[Case]
    rerun: Callable[[Example], Results] | None  # the candidate, on other weights

    @cached_property
    def graphs(self) -> list[Graph]:
        return [Graph(self.module, self.op, case.example) for case in self.cases]

    @cached_property
    def evidence(self) -> Evidence:
        def as_it_was(call: Call, variants: Variants, example: Example) -> Iterator[Step]:
            yield Step(None, self.cases[example.choices["case"]].yours)

        check = _Seen(self.call, as_it_was, (), {}, 0, self.op, self.cases)
        examples = [check.example({"case": number}) for number in range(len(self.cases))]
        return Evidence(check, check.attempt(examples[0]), examples)

    @cached_property
    def off(self) -> set[Key]:
        """In most cases: in any one, a ReLU may have rounded to its other side."""
        first, most = self.cases[0], len(self.cases) // 2
        keys = first.yours.keys() & first.expected.keys()
        return {key for key in keys if sum(case.off(key) for case in self.cases) > most}

    def at(self, example: Example) -> tuple[Case, Graph]:
        return self.cases[example.choices["case"]], self.graphs[example.choices["case"]]

    def bug(self, worded: Variant, predict: Callable[[Case, Graph], Results]) -> Variant:
        """`worded` gives the words and the kind."""

        def expected(example: Example) -> Expectations:
            case, graph = self.at(example)
            return {key: like(case.expected[key], a) for key, a in predict(case, graph).items()}

        return replace(worded, change=lambda row, _: replace(row, predict=expected))
