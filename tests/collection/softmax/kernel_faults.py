"""Faulty softmaxes: tiled and online kernels, a library op and a lesson."""

import numpy as np

from tests.collection.registry import faulty, op


def _tiles(size, block):
    return [slice(start, start + block) for start in range(0, size, block)]


def _log_softmax(x, dim=-1):
    shifted = x - x.max(dim, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(dim, keepdims=True))


def _softmax_backward(g, y):
    return y * (g - (g * y).sum(-1, keepdims=True))


@faulty("block", "missing-term")
def online_softmax_keeps_its_old_denominator():
    """Online softmax in tiles of 128 does not rescale its running sum when the maximum rises."""

    def forward(x):
        top = np.full((len(x), 1), -np.inf)
        total = np.zeros_like(top)
        for cols in _tiles(x.shape[1], 128):
            new = np.maximum(top, x[:, cols].max(1, keepdims=True))
            total = total + np.exp(x[:, cols] - new).sum(1, keepdims=True)
            top = new
        y = np.exp(x - top) / total
        return y, y

    return op(forward, _softmax_backward, like="softmax")


@faulty("block", "mask")
def softmax_loads_zeros_into_spare_lanes():
    """Rows are padded to a power of two with 0 rather than -inf, so spare lanes take mass."""

    def forward(x):
        rows, width = x.shape
        lanes = np.full((rows, 1 << (width - 1).bit_length()), 0.0, x.dtype)
        lanes[:, :width] = x
        e = np.exp(lanes - lanes.max(1, keepdims=True))
        y = (e / e.sum(1, keepdims=True))[:, :width]
        return y, y

    return op(forward, _softmax_backward, like="softmax", dtype="float32")


@faulty("block", "mask", "overflow")
def online_softmax_chokes_on_a_masked_first_tile():
    """The terms are guarded against -inf but the rescaling is not: a masked first tile is NaN."""

    def forward(x):
        top = np.full((len(x), 1), -np.inf)
        total = np.zeros_like(top)
        for cols in _tiles(x.shape[1], 16):
            new = np.maximum(top, x[:, cols].max(1, keepdims=True))
            safe = np.where(np.isneginf(new), 0.0, new)
            total = total * np.exp(top - new) + np.exp(x[:, cols] - safe).sum(1, keepdims=True)
            top = new
        y = np.exp(x - top) / total
        return y, y

    return op(forward, _softmax_backward, like="softmax")


@faulty("block", "missing-term")
def wide_softmax_backward_skips_the_remainder():
    """Rows wider than 1024 take a looped path whose dot product leaves out the partial tile."""

    def forward(x):
        y = np.exp(_log_softmax(x))
        return y, y

    def backward(g, y):
        width = y.shape[-1]
        if width <= 1024:
            return _softmax_backward(g, y)
        dot = np.zeros_like(y[..., :1])
        for tile in range(width // 1024):
            cols = slice(tile * 1024, (tile + 1) * 1024)
            dot += (g[..., cols] * y[..., cols]).sum(-1, keepdims=True)
        return y * (g - dot)

    return op(forward, backward, like="softmax")


@faulty("overflow", "lost-precision")
def log_softmax_running_maximum_starts_at_zero():
    """The running maximum starts at 0, so a row of very negative logits underflows to log(0)."""

    def forward(x):
        top = np.zeros((len(x), 1), x.dtype)
        total = np.zeros_like(top)
        for cols in _tiles(x.shape[1], 64):
            new = np.maximum(top, x[:, cols].max(1, keepdims=True))
            total = total * np.exp(top - new) + np.exp(x[:, cols] - new).sum(1, keepdims=True)
            top = new
        y = x - top - np.log(total)
        return y, y

    def backward(g, y):
        return g - np.exp(y) * g.sum(1, keepdims=True)

    return op(forward, backward, like="log_softmax", dtype="float32")


@faulty("memory-order")
def softmax_backward_assumes_a_contiguous_upstream():
    """The backward walks the upstream's memory as if it were row-major, whatever its strides."""

    def forward(x):
        y = np.exp(_log_softmax(x))
        return y, y

    def backward(g, y):
        rows, width = y.shape
        memory = g.ravel(order="K")
        dx = np.empty((rows, width), y.dtype)
        for row in range(rows):
            dx[row] = _softmax_backward(memory[row * width : (row + 1) * width], y[row])
        return dx

    return op(forward, backward, like="softmax")


@faulty("wrong-axis", "ignored-option")
def log_softmax_backward_sums_the_last_axis():
    """The forward honours dim, but the backward always sums the upstream over the last axis."""

    def forward(x, dim=-1):
        y = _log_softmax(x, dim)
        return y, (y, dim)

    def backward(g, cache):
        y, _dim = cache
        return g - np.exp(y) * g.sum(-1, keepdims=True)

    return op(forward, backward, like="log_softmax")


@faulty("overflow", "wrong-axis", "lost-precision")
def softmax_shifts_by_the_whole_batch_maximum():
    """One maximum is taken for the whole batch, so a row far below it becomes 0 / 0."""

    def forward(x):
        e = np.exp(x - np.max(x))
        y = e / e.sum(axis=1, keepdims=True)
        return y, y

    return op(forward, _softmax_backward, like="softmax")
