"""Correct tensor operations, most of them through a small autograd library."""

import numpy as np
import torch

from tests.collection.registry import correct, op


def unbroadcast(g, shape):
    g = np.sum(g, tuple(range(np.ndim(g) - len(shape))))
    return np.sum(g, tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


class Tensor:
    """An array, and for each parent a function that carries a gradient back to it."""

    def __init__(self, data, *links):
        self.data, self.links = np.asarray(data), links

    def __add__(self, other):
        return Tensor(self.data + other.data, (self, lambda g: g), (other, lambda g: g))

    def __neg__(self):
        return Tensor(-self.data, (self, np.negative))

    def __mul__(self, other):
        a, b = self.data, other.data
        return Tensor(a * b, (self, lambda g: g * b), (other, lambda g: g * a))

    def __truediv__(self, other):
        b, y = other.data, self.data / other.data
        return Tensor(y, (self, lambda g: g / b), (other, lambda g: -g * y / b))

    def __getitem__(self, index):
        def pull(g):
            dx = np.zeros_like(self.data)
            np.add.at(dx, index, g)
            return dx

        return Tensor(self.data[index], (self, pull))

    def maximum(self, other):
        a, b = self.data, other.data
        share = ((a > b) + 0.5 * (a == b)).astype(a.dtype)
        links = (self, lambda g: g * share), (other, lambda g: g * (1 - share))
        return Tensor(np.maximum(a, b), *links)

    def max(self, axis):
        tied = (self.data == self.data.max(axis, keepdims=True)).astype(self.data.dtype)
        share = tied / tied.sum(axis, keepdims=True)
        return Tensor(self.data.max(axis), (self, lambda g: np.expand_dims(g, axis) * share))

    def gradients(self, upstream, leaves):
        order, seen = [], set()

        def visit(node):
            if node not in seen:
                seen.add(node)
                for parent, _ in node.links:
                    visit(parent)
                order.append(node)

        visit(self)
        grads = {self: upstream}
        for node in reversed(order):
            for parent, pull in node.links:
                part = unbroadcast(pull(grads[node]), parent.data.shape)
                grads[parent] = grads[parent] + part if parent in grads else part
        return tuple(grads[leaf] for leaf in leaves)


def traced(function):
    """The forward and backward of a function of tensors. Integer arrays stay plain indices."""

    def forward(*arrays):
        inputs = [Tensor(a) if a.dtype.kind == "f" else a for a in arrays]
        out = function(*inputs)
        return out.data, (out, [leaf for leaf in inputs if isinstance(leaf, Tensor)])

    def backward(g, cache):
        out, leaves = cache
        return out.gradients(g, leaves)

    return forward, backward


@correct
def cumulative_sum_scanned_in_blocks():
    """A float32 running sum by local scans and block offsets, reversed for the backward."""

    def scan(x):
        n, f = x.shape
        blocks = np.pad(x, ((0, 0), (0, -f % 32))).reshape(n, -1, 32).cumsum(2)
        blocks[:, 1:] += blocks[:, :-1, -1].cumsum(1)[..., None]
        return blocks.reshape(n, -1)[:, :f]

    def forward(x):
        return scan(x), None

    def backward(g, cache):
        return scan(g[:, ::-1])[:, ::-1]

    return op(forward, backward, like=lambda x: x.cumsum(1), shapes="(n,f)", dtype="float32")


@correct
def graph_broadcasts_both_sides_of_a_quotient():
    """A float32 autograd expression that reuses an input and broadcasts three different shapes."""

    def formula(a, b, c):
        return (a * b + a) / c

    shapes = "(n,1,f),(m,1),positive(f)"
    return op(*traced(formula), like=formula, shapes=shapes, dtype="float32")


@correct
def clamp_from_two_maximums_halves_its_bounds():
    """A clamp to [0, 1] from two maximums, which passes half the gradient on either bound."""

    def clamp(x):
        return -(-x.maximum(Tensor(0.0))).maximum(Tensor(-1.0))

    return op(*traced(clamp), like=lambda x: x.clamp(0, 1), shapes="(...,f)")


@correct
def largest_magnitude_shares_ties_behind_an_absolute_value():
    """Each row's largest magnitude, shared evenly among ties where torch picks one of them."""

    def largest(x):
        return x.maximum(-x).max(-1)

    return op(*traced(largest), like=lambda x: x.abs().max(dim=-1).values, shapes="(...,n,f)")


@correct
def graph_indexes_with_repeats_slices_and_new_axes():
    """Autograd indexing with repeated rows, a stepped slice and a new axis, then a product."""

    def formula(table, rows):
        return table[rows][:, ::2] * table[:, 0][rows][:, None]

    return op(*traced(formula), like=formula, shapes="(v,f),index[v](n)")


@correct
def sort_puts_later_ties_first():
    """A sort that orders equal values from last to first, the reverse of a stable sort."""

    def sort(x):
        n, f = x.data.shape
        order = f - 1 - np.argsort(x.data[:, ::-1], axis=1, kind="stable")
        return x[np.arange(n)[:, None], order]

    return op(*traced(sort), like=lambda x: x.sort(dim=1).values, shapes="(n,f)")


@correct
def product_is_differentiated_without_dividing():
    """A product over the last axis, whose gradient uses prefixes and suffixes and allows zeros."""

    def before(x):
        return np.concatenate([np.ones_like(x[..., :1]), x[..., :-1]], axis=-1).cumprod(-1)

    def product(x):
        others = before(x.data) * before(x.data[..., ::-1])[..., ::-1]
        return Tensor(x.data.prod(-1), (x, lambda g: g[..., None] * others))

    sizes = {"f": range(1, 8)}
    return op(*traced(product), like=lambda x: x.prod(-1), shapes="(...,n,f)", sizes=sizes)


@correct
def log_sum_exp_over_two_separate_axes():
    """Library log-sum-exp over the first and last of three axes, shifted by their maximum."""

    def log_sum_exp(x, axes=(0, 2)):
        peak = x.data.max(axes, keepdims=True)
        powers = np.exp(x.data - peak)
        total = powers.sum(axes, keepdims=True)
        y = (peak + np.log(total)).squeeze(axes)
        return Tensor(y, (x, lambda g: np.expand_dims(g, axes) * powers / total))

    return op(*traced(log_sum_exp), like=lambda x: torch.logsumexp(x, (0, 2)), shapes="(n,c,f)")
