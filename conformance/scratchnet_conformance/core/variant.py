"""Named changes to the torch side: conventions that users accept, and bugs that explain a fault."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from .expected import Stage
from .report import CauseKind


@dataclass(frozen=True, eq=False)
class Variant:
    """It sets an option, or changes the torch side, or is a switch that a formula looks for."""

    name: str  # a convention's is what accept= takes
    text: str  # "{value}" stands for its number, and "{tensor}" for the wrong tensor
    cause: CauseKind | None = None  # only a bug has one
    change: Callable[[Any, "Variants"], Any] | None = None
    option: str = ""  # is set to `value`
    value: Any = None
    span: tuple[float, float] | None = None  # where to look for a convention's number
    group: str = ""  # conventions of one group exclude each other
    sought: bool = True  # otherwise code is a fault without it, and passes once it is accepted
    stage: Stage | None = None  # where a bug lies, if the wrong tensor does not tell

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variant) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return f"{self.name}={self.value!r}" if self.span else self.name

    def at(self, value: Any) -> "Variant":
        return replace(self, value=value)

    def meaning(self, tensor: object = "") -> str:
        return self.text.replace("{value}", str(self.value)).replace("{tensor}", str(tensor))


Variants = tuple[Variant, ...]


def constant(option: str, span: tuple[float, float], what: str = "") -> Variant:
    """The convention that the code holds one of torch's options as a constant of its own."""
    return Variant(option, f"{what or option} is {{value}}", option=option, span=span)


def value_of(variant: Variant, variants: Variants, default: Any = None) -> Any:
    return next((other.value for other in variants if other == variant), default)


def options_of(variants: Iterable[Variant]) -> dict[str, Any]:
    return {variant.option: variant.value for variant in variants if variant.option}


def changed[Side](side: Side, variants: Variants) -> Side:
    for variant in variants:
        side = variant.change(side, variants) if variant.change else side
    return side


def compatible(variants: Iterable[Variant]) -> bool:
    groups = [variant.group or variant.name for variant in variants]
    return len(groups) == len(set(groups))


PROMOTION = Variant("float64_promotion", "float32 comes back as float64")
FIXED_MASK = Variant("fixed_mask", "every call draws the same mask")
DIGITS = Variant("digits", "results are right to {value} digits", span=(3, 15), sought=False)
HALF_SUMS = Variant("half_sums", "sums are kept in half precision", sought=False)
TF32 = Variant("tf32", "matrix products round their operands to TF32")
APPROXIMATE = Variant("approximate_functions", "tanh, sigmoid, log, sin or cos is approximate")
OF_ANY_CHECK = (PROMOTION, FIXED_MASK, DIGITS, HALF_SUMS, TF32, APPROXIMATE)
EPS = constant("eps", (1e-20, 0.1))
ALPHA = constant("alpha", (1e-3, 10.0))
MOMENTUM = constant("momentum", (1e-3, 0.9999))
