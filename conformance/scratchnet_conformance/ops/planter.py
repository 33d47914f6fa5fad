"""Makes bugs: each predicts what one wrong tensor would be if the code had made that slip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..core.arrays import to_torch
from ..core.example import Example
from ..core.expected import Expected, Key
from ..core.report import CauseKind
from ..core.variant import Variant
from ..oracle.bound import Bound
from ..oracle.device import torch_side
from ..oracle.reading import read_expected
from .torch_op import TorchOp, Twin

Prediction = Callable[[Example], Expected]
Change = Callable[[Any], Any]


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, slope: Tensor) -> Tensor:
        ctx.slope = slope
        return value.clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return g.reshape(*g.shape, *[1] * (ctx.slope.dim() - g.dim())) * ctx.slope, None, None


def with_slope(x: Tensor, value: Tensor, slope: Tensor) -> Tensor:
    """`value`, but differentiated with respect to x as if its slope were `slope`."""
    return _WithSlope.apply(x, value.detach(), slope.detach())  # type: ignore[no-any-return]


def _with(named: dict[str, Any], name: str, change: Change) -> dict[str, Any]:
    return named | {name: change(named.get(name))}


@dataclass(frozen=True)
class Planter:
    op: TorchOp
    key: Key  # the wrong tensor
    example: Example  # on which it was found
    wrong: Sequence[Key] = ()  # all that were wrong there

    @property
    def backward(self) -> bool:
        return self.key.stage == "backward"

    def ask(self, example: Example, key: Key | None = None, **changes: Any) -> Expected:
        key = key or self.key
        example = example if key.stage == "backward" else replace(example, batches=())
        return replace(self.op, **changes).expected(example)[key]

    def bug(self, kind: CauseKind, text: str, predict: Prediction) -> Variant:
        def change(row: Any, _: Any) -> Any:
            return replace(row, predict=lambda example: {self.key: predict(example)})

        return Variant(text, text, kind, change)

    def twin(self, kind: CauseKind, text: str, twin: Twin) -> Variant:
        return self.bug(kind, text, lambda example: self.ask(example, twin=twin))

    def altered(self, kind: CauseKind, text: str, alter: Callable[[Example], Any]) -> Variant:
        """`alter` gives the fields of the example that the code saw differently."""
        return self.bug(kind, text, lambda example: self.ask(replace(example, **alter(example))))

    def input(self, kind: CauseKind, text: str, name: str, change: Change) -> Variant:
        return self.altered(kind, text, lambda e: {"inputs": _with(e.inputs, name, change)})

    def option(self, kind: CauseKind, text: str, name: str, change: Change) -> Variant:
        return self.altered(kind, text, lambda e: {"options": _with(e.options, name, change)})

    def upstream(self, kind: CauseKind, text: str, change: Change) -> Variant:
        return self.altered(kind, text, lambda e: {"batches": [[*map(change, e.upstream)]]})

    def formula(self, kind: CauseKind, text: str, formula: Callable[..., Tensor]) -> Variant:
        """The gradient as `formula(g, x, y, options)`, for an op of one input."""

        def predict(example: Example) -> Expected:
            device, options = self.op.device, example.options
            g, x = (to_torch(a, device) for a in (example.upstream[0], *example.inputs.values()))
            with torch_side(device):
                with Bound(self.op.precision) as bound:
                    value = formula(g, x, self.op.twin(x, **options), options)
                return read_expected(bound, {self.key: value})[self.key]

        return self.bug(kind, text, predict)
