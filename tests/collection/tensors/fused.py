"""Correct tensor operations, as blocked kernels, library functions and a plain lesson."""

import math

import numpy as np
import torch

from tests.collection.registry import correct, op


def _sum_to(grad, shape):
    """Undo broadcasting by summing over the axes that were added or stretched."""
    grad = grad.sum(axis=tuple(range(grad.ndim - len(shape))))
    return grad.sum(axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


@correct
def cumulative_sum_in_three_phases():
    """Blocks of 32 are scanned, their totals are scanned, and the offsets are added back."""

    def scan(x):
        length = x.shape[-1]
        padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -length % 32)])
        blocks = padded.reshape(*x.shape[:-1], -1, 32).cumsum(-1)
        if length > 32:
            blocks[..., 1:, :] += scan(blocks[..., :-1, -1])[..., None]
        return blocks.reshape(padded.shape)[..., :length]

    def forward(x):
        return scan(x), None

    def backward(g, cache):
        return scan(g[..., ::-1])[..., ::-1]

    return op(
        forward, backward, like=lambda x: x.cumsum(-1), shapes="(...,f)->(...,f)", dtype="float32"
    )


@correct
def rotary_kernel_runs_in_reverse_for_its_gradient():
    """Pairs from the two halves are rotated in tiles of 16 positions, and back for the gradient."""

    def reference(x, angle):
        low, high = x.chunk(2, dim=-1)
        cos, sin = angle.cos(), angle.sin()
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def rotate(x, angle):
        out, half = np.empty_like(x), angle.shape[-1]
        for start in range(0, len(angle), 16):
            rows = slice(start, start + 16)
            turned = (x[..., rows, :half] + 1j * x[..., rows, half:]) * np.exp(1j * angle[rows])
            out[..., rows, :half], out[..., rows, half:] = turned.real, turned.imag
        return out

    def forward(x, angle):
        return rotate(x, angle), angle

    def backward(g, angle):
        return rotate(g, -angle)

    return op(forward, backward, like=reference, shapes="(n,l,2*f),constant(l,f)->(n,l,2*f)")


@correct
def division_broadcasts_both_ways():
    """A quotient of two arrays that each stretch the other, summed back to both shapes."""

    def forward(a, b):
        return a / b, (a, b)

    def backward(g, cache):
        a, b = cache
        scaled = g / b
        return _sum_to(scaled, a.shape), _sum_to(-scaled * (a / b), b.shape)

    return op(forward, backward, like=torch.div, shapes="(n,1,f),positive(m,1)->(n,m,f)")


@correct
def matmul_with_vectors_and_broadcast_batches():
    """A general product that promotes vectors to matrices and sums over stretched batches."""

    def forward(a, b):
        return np.matmul(a, b), (a, b)

    def backward(g, cache):
        a, b = cache
        left, right, g = a, b, np.asarray(g)
        if b.ndim == 1:
            right, g = b[:, None], g[..., None]
        if a.ndim == 1:
            left, g = a[None], g[..., None, :]
        da = _sum_to(g @ np.swapaxes(right, -1, -2), left.shape)
        db = _sum_to(np.swapaxes(left, -1, -2) @ g, right.shape)
        return da.reshape(a.shape), db.reshape(b.shape)

    return op(forward, backward, like="matmul")


@correct
def max_reduction_picks_one_of_the_tied():
    """A maximum over the last axis whose whole gradient goes to the first tied entry."""

    def forward(x):
        winners = x.argmax(-1, keepdims=True)
        return np.take_along_axis(x, winners, -1)[..., 0], (winners, x.shape[-1])

    def backward(g, cache):
        winners, width = cache
        return np.where(np.arange(width) == winners, np.expand_dims(g, -1), 0)

    return op(forward, backward, like=lambda x: x.amax(-1), shapes="(...,n,f)->(...,n)")


@correct
def maximum_gives_ties_to_its_left_operand():
    """A broadcasting maximum of two arrays, in which the first takes all of a tie."""

    def forward(a, b):
        return np.maximum(a, b), (a >= b, a.shape, b.shape)

    def backward(g, cache):
        left_wins, left, right = cache
        return _sum_to(np.where(left_wins, g, 0), left), _sum_to(np.where(left_wins, 0, g), right)

    return op(forward, backward, like=torch.maximum, shapes="(...,f),(f)->(...,f)")


@correct
def gather_adds_up_repeated_picks():
    """Picks along the last axis, with an unbuffered add so that repeats all count."""

    def forward(x, index):
        where = (*np.indices(index.shape, sparse=True)[:-1], index)
        return x[where], (x.shape, where)

    def backward(g, cache):
        shape, where = cache
        dx = np.zeros(shape, g.dtype)
        np.add.at(dx, where, g)
        return dx

    def reference(x, index):
        return torch.gather(x, -1, index)

    return op(forward, backward, like=reference, shapes="(n,c),index[c](n,k)->(n,k)")


@correct
def row_lengths_with_no_slope_at_the_origin():
    """The length of each row of a table, where a row of zeros gets a gradient of zero."""

    def forward(x):
        lengths = [math.hypot(*row) for row in x]
        return np.array(lengths), (x, lengths)

    def backward(g, cache):
        x, lengths = cache
        dx = np.zeros(x.shape)
        for i, length in enumerate(lengths):
            if length > 0:
                dx[i] = g[i] * x[i] / length
        return dx

    def reference(x):
        return torch.linalg.vector_norm(x, dim=1)

    return op(forward, backward, like=reference, shapes="(n,f)->(n)")
