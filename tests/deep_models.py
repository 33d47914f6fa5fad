"""Deep models with their recipes, torch itself as the loop, and faults planted in one layer."""

import copy
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import scratchnet
from examples import gpt


class Recurrent(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, width), nn.Linear(width, 20)
        self.rnn = kind(width, width, batch_first=True)

    def forward(self, ids):
        return self.head(self.rnn(self.embedding(ids))[0])


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, x):
        return F.relu(x + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True))))


class LlamaBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        for name in ("q", "k", "v", "o", "gate", "up", "down"):
            self.add_module(name, nn.Linear(width, width, bias=False))

    def forward(self, x):
        h, time = self.norm1(x), torch.arange(x.shape[1], dtype=x.dtype)
        q, k, v = (f(h).unflatten(-1, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        angles = torch.outer(time, 100 ** -torch.linspace(0, 1, 4, dtype=x.dtype)).repeat(1, 2)
        q, k = (
            a * angles.cos() + torch.cat([-a[..., 4:], a[..., :4]], -1) * angles.sin()
            for a in (q, k)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = self.norm2(x := x + self.o(mixed.transpose(1, 2).flatten(2)))
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def _convolutional(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()


@cache
def _digits():
    train = scratchnet.load_mnist().train
    return train.inputs(slice(None), "float64").reshape(-1, 1, 28, 28), train.y


def digits(rng, size):
    rows = rng.integers(0, 5000, 4 * size)
    return _digits()[0][rows], _digits()[1][rows].astype(int)


def text(time):
    return lambda rng, size: tuple(rng.integers(0, 20, (2, 2 * size, time)))


def vectors(rng, size):
    return rng.standard_normal((4 * size, 16)), rng.integers(0, 10, 4 * size)


# By name: the model of a given size, its batches, and the layers to plant faults in.
MODELS = {
    "gpt": (lambda n: gpt.GPT(20, 16, 16 * n, 2 * n), text(12), ["h.0.mlp", "h.1.attn"]),
    "llama": (
        lambda n: nn.Sequential(
            nn.Embedding(20, 16 * n),
            *(LlamaBlock(16 * n) for _ in range(2 * n)),
            nn.Linear(16 * n, 20),
        ),
        text(12),
        ["1.down", "2.q"],
    ),
    "cnn": (
        lambda n: nn.Sequential(
            *(*_convolutional(1, 4 * n), nn.MaxPool2d(2)),
            *(*_convolutional(4 * n, 4 * n), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(196 * n, 10)),
        ),
        digits,
        ["1", "4"],
    ),
    "resnet": (
        lambda n: nn.Sequential(
            nn.Conv2d(1, 4 * n, 3, 2, 1),
            *(Residual(4 * n) for _ in range(1 + n)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * n, 10)),
        ),
        digits,
        ["1.conv2", "2.bn1"],
    ),
    "lstm": (lambda n: Recurrent(nn.LSTM, 16 * n), text(128), ["rnn"]),
    "gru": (lambda n: Recurrent(nn.GRU, 16 * n), text(128), ["rnn"]),
    "mlp": (
        lambda n: nn.Sequential(
            *(m for _ in range(6 * n) for m in (nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU())),
            nn.Linear(16, 10),
        ),
        vectors,
        ["4", "9"],
    ),
}


def loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def recipe(name, size=1, steps=4, seed=0):
    torch.manual_seed(seed)
    make, batch, _ = MODELS[name]
    rng = np.random.default_rng(seed)
    return {
        "like": make(size),
        "loss": loss,
        "optimizer": lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9),
        "batches": [batch(rng, size) for _ in range(steps)],
    }


def _first(output):
    return output[0] if isinstance(output, tuple) else output


def plant(layer, stage, size):
    """Scales the layer's output, or the gradient that it hands back."""

    def scaled(module, inputs, output):
        first = _first(output) * (1 + size)
        return (first, *output[1:]) if isinstance(output, tuple) else first

    def steeper(module, inputs):
        x = inputs[0].clone()
        x.register_hook(lambda g: g * (1 + size))
        return x, *inputs[1:]

    if stage == "forward":
        layer.register_forward_hook(scaled)
    else:
        layer.register_forward_pre_hook(steeper)


def torchs_loop(recipe, fault=None, outputs=False, gradients=True):
    """Torch's own kernels in the checked dtype. `fault` is (layer, stage, relative size)."""

    def train(params, batches):
        state = {name: torch.from_numpy(array) for name, array in params.items()}
        model = copy.deepcopy(recipe["like"]).to(next(iter(state.values())).dtype)
        model.load_state_dict(state)
        if fault:
            plant(model.get_submodule(fault[0]), *fault[1:])
        seen, optimizer = {}, recipe["optimizer"](model.parameters())
        for name, layer in [*model.named_modules()][1:] if outputs else ():
            layer.register_forward_hook(lambda m, x, y, k=name: seen.update({k: _first(y).clone()}))
        for x, y in batches:
            optimizer.zero_grad()
            value = recipe["loss"](model(torch.from_numpy(x)), torch.from_numpy(y))
            value.backward()
            if "clip" in recipe:
                nn.utils.clip_grad_norm_(model.parameters(), recipe["clip"])
            optimizer.step()
            grads = {k: p.grad for k, p in model.named_parameters() if gradients}
            yield value, model.state_dict(), grads, seen

    return train


@contextmanager
def faulty_gpt(name, stage, size):
    """The same two faults in one layer of the NumPy example."""
    kinds = {"ln": "layer_norm", "c": "linear", "attn": "attention", "mlp": "mlp"}
    right = getattr(gpt, kind := kinds[name.rpartition(".")[2].partition("_")[0]])

    def layer(x, p, own, *more):
        y, backward = right(x, p, own, *more)
        if own != name:
            return y, backward
        if stage == "forward":
            return y * (1 + size), lambda dy, grads: backward(dy * (1 + size), grads)
        return y, lambda dy, grads: backward(dy, grads) * (1 + size)

    with mock.patch.object(gpt, kind, layer):
        yield
