"""Correct whole networks, as a fused kernel, small autograd graphs and a plain lesson."""

import math

import numpy as np
import torch

from scratchnet_conformance import scalar_graph
from tests.collection.registry import correct, op


def _logistic(z):
    return np.exp(np.minimum(z, 0)) / (1 + np.exp(-np.abs(z)))


@correct
def fused_mlp_never_stores_its_hidden_layer():
    """A SiLU network in tiles of 32 rows by 8 hidden units, recomputed in single precision."""
    net = torch.nn.Sequential(torch.nn.Linear(5, 19), torch.nn.SiLU(), torch.nn.Linear(19, 3))

    def tiles(x, w1, b1):
        for i in range(0, len(x), 32):
            for j in range(0, len(w1), 8):
                rows, units = slice(i, i + 32), slice(j, j + 8)
                yield rows, units, x[rows] @ w1[units].T + b1[units]

    def forward(x, w1, b1, w2, b2):
        out = np.tile(b2, (len(x), 1))
        for rows, units, z in tiles(x, w1, b1):
            out[rows] += (z * _logistic(z)) @ w2[:, units].T
        return out, (x, w1, b1, w2)

    def backward(g, cache):
        x, w1, b1, w2 = cache
        dx, dw1, db1, dw2 = (np.zeros_like(a) for a in cache)
        for rows, units, z in tiles(x, w1, b1):
            gate = _logistic(z)
            dz = (g[rows] @ w2[:, units]) * gate * (1 + z * _logistic(-z))
            dw2[:, units] += g[rows].T @ (z * gate)
            dw1[units] += dz.T @ x[rows]
            db1[units] += dz.sum(0)
            dx[rows] += dz @ w1[units]
        return dx, dw1, db1, dw2, g.sum(0)

    return op(forward, backward, like=net, shapes="(n,5)->(n,3)", dtype="float32")


@correct
def residual_block_recorded_on_a_tape():
    """A pre-norm residual block of any rank, built from broadcasting steps on a tape."""

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.LayerNorm(6)
            self.up = torch.nn.Linear(6, 9)
            self.down = torch.nn.Linear(9, 6)

        def forward(self, x):
            return x + self.down(torch.tanh(self.up(self.norm(x))))

    def forward(*inputs):
        values, links = list(inputs), [()] * len(inputs)

        def record(value, *pulls):
            values.append(value)
            links.append(pulls)
            return len(values) - 1

        def add(a, b):
            return record(values[a] + values[b], (a, lambda g: g), (b, lambda g: g))

        def multiply(a, b):
            u, v = values[a], values[b]
            return record(u * v, (a, lambda g: g * v), (b, lambda g: g * u))

        def centre(a):
            def without_mean(v):
                return v - v.mean(-1, keepdims=True)

            return record(without_mean(values[a]), (a, without_mean))

        def inverse_spread(a):
            v = values[a]
            r = ((v * v).mean(-1, keepdims=True) + 1e-5) ** -0.5
            return record(r, (a, lambda g: -g * r**3 * v / v.shape[-1]))

        def project(a, b):
            v, w = values[a], values[b]
            row = v[..., None, :]
            return record(v @ w.T, (a, lambda g: g @ w), (b, lambda g: g[..., None] * row))

        def tanh(a):
            y = np.tanh(values[a])
            return record(y, (a, lambda g: g * (1 - y * y)))

        x, gain, shift, w1, b1, w2, b2 = range(len(inputs))
        centred = centre(x)
        normed = add(multiply(multiply(centred, inverse_spread(centred)), gain), shift)
        out = add(x, add(project(tanh(add(project(normed, w1), b1)), w2), b2))
        return values[out], ([v.shape for v in values], links, len(inputs))

    def backward(g, cache):
        shapes, links, count = cache
        grads = [np.zeros(shape) for shape in shapes[:-1]] + [g]
        for node in reversed(range(len(shapes))):
            for parent, pull in links[node]:
                part, shape = pull(grads[node]), shapes[parent]
                part = part.sum(tuple(range(part.ndim - len(shape))))
                ones = tuple(axis for axis, n in enumerate(shape) if n == 1)
                grads[parent] += part.sum(ones, keepdims=True)
        return tuple(grads[:count])

    return op(forward, backward, like=Block(), shapes="(...,6)->(...,6)")


@correct
def scalar_nodes_sorted_by_age():
    """A tanh network of scalar nodes, whose backward visits them from youngest to oldest."""
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))

    class Node:
        born = 0

        def __init__(self, data, parents=()):
            Node.born += 1
            self.data, self.grad, self.parents, self.age = data, 0.0, parents, Node.born

        def __add__(self, other):
            other = other if isinstance(other, Node) else Node(other)
            return Node(self.data + other.data, ((self, 1.0), (other, 1.0)))

        def __mul__(self, other):
            other = other if isinstance(other, Node) else Node(other)
            return Node(self.data * other.data, ((self, other.data), (other, self.data)))

        __radd__ = __add__
        __rmul__ = __mul__

        def tanh(self):
            y = math.tanh(self.data)
            return Node(y, ((self, 1 - y * y),))

        def backward(self):
            found, waiting = {self}, [self]
            while waiting:
                for parent, _ in waiting.pop().parents:
                    if parent not in found:
                        found.add(parent)
                        waiting.append(parent)
            for node in found:
                node.grad = 0.0
            self.grad = 1.0
            for node in sorted(found, key=lambda n: -n.age):
                for parent, slope in node.parents:
                    parent.grad += slope * node.grad

    def network(x, w1, b1, w2, b2):
        return np.tanh(x @ w1.T + b1) @ w2.T + b2

    return op(*scalar_graph(Node, network), like=net, shapes="(n,2)->(n,1)")


@correct
def relu_network_one_example_at_a_time():
    """A ReLU layer and a sigmoid layer, with errors passed back for each example in turn."""
    net = torch.nn.Sequential(
        torch.nn.Linear(4, 7), torch.nn.ReLU(), torch.nn.Linear(7, 2), torch.nn.Sigmoid()
    )

    def forward(x, w1, b1, w2, b2):
        hidden = [np.maximum(0, w1.dot(example) + b1) for example in x]
        outputs = [_logistic(w2.dot(h) + b2) for h in hidden]
        return np.array(outputs), (x, w1, w2, hidden, outputs)

    def backward(g, cache):
        x, w1, w2, hidden, outputs = cache
        dx, dw1, dw2 = np.zeros(x.shape), np.zeros(w1.shape), np.zeros(w2.shape)
        db1, db2 = np.zeros(len(w1)), np.zeros(len(w2))
        for i in range(len(x)):
            output_error = g[i] * outputs[i] * (1 - outputs[i])
            hidden_error = w2.T.dot(output_error) * (hidden[i] > 0)
            dw2 += np.outer(output_error, hidden[i])
            db2 += output_error
            dw1 += np.outer(hidden_error, x[i])
            db1 += hidden_error
            dx[i] = w1.T.dot(hidden_error)
        return dx, dw1, db1, dw2, db2

    return op(forward, backward, like=net, shapes="(n,4)->(n,2)")
