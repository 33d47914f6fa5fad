"""Correct tensor ops, most of them from a small autograd library."""

import numpy as np
import torch

from tests.collection.registry import correct, op


def sum_to(g, shape):
    g = np.sum(g, tuple(range(np.ndim(g) - len(shape))))
    return np.sum(g, tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


class Tensor:
    """An array with edges, each a parent and the function that sends it a gradient."""

    def __init__(self, data, *edges):
        self.data, self.edges = np.asarray(data), edges

    def __truediv__(self, other):
        y = self.data / other.data
        return Tensor(y, (self, lambda g: g / other.data), (other, lambda g: -g * y / other.data))

    def __mul__(self, other):
        edges = (self, lambda g: g * other.data), (other, lambda g: g * self.data)
        return Tensor(self.data * other.data, *edges)

    def __getitem__(self, index):
        def send(g):
            dx = np.zeros_like(self.data)
            np.add.at(dx, index, g)
            return dx

        return Tensor(self.data[index], (self, send))

    def tanh(self):
        y = np.tanh(self.data)
        return Tensor(y, (self, lambda g: g * (1 - y) * (1 + y)))

    def abs(self):
        return Tensor(np.abs(self.data), (self, lambda g: g * np.sign(self.data)))

    def maximum(self, other):
        """The left operand takes the whole gradient of a tie."""
        left = self.data >= other.data
        edges = (self, lambda g: g * left), (other, lambda g: g * ~left)
        return Tensor(np.maximum(self.data, other.data), *edges)

    def amax(self, axis):
        """Ties share the gradient evenly."""
        y = self.data.max(axis, keepdims=True)
        tied = (self.data == y).astype(y.dtype)
        return Tensor(y, (self, lambda g: g * tied / tied.sum(axis, keepdims=True)))

    def gradients(self, upstream, leaves):
        order, grads = [], {self: upstream}

        def visit(node):
            if node not in order:
                for parent, _ in node.edges:
                    visit(parent)
                order.append(node)

        visit(self)
        for node in reversed(order):
            for parent, send in node.edges:
                grads[parent] = grads.get(parent, 0) + sum_to(send(grads[node]), parent.data.shape)
        return tuple(grads[leaf] for leaf in leaves)


def traced(function):
    def forward(*arrays):
        inputs = [Tensor(a) if a.dtype.kind == "f" else a for a in arrays]
        out = function(*inputs)
        return out.data, (out, [t for t in inputs if isinstance(t, Tensor)])

    return forward, lambda g, cache: cache[0].gradients(g, cache[1])


@correct
def division_broadcast_in_both_directions():
    """A float32 division in which each operand is stretched along an axis of the other."""
    shapes = "(n,1,f),positive(m,1)->(n,m,f)"
    return op(*traced(lambda a, b: a / b), like=torch.div, shapes=shapes, dtype="float32")


@correct
def largest_magnitude_shared_among_ties():
    """The largest magnitude of each row, shared evenly among ties of either sign behind abs."""
    pair = traced(lambda x: x.abs().amax(-1))
    return op(*pair, like=lambda x: x.abs().max(-1, keepdim=True).values, shapes="(...,f)")


@correct
def squashed_maximum_favouring_the_left():
    """Tanh of a broadcast maximum whose ties all go to the left operand."""
    pair = traced(lambda a, b: a.maximum(b).tanh())
    return op(*pair, like=lambda a, b: torch.maximum(a, b).tanh(), shapes="(...,f),(f)")


@correct
def product_of_two_lookups_in_one_table():
    """Two fancy indexings of one table, multiplied, with repeats accumulating on both paths."""

    def lookups(table, first, second):
        return table[first] * table[second]

    return op(*traced(lookups), like=lookups, shapes="(v,f),index[v](n),index[v](n)->(n,f)")


@correct
def sort_that_reverses_equal_values():
    """A sort by indexing, which puts equal values in the reverse of their original order."""

    def ascending(x):
        order = x.data.shape[-1] - 1 - np.argsort(x.data[..., ::-1], axis=-1, kind="stable")
        return x[(*np.indices(order.shape, sparse=True)[:-1], order)]

    return op(*traced(ascending), like=lambda x: x.sort(dim=-1).values, shapes="(n,f)->(n,f)")


@correct
def prefix_sum_by_blocks_and_carries():
    """A float32 cumulative sum that scans padded blocks and then adds the scan of their totals."""

    def scan(x):
        *leading, width = x.shape
        padded = np.pad(x, [(0, 0)] * len(leading) + [(0, -width % 32)])
        blocks = padded.reshape(*leading, -1, 32).cumsum(-1)
        blocks[..., 1:, :] += blocks[..., :-1, -1:].cumsum(-2)
        return blocks.reshape(*leading, -1)[..., :width]

    def forward(x):
        return scan(x), None

    def backward(g, _):
        return scan(g[..., ::-1])[..., ::-1]

    return op(forward, backward, like=lambda x: x.cumsum(-1), shapes="(n,f)", dtype="float32")


@correct
def masked_row_sum_by_a_shuffle_tree():
    """A masked sum of each row, accumulated in 32 lanes that are then folded in halves."""

    def forward(x, mask):
        n, width = x.shape
        lanes = np.zeros((n, 32), x.dtype)
        for start in range(0, width, 32):
            loaded = np.where(mask[:, start : start + 32], x[:, start : start + 32], 0)
            lanes[:, : loaded.shape[1]] += loaded
        for half in 16, 8, 4, 2, 1:
            lanes = lanes[:, :half] + lanes[:, half:]
        return lanes[:, 0], np.broadcast_to(mask, x.shape)

    def backward(g, mask):
        return np.where(mask, g[:, None], 0)

    def reference(x, mask):
        return x.masked_fill(~mask, 0).sum(1)

    return op(forward, backward, like=reference, shapes="(n,f),mask(n,f)->(n)")


@correct
def batched_matmul_unbroadcasts_only_its_right_operand():
    """Right for its signature. A shared left operand is never summed, so it passes with a limit."""

    def forward(a, b):
        return a @ b, (a, b)

    def backward(g, cache):
        a, b = cache
        da, db = g @ b.swapaxes(-1, -2), a.swapaxes(-1, -2) @ g
        return da, sum_to(db, b.shape)

    return op(forward, backward, like=torch.matmul, shapes="(b,n,i),(b,i,o)->(b,n,o)")
