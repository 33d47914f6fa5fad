"""Every conversion of arrays: from any library to NumPy, and from NumPy to torch."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from scratchnet.ops import Array

from .precision import PRECISIONS, Precision

if TYPE_CHECKING:
    import torch

HALVES = [name for name, precision in PRECISIONS.items() if precision.half]


def _is_real(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _numpys(dtype: str) -> Any:
    return importlib.import_module("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype


def _widened(array: Array) -> Array:
    return array.astype("float32") if array.dtype.name in HALVES else array


def cast(value: Any, dtype: str) -> Any:
    """Real arrays are rounded to `dtype`, and half ones held in float32. All else stays."""
    return _widened(np.asarray(value, _numpys(dtype))) if _is_real(value) else value


def handed(array: Array, dtype: str) -> Array:
    """A copy for NumPy code, in half precision if that is what is checked."""
    return (
        array.astype(_numpys(dtype), "C") if dtype in HALVES and _is_real(array) else array.copy()
    )


def fitted(value: Any, precision: Precision, far: bool = False) -> Any:
    """Sizes whose products would leave the range are drawn in, and keep their order.

    Those that are meant to be `far` out need only fit themselves.
    """
    if precision.fitting is None or not _is_real(value):
        return value
    size = np.abs(value)
    nearest = size.clip(
        precision.fitting[0], precision.largest / 16 if far else precision.fitting[1]
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        drawn_in = np.sign(value) * nearest * (size / nearest) ** (1 / 16)
    return np.where(size == nearest, value, drawn_in)


def viewed(array: Array, view: str) -> Array:
    """The same numbers, lying otherwise in memory."""
    if view == "columns" and array.ndim > 1:
        return np.asfortranarray(array)
    return np.repeat(array, 2, axis=-1)[..., ::2] if view and array.ndim else array


def to_numpy(value: Any) -> Array | None:
    """A private copy of whatever holds numbers, a CuPy array or a CUDA tensor too."""
    if not isinstance(value, (np.ndarray, np.generic)) and hasattr(value, "__dlpack__"):
        value = value.detach().cpu() if hasattr(value, "detach") else value
        if str(getattr(value, "dtype", "")).endswith("bfloat16"):  # NumPy's DLPack has none
            value = value.float() if hasattr(value, "float") else value.astype("float32")
        value = np.from_dlpack(value, device="cpu")
    try:
        array = _widened(np.array(value))
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def borrowed(tensor: "torch.Tensor") -> Array:
    """A module's parameter, with no copy if that can be helped. It cannot be written to."""
    tensor = tensor.detach().cpu()
    half = tensor.is_floating_point() and tensor.element_size() < 4
    array = (tensor.float() if half else tensor).numpy().view()
    array.flags.writeable = False
    return array


def to_torch(value: Any, device: "torch.device", dtype: str = "float64") -> Any:
    """Always a copy: an alias would let an in-place update pass against itself."""
    import torch

    if not isinstance(value, np.ndarray):
        return value
    if dtype in HALVES and _is_real(value):
        return to_torch(value, device, "float32").to(getattr(torch, dtype))
    copy = np.array(value, dtype if _is_real(value) else None, order="C")
    return torch.from_numpy(copy).to(device)


def from_torch(tensors: Sequence["torch.Tensor"]) -> list[Array]:
    """In float64. From a GPU everything comes in one transfer, since each one waits for it."""
    import torch

    if not tensors[0].is_cuda:
        return [tensor.detach().double().numpy() for tensor in tensors]
    flat = torch.cat([tensor.detach().reshape(-1).double() for tensor in tensors]).cpu().numpy()
    pieces = np.split(flat, np.cumsum([tensor.numel() for tensor in tensors])[:-1])
    return [piece.reshape(tensor.shape) for piece, tensor in zip(pieces, tensors)]
