"""Tensor operations of a small autograd library, with one bug each."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def unbroadcast(g, shape):
    g = g.sum(tuple(range(g.ndim - len(shape))))
    return g.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


@faulty("broadcasting", "rank", "wrong-axis", "shape")
def unbroadcast_lines_shapes_up_from_the_left():
    """Sums stretched axes before dropping leading ones, so with both kinds it sums wrong ones."""

    def reduce_to(g, shape):
        stretched = tuple(i for i, size in enumerate(shape) if size == 1)
        g = g.sum(stretched, keepdims=True)
        return g.sum(tuple(range(g.ndim - len(shape))))

    def forward(a, b):
        return a * b, (a, b)

    def backward(g, cache):
        a, b = cache
        return reduce_to(g * b, a.shape), reduce_to(g * a, b.shape)

    return op(forward, backward, like=torch.mul, shapes="(n,f),(f)->(n,f)")


@faulty("ties", "wrong-axis", "size-factor")
def row_maximum_counts_its_ties_over_the_wrong_axis():
    """Shares a row's gradient among its maxima, but divides by the count in each column."""

    def forward(x):
        top = x.max(axis=1)
        return top, x == top[:, None]

    def backward(g, hits):
        return g[:, None] * hits / np.maximum(hits.sum(0, keepdims=True), 1)

    return op(forward, backward, like=lambda x: torch.amax(x, 1), shapes="(n,f)->(n)")


@faulty("ties", "kink", "missing-term")
def maximum_gives_equal_operands_no_gradient():
    """Both masks are strict, so where the operands are equal neither gets any gradient."""

    def forward(a, b):
        return np.maximum(a, b), (a, b)

    def backward(g, cache):
        a, b = cache
        return unbroadcast(g * (a > b), a.shape), unbroadcast(g * (b > a), b.shape)

    return op(forward, backward, like=torch.maximum, shapes="(n,f),(n,f)->(n,f)")


@faulty("repeated-indices", "missing-term", "accumulation")
def another_gather_backward_puts_instead_of_adding():
    """Scatters with put_along_axis, so a column gathered twice keeps only one gradient."""

    def forward(x, index):
        return np.take_along_axis(x, index, axis=1), (x.shape, index)

    def backward(g, cache):
        shape, index = cache
        dx = np.zeros(shape)
        np.put_along_axis(dx, index, g, axis=1)
        return dx

    return op(
        forward,
        backward,
        like=lambda x, index: torch.gather(x, 1, index),
        shapes="(n,c),index[c](n,k)->(n,k)",
    )


@faulty("zeros", "missing-term")
def product_gives_a_zero_factor_no_gradient():
    """The gradient is product / x, set to 0 where x is 0, losing the product of the others."""

    def forward(x):
        y = x.prod(axis=1)
        return y, (x, y)

    def backward(g, cache):
        x, y = cache
        others = np.divide(y[:, None], x, out=np.zeros_like(x), where=x != 0)
        return g[:, None] * others

    return op(forward, backward, like=lambda x: torch.prod(x, 1), shapes="(n,f)->(n)")


@faulty("zeros", "kink", "overflow")
def vector_norm_divides_by_zero_at_the_origin():
    """The gradient x / norm is NaN for a row of zeros, where torch gives 0."""

    def forward(x):
        norm = np.sqrt((x * x).sum(-1))
        return norm, (x, norm)

    def backward(g, cache):
        x, norm = cache
        return x * (g / norm)[..., None]

    return op(
        forward, backward, like=lambda x: torch.linalg.vector_norm(x, dim=-1), shapes="(n,f)->(n)"
    )


@faulty("transpose", "shape", "swapped", "wrong-axis", "wrong-argument")
def permute_backward_applies_the_same_permutation_again():
    """Undoes a permutation by repeating it, which works only for one that is its own inverse."""
    axes = (0, 2, 3, 1)

    def forward(x):
        return x.transpose(axes), None

    def backward(g, _cache):
        return g.transpose(axes)

    return op(forward, backward, like=lambda x: x.permute(axes), shapes="(n,c,h,w)->(n,h,w,c)")


@faulty("memory-order", "wrong-axis", "repeated-indices", "swapped", "indexing")
def tile_backward_sums_neighbours_as_repeat_would():
    """The forward lays three copies end to end, but the backward sums runs of adjacent columns."""

    def forward(x):
        return np.tile(x, (1, 3)), None

    def backward(g, _cache):
        return g.reshape(len(g), -1, 3).sum(2)

    return op(forward, backward, like=lambda x: x.repeat(1, 3), shapes="(n,f)->(n,3*f)")


@faulty("wrong-argument", "shape", "missing-term")
def concatenate_splits_its_gradient_at_sizes_not_offsets():
    """The backward hands split the widths without their running sum, right for only two inputs."""

    def forward(a, b, c):
        return np.concatenate([a, b, c], axis=1), [part.shape[1] for part in (a, b, c)]

    def backward(g, widths):
        return tuple(np.split(g, widths[:-1], axis=1))

    return op(
        forward, backward, like=lambda a, b, c: torch.cat([a, b, c], 1), shapes="(n,a),(n,b),(n,c)"
    )


@faulty("clipping", "wrong-argument", "mask", "missing-term")
def clamp_builds_its_mask_from_the_clamped_values():
    """Tests the output against the bounds, so clamped entries pass their gradient on too."""

    def forward(x):
        y = np.clip(x, -1, 1)
        return y, (y >= -1) & (y <= 1)

    def backward(g, inside):
        return g * inside

    return op(forward, backward, like=lambda x: x.clamp(-1, 1), shapes="(...,f)")
