"""Linear layers, alone and applied through time."""

import numpy as np

from .registry import convention, correct, faulty, op


def linear_forward(x, weight, bias):
    return x @ weight.T + bias, (x, weight)


def linear_backward(g, cache):
    x, weight = cache
    return g @ weight, g.T @ x, g.sum(axis=0)


def with_bias_gradient(reduce):
    def backward(g, cache):
        return *linear_backward(g, cache)[:2], reduce(g)

    return op(linear_forward, backward, like="linear")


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
    import torch

    return op(
        lambda a, b: (a + b, None),
        lambda g, _: (g.copy(), g.copy()),
        like=torch.add,
        shapes="(n,f),(1,f)->(n,f)",
    )


@faulty("missing-term")
def recurrent_input_gradient_not_through_time():
    """The weights get the gradient carried back through time; the inputs do not."""
    import torch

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


@convention
def linear_weights_in_out():
    """Weights are (in, out)."""

    def backward(g, cache):
        x, weight = cache
        return g @ weight.T, x.T @ g, g.sum(0)

    return op(lambda x, w, b: (x @ w + b, (x, w)), backward, like="linear")


@convention
def linear_bias_row():
    """The bias is (1, out)."""
    return with_bias_gradient(lambda g: g.sum(axis=0, keepdims=True))


@convention
def linear_examples_as_columns():
    """Inputs are (in, batch) and outputs (out, batch)."""

    def backward(g, cache):
        x, weight = cache
        return weight.T @ g, g @ x.T, g.sum(1)

    return op(lambda x, w, b: (w @ x + b[:, None], (x, w)), backward, like="linear")


@convention
def linear_in_out_with_bias_row():
    """Weights are (in, out) and the bias is (1, out)."""

    def backward(g, cache):
        x, weight = cache
        return np.dot(g, weight.T), np.dot(x.T, g), np.sum(g, axis=0, keepdims=True)

    return op(lambda x, w, b: (np.dot(x, w) + b, (x, w)), backward, like="linear")
