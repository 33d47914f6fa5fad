"""The defaults that the pytest plugin sets for every check of a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..baseline.session import Baseline
    from ..core.report import Report


@dataclass
class Settings:
    profile: str = "ci"
    seed: int | None = None
    device: str = "cpu"
    dtype: str | None = None
    baseline: "Baseline | None" = None
    listener: "Callable[[Report], None] | None" = None


current = Settings()
