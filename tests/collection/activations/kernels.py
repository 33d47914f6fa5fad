"""Correct activations, written as blocked kernels, library functions and lessons."""

import math

import numpy as np
import torch.nn.functional as F

from tests.collection.registry import correct, op

erfc = np.vectorize(math.erfc, otypes=[np.float64])


def launch(kernel, *arrays, block=256):
    """Run an elementwise kernel over full blocks, with masked loads and stores at the tail."""
    flat = [a.reshape(-1) for a in arrays]
    out = np.empty(flat[0].size, arrays[0].dtype)
    for start in range(0, out.size, block):
        offsets = start + np.arange(block)
        live = offsets < out.size
        loaded = [np.where(live, a.take(offsets, mode="clip"), 0) for a in flat]
        out[offsets[live]] = kernel(*loaded)[live]
    return out.reshape(arrays[0].shape)


def logistic(x):
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


@correct
def gelu_in_masked_blocks_single_precision():
    """Both forms of GELU as a blocked float32 kernel, the tanh form written with a sigmoid."""
    root = math.sqrt(2 / math.pi)

    def gate(x, approximate):
        if approximate == "tanh":
            inner = 2 * root * (x + 0.044715 * x * x * x)
            slope = 2 * root * (1 + 3 * 0.044715 * x * x)
            return logistic(inner), logistic(inner) * logistic(-inner) * slope
        cdf = 0.5 * erfc(-x / math.sqrt(2)).astype(x.dtype)
        return cdf, 0.5 * root * np.exp(-0.5 * x * x)

    def forward(x, approximate="none"):
        return launch(lambda v: v * gate(v, approximate)[0], x), (x, approximate)

    def backward(g, cache):
        x, approximate = cache

        def kernel(v, dy):
            value, slope = gate(v, approximate)
            return dy * (value + v * slope)

        return launch(kernel, x, g)

    return op(forward, backward, like="gelu", dtype="float32")


@correct
def swiglu_fused_over_packed_halves():
    """A fused SwiGLU on one packed array, whose backward recomputes the gate."""

    def reference(x):
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    def forward(x):
        return launch(lambda a, b: a * logistic(a) * b, *np.split(x, 2, axis=-1)), x

    def gate_kernel(a, b, dy):
        return dy * b * logistic(a) * (1 + a * logistic(-a))

    def backward(g, x):
        gate, up = np.split(x, 2, axis=-1)
        d_up = launch(lambda a, dy: dy * a * logistic(a), gate, g)
        return np.concatenate([launch(gate_kernel, gate, up, g), d_up], axis=-1)

    return op(forward, backward, like=reference, shapes="(...,2*f)")


@correct
def relu_keeps_a_packed_bit_mask():
    """A float32 ReLU that saves one bit per element and passes the gradient at zero."""

    def forward(x):
        return launch(lambda v: np.maximum(v, 0), x), np.packbits(x.reshape(-1) >= 0)

    def backward(g, bits):
        mask = np.unpackbits(bits, count=g.size).reshape(g.shape)
        return launch(lambda dy, keep: np.where(keep, dy, 0), g, mask)

    return op(forward, backward, like="relu", dtype="float32")


@correct
def softplus_of_any_rank_with_linear_tail():
    """Library softplus of any rank, which turns linear above 20 as torch does."""

    def forward(x, beta=1.0):
        z = beta * x
        return np.where(z > 20, x, np.logaddexp(0, z) / beta), z

    def backward(g, z):
        return g * np.where(z > 20, 1, logistic(z))

    return op(forward, backward, like="softplus", shapes="(...,f)")


@correct
def leaky_relu_averages_its_slopes_at_zero():
    """Library leaky ReLU built on a step function that is one half at zero."""

    def forward(x, **kwargs):
        slope = kwargs.get("negative_slope", 0.01)
        return np.maximum(x, 0) + slope * np.minimum(x, 0), (x, slope)

    def backward(g, cache):
        x, slope = cache
        return g * (np.heaviside(x, 0.5) + slope * np.heaviside(-x, 0.5))

    return op(forward, backward, like="leaky_relu")


@correct
def sigmoid_one_number_at_a_time():
    """A learner's sigmoid in two loops, with a branch that keeps the exponent negative."""

    def forward(x):
        rows, columns = x.shape
        y = np.zeros((rows, columns))
        for i in range(rows):
            for j in range(columns):
                if x[i, j] >= 0:
                    y[i, j] = 1 / (1 + math.exp(-x[i, j]))
                else:
                    y[i, j] = math.exp(x[i, j]) / (1 + math.exp(x[i, j]))
        return y, y

    def backward(g, y):
        return g * y * (1 - y)

    return op(forward, backward, like="sigmoid")


@correct
def elu_by_boolean_assignment():
    """A learner's ELU that copies its input and overwrites the entries that are not positive."""

    def forward(x, alpha=1.0):
        y = x.copy()
        y[x <= 0] = alpha * np.expm1(x[x <= 0])
        return y, (x, alpha)

    def backward(g, cache):
        x, alpha = cache
        dx = g.copy()
        dx[x <= 0] *= alpha * np.exp(x[x <= 0])
        return dx

    return op(forward, backward, like="elu")


@correct
def softshrink_from_nested_lists():
    """A learner's soft threshold in list comprehensions, with slope one on its two kinks."""

    def forward(x, lambd=0.5):
        y = [[math.copysign(max(abs(v) - lambd, 0.0), v) for v in row] for row in x.tolist()]
        return np.array(y), np.abs(x) >= lambd

    def backward(g, outside):
        return g * outside

    return op(forward, backward, like="softshrink")
