"""Every conversion of arrays: from any library to NumPy, and from NumPy to torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from scratchnet.ops import Array

if TYPE_CHECKING:
    import torch


def cast(value: Any, dtype: str) -> Any:
    """Real arrays take `dtype`. Indices, masks and plain numbers stay as they are."""
    real = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return np.asarray(value, dtype) if real else value


def viewed(array: Array, view: str) -> Array:
    """The same numbers, lying otherwise in memory."""
    if view == "columns" and array.ndim > 1:
        return np.asfortranarray(array)
    return np.repeat(array, 2, axis=-1)[..., ::2] if view and array.ndim else array


def to_numpy(value: Any) -> Array | None:
    """A private copy of whatever holds numbers, a CuPy array or a CUDA tensor too."""
    if not isinstance(value, (np.ndarray, np.generic)) and hasattr(value, "__dlpack__"):
        value = value.detach().cpu() if hasattr(value, "detach") else value
        value = np.from_dlpack(value, device="cpu")
    try:
        array = np.array(value)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def borrowed(tensor: "torch.Tensor") -> Array:
    """A module's parameter, with no copy if that can be helped. It cannot be written to."""
    tensor = tensor.detach().cpu()
    array = (tensor if tensor.element_size() >= 4 else tensor.float()).numpy().view()
    array.flags.writeable = False
    return array


def to_torch(value: Any, device: "torch.device", dtype: str = "float64") -> Any:
    """Always a copy: an alias would let an in-place update pass against itself."""
    import torch

    if not isinstance(value, np.ndarray):
        return value
    real = value.dtype.kind == "f"
    return torch.from_numpy(np.array(value, dtype if real else None, order="C")).to(device)


def from_torch(tensors: Sequence["torch.Tensor"]) -> list[Array]:
    """In float64. From a GPU everything comes in one transfer, since each one waits for it."""
    import torch

    if not tensors[0].is_cuda:
        return [tensor.detach().double().numpy() for tensor in tensors]
    flat = torch.cat([tensor.detach().reshape(-1).double() for tensor in tensors]).cpu().numpy()
    pieces = np.split(flat, np.cumsum([tensor.numel() for tensor in tensors])[:-1])
    return [piece.reshape(tensor.shape) for piece, tensor in zip(pieces, tensors)]
