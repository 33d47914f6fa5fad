"""A four-block MLP-Mixer with dropout in training mode, trained by Adam."""

import math

import numpy as np
import torch
from torch import nn

SIDE, PATCH, TOKENS, WIDTH, DEPTH, CLASSES = 12, 4, 9, 16, 4, 5
TOKEN_HIDDEN, CHANNEL_HIDDEN, P_DROP, LR = 12, 32, 0.1, 1e-3

DROPOUTS = [
    f"blocks.{i}.{mlp}.drop{j}"
    for i in range(DEPTH)
    for mlp in ("token_mlp", "channel_mlp")
    for j in (1, 2)
]
FAULTS = {
    "mask_forgotten": {
        "pass": "backward",
        "modules": ["blocks.1.channel_mlp.drop1"],
        "what": "One dropout lets the gradient through without its mask.",
    },
    "backward_not_rescaled": {
        "pass": "backward",
        "modules": DROPOUTS,
        "what": "Dropout's backward applies the mask but not the factor 1 / (1 - p).",
    },
    "reshape_for_transpose": {
        "pass": "backward",
        "modules": ["blocks.2"],
        "what": "One block undoes the token-mixing transpose with a reshape.",
    },
    "rescaled_by_one_plus_p": {
        "pass": "forward",
        "modules": ["blocks.0.token_mlp.drop2"],
        "what": "One dropout scales the kept values by 1 + p instead of 1 / (1 - p) (subtle).",
    },
    "unbiased_variance": {
        "pass": "forward",
        "modules": [f"blocks.{i}.norm{j}" for i in range(DEPTH) for j in (1, 2)] + ["norm"],
        "what": "Layer norm divides the squared deviations by n - 1.",
    },
}


class FeedForward(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.act = nn.GELU(approximate="tanh")
        self.drop1 = nn.Dropout(P_DROP)
        self.fc2 = nn.Linear(hidden, width)
        self.drop2 = nn.Dropout(P_DROP)

    def forward(self, x):
        return self.drop2(self.fc2(self.drop1(self.act(self.fc1(x)))))


class MixerBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.token_mlp = FeedForward(TOKENS, TOKEN_HIDDEN)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.channel_mlp = FeedForward(WIDTH, CHANNEL_HIDDEN)

    def forward(self, x):
        x = x + self.token_mlp(self.norm1(x).transpose(1, 2)).transpose(1, 2)
        return x + self.channel_mlp(self.norm2(x))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(PATCH * PATCH, WIDTH)
        self.blocks = nn.Sequential(*(MixerBlock() for _ in range(DEPTH)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, images):
        patches = nn.functional.unfold(images, PATCH, stride=PATCH).transpose(1, 2)
        return self.head(self.norm(self.blocks(self.embed(patches))).mean(1))


class Pass:
    """One forward and backward; the backward pops what the forward pushed."""

    def __init__(self, theta, rng, fault):
        self.theta, self.rng, self.fault = theta, rng, fault
        self.stack, self.grads, self.dropped = [], {}, {}

    def has(self, fault, name):
        return self.fault == fault and name in FAULTS[fault]["modules"]

    def dense(self, name, x):
        self.stack.append(x)
        return np.inner(x, self.theta[name + ".weight"]) + self.theta[name + ".bias"]

    def d_dense(self, name, g):
        x = self.stack.pop()
        flat = g.reshape(-1, g.shape[-1])
        self.grads[name + ".weight"] = flat.T @ x.reshape(len(flat), -1)
        self.grads[name + ".bias"] = flat.sum(0)
        return g @ self.theta[name + ".weight"]

    def norm(self, name, x):
        n = WIDTH - 1 if self.has("unbiased_variance", name) else WIDTH
        total, squares = x.sum(2, keepdims=True), (x * x).sum(2, keepdims=True)
        sigma = np.sqrt((squares - total * total / WIDTH) / n + 1e-5)
        unit = (x - total / WIDTH) / sigma
        self.stack.append((unit, sigma, n))
        return self.theta[name + ".weight"] * unit + self.theta[name + ".bias"]

    def d_norm(self, name, g):
        unit, sigma, n = self.stack.pop()
        self.grads[name + ".weight"] = np.einsum("btc,btc->c", g, unit)
        self.grads[name + ".bias"] = np.einsum("btc->c", g)
        # Two projections in turn: off the normalised vector, then off the constant one.
        g = g * self.theta[name + ".weight"] / sigma
        g = g - unit * (g * unit).sum(2, keepdims=True) / n
        return g - g.mean(2, keepdims=True)

    def gelu(self, x):
        # (1 + tanh(u)) / 2 is sigmoid(2u), whose derivative is shorter.
        c = math.sqrt(8 / math.pi)
        s = 1 / (1 + np.exp(-c * x * (1 + 0.044715 * x * x)))
        self.stack.append(s * (1 + x * (1 - s) * c * (1 + 0.134145 * x * x)))
        return x * s

    def drop(self, name, x):
        mask = self.rng.random(x.shape) >= P_DROP
        gain = 1 + P_DROP if self.has("rescaled_by_one_plus_p", name) else 1 / (1 - P_DROP)
        self.stack.append((mask, gain))
        self.dropped[name] = x * mask * gain
        return self.dropped[name]

    def d_drop(self, name, g):
        mask, gain = self.stack.pop()
        if self.has("mask_forgotten", name):
            return g
        return g * mask if self.has("backward_not_rescaled", name) else g * mask * gain

    def mlp(self, name, x):
        x = self.drop(name + ".drop1", self.gelu(self.dense(name + ".fc1", x)))
        return self.drop(name + ".drop2", self.dense(name + ".fc2", x))

    def d_mlp(self, name, g):
        g = self.d_dense(name + ".fc2", self.d_drop(name + ".drop2", g))
        g = self.d_drop(name + ".drop1", g)
        return self.d_dense(name + ".fc1", g * self.stack.pop())

    def forward(self, images):
        grid = images.reshape(-1, SIDE // PATCH, PATCH, SIDE // PATCH, PATCH)
        x = self.dense("embed", grid.swapaxes(2, 3).reshape(-1, TOKENS, PATCH * PATCH))
        for i in range(DEPTH):
            b = f"blocks.{i}"
            across = self.norm(b + ".norm1", x).swapaxes(1, 2)
            x = x + self.mlp(b + ".token_mlp", across).swapaxes(1, 2)
            x = x + self.mlp(b + ".channel_mlp", self.norm(b + ".norm2", x))
        return self.dense("head", self.norm("norm", x).mean(1))

    def backward(self, g):
        g = self.d_norm("norm", np.tile(self.d_dense("head", g)[:, None] / TOKENS, (1, TOKENS, 1)))
        for i in reversed(range(DEPTH)):
            b = f"blocks.{i}"
            g = g + self.d_norm(b + ".norm2", self.d_mlp(b + ".channel_mlp", g))
            h = self.d_mlp(b + ".token_mlp", g.swapaxes(1, 2))
            h = h.reshape(g.shape) if self.has("reshape_for_transpose", b) else h.swapaxes(1, 2)
            g = g + self.d_norm(b + ".norm1", h)
        self.d_dense("embed", g)


def build(fault=None) -> dict:
    def train(params, batches):
        rng = np.random.default_rng(99)
        theta = dict(params)
        moments = dict.fromkeys(theta, (0, 0))
        for t, (images, labels) in enumerate(batches, 1):
            run = Pass(theta, rng, fault)
            logits = run.forward(images)
            odds = np.exp(logits - logits.max(1, keepdims=True))
            probs = odds / odds.sum(1, keepdims=True)
            truth = np.identity(CLASSES, probs.dtype)[labels]
            run.backward((probs - truth) / len(labels))
            # Both bias corrections fold into the step size if eps is scaled to match.
            root = math.sqrt(1 - 0.999**t)
            size = LR * root / (1 - 0.9**t)
            for key, g in run.grads.items():
                m, v = moments[key]
                m, v = moments[key] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
                theta[key] = theta[key] - size * m / (np.sqrt(v) + 1e-8 * root)
            yield -np.log((probs * truth).sum(1)).mean(), dict(theta), run.grads, run.dropped

    torch.manual_seed(21)
    data = np.random.default_rng(21)
    return {
        "train": train,
        "like": Mixer(),
        "loss": nn.CrossEntropyLoss(),
        "optimizer": lambda params: torch.optim.Adam(params, lr=LR),
        "batches": [
            (data.normal(size=(6, 1, SIDE, SIDE)), data.integers(CLASSES, size=6)) for _ in range(6)
        ],
    }
