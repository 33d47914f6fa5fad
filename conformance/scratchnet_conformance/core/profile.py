"""How hard to look."""

import secrets
from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    name: str
    # How many examples Hypothesis draws, after the explicit ones.
    op_examples: int
    optimizer_runs: int
    training_runs: int
    long_run: int  # steps in the one long run of an optimiser or a small network
    deep: bool = False  # a fresh seed each time, failures kept, and a whole epoch of the images

    def seed(self, given: int | None) -> int:
        return given if given is not None else secrets.randbelow(2**32) if self.deep else 0


PROFILES = {
    profile.name: profile
    for profile in (
        Profile("quick", 30, 10, 2, 30),
        Profile("ci", 120, 30, 4, 200),
        Profile("deep", 2000, 300, 20, 2000, deep=True),
    )
}
