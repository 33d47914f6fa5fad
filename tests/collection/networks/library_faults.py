"""Small whole networks and graphs with one bug each in how gradients are chained."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


class Residual(torch.nn.Module):
    """Adds a two-layer branch to its input."""

    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(4, 6), torch.nn.Linear(6, 4)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))


@faulty("missing-term", "accumulation", "other")
def graph_is_walked_breadth_first_instead_of_topologically():
    """A node that is used twice passes its gradient on before the deeper use has added to it."""

    def reference(x, w):
        h = x * w
        return h + torch.tanh(torch.tanh(h))

    def forward(x, w):
        h = x * w
        inner = np.tanh(h)
        outer = np.tanh(inner)
        parents = {
            "out": [("h", 1.0), ("outer", 1.0)],
            "outer": [("inner", 1 - outer**2)],
            "inner": [("h", 1 - inner**2)],
            "h": [("x", w), ("w", x)],
        }
        return h + outer, parents

    def backward(g, parents):
        grads, queue = {"out": g}, ["out"]
        for node in queue:
            for parent, slope in parents.get(node, []):
                grads[parent] = grads.get(parent, 0) + grads[node] * slope
                if parent not in queue:
                    queue.append(parent)
        return grads["x"], grads["w"]

    return op(forward, backward, like=reference, shapes="(n,f),(n,f)->(n,f)")


@faulty("missing-term")
def residual_block_sends_nothing_back_along_the_skip():
    """The input's gradient comes through the branch only, without the identity path."""

    def forward(x, w_up, b_up, w_down, b_down):
        h = np.tanh(x @ w_up.T + b_up)
        return x + h @ w_down.T + b_down, (x, h, w_up, w_down)

    def backward(g, cache):
        x, h, w_up, w_down = cache
        dz = g @ w_down * (1 - h * h)
        return dz @ w_up, dz.T @ x, dz.sum(0), g.T @ h, g.sum(0)

    return op(forward, backward, like=seeded(Residual), shapes="(n,4)->(n,4)")


@faulty("transpose")
def square_hidden_layer_hides_a_stray_transpose():
    """The error goes back through the transpose of a 5 by 5 weight, so no shape complains."""

    def build():
        nn = torch.nn
        return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 5))

    def forward(x, w_in, b_in, w_out, b_out):
        h = np.tanh(x @ w_in.T + b_in)
        return h @ w_out.T + b_out, (x, h, w_in, w_out)

    def backward(g, cache):
        x, h, w_in, w_out = cache
        dz = g @ w_out.T * (1 - h * h)
        return dz @ w_in, dz.T @ x, dz.sum(0), g.T @ h, g.sum(0)

    return op(forward, backward, like=seeded(build), shapes="(n,3)->(n,5)")
