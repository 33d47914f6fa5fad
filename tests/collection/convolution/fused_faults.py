"""Direct, tiled and unfolded convolutions, each with one bug."""

import numpy as np

from tests.collection.registry import faulty, op


def _pair(value):
    return tuple(int(a) for a in np.broadcast_to(value, 2))


def _pad(x, padding):
    ph, pw = _pair(padding)
    return np.pad(x, ((0, 0), (0, 0), (ph, ph), (pw, pw)))


def _places(shape, kernel, stride=1):
    """Row and column indices that broadcast to (out height, out width, p, q)."""
    rows, cols = (
        np.arange(0, size - k + 1, step)[:, None] + np.arange(k)
        for size, k, step in zip(shape[2:], kernel, _pair(stride), strict=True)
    )
    return rows[:, None, :, None], cols[None, :, None, :]


def _windows(x, kernel, stride=1):
    rows, cols = _places(x.shape, kernel, stride)
    return x[:, :, rows, cols]


def _mix(windows, weight):
    return np.einsum("nchwpq,ocpq->nohw", windows, weight)


def _weight_grad(g, windows):
    return np.einsum("nohw,nchwpq->ocpq", g, windows)


def _window_grad(g, weight):
    return np.einsum("nohw,ocpq->nchwpq", g, weight)


def _input_grad(g, weight, shape, stride=1):
    dx = np.zeros(shape, g.dtype)
    rows, cols = _places(shape, weight.shape[2:], stride)
    np.add.at(dx, (slice(None), slice(None), rows, cols), _window_grad(g, weight))
    return dx


@faulty("block", "ignored-option", "misused-option", "missing-term")
def conv1d_tile_loads_a_halo_sized_without_dilation():
    """Each tile of 32 outputs loads too short a halo, so its last dilated taps read zeros."""

    def forward(x, weight, bias, dilation=1):
        gap, taps = int(np.ravel(dilation)[0]), weight.shape[2]
        reach = gap * (taps - 1)
        width = x.shape[2] - reach
        y = np.empty((len(x), len(weight), width), x.dtype)
        for start in range(0, width, 32):
            shared = np.zeros((*x.shape[:2], 32 + reach), x.dtype)
            loaded = x[..., start : start + 32 + taps - 1]
            shared[..., : loaded.shape[2]] = loaded
            tile = sum(weight[..., j] @ shared[..., j * gap : j * gap + 32] for j in range(taps))
            y[..., start : start + 32] = tile[..., : width - start]
        return y + bias[:, None], (x, weight, gap)

    def backward(g, cache):
        x, weight, gap = cache
        dx, dw = np.zeros_like(x), np.zeros_like(weight)
        for j in range(weight.shape[2]):
            span = slice(j * gap, j * gap + g.shape[2])
            dx[..., span] += weight[..., j].T @ g
            dw[..., j] = np.einsum("now,ncw->oc", g, x[..., span])
        return dx, dw, g.sum((0, 2))

    return op(forward, backward, like="conv1d")


@faulty("repeated-indices", "missing-term")
def folding_columns_back_uses_a_buffered_add():
    """An indexed += keeps one share of the gradient for a pixel that several windows cover."""

    def forward(x, weight, bias, stride=1):
        windows = _windows(x, weight.shape[2:], stride)
        return _mix(windows, weight) + bias[:, None, None], (x.shape, windows, weight, stride)

    def backward(g, cache):
        shape, windows, weight, stride = cache
        rows, cols = _places(shape, weight.shape[2:], stride)
        dx = np.zeros(shape, g.dtype)
        dx[:, :, rows, cols] += _window_grad(g, weight)
        return dx, _weight_grad(g, windows), g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@faulty("misused-option", "wrong-argument", "wrong-axis", "swapped")
def implicit_gemm_shifts_columns_by_the_row_padding():
    """With a padding pair, column addresses are offset by the padding of the height."""

    def forward(x, weight, bias, padding=0):
        (ph, pw), (n, c, h, w) = _pair(padding), x.shape
        rows, cols = _places((n, c, h + 2 * ph, w + 2 * pw), weight.shape[2:])
        rows, cols = rows - ph, cols - ph
        inside = (rows >= 0) & (rows < h) & (cols >= 0) & (cols < w)
        where = (slice(None), slice(None), rows.clip(0, h - 1), cols.clip(0, w - 1))
        windows = x[where] * inside
        y = _mix(windows, weight) + bias[:, None, None]
        return y, (x.shape, windows, weight, where, inside)

    def backward(g, cache):
        shape, windows, weight, where, inside = cache
        dx = np.zeros(shape, g.dtype)
        np.add.at(dx, where, _window_grad(g, weight) * inside)
        return dx, _weight_grad(g, windows), g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@faulty("transpose", "memory-order", "wrong-function", "indexing")
def full_correlation_flips_the_kernel_rows_only():
    """The input gradient turns the kernel upside down but not left to right."""

    def forward(x, weight, bias):
        windows = _windows(x, weight.shape[2:])
        return _mix(windows, weight) + bias[:, None, None], (windows, weight)

    def backward(g, cache):
        windows, weight = cache
        p, q = weight.shape[2:]
        turned = weight[:, :, ::-1].swapaxes(0, 1)
        dx = _mix(_windows(_pad(g, (p - 1, q - 1)), (p, q)), turned)
        return dx, _weight_grad(g, windows), g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@faulty("wrong-argument", "misused-option")
def grouped_weight_gradient_always_reads_the_first_group():
    """Every group's weight gradient is taken from the input channels of the first group."""

    def forward(x, weight, bias, groups=1):
        windows = np.split(_windows(x, weight.shape[2:]), groups, 1)
        weights = np.split(weight, groups)
        y = np.concatenate([_mix(a, w) for a, w in zip(windows, weights, strict=True)], 1)
        return y + bias[:, None, None], (x.shape, windows, weights)

    def backward(g, cache):
        (n, _, h, w), windows, weights = cache
        dx, dw = [], []
        for group, part in enumerate(np.split(g, len(weights), 1)):
            dx.append(_input_grad(part, weights[group], (n, weights[group].shape[1], h, w)))
            dw.append(_weight_grad(part, windows[0]))
        return np.concatenate(dx, 1), np.concatenate(dw), g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@faulty("missing-term", "accumulation", "dropped-batch")
def convolution_lesson_keeps_the_last_images_weight_gradient():
    """The loop over images assigns the weight gradient where it should add to it."""

    def forward(x, weight, bias, stride=1):
        windows = _windows(x, weight.shape[2:], stride)
        return _mix(windows, weight) + bias[:, None, None], (x.shape, windows, weight, stride)

    def backward(g, cache):
        shape, windows, weight, stride = cache
        dw = np.zeros_like(weight)
        for image in range(len(g)):
            dw = _weight_grad(g[image : image + 1], windows[image : image + 1])
        return _input_grad(g, weight, shape, stride), dw, g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@faulty("memory-order")
def convolution_kernel_takes_its_input_to_be_contiguous():
    """Addresses come from the shape and not the strides, so a permuted view is read scrambled."""

    def forward(x, weight, bias):
        n, c, h, w = x.shape
        memory = x.ravel(order="K")
        rows, cols = _places(x.shape, weight.shape[2:])
        planes = np.arange(n * c).reshape(n, c, 1, 1, 1, 1)
        windows = memory[(planes * h + rows) * w + cols]
        return _mix(windows, weight) + bias[:, None, None], (x.shape, windows, weight)

    def backward(g, cache):
        shape, windows, weight = cache
        return _input_grad(g, weight, shape), _weight_grad(g, windows), g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")
