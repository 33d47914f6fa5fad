"""What is known of each dtype that can be checked. The plugin reads it, so it imports no NumPy."""

from dataclasses import dataclass, replace

FALSE_ALARM_RATE = 1e-6  # of the probes, in any one example or step


@dataclass(frozen=True)
class Precision:
    name: str
    eps: float  # the gap between 1 and the next number
    tiny: float  # the smallest normal number
    largest: float
    wider: str  # the dtype in which to run code again, to see whether it only lost digits

    @property
    def decisive(self) -> float:
        """A bound decides something once it pins down a quarter of the digits."""
        return float(self.eps**0.25)

    @property
    def sharp(self) -> float:
        """A worst case that sees no smaller error than this is loose, and probes take over."""
        return float(self.eps**0.6)

    @property
    def plain_rounding(self) -> float:
        """An error this small, for the size of its tensor, needs no probes to clear it."""
        return 100 * self.eps

    def to_digits(self, digits: float) -> "Precision":
        """For code that is right only to so many. A step is allowed several eps."""
        return replace(self, eps=max(self.eps, 10**-digits / 4))


FLOAT64 = Precision("float64", 2.0**-52, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023, "longdouble")
FLOAT32 = Precision("float32", 2.0**-23, 2.0**-126, (2 - 2.0**-23) * 2.0**127, "float64")
PRECISIONS = {precision.name: precision for precision in (FLOAT64, FLOAT32)}
