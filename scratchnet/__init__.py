"""Neural networks from scratch in NumPy, from one weight to MNIST."""

from .checkpoint import load_checkpoint, save_checkpoint
from .data.examples import from_arrays
from .data.mnist import load_mnist
from .errors import InputError
from .finite_differences import gradcheck
from .health import diagnose
from .network import Network
from .recipe import Recipe
from .separability import separability
from .sweeping import sweep
from .tracing import trace
from .training import Run, prepare, prepare_own, train

__all__ = [
    "InputError",
    "Network",
    "Recipe",
    "Run",
    "diagnose",
    "from_arrays",
    "gradcheck",
    "load_checkpoint",
    "load_mnist",
    "prepare",
    "prepare_own",
    "save_checkpoint",
    "separability",
    "sweep",
    "trace",
    "train",
]
