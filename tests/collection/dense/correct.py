"""Linear layers: correct samples."""

import math

import numpy as np

from ..registry import correct, op
from .parts import Dense, dense_op, linear_backward, linear_forward


@correct
def linear_bias_as_extra_column():
    """The bias is the weight of a constant input."""

    def forward(x, weight, bias):
        x = np.column_stack([x, np.ones(len(x), x.dtype)])
        weight = np.column_stack([weight, bias])
        return x @ weight.T, (x, weight)

    def backward(g, cache):
        dx, dw, _ = linear_backward(g, cache)
        return dx[:, :-1], dw[:, :-1], dw[:, -1]

    return op(forward, backward, like="linear")


@correct
def linear_one_example_at_a_time_float32():
    """Outer products are added up from the last row to the first."""

    def forward(x, weight, bias):
        return np.stack([weight @ row + bias for row in x]), (x, weight)

    def backward(g, cache):
        x, weight = cache
        dw = sum(np.outer(delta, row) for delta, row in zip(g[::-1], x[::-1]))
        return np.stack([weight.T @ delta for delta in g]), dw, sum(g[::-1])

    return op(forward, backward, like="linear", dtype="float32")


@correct
def linear_784_inputs_float32():
    """An MNIST-sized layer in single precision."""
    return op(
        linear_forward,
        linear_backward,
        like="linear",
        shapes="(n,784),(o,784),(o)",
        dtype="float32",
    )


@correct
def linear_over_sequences():
    """einsum over a batch of sequences."""

    def forward(x, weight, bias):
        return np.einsum("nti,oi->nto", x, weight) + bias, (x, weight)

    def backward(g, cache):
        x, weight = cache
        return g @ weight, np.einsum("nto,nti->oi", g, x), g.sum((0, 1))

    return op(forward, backward, like="linear", shapes="(n,t,i),(o,i),(o)")


@correct
def linear_on_lists():
    """Python lists and exactly rounded sums."""

    def product(a, b):
        a, b = a.tolist(), b.tolist()
        return np.array([[math.fsum(p * q for p, q in zip(r, s)) for s in b] for r in a])

    def backward(g, cache):
        x, weight = cache
        return product(g, weight.T), product(g.T, x.T), np.array([math.fsum(c) for c in g.T])

    return op(lambda x, w, b: (product(x, w) + b, (x, w)), backward, like="linear")


@correct
def linear_from_outer_products():
    """Starts at the bias and adds rank-one terms in float32, last feature first."""

    def accumulate(start, left, right):
        for a, b in zip(left[::-1], right[::-1]):
            start = start + np.outer(a, b)
        return start

    def backward(g, cache):
        x, weight = cache
        return accumulate(0, g.T, weight), accumulate(0, g, x), np.cumsum(g, axis=0)[-1]

    def forward(x, weight, bias):
        return accumulate(bias, x.T, weight.T), (x, weight)

    return op(forward, backward, like="linear", dtype="float32")


@correct
def dense_object():
    """The adapter transposes the weights both ways."""
    return dense_op(Dense)


@correct
def dense_object_float32_wide():
    """A float32 layer with 784 inputs."""
    return dense_op(Dense, dtype="float32", shapes="(n,784),(o,784),(o)")


@correct
def dense_backward_also_updates():
    """Backward takes a descent step, from which the adapter recovers the gradients."""

    class Learner(Dense):
        def backward(self, grad, rate):
            below = self.input_gradient(grad)
            self.W_change = -rate * self.weight_gradient(grad)
            self.b_change = -rate * self.bias_gradient(grad)
            self.W, self.b = self.W + self.W_change, self.b + self.b_change
            return below

    def forward(x, weight, bias):
        return Learner(weight.T, bias).forward(x), (x, weight, bias)

    def backward(g, cache):
        layer = Learner(cache[1].T, cache[2])
        layer.forward(cache[0])
        return layer.backward(g, 1.0), -layer.W_change.T, -layer.b_change

    return op(forward, backward, like="linear")
