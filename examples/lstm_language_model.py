"""A character-level LSTM language model in NumPy, with dropout, beside its torch twin.

    i, f, g, o = x W_ihᵀ + b_ih + h W_hhᵀ + b_hh        four gates side by side
    c = σ(f) c + σ(i) tanh(g)
    h = σ(o) tanh(c)
    logits = dropout(h) Wᵀ + b

The backward runs through time in reverse, and carries two gradients along: those of h and of c.
The loop draws its own dropout masks. It yields dropout's output, from which torch takes them.

Run it with `python examples/lstm_language_model.py`. Then change a line and run it again.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

RATE, MOMENTUM, DROPPED = 0.5, 0.9, 0.2
TEXT = b"a faulty net still learns, only a little worse, and so nobody ever finds the fault. " * 40


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2  # cannot overflow


def lstm(xs, p):
    """`xs` is (time, batch, width). Returns every h, and what the backward needs of each step."""
    h = c = np.zeros((xs.shape[1], p["lstm.weight_hh_l0"].shape[1]), xs.dtype)
    from_inputs = xs @ p["lstm.weight_ih_l0"].T + p["lstm.bias_ih_l0"] + p["lstm.bias_hh_l0"]
    hs, steps = [], []
    for from_input in from_inputs:
        i, f, g, o = np.split(from_input + h @ p["lstm.weight_hh_l0"].T, 4, axis=1)
        i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
        new_c = f * c + i * g
        steps.append((h, c, i, f, g, o, np.tanh(new_c)))
        h, c = o * np.tanh(new_c), new_c
        hs.append(h)
    return np.stack(hs), steps


def lstm_backward(dhs, xs, steps, p, grads):
    dh, dc, dgates = 0, 0, []
    for from_above, (_, c, i, f, g, o, squashed) in zip(dhs[::-1], steps[::-1]):
        dh = dh + from_above  # h goes both to the head and to the next step
        dc = dc + dh * o * (1 - squashed**2)
        di, df = dc * g * i * (1 - i), dc * c * f * (1 - f)
        dg, do = dc * i * (1 - g**2), dh * squashed * o * (1 - o)
        dgates.insert(0, np.concatenate([di, df, dg, do], axis=1))
        dh, dc = dgates[0] @ p["lstm.weight_hh_l0"], dc * f
    # Every step uses the same weights, so their gradients are sums over time.
    dgates, earlier = np.stack(dgates), np.stack([step[0] for step in steps])
    grads["lstm.weight_ih_l0"] = np.einsum("tng,tni->gi", dgates, xs)
    grads["lstm.weight_hh_l0"] = np.einsum("tng,tnh->gh", dgates, earlier)
    grads["lstm.bias_ih_l0"] = grads["lstm.bias_hh_l0"] = dgates.sum((0, 1))
    return dgates @ p["lstm.weight_ih_l0"]


def train(p, batches):
    rng, velocities = np.random.default_rng(0), dict.fromkeys(p, 0)
    for ids, targets in batches:
        xs = p["embedding.weight"][ids]
        hs, steps = lstm(xs, p)
        mask = (rng.random(hs.shape) >= DROPPED).astype(hs.dtype) / (1 - DROPPED)
        dropped = hs * mask
        logits = dropped @ p["head.weight"].T + p["head.bias"]
        shifted = logits - logits.max(-1, keepdims=True)
        log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
        right = targets[..., None] == np.arange(logits.shape[-1])

        dlogits = (np.exp(log_p) - right) / targets.size
        grads = {"head.weight": np.einsum("tnv,tnh->vh", dlogits, dropped)}
        grads["head.bias"] = dlogits.sum((0, 1))
        dxs = lstm_backward(dlogits @ p["head.weight"] * mask, xs, steps, p, grads)
        grads["embedding.weight"] = np.zeros_like(p["embedding.weight"])
        np.add.at(grads["embedding.weight"], ids, dxs)  # `+=` would count a repeated id once

        for name in p:
            velocities[name] = MOMENTUM * velocities[name] + grads[name]
            p[name] -= RATE * velocities[name]
        yield -log_p[right].mean(), p, grads, {"lstm": hs, "dropout": dropped}


class LanguageModel(nn.Module):
    """The twin."""

    def __init__(self, vocabulary, width):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(vocabulary, width), nn.LSTM(width, width)
        self.dropout, self.head = nn.Dropout(DROPPED), nn.Linear(width, vocabulary)

    def forward(self, ids):
        return self.head(self.dropout(self.lstm(self.embedding(ids))[0]))


def recipe(time=32, steps=6):
    """What `check_training` needs to know of the torch side."""
    torch.manual_seed(0)
    letters, ids = np.unique(list(TEXT), return_inverse=True)
    windows = ids[: steps * 4 * (time + 1)].reshape(steps, 4, time + 1).mT
    return {
        "like": LanguageModel(len(letters), width=24),
        "loss": lambda logits, targets: F.cross_entropy(logits.flatten(0, 1), targets.flatten()),
        "optimizer": lambda parameters: torch.optim.SGD(parameters, lr=RATE, momentum=MOMENTUM),
        "batches": [(window[:-1], window[1:]) for window in windows],
    }


if __name__ == "__main__":
    from scratchnet_conformance import check_training

    print(check_training(train, **recipe()))
