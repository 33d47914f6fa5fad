"""How hard to look, and the defaults that the pytest plugin sets for every check of a run."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .baseline import Baseline
    from .report import Report


@dataclass(frozen=True)
class Profile:
    name: str
    op_examples: int
    optimizer_examples: int
    training_runs: int
    long_run: int  # steps in the one long run of an optimiser or a small network
    deep: bool = False  # a fresh seed each time, and a whole epoch of the images

    def seed(self, given: int | None) -> int:
        return given if given is not None else secrets.randbelow(2**32) if self.deep else 0


PROFILES = {
    profile.name: profile
    for profile in (
        Profile("quick", 60, 16, 2, 30),
        Profile("ci", 200, 40, 6, 200),
        Profile("deep", 2000, 300, 20, 2000, deep=True),
    )
}
DTYPES = ("float64", "float32")


@dataclass
class Settings:
    profile: str = "ci"
    seed: int | None = None
    device: str = "cpu"
    dtype: str = "float64"
    baseline: "Baseline | None" = None
    listener: "Callable[[Report], None] | None" = None


current = Settings()
