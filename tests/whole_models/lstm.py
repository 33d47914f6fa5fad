"""A two-layer LSTM that predicts the next character over 48 steps, trained by Adam."""

import numpy as np
import torch
from torch import nn

vocab_size, embed_size, hidden_size, num_layers, seq_length = 17, 12, 16, 2, 48
learning_rate = 5e-3

FAULTS = {
    "cell_carry_without_forget_gate": {
        "pass": "backward",
        "modules": ["lstm"],
        "what": "The cell's gradient goes to the previous step without the forget gate's factor.",
    },
    "embedding_repeats_lost": {
        "pass": "backward",
        "modules": ["embed"],
        "what": "A fancy-indexed += keeps only one gradient for each repeated character.",
    },
    "tanh_derivative_of_cell": {
        "pass": "backward",
        "modules": ["lstm"],
        "what": "The second layer uses 1 - c**2 for 1 - tanh(c)**2 (subtle).",
    },
    "forget_bias_added": {
        "pass": "forward",
        "modules": ["lstm"],
        "what": "Both layers add a constant 1 to the forget gate's input.",
    },
    "hidden_bias_left_out": {
        "pass": "forward",
        "modules": ["lstm"],
        "what": "The second layer leaves out the recurrent bias.",
    },
}


class CharLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, embed_size)
        self.lstm = nn.LSTM(embed_size, hidden_size, num_layers, batch_first=True)
        self.head = nn.Linear(hidden_size, vocab_size)

    def forward(self, chars):
        states, _ = self.lstm(self.embed(chars))
        return self.head(states)


def sigmoid(z):
    # Going through tanh cannot overflow.
    return 0.5 * np.tanh(0.5 * z) + 0.5


def unroll(model, layer, xs, fault):
    # One stacked matrix serves the input and the state together.
    W = np.hstack([model[f"lstm.weight_ih_l{layer}"], model[f"lstm.weight_hh_l{layer}"]])
    b = model[f"lstm.bias_ih_l{layer}"]
    if not (fault == "hidden_bias_left_out" and layer == 1):
        b = b + model[f"lstm.bias_hh_l{layer}"]
    zero = np.zeros((hidden_size, xs[0].shape[1]), W.dtype)
    hs, cs, zs, gates = {-1: zero}, {-1: zero}, {}, {}
    for t, x in enumerate(xs):
        zs[t] = np.vstack([x, hs[t - 1]])
        i, f, g, o = np.split(np.dot(W, zs[t]) + b[:, None], 4)
        if fault == "forget_bias_added":
            f = f + 1
        i, f, g, o = gates[t] = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
        cs[t] = f * cs[t - 1] + i * g
        hs[t] = o * np.tanh(cs[t])
    return [hs[t] for t in range(len(xs))], (W, zs, cs, gates)


def bptt(grads, layer, memory, dhs, fault):
    W, zs, cs, gates = memory
    dW, db = np.zeros_like(W), np.zeros(len(W), W.dtype)
    dhnext, dcnext = np.zeros_like(cs[0]), np.zeros_like(cs[0])
    dxs = [None] * len(dhs)
    for t in reversed(range(len(dhs))):
        i, f, g, o = gates[t]
        dh = dhs[t] + dhnext
        tc = np.tanh(cs[t])
        squashed = cs[t] if fault == "tanh_derivative_of_cell" and layer == 1 else tc
        dc = dcnext + dh * o * (1 - squashed * squashed)
        draw = np.vstack(
            [
                dc * g * i * (1 - i),
                dc * cs[t - 1] * f * (1 - f),
                dc * i * (1 - g * g),
                dh * tc * o * (1 - o),
            ]
        )
        dW += np.dot(draw, zs[t].T)
        db += draw.sum(axis=1)
        dz = np.dot(W.T, draw)
        dxs[t], dhnext = dz[:-hidden_size], dz[-hidden_size:]
        dcnext = dc if fault == "cell_carry_without_forget_gate" else dc * f
    grads[f"lstm.weight_ih_l{layer}"] = dW[:, :-hidden_size]
    grads[f"lstm.weight_hh_l{layer}"] = dW[:, -hidden_size:]
    grads[f"lstm.bias_ih_l{layer}"] = db
    grads[f"lstm.bias_hh_l{layer}"] = db.copy()
    return dxs


def loss_fun(model, inputs, targets, fault):
    grads = {k: np.zeros_like(v) for k, v in model.items()}
    columns = np.arange(len(inputs))
    hs = [model["embed.weight"][chars].T for chars in inputs.T]
    memories = []
    for layer in range(num_layers):
        hs, memory = unroll(model, layer, hs, fault)
        memories.append(memory)

    loss, dhs = 0, []
    for h, wanted in zip(hs, targets.T):
        y = np.dot(model["head.weight"], h) + model["head.bias"][:, None]
        p = np.exp(y - y.max(axis=0))
        p /= p.sum(axis=0)
        loss -= np.log(p[wanted, columns]).sum()
        p[wanted, columns] -= 1
        dy = p / targets.size
        grads["head.weight"] += np.dot(dy, h.T)
        grads["head.bias"] += dy.sum(axis=1)
        dhs.append(np.dot(model["head.weight"].T, dy))

    for layer in reversed(range(num_layers)):
        dhs = bptt(grads, layer, memories[layer], dhs, fault)
    for chars, dx in zip(inputs.T, dhs):
        if fault == "embedding_repeats_lost":
            grads["embed.weight"][chars] += dx.T
        else:
            np.add.at(grads["embed.weight"], chars, dx.T)
    return loss / targets.size, grads


def build(fault=None) -> dict:
    def train(params, batches):
        m = {k: np.zeros_like(w) for k, w in params.items()}
        v = {k: np.zeros_like(w) for k, w in params.items()}
        beta1_t = beta2_t = 1.0
        for inputs, targets in batches:
            loss, grads = loss_fun(params, inputs, targets, fault)
            beta1_t *= 0.9
            beta2_t *= 0.999
            for k in params:
                m[k] = 0.9 * m[k] + 0.1 * grads[k]
                v[k] = 0.999 * v[k] + 0.001 * np.square(grads[k])
                mhat, vhat = m[k] / (1 - beta1_t), v[k] / (1 - beta2_t)
                params[k] += -learning_rate * mhat / (np.sqrt(vhat) + 1e-8)
            yield loss, params, grads

    torch.manual_seed(48)
    walk = np.random.default_rng(48).integers(0, 4, (6, 4, seq_length + 1))
    data = np.cumsum(walk, axis=2) % vocab_size
    return {
        "train": train,
        "like": CharLSTM(),
        "loss": lambda out, y: nn.functional.cross_entropy(out.flatten(0, 1), y.reshape(-1)),
        "optimizer": lambda params: torch.optim.Adam(params, lr=learning_rate),
        "batches": [(d[:, :-1].copy(), d[:, 1:].copy()) for d in data],
    }
