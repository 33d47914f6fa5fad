"""Correct activations, written as kernels, as library ops and as exercises."""

import math

import numpy as np
import torch

from tests.collection.registry import correct, op


def logistic(x):
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def launch(kernel, *arrays, block):
    """Runs an elementwise kernel over flat blocks, with masked loads and stores."""
    flat = [np.ravel(a) for a in arrays]
    out = np.empty(flat[0].size, arrays[0].dtype)
    for start in range(0, out.size, block):
        lanes = start + np.arange(block)
        live = lanes < out.size
        loaded = [np.where(live, a[np.minimum(lanes, out.size - 1)], 0) for a in flat]
        out[lanes[live]] = kernel(*loaded)[live]
    return out.reshape(arrays[0].shape)


@correct
def another_gelu_in_masked_blocks_single_precision():
    """Both forms of GELU in float32 blocks, the tanh form rewritten as a sigmoid."""

    def gate(x, approximate):
        if approximate == "tanh":
            c = 2 * math.sqrt(2 / math.pi)
            u = c * x * (1 + 0.044715 * x * x)
            return logistic(u), logistic(u) * logistic(-u) * c * (1 + 3 * 0.044715 * x * x)
        cdf = np.array([math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()], x.dtype)
        return cdf, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)

    def forward(x, approximate="none"):
        return launch(lambda v: v * gate(v, approximate)[0], x, block=128), (x, approximate)

    def backward(g, cache):
        x, approximate = cache

        def kernel(v, upstream):
            cdf, density = gate(v, approximate)
            return upstream * (cdf + v * density)

        return launch(kernel, x, g, block=128)

    return op(forward, backward, like="gelu", dtype="float32")


@correct
def silu_recomputed_in_backward_kernel():
    """SiLU in flat blocks that saves only its input and uses another block size going back."""

    def forward(x):
        return launch(lambda v: v * logistic(v), x, block=256), x

    def backward(g, x):
        return launch(lambda v, u: u * logistic(v) * (1 + v * logistic(-v)), x, g, block=64)

    return op(forward, backward, like="silu")


@correct
def fused_swiglu_on_packed_halves():
    """SwiGLU of a packed gate and value, with both halves of the gradient in one buffer."""

    def reference(x):
        gate, value = x.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate) * value

    def forward(x):
        gate, value = np.split(x, 2, axis=-1)
        return launch(lambda a, b: a * logistic(a) * b, gate, value, block=128), (gate, value)

    def backward(g, cache):
        gate, value = cache
        half = gate.shape[-1]
        dx = np.empty((*gate.shape[:-1], 2 * half), g.dtype)

        def gate_kernel(a, b, u):
            return u * b * logistic(a) * (1 + a * logistic(-a))

        dx[..., :half] = launch(gate_kernel, gate, value, g, block=128)
        dx[..., half:] = launch(lambda a, u: u * a * logistic(a), gate, g, block=128)
        return dx

    return op(forward, backward, like=reference, shapes="(n,2*f)->(n,f)")


@correct
def softplus_closure_of_any_rank():
    """Softplus with the usual linear region past 20, whose cache is its backward closure."""

    def forward(x, beta=1.0):
        z = beta * x
        linear = z > 20
        y = np.where(linear, x, np.logaddexp(0, z) / beta)
        return y, lambda g: np.where(linear, g, g * logistic(z))

    return op(forward, lambda g, pull: pull(g), like="softplus", shapes="(...,f)")


@correct
def leaky_relu_from_maximum_and_minimum():
    """Leaky ReLU from two primitives that halve ties, so zero gets the mean of both slopes."""

    def against_zero(choose, x):
        y = choose(x, 0)
        return y, np.where(x == 0, 0.5, y == x).astype(x.dtype)

    def forward(x, negative_slope=0.01):
        upper, d_upper = against_zero(np.maximum, x)
        lower, d_lower = against_zero(np.minimum, x)
        return upper + negative_slope * lower, (d_upper, negative_slope * d_lower)

    def backward(g, paths):
        return sum(g * path for path in paths)

    return op(forward, backward, like="leaky_relu")


@correct
def another_sigmoid_one_number_at_a_time():
    """A sigmoid in two Python loops, with a branch on the sign to avoid overflow."""

    def forward(x):
        y = np.zeros((len(x), x.shape[1]))
        for i in range(len(x)):
            for j in range(x.shape[1]):
                if x[i, j] >= 0:
                    y[i, j] = 1 / (1 + math.exp(-x[i, j]))
                else:
                    y[i, j] = math.exp(x[i, j]) / (1 + math.exp(x[i, j]))
        return y, y

    def backward(g, y):
        return g * y * (1 - y)

    return op(forward, backward, like="sigmoid")


@correct
def another_elu_by_boolean_assignment():
    """ELU that overwrites the negative entries of a copy, and takes slope one at zero."""

    def forward(x, alpha=1.0):
        y = x.copy()
        y[x < 0] = alpha * np.expm1(x[x < 0])
        return y, (x, alpha)

    def backward(g, cache):
        x, alpha = cache
        dx = g.copy()
        dx[x < 0] *= alpha * np.exp(x[x < 0])
        return dx

    return op(forward, backward, like="elu")


@correct
def relu_row_by_row_passing_gradient_at_zero():
    """A float32 ReLU over rows that lets the gradient through at exactly zero."""

    def forward(x):
        return np.vstack([np.maximum(row, 0) for row in x]), x

    def backward(g, x):
        return np.vstack([g[i] * (x[i] >= 0) for i in range(len(x))])

    return op(forward, backward, like="relu", dtype="float32")
