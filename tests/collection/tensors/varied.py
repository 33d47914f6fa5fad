"""Correct tensor operations: broadcasting, indexing, reductions and scans."""

import numpy as np
import torch

from tests.collection.registry import correct, op


def sum_to(a, shape):
    padded = (1,) * (a.ndim - len(shape)) + tuple(shape)
    return a.sum(tuple(i for i, size in enumerate(padded) if size == 1)).reshape(shape)


@correct
def broadcast_expression_that_uses_an_input_twice():
    """A small array type differentiates a * b / c + a, with each input broadcast."""

    class Tensor:
        def __init__(self, data, *pulls):
            self.data, self.pulls = data, pulls

        def __add__(self, other):
            return Tensor(self.data + other.data, (self, lambda g: g), (other, lambda g: g))

        def __mul__(self, other):
            a, b = self.data, other.data
            return Tensor(a * b, (self, lambda g: g * b), (other, lambda g: g * a))

        def __truediv__(self, other):
            a, b = self.data, other.data
            return Tensor(a / b, (self, lambda g: g / b), (other, lambda g: -(g / b) * (a / b)))

        def send(self, g, grads):
            grads[self] = grads.get(self, 0) + g
            for source, pull in self.pulls:
                source.send(sum_to(pull(g), source.data.shape), grads)

    def expression(a, b, c):
        return a * b / c + a

    def forward(a, b, c):
        leaves = Tensor(a), Tensor(b), Tensor(c)
        root = expression(*leaves)
        return root.data, (root, leaves)

    def backward(g, cache):
        root, leaves = cache
        grads = {}
        root.send(g, grads)
        return tuple(grads[leaf] for leaf in leaves)

    return op(forward, backward, like=expression, shapes="(n,1,f),(t,1),positive(f)->(n,t,f)")


@correct
def broadcast_maximum_favours_its_first_input():
    """An elementwise maximum that sends the whole gradient of a tie to the first input."""

    def forward(a, b):
        return np.maximum(a, b), (a >= b, a.shape, b.shape)

    def backward(g, cache):
        first, a_shape, b_shape = cache
        return sum_to(np.where(first, g, 0), a_shape), sum_to(np.where(first, 0, g), b_shape)

    return op(forward, backward, like=torch.maximum, shapes="(...,f),(f)")


@correct
def row_maximum_by_a_knockout_tournament():
    """A single precision tree reduction that carries the winner's index along with it."""

    def forward(x):
        values, places = x, np.broadcast_to(np.arange(x.shape[-1]), x.shape)
        while values.shape[-1] > 1:
            half = (values.shape[-1] + 1) // 2
            later = values[..., -half:] > values[..., :half]
            places = np.where(later, places[..., -half:], places[..., :half])
            values = np.where(later, values[..., -half:], values[..., :half])
        return values[..., 0].copy(), (places, x.shape[-1])

    def backward(g, cache):
        places, width = cache
        return np.where(np.arange(width) == places, np.asarray(g)[..., None], 0)

    return op(forward, backward, like=lambda x: x.amax(-1), shapes="(n,f)->(n)", dtype="float32")


@correct
def another_gather_adds_up_repeated_picks():
    """A gather along the last axis, whose backward scatters and adds through index grids."""

    def forward(x, index):
        at = (*np.indices(index.shape, sparse=True)[:-1], index)
        return x[at], (at, x.shape)

    def backward(g, cache):
        at, shape = cache
        dx = np.zeros(shape)
        np.add.at(dx, at, g)
        return dx

    def reference(x, index):
        return torch.gather(x, -1, index)

    return op(forward, backward, like=reference, shapes="(n,t,f),index[f](n,t,k)->(n,t,k)")


@correct
def cumulative_sum_in_blocks_with_offsets():
    """Each block is scanned alone and then lifted by the total of the blocks before it."""

    def scan(a):
        width = a.shape[-1]
        padded = np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, -width % 32)])
        blocks = padded.reshape(*a.shape[:-1], -1, 32).cumsum(-1)
        blocks[..., 1:, :] += blocks[..., :-1, -1].cumsum(-1)[..., None]
        return blocks.reshape(padded.shape)[..., :width]

    def forward(x):
        return scan(x), None

    def backward(g, cache):
        return scan(g[..., ::-1])[..., ::-1]

    return op(forward, backward, like=lambda x: x.cumsum(-1), shapes="(n,f)->(n,f)")


@correct
def matmul_broadcasts_its_batch_axes():
    """A general matrix product that promotes vectors and sums over stretched batch axes."""

    def forward(a, b):
        return a @ b, (a, b)

    def backward(g, cache):
        a, b = cache
        left, right, g = a, b, np.asarray(g)
        if b.ndim == 1:
            right, g = b[:, None], g[..., None]
        if a.ndim == 1:
            left, g = a[None], g[..., None, :]
        da = sum_to(g @ right.swapaxes(-1, -2), left.shape)
        db = sum_to(left.swapaxes(-1, -2) @ g, right.shape)
        return da.reshape(a.shape), db.reshape(b.shape)

    return op(forward, backward, like=torch.matmul, shapes="(b,1,n,i),(h,i,o)->(b,h,n,o)")


@correct
def masked_select_between_two_broadcast_inputs():
    """A choice by a boolean mask, where each side gets the gradient of its own entries."""

    def forward(a, b, mask):
        return np.where(mask, a, b), (mask, a.shape, b.shape)

    def backward(g, cache):
        mask, a_shape, b_shape = cache
        return sum_to(g * mask, a_shape), sum_to(g * ~mask, b_shape)

    def reference(a, b, mask):
        return torch.where(mask, a, b)

    return op(forward, backward, like=reference, shapes="(n,l,s),(s),mask(l,s)->(n,l,s)")


@correct
def variance_of_each_column_in_two_passes():
    """The population variance of each column: the mean first, then the squared distances."""

    def forward(x):
        rows, columns = x.shape
        distances, variances = np.zeros((rows, columns)), np.zeros(columns)
        for j in range(columns):
            distances[:, j] = x[:, j] - np.mean(x[:, j])
            variances[j] = np.mean(distances[:, j] ** 2)
        return variances, distances

    def backward(g, distances):
        return 2 * distances * g / len(distances)

    return op(forward, backward, like=lambda x: x.var(0, correction=0), shapes="(n,f)->(f)")


@correct
def product_of_a_row_without_any_division():
    """Each slope of a product is the product of the other numbers, so zeros are safe."""

    def forward(x):
        rows, _ = x.shape
        return np.array([np.prod(x[i]) for i in range(rows)]), x

    def backward(g, x):
        dx = np.zeros(x.shape)
        for j in range(x.shape[1]):
            dx[:, j] = g * np.prod(np.delete(x, j, axis=1), axis=1)
        return dx

    return op(forward, backward, like=lambda x: x.prod(1), shapes="(n,4)->(n)")
