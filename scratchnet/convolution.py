"""The layers for images, each a pure pair like those of ops.py.

Arrays are (batch, channels, height, width), as in torch. In memory a convolution keeps the batch
last, so that each pixel's examples lie together and windows are copied in long runs.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .ops import Array, Op


class ConvCache(NamedTuple):
    x: Array  # (channels, height, width, batch)
    windows: Array  # (channels × p × q, i × j × batch): a column for each place of the filter
    weight: Array  # (filters, channels, p, q)


class PoolCache(NamedTuple):
    x: Array
    y: Array
    size: int


class ShapeCache(NamedTuple):
    shape: tuple[int, ...]


def conv2d(x: Array, weight: Array, bias: Array) -> tuple[Array, ConvCache]:
    """y[o, i, j] = Σ W[o, c, p, q] x[c, i + p, j + q] + b[o]: one linear layer, on every window."""
    x = np.ascontiguousarray(np.moveaxis(x, 0, -1))
    view = sliding_window_view(x, weight.shape[2:], axis=(1, 2))
    windows = view.transpose(0, 4, 5, 1, 2, 3).reshape(weight[0].size, -1)
    y = weight.reshape(len(weight), -1) @ windows
    y += bias[:, None]
    return np.moveaxis(y.reshape(-1, *view.shape[1:4]), -1, 0), ConvCache(x, windows, weight)


def conv2d_backward(upstream: Array, cache: ConvCache, needs_x: bool = True) -> tuple[Any, ...]:
    """As for a linear layer, with each window as an example: d(windows) = Wᵀ g, dW = g windowsᵀ."""
    x, windows, weight = cache
    batch, filters, rows, columns = upstream.shape
    g = np.moveaxis(upstream, 0, -1).reshape(filters, -1)
    grad_weight, grad_bias = (g @ windows.T).reshape(weight.shape), g.sum(axis=1)
    if not needs_x:
        return None, grad_weight, grad_bias
    # A pixel lies in many windows, and its shares from them add up.
    grad_x = np.zeros_like(x)
    for p, q in np.ndindex(weight.shape[2:]):
        share = weight[:, :, p, q].T @ g
        grad_x[:, p : p + rows, q : q + columns] += share.reshape(-1, rows, columns, batch)
    return np.moveaxis(grad_x, -1, 0), grad_weight, grad_bias


def _rivals(x: Array, size: int) -> list[Array]:
    """A view for each place in a tile, in reading order. Leftover rows and columns are in none."""
    height, width = (length - length % size for length in x.shape[-2:])
    return [x[..., p:height:size, q:width:size] for p, q in np.ndindex(size, size)]


def max_pool2d(x: Array, kernel_size: int) -> tuple[Array, PoolCache]:
    """y = the largest x of each square tile"""
    y = reduce(np.maximum, _rivals(x, kernel_size))
    return y, PoolCache(x, y, kernel_size)


def max_pool2d_backward(upstream: Array, cache: PoolCache) -> Array:
    """dx = g at each tile's maximum, else 0. Of tied maxima only the first gets it, as in torch."""
    x, y, size = cache
    grad_x, unclaimed = np.zeros_like(x), np.ones_like(y, bool)
    for rival, gradient in zip(_rivals(x, size), _rivals(grad_x, size)):
        wins = (rival == y) & unclaimed
        np.multiply(upstream, wins, out=gradient)
        unclaimed ^= wins
    return grad_x


def flatten(x: Array) -> tuple[Array, ShapeCache]:
    """Each example's maps, laid end to end in one row."""
    return x.reshape(len(x), -1), ShapeCache(x.shape)


def flatten_backward(upstream: Array, cache: ShapeCache) -> Array:
    """No number changed, so each gradient only goes back to its place."""
    return upstream.reshape(cache.shape)


CONV2D = Op(conv2d, conv2d_backward)
MAX_POOL2D = Op(max_pool2d, max_pool2d_backward)
FLATTEN = Op(flatten, flatten_backward)
