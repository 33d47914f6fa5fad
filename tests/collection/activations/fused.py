"""Correct activations, as flat kernels, library functions and plain lessons."""

import math

import numpy as np
import torch

from scratchnet_conformance import elementwise, layer
from tests.collection.registry import correct, op


def _launch(body, width, *arrays):
    """Run an elementwise body over flat blocks, with a masked load in the last one."""
    flat = [np.ravel(a) for a in arrays]
    out = np.empty(flat[0].size, arrays[0].dtype)
    for start in range(0, out.size, width):
        lanes = start + np.arange(width)
        live = lanes < out.size
        loaded = [np.where(live, a[np.minimum(lanes, out.size - 1)], 0) for a in flat]
        out[lanes[live]] = body(*loaded)[live]
    return out.reshape(arrays[0].shape)


def _logistic(x):
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


@correct
def gelu_kernel_in_single_precision():
    """Both forms of GELU in blocks of 256 lanes, through erfc or a logistic of a cubic."""
    gain = 2 * math.sqrt(2 / math.pi)

    def gate(x, approximate):
        if approximate == "tanh":
            return _logistic(gain * x * (1 + 0.044715 * x * x))
        return np.array([0.5 * math.erfc(-v / math.sqrt(2)) for v in x.tolist()], x.dtype)

    def gate_slope(x, approximate):
        if approximate == "tanh":
            both = gate(x, approximate) * gate(-x, approximate)
            return both * gain * (1 + 3 * 0.044715 * x * x)
        return np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)

    def forward(x, approximate="none"):
        return _launch(lambda v: v * gate(v, approximate), 256, x), (x, approximate)

    def backward(g, cache):
        x, form = cache
        return _launch(lambda v, u: u * (gate(v, form) + v * gate_slope(v, form)), 256, x, g)

    return op(forward, backward, like="gelu", dtype="float32")


@correct
def swiglu_kernel_recomputes_its_gate():
    """A fused SwiGLU over the two halves of the last axis that saves only its input."""

    def reference(x):
        gate, up = x.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate) * up

    def forward(x):
        return _launch(lambda a, b: a * _logistic(a) * b, 512, *np.split(x, 2, axis=-1)), x

    def gate_gradient(a, b, g):
        return g * b * _logistic(a) * (1 + a * _logistic(-a))

    def backward(g, x):
        gate, up = np.split(x, 2, axis=-1)
        d_gate = _launch(gate_gradient, 512, gate, up, g)
        d_up = _launch(lambda a, u: u * a * _logistic(a), 512, gate, g)
        return np.concatenate([d_gate, d_up], axis=-1)

    return op(forward, backward, like=reference, shapes="(...,2*f)->(...,f)")


@correct
def softplus_kernel_with_linear_tail():
    """Softplus in blocks of 128 that turns linear once beta times x passes 20, as torch does."""

    def forward(x, beta=1.0):
        def body(v):
            z = beta * v
            return np.where(z > 20, v, np.log1p(np.exp(np.minimum(z, 20))) / beta)

        return _launch(body, 128, x), (x, beta)

    def backward(g, cache):
        x, beta = cache
        return _launch(lambda v, u: np.where(beta * v > 20, u, u * _logistic(beta * v)), 128, x, g)

    return op(forward, backward, like="softplus")


@correct
def relu_passes_half_at_the_kink():
    """ReLU as a maximum with zero, whose tie shares the gradient between both sides."""

    def forward(x):
        return np.maximum(x, 0), np.heaviside(x, 0.5)

    def backward(g, share):
        return g * share

    return op(forward, backward, like="relu")


@correct
def elu_module_of_any_rank():
    """An ELU object built on expm1 that never takes the exponential of a positive number."""

    class Elu:
        def __init__(self, alpha=1.0):
            self.alpha = alpha

        def forward(self, x):
            self.positive = x > 0
            self.low = np.minimum(x, 0)
            return np.maximum(x, 0) + self.alpha * np.expm1(self.low)

        def backward(self, g):
            return g * np.where(self.positive, 1, self.alpha * np.exp(self.low))

    return op(*layer(Elu), like="elu")


@correct
def third_sigmoid_one_number_at_a_time():
    """A scalar sigmoid with a branch on the sign, and its derivative from the output."""

    def squash(value):
        if value >= 0:
            return 1 / (1 + math.exp(-value))
        return math.exp(value) / (1 + math.exp(value))

    pair = elementwise(np.vectorize(squash, otypes=[float]), lambda y: y - y * y, of="output")
    return op(*pair, like="sigmoid")


@correct
def leaky_relu_loops_with_slope_one_at_zero():
    """Leaky ReLU in two nested loops, which count zero as the positive side."""

    def forward(x, negative_slope=0.01):
        rows, columns = x.shape
        slopes = np.ones((rows, columns))
        for i in range(rows):
            for j in range(columns):
                if x[i, j] < 0:
                    slopes[i, j] = negative_slope
        return slopes * x, slopes

    def backward(g, slopes):
        return slopes * g

    return op(forward, backward, like="leaky_relu")


@correct
def tanh_from_a_decaying_exponential():
    """Tanh and its squared secant, both written with the exponential of minus twice the size."""

    def tanh(x):
        drop = np.expm1(-2 * np.abs(x))
        return -np.sign(x) * drop / (drop + 2)

    def derivative(x):
        decay = np.exp(-2 * np.abs(x))
        return 4 * decay / (1 + decay) ** 2

    return op(*elementwise(tanh, derivative), like="tanh")
