"""A layer is an op with its parameters. Each is named and built like torch's of the same name."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from . import convolution, ops
from .ops import Array, Op


class Layer(NamedTuple):
    name: str
    op: Op
    shapes: Mapping[str, tuple[int, ...]] = {}  # of what the forward takes after x, in that order
    # A network fills these in.
    parameters: tuple[Array, ...] = ()
    gradients: tuple[Array, ...] = ()


def Linear(inputs: int, outputs: int, bias: bool = True) -> Layer:
    weight = {"weight": (outputs, inputs)}
    return Layer("linear", ops.LINEAR, weight | {"bias": (outputs,)} if bias else weight)


def Activation(name: str) -> Layer:
    return Layer(name, ops.ACTIVATIONS[name])


Sigmoid, Tanh, ReLU = (partial(Activation, name) for name in ("sigmoid", "tanh", "relu"))


def Conv2d(channels: int, filters: int, kernel_size: int) -> Layer:
    shapes = {"weight": (filters, channels, kernel_size, kernel_size), "bias": (filters,)}
    return Layer("conv2d", convolution.CONV2D, shapes)


def MaxPool2d(kernel_size: int) -> Layer:
    forward, backward = convolution.MAX_POOL2D
    return Layer("max_pool2d", Op(partial(forward, kernel_size=kernel_size), backward))


def Flatten() -> Layer:
    return Layer("flatten", convolution.FLATTEN)
