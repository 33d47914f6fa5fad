"""What is known of each dtype that can be checked. The plugin reads it, so it imports no NumPy."""

import math
from dataclasses import dataclass, replace

FALSE_ALARM_RATE = 1e-6  # of the probes, in any one example or step, and of the test for a bias
ULPS = 4  # what one careful floating-point step may cost, in eps
TF32_EPS = 2.0**-10
# The absolute errors of a GPU's fast instructions. A sigmoid is made from its tanh.
APPROXIMATE = {"tanh": 2**-10.9, "sigmoid": 2**-11.9}
APPROXIMATE |= dict.fromkeys(("sin", "cos", "log", "log2", "log1p"), 2.0**-20)


@dataclass(frozen=True)
class Precision:
    """Half precision only stores numbers. Sound code computes and adds them up in float32."""

    name: str
    eps: float  # the gap between 1 and the next number
    underflow: float  # what may be lost near 0: the smallest normal number, or float16's least
    largest: float
    wider: str  # the dtype in which to run code again, to see whether it only lost digits
    half: bool = False
    fitting: tuple[float, float] | None = None  # sizes of inputs whose products stay in range
    # Set by conventions.
    half_sums: bool = False
    tf32: bool = False
    approximate: bool = False

    @property
    def held(self) -> str:
        """The dtype of the checker's own arrays, which holds each of its numbers exactly."""
        return self.wider if self.half else self.name

    @property
    def arithmetic_eps(self) -> float:
        return FLOAT32.eps if self.half else self.eps

    @property
    def sum_eps(self) -> float:
        return self.eps if self.half_sums else self.arithmetic_eps

    @property
    def product_eps(self) -> float:
        """What each operand of a matrix product loses on its way in."""
        return TF32_EPS * self.tf32

    @property
    def rounding(self) -> float:
        """Charged for each step of torch's. In half precision, as if it were stored four times."""
        return self.eps * (ULPS / 2 if self.half else ULPS)

    @property
    def _coarse_eps(self) -> float:
        """That of the coarsest step, where some keep half of float32's digits or fewer."""
        return max(self.eps * self.half, TF32_EPS * (self.tf32 or self.approximate))

    @property
    def decisive(self) -> float:
        """A bound decides something once it pins down a quarter of the digits."""
        return float(max(self.eps, self._coarse_eps) ** 0.25)

    @property
    def sharp(self) -> float:
        """A worst case that sees no smaller error than this is loose, and probes take over."""
        return float(self._coarse_eps or self.eps**0.6)

    @property
    def plain_rounding(self) -> float:
        """An error this small, for the size of its tensor, needs no probes to clear it."""
        return 3 * self._coarse_eps or 100 * self.eps

    def slack(self, constant: object) -> float:
        """How far half precision may move a Python number that it cannot hold."""
        if not (self.half and isinstance(constant, (int, float)) and math.isfinite(constant)):
            return 0.0
        return abs(constant) * self.eps * bool(math.frexp(constant)[0] * 2 / self.eps % 1)

    def approximation(self, function: str) -> float:
        return APPROXIMATE.get(function, 0.0) * self.approximate

    def to_digits(self, digits: float) -> "Precision":
        """For code that is right only to so many. A step is allowed several eps."""
        return replace(self, eps=max(self.eps, 10**-digits / ULPS))


FLOAT64 = Precision("float64", 2.0**-52, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023, "longdouble")
FLOAT32 = Precision("float32", 2.0**-23, 2.0**-126, (2 - 2.0**-23) * 2.0**127, "float64")
FLOAT16 = Precision("float16", 2.0**-10, 2.0**-24, 65504.0, "float32", True, (2.0**-10, 2.0**7))
BFLOAT16 = Precision("bfloat16", 2.0**-7, 2.0**-126, (2 - 2.0**-7) * 2.0**127, "float32", True)
PRECISIONS = {precision.name: precision for precision in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)}
FULL = (FLOAT64.name, FLOAT32.name)  # those that the lessons run in
