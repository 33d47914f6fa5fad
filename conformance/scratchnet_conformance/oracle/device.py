"""Where the torch side runs, and under which of torch's settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.utils.deterministic
from torch.nn.attention import SDPBackend, sdpa_kernel

from scratchnet.plumbing.errors import InputError, require

from .bound.tracker import switches_unfrozen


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


def is_lost(device: torch.device) -> bool:
    """After an illegal access, nothing more runs on a GPU until the process ends."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def _set(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _full_precision(stack: ExitStack) -> None:
    """torch has an old switch for TF32 and a tree of new ones. All are set, and all put back."""
    old = "highest"
    with suppress(RuntimeError):  # raised when the new switches were used
        old = torch.get_float32_matmul_precision()
    backends: Any = torch.backends
    # A switch that is not set reads as its parent, so each parent is cleared before its children.
    for switch in (backends, backends.cudnn, backends.cuda.matmul, backends.mkldnn.matmul):
        _set(stack, switch, "fp32_precision", "none")
    stack.callback(torch.set_float32_matmul_precision, old)
    torch.set_float32_matmul_precision("highest")


@contextmanager
def torch_side(device: torch.device) -> Iterator[None]:
    """Goes around the reference alone. The candidate runs under its author's own settings."""
    with ExitStack() as stack:
        stack.enter_context(switches_unfrozen())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # The fused attention and cuDNN kernels hide their steps from the bound.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        _full_precision(stack)
        if device.type == "cuda":
            _set(stack, torch.backends.cudnn, "enabled", False)
            # Deterministic mode would otherwise launch a kernel to fill every new tensor.
            _set(stack, torch.utils.deterministic, "fill_uninitialized_memory", False)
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


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Torch's random state is put back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
