"""Operations of a small tensor library, each with one fault."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


@faulty("broadcasting", "wrong-axis", "rank")
def unbroadcast_sums_away_the_wrong_leading_axis():
    """Extra axes are removed by summing axis i in turn, which skips one as the rank shrinks."""

    def shrink(g, shape):
        for axis in range(g.ndim - len(shape)):
            g = g.sum(min(axis, g.ndim - 1))
        stretched = tuple(i for i, size in enumerate(shape) if size == 1)
        return g.sum(stretched, keepdims=True)

    def forward(a, b):
        return a * b, (a, b)

    def backward(g, cache):
        a, b = cache
        return shrink(g * b, a.shape), shrink(g * a, b.shape)

    return op(forward, backward, like=torch.mul, shapes="(...,f),(f)->(...,f)")


@faulty("broadcasting", "wrong-axis", "rank", "transpose")
def mean_gradient_is_broadcast_without_its_axis():
    """The reduced axis is not put back, so the gradient of a row mean spreads down columns."""

    def forward(x):
        return x.mean(1), x.shape

    def backward(g, shape):
        return np.ones(shape) * g / shape[1]

    def row_mean(x):
        return x.mean(1)

    return op(forward, backward, like=row_mean, shapes="(n,n)->(n)")


@faulty("transpose", "wrong-axis", "swapped", "shape")
def permute_backward_repeats_the_permutation():
    """The gradient is permuted by the same order instead of its inverse."""
    order = (1, 2, 0)

    def forward(x):
        return x.transpose(order), None

    def backward(g, _):
        return g.transpose(order)

    def rotate(x):
        return x.permute(order)

    return op(forward, backward, like=rotate, shapes="(a,b,c)->(b,c,a)")


@faulty("ties", "kink")
def maximum_gives_nothing_to_equal_operands():
    """Both comparisons are strict, so neither operand gets a gradient where they are equal."""

    def forward(a, b):
        return np.maximum(a, b), (a, b)

    def backward(g, cache):
        a, b = cache
        return g * (a > b), g * (b > a)

    return op(forward, backward, like=torch.maximum, shapes="(n,f),(n,f)->(n,f)")


@faulty("zeros", "overflow")
def product_gradient_divides_by_each_factor():
    """The gradient is the product over each factor, which is NaN for a factor of zero."""

    def forward(x):
        return x.prod(1), x

    def backward(g, x):
        return g[:, None] * x.prod(1, keepdims=True) / x

    def volume(x):
        return x.prod(1)

    return op(forward, backward, like=volume, shapes="(n,3)->(n)")


@faulty("repeated-indices", "missing-term")
def third_gather_backward_puts_instead_of_adding():
    """The gradient is written with put_along_axis, so a column picked twice counts once."""

    def forward(x, index):
        return np.take_along_axis(x, index, 1), (x.shape, index)

    def backward(g, cache):
        shape, index = cache
        dx = np.zeros(shape)
        np.put_along_axis(dx, index, g, 1)
        return dx

    def pick(x, index):
        return torch.gather(x, 1, index)

    return op(forward, backward, like=pick, shapes="(n,c),index[c](n,k)->(n,k)")


@faulty("indexing")
def concatenate_backward_forgets_earlier_offsets():
    """The offset is set to the last piece's width instead of advanced, misplacing the third."""

    def forward(a, b, c):
        return np.concatenate([a, b, c], 1), [part.shape[1] for part in (a, b, c)]

    def backward(g, widths):
        offset, grads = 0, []
        for width in widths:
            grads.append(g[:, offset : offset + width])
            offset = width
        return tuple(grads)

    def join(a, b, c):
        return torch.cat([a, b, c], 1)

    return op(forward, backward, like=join, shapes="(n,a),(n,b),(n,c)")


@faulty("indexing", "wrong-function", "other", "memory-order")
def sort_backward_gathers_by_the_sorting_order():
    """The gradient is gathered by the sorting order instead of being scattered back by it."""

    def forward(x):
        order = np.argsort(x, 1, kind="stable")
        return np.take_along_axis(x, order, 1), order

    def backward(g, order):
        return np.take_along_axis(g, order, 1)

    def ascending(x):
        return torch.sort(x, dim=1, stable=True).values

    return op(forward, backward, like=ascending, shapes="(n,f)->(n,f)")


@faulty("indexing", "memory-order", "wrong-axis")
def tile_backward_sums_neighbours():
    """The gradient of tiling is folded as if each element had been repeated in place."""

    def forward(x):
        return np.tile(x, (1, 3)), None

    def backward(g, _):
        return g.reshape(len(g), -1, 3).sum(2)

    def thrice(x):
        return x.repeat(1, 3)

    return op(forward, backward, like=thrice, shapes="(n,f)->(n,3*f)")


@faulty("zeros", "overflow", "kink")
def length_gradient_is_undefined_at_the_origin():
    """The gradient of a row's length is x / length, which is NaN for a row of zeros."""

    def forward(x):
        length = np.sqrt((x**2).sum(1))
        return length, (x, length)

    def backward(g, cache):
        x, length = cache
        return x * (g / length)[:, None]

    def row_length(x):
        return torch.linalg.vector_norm(x, dim=1)

    return op(forward, backward, like=row_length, shapes="(n,f)->(n)")


@faulty("integer", "lost-precision")
def product_takes_the_type_of_its_left_operand():
    """The result is allocated like the left operand, so whole-number counts truncate it."""

    def forward(counts, rate):
        out = np.empty_like(counts)
        out[...] = counts * rate
        return out, counts

    def backward(g, counts):
        return (g * counts).sum(0)

    return op(forward, backward, like=torch.mul, shapes="constant+integer(n,f),(f)->(n,f)")


@faulty("missing-term", "other")
def graph_is_walked_in_order_of_discovery():
    """Nodes run breadth first, so a shared node passes on its gradient before it is complete."""

    class Node:
        def __init__(self, data, *edges):
            self.data, self.edges, self.grad = data, edges, 0.0

    def tanh(a):
        y = np.tanh(a.data)
        return Node(y, (a, 1 - y**2))

    def add(a, b):
        return Node(a.data + b.data, (a, 1.0), (b, 1.0))

    def forward(x):
        leaf = Node(x)
        shared = tanh(leaf)
        root = add(shared, tanh(shared))
        return root.data, (leaf, root)

    def backward(g, cache):
        leaf, root = cache
        order = [root]
        for node in order:
            node.grad = 0.0
            order.extend(parent for parent, _ in node.edges if parent not in order)
        root.grad = g
        for node in order:
            for parent, slope in node.edges:
                parent.grad = parent.grad + node.grad * slope
        return leaf.grad

    def diamond(x):
        shared = torch.tanh(x)
        return shared + torch.tanh(shared)

    return op(forward, backward, like=diamond, shapes="(n,f)->(n,f)")
