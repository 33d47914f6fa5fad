"""From torch's tensors and their errors to expected values."""

from collections.abc import Mapping

import numpy as np
import torch

from ..core.arrays import from_torch
from ..core.expected import Expectations, Expected, Key, Results, compare
from .bound import Bound

Tensors = Mapping[Key, torch.Tensor]


def read_results(tensors: Tensors) -> Results:
    return dict(zip(tensors, from_torch(list(tensors.values()))))


def read_expected(bound: Bound, tensors: Tensors) -> Expectations:
    arrays = from_torch([*tensors.values(), *map(bound.error, tensors.values())])
    expected, largest = {}, bound.precision.largest
    for key, value, error in zip(tensors, arrays, arrays[len(tensors) :]):
        if bound.precision.name != "float64" and not np.abs(value).max(initial=0) < largest:
            value = np.where(np.abs(value) < largest, value, np.nan)
        if bound.out_of_range:  # what an overflow reaches has no answer
            value = np.where(np.isfinite(error), value, np.nan)
        if bound.spilt:
            error = error + bound.spilt * np.fmax.reduce(np.abs(value), axis=None, initial=0)
        if bound.undecided and key.stage != "forward":
            error = np.full(value.shape, np.inf)
        error = np.require(error, requirements=["C", "W"])  # a copy only if it is an expanded view
        np.fmin(np.maximum(error, bound.floor, out=error), np.inf, out=error)
        # Deep in a large model it is infinite throughout, and need take no memory.
        lost = error.size > 100_000 and error.min() == np.inf
        expected[key] = Expected(value, np.broadcast_to(np.inf, error.shape) if lost else error)
    return expected


def torchs_own_miss(own: Results, expected: Expectations, dtype: str, device: torch.device) -> str:
    """Holds what torch gets in the candidate's dtype to the same bound."""
    for key, array in own.items():
        if (outcome := compare(array, expected[key])).wrong:
            return (
                f"the torch side is off: its own {dtype} {key} on {device} misses the bound "
                f"{outcome.used:.3g} times over, as TF32 would. Your code was judged against "
                "torch's float64, and is not to blame for this."
            )
    return ""
