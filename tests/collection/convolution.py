"""Two-dimensional convolution."""

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from .registry import convention, correct, faulty, op


def pad(x, padding, value=0):
    return np.pad(
        x, [(0, 0), (0, 0), (padding, padding), (padding, padding)], constant_values=value
    )


def crop(x, padding):
    return x[:, :, padding : x.shape[2] - padding, padding : x.shape[3] - padding]


def windows(x, kernel, stride=1, dilation=1):
    """View (n, c, h, w) as (n, c, out_h, out_w, kernel_h, kernel_w)."""
    span = [dilation * (k - 1) + 1 for k in kernel]
    view = sliding_window_view(x, span, axis=(2, 3))
    return view[:, :, ::stride, ::stride, ::dilation, ::dilation]


def fold(patches, shape, stride=1, dilation=1):
    """Add each window back to where `windows` took it from."""
    out_h, out_w, *kernel = patches.shape[2:]
    image = np.zeros(shape, patches.dtype)
    for i, j in np.ndindex(*kernel):
        target = image[:, :, i * dilation :: stride, j * dilation :: stride]
        target[:, :, :out_h, :out_w] += patches[..., i, j]
    return image


def conv_forward(x, weight, bias, stride=1, padding=0):
    x = pad(x, padding)
    y = np.einsum("nchwij,ocij->nohw", windows(x, weight.shape[2:], stride), weight)
    return y + bias[:, None, None], (x, weight, stride, padding)


def patch_gradients(g, weight):
    return np.einsum("nohw,ocij->nchwij", g, weight)


def parameter_gradients(g, cache):
    x, weight, stride, _ = cache
    return np.einsum("nohw,nchwij->ocij", g, windows(x, weight.shape[2:], stride)), g.sum((0, 2, 3))


def conv_backward(g, cache):
    x, weight, stride, padding = cache
    dx = fold(patch_gradients(g, weight), x.shape, stride)
    return crop(dx, padding), *parameter_gradients(g, cache)


def transposed_convolution(g, kernels, stride):
    """Spread g out by the stride and correlate it fully with the kernels."""
    n, o, h, w = g.shape
    kh, kw = kernels.shape[2:]
    spread = np.zeros((n, o, (h - 1) * stride + 1, (w - 1) * stride + 1), g.dtype)
    spread[:, :, ::stride, ::stride] = g
    spread = np.pad(spread, [(0, 0), (0, 0), (kh - 1, kh - 1), (kw - 1, kw - 1)])
    return np.einsum("nohwij,ocij->nchw", windows(spread, (kh, kw)), kernels)


def grow(dx, shape):
    return np.pad(dx, [(0, want - have) for want, have in zip(shape, dx.shape)])


@correct
def conv_all_options():
    """Stride, padding, dilation and groups, by einsum over windows."""

    def forward(x, weight, bias, stride=1, padding=0, dilation=1, groups=1):
        x = pad(x, padding)
        view = windows(x, weight.shape[2:], stride, dilation)
        view = view.reshape(len(x), groups, -1, *view.shape[2:])
        kernels = weight.reshape(groups, -1, *weight.shape[1:])
        y = np.einsum("ngchwij,gocij->ngohw", view, kernels)
        y = y.reshape(len(x), -1, *y.shape[3:]) + bias[:, None, None]
        return y, (view, kernels, x.shape, stride, padding, dilation)

    def backward(g, cache):
        view, kernels, shape, stride, padding, dilation = cache
        grouped = g.reshape(len(g), len(kernels), -1, *g.shape[2:])
        patches = np.einsum("ngohw,gocij->ngchwij", grouped, kernels)
        dx = fold(patches.reshape(*shape[:2], *patches.shape[3:]), shape, stride, dilation)
        dw = np.einsum("ngohw,ngchwij->gocij", grouped, view)
        return crop(dx, padding), np.concatenate(dw), g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@correct
def conv_im2col_float32():
    """One matrix product over unrolled patches."""

    def forward(x, weight, bias, stride=1, padding=0):
        x = pad(x, padding)
        patches = windows(x, weight.shape[2:], stride).transpose(0, 2, 3, 1, 4, 5)
        columns = patches.reshape(-1, weight[0].size)
        y = columns @ weight.reshape(len(weight), -1).T + bias
        y = y.reshape(*patches.shape[:3], -1).transpose(0, 3, 1, 2)
        return y, (columns, weight, x.shape, stride, padding)

    def backward(g, cache):
        columns, weight, shape, stride, padding = cache
        rows = g.transpose(0, 2, 3, 1).reshape(len(columns), -1)
        patches = rows @ weight.reshape(len(weight), -1)
        patches = patches.reshape(len(g), *g.shape[2:], *weight.shape[1:])
        dx = fold(np.moveaxis(patches, 3, 1), shape, stride)
        return crop(dx, padding), (rows.T @ columns).reshape(weight.shape), rows.sum(0)

    return op(forward, backward, like="conv2d", dtype="float32")


@correct
def conv_backward_as_full_convolution():
    """The input gradient is a full correlation with the flipped kernels."""

    def backward(g, cache):
        x, weight, stride, padding = cache
        dx = transposed_convolution(g, weight[:, :, ::-1, ::-1], stride)
        return crop(grow(dx, x.shape), padding), *parameter_gradients(g, cache)

    return op(conv_forward, backward, like="conv2d")


@faulty("ignored-option")
def conv_backward_forgets_stride():
    """The input gradient places its windows one pixel apart."""

    def backward(g, cache):
        x, weight, _, padding = cache
        dx = fold(patch_gradients(g, weight), x.shape)
        return crop(dx, padding), *parameter_gradients(g, cache)

    return op(conv_forward, backward, like="conv2d")


@faulty("shape")
def conv_backward_forgets_remainder():
    """The input gradient lacks the rows and columns that no window reaches."""

    def forward(x, weight, bias, stride=1):
        return conv_forward(x, weight, bias, stride)

    def backward(g, cache):
        _, weight, stride, _ = cache
        dx = transposed_convolution(g, weight[:, :, ::-1, ::-1], stride)
        return dx, *parameter_gradients(g, cache)

    return op(forward, backward, like="conv2d")


@faulty("transpose", "other")
def conv_backward_kernel_not_flipped():
    """The full correlation uses the kernels as they are."""

    def backward(g, cache):
        x, weight, stride, padding = cache
        dx = transposed_convolution(g, weight, stride)
        return crop(grow(dx, x.shape), padding), *parameter_gradients(g, cache)

    return op(conv_forward, backward, like="conv2d")


@faulty("ignored-option", "misused-option")
def conv_backward_crops_from_corner():
    """The padded gradient is cut to size from its corner, not from its centre."""

    def backward(g, cache):
        x, weight, stride, padding = cache
        dx, dw, db = conv_backward(g, (x, weight, stride, 0))
        return dx[:, :, : x.shape[2] - 2 * padding, : x.shape[3] - 2 * padding], dw, db

    return op(conv_forward, backward, like="conv2d")


@faulty("memory-order")
def conv_assumes_contiguous_input():
    """Windows get C-order strides over memory that may be laid out otherwise."""

    def forward(x, weight, bias):
        n, c, h, w = x.shape
        kh, kw = weight.shape[2:]
        strides = x.itemsize * np.array([c * h * w, h * w, w, 1, w, 1])
        view = as_strided(x.ravel(order="K"), (n, c, h - kh + 1, w - kw + 1, kh, kw), strides)
        return np.einsum("nchwij,ocij->nohw", view, weight) + bias[:, None, None], (x, weight, 1, 0)

    return op(forward, conv_backward, like="conv2d")


@convention
def conv_channels_last():
    """Images are (n, h, w, c) and kernels (kh, kw, in, out)."""

    def forward(x, weight, bias, stride=1, padding=0):
        x, weight = x.transpose(0, 3, 1, 2), weight.transpose(3, 2, 0, 1)
        y, cache = conv_forward(x, weight, bias, stride, padding)
        return y.transpose(0, 2, 3, 1), cache

    def backward(g, cache):
        dx, dw, db = conv_backward(g.transpose(0, 3, 1, 2), cache)
        return dx.transpose(0, 2, 3, 1), dw.transpose(2, 3, 1, 0), db

    return op(forward, backward, like="conv2d")
