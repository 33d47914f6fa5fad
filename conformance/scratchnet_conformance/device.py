"""Where the torch side runs, and how arrays get there and back."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from scratchnet.errors import InputError, require
from scratchnet.ops import Array

from .answers import Answer, Answers
from .bound import Bound


def resolve(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"unknown device {name!r}; expected cpu, cuda or cuda:N") from None
    require(device.type in ("cpu", "cuda"), f"device {name!r}: expected cpu, cuda or cuda:N")
    if device.type == "cpu":
        return device
    count = torch.cuda.device_count()
    require(count, f"device {name!r}: torch {torch.__version__} finds no CUDA GPU here")
    index = torch.cuda.current_device() if device.index is None else device.index
    require(0 <= index < count, f"device {name!r}: this machine has cuda:0 to cuda:{count - 1}")
    return torch.device("cuda", index)


def hardware(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def _switch_off(stack: ExitStack, owner: object, name: str) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, False)


def _full_precision(stack: ExitStack) -> None:
    """torch has an old and a new switch for TF32; both are set, and both put back."""
    backends: Any = torch.backends
    for backend in (backends.cuda.matmul, backends.mkldnn.matmul):
        stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    old = "highest"
    with suppress(RuntimeError):  # raised when only the new switch was used
        old = torch.get_float32_matmul_precision()
    stack.callback(torch.set_float32_matmul_precision, old)
    torch.set_float32_matmul_precision("highest")


@contextmanager
def torch_state(device: torch.device, threads: int = 1) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        stack.enter_context(torch.random.fork_rng([device] if on_gpu else []))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # The fused attention and cuDNN kernels hide their steps from the bound.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        _full_precision(stack)
        if on_gpu:
            _switch_off(stack, torch.backends.cudnn, "enabled")
            # Deterministic mode would otherwise launch a kernel to fill every new tensor.
            _switch_off(stack, torch.utils.deterministic, "fill_uninitialized_memory")
            stack.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
            if "out of memory" not in str(error):
                raise
            raise InputError(
                f"{device} ran out of memory; free some, use smaller sizes, or use the cpu"
            ) from None


def to_torch(array: Array, device: torch.device, dtype: str = "float64") -> Tensor:
    """Always a copy: an alias would let an in-place update pass against itself."""
    real = array.dtype.kind == "f"
    return torch.from_numpy(np.array(array, dtype if real else None, order="C")).to(device)


def to_numpy(tensors: Sequence[Tensor]) -> list[Array]:
    """From a GPU everything comes in one transfer, since each one waits for the device."""
    if not tensors[0].is_cuda:
        return [tensor.detach().double().numpy() for tensor in tensors]
    flat = torch.cat([tensor.detach().reshape(-1).double() for tensor in tensors]).cpu().numpy()
    pieces = np.split(flat, np.cumsum([tensor.numel() for tensor in tensors])[:-1])
    return [piece.reshape(tensor.shape) for piece, tensor in zip(pieces, tensors)]


def read_answers(bound: Bound, tensors: dict[str, tuple[Tensor, str]], dtype: str) -> Answers:
    """`tensors` holds each result with its stage."""
    values = [tensor for tensor, _ in tensors.values()]
    arrays = to_numpy(values + [bound.error(value) for value in values])
    answers, largest = {}, float(np.finfo(dtype).max)
    for (name, (_, stage)), value, error in zip(tensors.items(), arrays, arrays[len(values) :]):
        if dtype != "float64" and not np.abs(value).max(initial=0) < largest:
            value = np.where(np.abs(value) < largest, value, np.nan)
        error = np.asarray(np.maximum(error, bound.tiny))
        answers[name] = Answer(value, np.fmin(error, np.inf, out=error), stage)
    return answers


def torch_side_note(name: str, dtype: str, device: torch.device, used: float) -> str:
    return (
        f"the torch side is off: its own {dtype} {name} on {device} misses the bound {used:.3g} "
        "times over, as TF32 would. Your code was judged against torch's float64, and is not to "
        "blame for this."
    )
