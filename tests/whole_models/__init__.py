"""Model-written NumPy models, each with its twin and five model-labelled faults.

Each module has `build(fault=None)`, which gives the arguments of `check_training`, and `FAULTS`.
"""

import importlib
import pkgutil

FAMILIES = [module.name for module in pkgutil.iter_modules(__path__)]


def family(name):
    return importlib.import_module(f"{__name__}.{name}")


def holds(layer, fault):
    """Whether the faulty code lies in this layer."""
    return any(name == layer or name.startswith(f"{layer}.") for name in fault["modules"])
