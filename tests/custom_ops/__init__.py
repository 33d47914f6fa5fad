"""Model-written custom torch ops, correct and faulty, each beside the torch code it stands for."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from scratchnet_conformance import Mismatch, check_autograd

DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Op:
    candidate: Callable
    like: object
    shapes: str
    usual: list  # the few sizes on which its author would test it, each a dict by letter
    keywords: dict = field(default_factory=dict)  # further arguments of check_autograd


@dataclass(frozen=True)
class Sample:
    name: str
    build: Callable[[], Op]
    faulty_in: tuple  # in other dtypes it is correct


SAMPLES = {}


def _register(build, faulty_in):
    name = f"{build.__module__.rpartition('.')[2]}.{build.__name__}"
    assert name not in SAMPLES, f"two samples are called {name}"
    SAMPLES[name] = Sample(name, build, faulty_in)
    return build


def correct(build):
    return _register(build, ())


def faulty(build):
    return _register(build, DTYPES)


def faulty_in_half(build):
    return _register(build, DTYPES[1:])


def faulty_in_float32(build):
    return _register(build, DTYPES[:1])


def load():
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return list(SAMPLES.values())


def arguments(sample, dtype):
    torch.manual_seed(0)
    op = sample.build()
    return {
        "candidate": op.candidate,
        "like": op.like,
        "shapes": op.shapes,
        "dtype": dtype,
    } | op.keywords


def check(sample, dtype, **settings):
    """The report, whatever its verdict."""
    try:
        return check_autograd(**arguments(sample, dtype) | settings)
    except Mismatch as mismatch:
        return mismatch.report
