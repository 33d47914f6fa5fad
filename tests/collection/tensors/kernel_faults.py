"""Faulty tensor operations: scan and rotary kernels, and the ops of small autograd libraries."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


@faulty("block", "missing-term")
def block_scan_carries_only_the_previous_block():
    """Each block of 256 is offset by its neighbour's own total, so the third and later are off."""

    def forward(x):
        out, carry = np.empty_like(x), 0.0
        for start in range(0, x.shape[1], 256):
            local = x[:, start : start + 256].cumsum(1)
            out[:, start : start + 256] = local + carry
            carry = local[:, -1:]
        return out, None

    def backward(g, _cache):
        return g[:, ::-1].cumsum(1)[:, ::-1]

    return op(forward, backward, like=lambda x: torch.cumsum(x, 1), shapes="(n,f)")


@faulty("factor", "transpose", "wrong-function")
def rotary_backward_turns_the_same_way():
    """The backward reuses the rotary kernel without negating the sine."""

    def reference(x, angle):
        a, b = x.chunk(2, -1)
        cos, sin = angle.cos(), angle.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def rotate(x, cos, sin):
        a, b = np.split(x, 2, -1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def forward(x, angle):
        cos, sin = np.cos(angle), np.sin(angle)
        return rotate(x, cos, sin), (cos, sin)

    def backward(g, cache):
        cos, sin = cache
        return rotate(g, cos, sin)

    return op(forward, backward, like=reference, shapes="(n,t,2*f),constant(t,f)")


@faulty("broadcasting", "wrong-axis", "shape", "rank")
def unbroadcast_finds_unit_axes_before_dropping_leading_ones():
    """Stretched axes are numbered in the operand but summed in the result, which has more."""

    def unbroadcast(g, shape):
        stretched = tuple(axis for axis, size in enumerate(shape) if size == 1)
        extra = g.ndim - len(shape)
        g = g.sum(stretched, keepdims=True)
        return g.sum(tuple(range(extra)))

    def forward(a, b):
        return a * b, (a, b)

    def backward(g, cache):
        a, b = cache
        return unbroadcast(g * b, a.shape), unbroadcast(g * a, b.shape)

    return op(forward, backward, like=torch.mul, shapes="(n,c,f),(c,1)")


@faulty("ties", "kink", "size-factor")
def row_maximum_pays_every_tied_entry_in_full():
    """Every entry equal to the maximum gets the whole gradient, so ties multiply it."""

    def forward(x):
        top = x.max(-1, keepdims=True)
        return top[..., 0], x == top

    def backward(g, winners):
        return g[..., None] * winners

    return op(forward, backward, like=lambda x: x.amax(-1), shapes="(n,f)")


@faulty("ties", "kink")
def minimum_pays_neither_side_of_a_tie():
    """Both masks are strict comparisons, so equal operands lose the gradient altogether."""

    def forward(a, b):
        return np.minimum(a, b), (a, b)

    def backward(g, cache):
        a, b = cache
        return g * (a < b), g * (b < a)

    return op(forward, backward, like=torch.minimum, shapes="(n,f),(n,f)")


@faulty("transpose", "wrong-axis", "shape")
def permute_backward_applies_the_same_permutation():
    """The gradient is permuted by the forward's order instead of by its inverse."""
    order = (0, 2, 3, 1)

    def forward(x):
        return x.transpose(order), None

    def backward(g, _cache):
        return g.transpose(order)

    return op(forward, backward, like=lambda x: x.permute(order), shapes="(n,c,h,w)")


@faulty("repeated-indices", "missing-term")
def gather_backward_puts_instead_of_adding():
    """The gradient is written with put_along_axis, so an index used twice counts once."""

    def forward(x, index):
        return np.take_along_axis(x, index, 1), (x.shape, index)

    def backward(g, cache):
        shape, index = cache
        dx = np.zeros(shape, g.dtype)
        np.put_along_axis(dx, index, g, 1)
        return dx

    return op(forward, backward, like=lambda x, i: x.gather(1, i), shapes="(n,c),index[c](n,k)")


@faulty("kink", "missing-term", "other", "zeros")
def product_gradient_gives_up_at_a_zero():
    """The gradient is product / x, patched to 0 where x is 0 instead of the others' product."""

    def forward(x):
        return x.prod(1), x

    def backward(g, x):
        others = np.divide(x.prod(1, keepdims=True), x, out=np.zeros_like(x), where=x != 0)
        return g[:, None] * others

    return op(forward, backward, like=lambda x: x.prod(1), shapes="(n,3)")


@faulty("overflow", "kink")
def vector_norm_divides_by_a_zero_length():
    """The gradient x / norm is NaN for a row of zeros, where any short vector would do."""

    def forward(x):
        norm = np.sqrt((x * x).sum(-1))
        return norm, (x, norm)

    def backward(g, cache):
        x, norm = cache
        return x * (g / norm)[..., None]

    return op(forward, backward, like=lambda x: torch.linalg.vector_norm(x, dim=-1), shapes="(n,f)")


@faulty("shape", "wrong-argument", "other")
def concatenate_backward_splits_at_sizes():
    """The upstream is split at the operands' widths rather than at their running totals."""

    def forward(*parts):
        return np.concatenate(parts, 1), [part.shape[1] for part in parts]

    def backward(g, widths):
        return tuple(np.split(g, widths[:-1], 1))

    def reference(a, b, c):
        return torch.cat([a, b, c], 1)

    return op(forward, backward, like=reference, shapes="(n,a),(n,b),(n,c)")


@faulty("missing-term", "repeated-indices")
def reflection_padding_backward_only_crops():
    """The backward crops as for zero padding, and drops the gradient of the mirrored copies."""

    def reference(x):
        return torch.nn.functional.pad(x, (1, 1), mode="reflect")

    def forward(x):
        return np.pad(x, ((0, 0), (0, 0), (1, 1)), mode="reflect"), None

    def backward(g, _cache):
        return g[..., 1:-1].copy()

    return op(forward, backward, like=reference, shapes="(n,c,w)", sizes={"w": range(2, 33)})


@faulty("rank", "size-factor", "wrong-axis")
def mean_of_the_last_axis_divides_by_the_second():
    """The mean takes any rank, but its backward reads the count from axis 1, as for a matrix."""

    def forward(x):
        return x.mean(-1), x.shape

    def backward(g, shape):
        return np.broadcast_to(g[..., None], shape) / shape[1]

    return op(forward, backward, like=lambda x: x.mean(-1), shapes="(...,n,f)")


@faulty("integer", "lost-precision")
def scaling_gradient_takes_the_counts_dtype():
    """The gradient of the real factor is cast to the dtype of the integer one, and truncated."""

    def forward(counts, x):
        return counts * x, counts

    def backward(g, counts):
        dx = np.zeros_like(counts)
        dx[...] = g * counts
        return dx

    return op(forward, backward, like=torch.mul, shapes="constant+integer(n,f),(n,f)")
