"""Operations of a small tensor library, each with one bug."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


@faulty("broadcasting", "wrong-axis", "rank")
def unbroadcast_sums_away_axes_while_it_counts_them():
    """Stretched axes are summed one by one without keepdims, so the later axis numbers slip."""

    def unbroadcast(g, shape):
        for axis, size in enumerate(shape):
            if size == 1:
                g = g.sum(axis)
        return g.reshape(shape)

    def forward(a, b):
        return a * b, (a, b)

    def backward(g, cache):
        a, b = cache
        return g * b, unbroadcast(g * a, b.shape)

    shapes, sizes = "(n,c,c,c),(1,1,c,c)->(n,c,c,c)", {"c": range(2, 7)}
    return op(forward, backward, like=torch.mul, shapes=shapes, sizes=sizes)


@faulty("transpose", "memory-order", "wrong-axis")
def permute_backward_repeats_the_order_it_should_invert():
    """The gradient is permuted by the forward's order, not its inverse, and reshaped to fit."""
    order = (1, 2, 0)

    def forward(x):
        return x.transpose(order).copy(), x.shape

    def backward(g, shape):
        return g.transpose(order).reshape(shape)

    return op(forward, backward, like=lambda x: x.permute(order), shapes="(a,b,c)->(b,c,a)")


@faulty("zeros", "missing-term")
def another_product_gives_a_zero_factor_no_gradient():
    """The gradient is product / x, set to 0 where x is 0, though the others' product is due."""

    def forward(x):
        return x.prod(1), x

    def backward(g, x):
        others = np.divide(x.prod(1, keepdims=True), x, out=np.zeros_like(x), where=x != 0)
        return g[:, None] * others

    return op(forward, backward, like=lambda x: x.prod(1), shapes="(n,4)->(n)")


@faulty("ties", "kink")
def maximum_pays_neither_side_of_a_tie():
    """Both masks are strict, so the gradient vanishes where the two operands are equal."""

    def forward(a, b):
        return np.maximum(a, b), (a, b)

    def backward(g, cache):
        a, b = cache
        return g * (a > b), g * (b > a)

    return op(forward, backward, like=torch.maximum, shapes="(n,f),(n,f)->(n,f)")


@faulty("size-factor", "wrong-axis", "rank")
def mean_over_two_axes_adds_their_sizes():
    """The backward divides by the sum of the reduced sizes, not by their product."""
    axes = (0, 2)

    def forward(x):
        return x.mean(axes), x.shape

    def backward(g, shape):
        count = np.sum([shape[axis] for axis in axes])
        return np.broadcast_to(np.expand_dims(g, axes), shape) / count

    return op(forward, backward, like=lambda x: x.mean(axes), shapes="(a,b,c)->(b)")


@faulty("wrong-function", "memory-order", "transpose", "swapped")
def sort_backward_gathers_where_it_should_scatter():
    """The gradient is reordered by the sorting permutation rather than by its inverse."""

    def forward(x):
        order = np.argsort(x, -1, kind="stable")
        return np.take_along_axis(x, order, -1), order

    def backward(g, order):
        return np.take_along_axis(g, order, -1)

    def ascending(x):
        return torch.sort(x, dim=-1, stable=True).values

    return op(forward, backward, like=ascending, shapes="(n,f)->(n,f)")


@faulty("block", "missing-term")
def block_scan_carries_only_the_block_before():
    """Each block of 64 is offset by the previous block's own total, not by all earlier ones."""

    def forward(x):
        y, carry = np.empty_like(x), 0
        for start in range(0, x.shape[1], 64):
            local = np.cumsum(x[:, start : start + 64], 1)
            y[:, start : start + 64] = local + carry
            carry = local[:, -1:]
        return y, None

    def backward(g, _):
        return np.cumsum(g[:, ::-1], 1)[:, ::-1]

    return op(forward, backward, like=lambda x: x.cumsum(1), shapes="(n,f)->(n,f)")


@faulty("missing-term", "repeated-indices")
def edge_padding_is_undone_by_a_plain_crop():
    """The backward crops as for zero padding, so the copies of the edges send nothing back."""

    def forward(x):
        return np.pad(x, ((0, 0), (0, 0), (2, 2)), mode="edge"), None

    def backward(g, _):
        return g[..., 2:-2].copy()

    def replicate(x):
        return torch.nn.functional.pad(x, (2, 2), mode="replicate")

    return op(forward, backward, like=replicate, shapes="(n,c,w)")
