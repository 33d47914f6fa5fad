"""Activation kernels and layers, each with one bug."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def _sigmoid(x):
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def _silu_slope(x):
    return _sigmoid(x) * (1 + x * _sigmoid(-x))


@faulty("factor", "missing-term", "wrong-function")
def fused_gelu_slope_forgets_the_power_of_its_cube():
    """The backward of tanh GELU takes the derivative of x**3 as x**2, without the 3."""
    root, cubic = (2 / np.pi) ** 0.5, 0.044715

    def forward(x, approximate="tanh"):
        inner = 2 * root * (x + cubic * x**3)
        return x * _sigmoid(inner), (x, inner)

    def backward(g, cache):
        x, inner = cache
        inner_slope = 2 * root * (1 + cubic * x**2)
        return g * _sigmoid(inner) * (1 + x * _sigmoid(-inner) * inner_slope)

    return op(forward, backward, like="gelu", options={"approximate": "tanh"})


@faulty("wrong-argument")
def swiglu_backward_reads_a_register_it_has_reused():
    """The gate's scratch copy is overwritten by its gradient before the other half reads it."""

    def forward(gate, up):
        return gate * _sigmoid(gate) * up, (gate, up)

    def backward(g, cache):
        gate, up = (a.copy() for a in cache)
        gate[...] = g * up * _silu_slope(gate)
        up[...] = g * gate * _sigmoid(gate)
        return gate, up

    def swiglu(gate, up):
        return torch.nn.functional.silu(gate) * up

    return op(forward, backward, like=swiglu, shapes="(n,f),(n,f)->(n,f)")


@faulty("block")
def silu_backward_has_one_thread_per_column_up_to_1024():
    """The launch is capped at 1024 threads with no loop, so later columns get no gradient."""

    def forward(x):
        return x * _sigmoid(x), x

    def backward(g, x):
        dx = np.zeros_like(g)
        threads = np.arange(min(x.shape[-1], 1024))
        dx[..., threads] = g[..., threads] * _silu_slope(x[..., threads])
        return dx

    return op(forward, backward, like="silu")


@faulty("threshold", "misused-option", "ignored-option")
def softplus_goes_linear_without_regard_to_beta():
    """The linear shortcut starts at x > 20, not beta * x > 20, too early for a small beta."""

    def forward(x, beta=1.0):
        linear = x > 20
        return np.where(linear, x, np.logaddexp(0, beta * x) / beta), (x, beta, linear)

    def backward(g, cache):
        x, beta, linear = cache
        return np.where(linear, g, g * _sigmoid(beta * x))

    return op(forward, backward, like="softplus")


@faulty("ignored-option", "misused-option")
def elu_slope_from_its_output_assumes_unit_alpha():
    """The slope on the negative side is taken as y + 1 where it is y + alpha."""

    def forward(x, alpha=1.0):
        y = np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))
        return y, (x, y, alpha)

    def backward(g, cache):
        x, y, _alpha = cache
        return g * np.where(x > 0, 1, y + 1)

    return op(forward, backward, like="elu")


@faulty("kink", "zeros")
def leaky_relu_masks_both_leave_out_zero():
    """Two strict comparisons give a slope of 0 at zero, which is below both one-sided slopes."""

    def forward(x, negative_slope=0.01):
        slope = (x > 0) + negative_slope * (x < 0)
        return x * slope, slope

    def backward(g, slope):
        return g * slope

    return op(forward, backward, like="leaky_relu")
