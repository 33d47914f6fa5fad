"""Some of torch's own backward kernels add up in half precision. That is not the user's fault."""

from typing import Any

import torch
from torch import Tensor

from ..oracle.bound.tracker import Watcher

HALVES = (torch.float16, torch.bfloat16)


def _as(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return type(value)(_as(dtype, item) for item in value)
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


class StockKernelsInFloat32(Watcher):
    """Their results are rounded once, and all else runs as it is."""

    def __init__(self) -> None:
        super().__init__()
        self.widened: set[str] = set()

    @property
    def notes(self) -> tuple[str, ...]:
        text = f"torch's own {' or '.join(sorted(self.widened))} loses digits in half precision. "
        text += "Where that showed, it was run in float32 to judge the rest of your code."
        return (text,) * bool(self.widened)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        own = func.namespace == "aten" and name.endswith("_backward") and "attention" not in name
        dtype = getattr(args[0], "dtype", None) if own else None
        if dtype not in HALVES or torch.Tag.pointwise in func.tags or "grad_input" in kwargs:
            return func(*args, **kwargs)
        self.widened.add(name)
        return _as(dtype, func(*_as(torch.float32, args), **kwargs))
