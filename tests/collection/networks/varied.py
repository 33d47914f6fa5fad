"""Correct small networks, by hand, on a tape, on a scalar graph and with recomputation."""

import math

import numpy as np
import torch

from scratchnet_conformance import scalar_graph
from tests.collection.registry import correct, op


def logistic(x):
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


@correct
def two_layer_network_with_the_chain_rule_spelt_out():
    """A tanh layer and then a sigmoid layer, with examples as columns inside."""

    def forward(x, w1, b1, w2, b2):
        examples, _ = x.shape
        a0 = x.T
        a1 = np.tanh(w1 @ a0 + np.outer(b1, np.ones(examples)))
        a2 = logistic(w2 @ a1 + np.outer(b2, np.ones(examples)))
        return a2.T.copy(), (a0, a1, a2, w1, w2)

    def backward(g, cache):
        a0, a1, a2, w1, w2 = cache
        dz2 = g.T * a2 * (1 - a2)
        dz1 = (w2.T @ dz2) * (1 - a1**2)
        return (w1.T @ dz1).T, dz1 @ a0.T, dz1.sum(1), dz2 @ a1.T, dz2.sum(1)

    nn = torch.nn
    net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2), nn.Sigmoid())
    return op(forward, backward, like=net, shapes="(n,4)->(n,2)")


@correct
def residual_block_differentiated_on_a_tape():
    """A normalised residual block built from primitives that record their own backward."""

    class Tape:
        def __init__(self, inputs):
            self.values, self.links = list(inputs), []

        def push(self, value, *pulls):
            self.values.append(value)
            self.links += [(len(self.values) - 1, source, pull) for source, pull in pulls]
            return len(self.values) - 1

        def add(self, i, j):
            return self.push(self.values[i] + self.values[j], (i, np.array), (j, np.array))

        def times(self, i, j):
            a, b = self.values[i], self.values[j]
            return self.push(a * b, (i, lambda g: g * b), (j, lambda g: g * a))

        def project(self, i, j):
            a, w = self.values[i], self.values[j]
            return self.push(a @ w.T, (i, lambda g: g @ w), (j, lambda g: g.swapaxes(-1, -2) @ a))

        def tanh(self, i):
            y = np.tanh(self.values[i])
            return self.push(y, (i, lambda g: g * (1 - y * y)))

        def centre(self, i):
            def centred(a):
                return a - a.mean(-1, keepdims=True)

            return self.push(centred(self.values[i]), (i, centred))

        def inverse_spread(self, i):
            a = self.values[i]
            r = ((a * a).mean(-1, keepdims=True) + 1e-5) ** -0.5
            return self.push(r, (i, lambda g: -g * r**3 * a / a.shape[-1]))

        def gradients(self, upstream):
            grads = [np.zeros(value.shape) for value in self.values]
            grads[-1] += upstream
            for result, source, pull in reversed(self.links):
                part, shape = pull(grads[result]), grads[source].shape
                part = part.sum(tuple(range(part.ndim - len(shape))))
                ones = tuple(i for i, size in enumerate(shape) if size == 1)
                grads[source] += part.sum(ones, keepdims=True)
            return grads

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.LayerNorm(5)
            self.up, self.down = torch.nn.Linear(5, 7), torch.nn.Linear(7, 5)

        def forward(self, x):
            return x + self.down(torch.tanh(self.up(self.norm(x))))

    def forward(x, gain, shift, w1, b1, w2, b2):
        tape = Tape([x, gain, shift, w1, b1, w2, b2])
        x, gain, shift, w1, b1, w2, b2 = range(7)
        centred = tape.centre(x)
        normal = tape.times(centred, tape.inverse_spread(centred))
        scaled = tape.add(tape.times(normal, gain), shift)
        hidden = tape.tanh(tape.add(tape.project(scaled, w1), b1))
        out = tape.add(x, tape.add(tape.project(hidden, w2), b2))
        return tape.values[out], tape

    def backward(g, tape):
        return tuple(tape.gradients(g)[:7])

    return op(forward, backward, like=Block(), shapes="(n,t,5)->(n,t,5)")


@correct
def gated_feed_forward_in_slabs_of_hidden_units():
    """A single precision gated block that recomputes four hidden units at a time."""

    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = torch.nn.Linear(4, 10, bias=False)
            self.up = torch.nn.Linear(4, 10, bias=False)
            self.down = torch.nn.Linear(10, 4, bias=False)

        def forward(self, x):
            return self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))

    def slabs(rows, gate, up):
        for start in range(0, len(gate), 4):
            units = slice(start, start + 4)
            yield units, rows @ gate[units].T, rows @ up[units].T

    def forward(x, gate, up, down):
        rows = x.reshape(-1, x.shape[-1])
        out = sum((a * logistic(a) * b) @ down[:, s].T for s, a, b in slabs(rows, gate, up))
        return out.reshape(x.shape), (rows, gate, up, down)

    def backward(g, cache):
        rows, gate, up, down = cache
        drows, dgate, dup, ddown = (np.zeros_like(a) for a in cache)
        flat = g.reshape(rows.shape)
        for units, a, b in slabs(rows, gate, up):
            s = logistic(a)
            dhidden = flat @ down[:, units]
            da, db = dhidden * b * s * (1 + a * logistic(-a)), dhidden * a * s
            ddown[:, units] = flat.T @ (a * s * b)
            dgate[units], dup[units] = da.T @ rows, db.T @ rows
            drows += da @ gate[units] + db @ up[units]
        return drows.reshape(g.shape), dgate, dup, ddown

    return op(forward, backward, like=Gated(), shapes="(n,4)->(n,4)", dtype="float32")


@correct
def tiny_network_on_a_graph_of_scalars():
    """A scalar graph whose backward takes each node once all of its users are done."""

    class Number:
        def __init__(self, data, sources=()):
            self.data, self.grad, self.sources = float(data), 0.0, sources

        def __add__(self, other):
            other = other if isinstance(other, Number) else Number(other)
            return Number(self.data + other.data, ((self, 1.0), (other, 1.0)))

        def __mul__(self, other):
            other = other if isinstance(other, Number) else Number(other)
            return Number(self.data * other.data, ((self, other.data), (other, self.data)))

        __radd__, __rmul__ = __add__, __mul__

        def tanh(self):
            y = math.tanh(self.data)
            return Number(y, ((self, 1 - y * y),))

        def backward(self):
            users, stack = {self: 0}, [self]
            while stack:
                node = stack.pop()
                node.grad = 0.0
                for source, _ in node.sources:
                    if source not in users:
                        stack.append(source)
                    users[source] = users.get(source, 0) + 1
            self.grad, ready = 1.0, [self]
            while ready:
                node = ready.pop()
                for source, slope in node.sources:
                    source.grad += slope * node.grad
                    users[source] -= 1
                    if users[source] == 0:
                        ready.append(source)

    def network(x, w1, b1, w2, b2):
        return np.tanh(x @ w1.T + b1) @ w2.T + b2

    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    return op(*scalar_graph(Number, network), like=net, shapes="(n,2)->(n,1)")
