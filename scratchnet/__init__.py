"""Neural networks from scratch in NumPy, from one weight to MNIST."""

from .data.examples import from_arrays
from .data.mnist import load_mnist
from .lesson import Lesson
from .network import Network
from .plumbing.errors import InputError
from .runs.checkpoint import load_checkpoint, save_checkpoint
from .runs.recipe import Recipe
from .runs.training import Run, prepare, prepare_own, train
from .tools.finite_differences import gradcheck
from .tools.health import diagnose
from .tools.separability import separability
from .tools.sweeping import sweep
from .tools.tracing import trace

__all__ = [
    "InputError",
    "Lesson",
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
