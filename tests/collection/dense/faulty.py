"""Linear layers: faulty samples."""

import numpy as np
import torch

from ..registry import faulty, op
from .parts import Dense, dense_op, linear_backward, linear_forward, with_bias_gradient


@faulty("shape")
def linear_bias_gradient_not_summed():
    """The bias gradient keeps its batch axis."""
    return with_bias_gradient(np.copy)


@faulty("size-factor")
def linear_bias_gradient_averaged():
    """The bias gradient is a mean over the batch."""
    return with_bias_gradient(lambda g: g.mean(axis=0))


@faulty("transpose", "exception")
def linear_transpose_left_out():
    """The weight gradient multiplies by g where it needs g transposed."""

    def backward(g, cache):
        x, weight = cache
        return g @ weight, g @ x, g.sum(0)

    return op(linear_forward, backward, like="linear")


@faulty("transpose", "memory-order")
def linear_reshape_for_transpose():
    """The (in, out) weight gradient is reshaped, not transposed, to fit."""

    def backward(g, cache):
        x, weight = cache
        return g @ weight, (x.T @ g).reshape(weight.shape), g.sum(0)

    return op(linear_forward, backward, like="linear")


@faulty("lost-precision")
def linear_float32_gradient_buffer():
    """The weight gradient passes through a float32 buffer."""

    def backward(g, cache):
        dx, dw, db = linear_backward(g, cache)
        buffer = np.zeros(dw.shape, np.float32)
        buffer += dw
        return dx, buffer.astype(dw.dtype), db

    return op(linear_forward, backward, like="linear")


@faulty("leftover-state")
def linear_gradients_accumulate():
    """The layer adds to its weight gradient and never clears it."""

    def forward(x, weight, bias):
        return x @ weight.T + bias, {"inputs": (x, weight), "dw": 0}

    def backward(g, layer):
        dx, dw, db = linear_backward(g, layer["inputs"])
        layer["dw"] = layer["dw"] + dw
        return dx, layer["dw"], db

    return op(forward, backward, like="linear")


@faulty("stale-weights")
def linear_updates_before_passing_back():
    """Backward steps a copy of the weights, then passes the gradient through the new ones."""

    def backward(g, cache):
        x, weight = cache
        dw = g.T @ x
        return g @ (weight - 1e-3 * dw), dw, g.sum(0)

    return op(linear_forward, backward, like="linear")


@faulty("dropped-batch", "missing-term", "other")
def linear_chunks_drop_remainder():
    """Large batches go in chunks of 32 rows, and the rows left over are skipped."""

    def backward(g, cache):
        x, weight = cache
        starts = range(0, 32 * max(len(x) // 32, 1), 32)
        return g @ weight, sum(g[i : i + 32].T @ x[i : i + 32] for i in starts), g.sum(0)

    return op(linear_forward, backward, like="linear")


@faulty("shape")
def add_broadcast_not_reduced():
    """The gradient of a broadcast row keeps the result's shape."""

    return op(
        lambda a, b: (a + b, None),
        lambda g, _: (g.copy(), g.copy()),
        like=torch.add,
        shapes="(n,f),(1,f)->(n,f)",
    )


@faulty("missing-term")
def recurrent_input_gradient_not_through_time():
    """The weights get the gradient carried back through time; the inputs do not."""

    def reference(x, w, u):
        states = [torch.zeros_like(x[0] @ w.T)]
        for row in x:
            states.append(torch.tanh(row @ w.T + states[-1] @ u.T))
        return torch.stack(states[1:])

    def forward(x, w, u):
        states = [np.zeros(len(u))]
        for row in x:
            states.append(np.tanh(w @ row + u @ states[-1]))
        return np.stack(states[1:]), (x, w, u, np.stack(states))

    def backward(g, cache):
        x, w, u, h = cache
        slopes = 1 - h[1:] ** 2
        dz, carried = np.zeros(g.shape), 0
        for t in reversed(range(len(x))):
            dz[t] = (g[t] + carried) * slopes[t]
            carried = dz[t] @ u
        return (g * slopes) @ w, dz.T @ x, dz.T @ h[:-1]

    return op(forward, backward, like=reference, shapes="(t,i),(h,i),(h,h)->(t,h)")


@faulty("memory-order", "transpose")
def linear_reshapes_instead_of_transposing():
    """The weight gradient is computed as (in, out) and reshaped to fit."""

    def backward(g, cache):
        x, weight = cache
        return g @ weight, (x.T @ g).reshape(weight.shape), g.sum(0)

    return op(linear_forward, backward, like="linear")


@faulty("missing-term", "dropped-batch", "other")
def linear_keeps_the_last_example():
    """The loop over examples assigns the weight gradient where it should add."""

    def backward(g, cache):
        x, weight = cache
        for row, example in zip(g, x):
            dw = np.outer(row, example)
        return g @ weight, dw, g.sum(0)

    return op(linear_forward, backward, like="linear")


@faulty("shape")
def linear_squeezes_its_gradients():
    """A squeeze meant for the bias also drops any other axis of size 1."""

    def backward(g, cache):
        x, weight = cache
        return tuple(d.squeeze() for d in (g @ weight, g.T @ x, g.sum(0, keepdims=True)))

    return op(linear_forward, backward, like="linear")


@faulty("shape", "missing-term")
def dense_bias_gradient_per_row():
    """The bias gradient keeps one row per example."""

    class Layer(Dense):
        def bias_gradient(self, grad):
            return grad

    return dense_op(Layer)


@faulty("transpose")
def dense_square_without_transpose():
    """The input gradient lacks its transpose, which square weights let through."""

    class Layer(Dense):
        def input_gradient(self, grad):
            return grad.dot(self.W)

    return dense_op(Layer, shapes="(n,f),(f,f),(f)")


@faulty("leftover-state")
def dense_zero_grad_forgets_bias():
    """Clearing the gradients leaves the bias gradient of the last call."""

    class Layer(Dense):
        db = 0

        def zero_grad(self):
            self.dW = np.zeros_like(self.W)

    return dense_op(Layer)


@faulty("lost-precision")
def dense_saves_inputs_as_float32():
    """Inputs are kept for backward in float32."""

    class Layer(Dense):
        def forward(self, inputs):
            out = super().forward(inputs)
            self.inputs = inputs.astype(np.float32)
            return out

    return dense_op(Layer)


@faulty("missing-term", "dropped-batch", "other")
def dense_blocks_lose_the_tail():
    """Above 64 rows the weight gradient is summed in blocks, without the last partial one."""

    class Layer(Dense):
        def weight_gradient(self, grad):
            starts = [64 * k for k in range(max(1, len(grad) // 64))]
            return sum(self.inputs[s : s + 64].T.dot(grad[s : s + 64]) for s in starts)

    return dense_op(Layer)
