"""Softmax and log-softmax with one bug each, mostly in tiled and online forms."""

import numpy as np

from tests.collection.registry import faulty, op


def tiles(size, block):
    return [slice(start, start + block) for start in range(0, size, block)]


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def softmax_backward(g, y):
    return y * (g - (g * y).sum(-1, keepdims=True))


@faulty("block", "missing-term")
def online_softmax_keeps_its_old_sum_when_the_maximum_rises():
    """One-pass softmax over tiles of 128 that never rescales the running sum."""

    def forward(x):
        top = np.full((len(x), 1), -np.inf)
        total = np.zeros((len(x), 1))
        for cols in tiles(x.shape[1], 128):
            new_top = np.maximum(top, x[:, cols].max(1, keepdims=True))
            total = total + np.exp(x[:, cols] - new_top).sum(1, keepdims=True)
            top = new_top
        y = np.exp(x - top) / total
        return y, y

    return op(forward, softmax_backward, like="softmax", options={"dim": -1})


@faulty("block", "mask", "size-factor")
def row_softmax_loads_its_spare_lanes_as_zero():
    """Rows are padded to a power of two with 0, not -inf, so the padding takes probability."""

    def forward(x):
        n, width = x.shape
        lanes = np.full((n, 1 << (width - 1).bit_length()), 0.0, dtype=x.dtype)
        lanes[:, :width] = x
        y = softmax(lanes)[:, :width]
        return y, y

    return op(forward, softmax_backward, like="softmax", options={"dim": -1}, dtype="float32")


@faulty("mask", "block", "overflow")
def online_softmax_is_poisoned_by_a_masked_first_tile():
    """Guards its rescaling against -inf but not its exponent: 32 leading -inf logits give NaN."""

    def forward(x):
        top = np.full((len(x), 1), -np.inf)
        total = np.zeros((len(x), 1))
        for cols in tiles(x.shape[1], 32):
            new_top = np.maximum(top, x[:, cols].max(1, keepdims=True))
            safe_top = np.where(np.isneginf(new_top), 0, new_top)
            total *= np.exp(top - safe_top)
            total += np.exp(x[:, cols] - new_top).sum(1, keepdims=True)
            top = new_top
        y = np.exp(x - top) / total
        return y, y

    return op(forward, softmax_backward, like="softmax", options={"dim": -1})


@faulty("block", "missing-term")
def wide_softmax_backward_reduces_within_each_tile():
    """The backward takes sum(g * y) over each tile of 1,024 columns, not over the whole row."""

    def forward(x):
        y = softmax(x)
        return y, y

    def backward(g, y):
        dx = np.empty_like(y)
        for cols in tiles(y.shape[1], 1024):
            dot = (g[:, cols] * y[:, cols]).sum(1, keepdims=True)
            dx[:, cols] = y[:, cols] * (g[:, cols] - dot)
        return dx

    return op(forward, backward, like="softmax", options={"dim": -1})


@faulty("overflow", "lost-precision")
def log_softmax_starts_its_running_maximum_at_zero():
    """The maximum register starts at 0, so a row of very negative logits underflows to log(0)."""

    def forward(x):
        top = np.zeros((len(x), 1))
        for cols in tiles(x.shape[1], 256):
            top = np.maximum(top, x[:, cols].max(1, keepdims=True))
        shifted = x - top
        y = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
        return y, y

    def backward(g, y):
        return g - np.exp(y) * g.sum(1, keepdims=True)

    return op(forward, backward, like="log_softmax", options={"dim": -1})


@faulty("wrong-axis", "ignored-option")
def softmax_backward_always_reduces_the_last_axis():
    """Softmax honours dim in the forward, but its backward sums over the last axis regardless."""

    def forward(x, dim=-1):
        y = softmax(x, dim)
        return y, (y, dim)

    def backward(g, cache):
        y, _dim = cache
        return y * (g - (g * y).sum(-1, keepdims=True))

    return op(forward, backward, like="softmax")


@faulty("overflow", "wrong-axis", "lost-precision")
def softmax_is_shifted_by_the_maximum_of_the_whole_batch():
    """Subtracts one maximum for all rows, so a row far below the others becomes 0 / 0."""

    def forward(x):
        e = np.exp(x - np.max(x))
        y = e / e.sum(axis=1, keepdims=True)
        return y, y

    return op(forward, softmax_backward, like="softmax", options={"dim": -1})
