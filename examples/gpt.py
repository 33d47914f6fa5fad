"""A GPT in NumPy, trained with AdamW, clipping and a schedule, beside its torch twin.

    x = wte[ids] + wpe
    x = x + attention(layer_norm(x))      in each block
    x = x + mlp(layer_norm(x))
    logits = layer_norm(x) wteᵀ           the head is tied to the embedding

Each layer takes the parameters `p` and its own name among them. It returns its output and its
backward, which adds its parameters' gradients to `grads` and returns that of its input. The names
are GPT-2's, and so is every formula.

Run it with `python examples/gpt.py`. Then change a line of one backward and run it again.
"""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def linear(x, p, name):
    def backward(dy, grads):
        rows = dy.reshape(-1, dy.shape[-1])  # every position uses the same weights
        grads[f"{name}.weight"] = rows.T @ x.reshape(len(rows), -1)
        grads[f"{name}.bias"] = rows.sum(0)
        return dy @ p[f"{name}.weight"]

    return x @ p[f"{name}.weight"].T + p[f"{name}.bias"], backward


def layer_norm(x, p, name):
    centred = x - x.mean(-1, keepdims=True)
    std = np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
    normed = centred / std

    def backward(dy, grads):
        grads[f"{name}.weight"], grads[f"{name}.bias"] = (dy * normed).sum((0, 1)), dy.sum((0, 1))
        dnormed = dy * p[f"{name}.weight"]
        # An input moves its own output, and also the mean and the variance of its row.
        through_mean = dnormed.mean(-1, keepdims=True)
        through_variance = normed * (dnormed * normed).mean(-1, keepdims=True)
        return (dnormed - through_mean - through_variance) / std

    return normed * p[f"{name}.weight"] + p[f"{name}.bias"], backward


def softmax(scores):
    exp = np.exp(scores - scores.max(-1, keepdims=True))  # the shift prevents overflow
    return exp / exp.sum(-1, keepdims=True)


def attention(x, p, name, heads):
    batch, time, width = x.shape
    qkv, qkv_backward = linear(x, p, f"{name}.c_attn")
    q, k, v = qkv.reshape(batch, time, 3, heads, -1).transpose(2, 0, 3, 1, 4)
    scale = (width // heads) ** -0.5
    weights = softmax(np.where(np.tri(time, dtype=bool), q @ k.mT * scale, -np.inf))
    y, out_backward = linear((weights @ v).swapaxes(1, 2).reshape(x.shape), p, f"{name}.c_proj")

    def backward(dy, grads):
        dmixed = out_backward(dy, grads).reshape(batch, time, heads, -1).swapaxes(1, 2)
        dweights, dv = dmixed @ v.mT, weights.mT @ dmixed
        # Raising one score lowers every other weight in its row: hence the subtracted sum.
        dscores = weights * (dweights - (dweights * weights).sum(-1, keepdims=True))
        dq, dk = dscores @ k * scale, dscores.mT @ q * scale
        return qkv_backward(
            np.stack([dq, dk, dv]).transpose(1, 3, 0, 2, 4).reshape(qkv.shape), grads
        )

    return y, backward


def mlp(x, p, name):
    h, up_backward = linear(x, p, f"{name}.c_fc")
    root = math.sqrt(2 / math.pi)
    tanh = np.tanh(root * (h + 0.044715 * h * h * h))
    y, down_backward = linear(h * (1 + tanh) / 2, p, f"{name}.c_proj")  # GELU

    def backward(dy, grads):
        slope = (1 + tanh + h * (1 - tanh * tanh) * root * (1 + 3 * 0.044715 * h * h)) / 2
        return up_backward(down_backward(dy, grads) * slope, grads)

    return y, backward


def block(x, p, name, heads):
    normed, norm_1_backward = layer_norm(x, p, f"{name}.ln_1")
    attended, attention_backward = attention(normed, p, f"{name}.attn", heads)
    normed, norm_2_backward = layer_norm(x := x + attended, p, f"{name}.ln_2")
    fed, mlp_backward = mlp(normed, p, f"{name}.mlp")

    def backward(dy, grads):
        # A residual connection is a second path, and the paths' gradients add.
        dy = dy + norm_2_backward(mlp_backward(dy, grads), grads)
        return dy + norm_1_backward(attention_backward(dy, grads), grads)

    return x + fed, backward


def gpt(ids, p, heads):
    """The logits, and the function from their gradient to those of the parameters."""
    x, backwards = p["wte.weight"][ids] + p["wpe.weight"][: ids.shape[1]], []
    while f"h.{len(backwards)}.ln_1.weight" in p:
        x, block_backward = block(x, p, f"h.{len(backwards)}", heads)
        backwards.append(block_backward)
    x, norm_backward = layer_norm(x, p, "ln_f")

    def backward(dlogits):
        grads = {"wte.weight": np.tensordot(dlogits, x, ((0, 1), (0, 1)))}
        dx = norm_backward(dlogits @ p["wte.weight"], grads)
        for block_backward in reversed(backwards):
            dx = block_backward(dx, grads)
        np.add.at(grads["wte.weight"], ids, dx)  # `+=` would count a repeated id once
        grads["wpe.weight"] = np.zeros_like(p["wpe.weight"])
        grads["wpe.weight"][: ids.shape[1]] = dx.sum(0)
        return grads

    return x @ p["wte.weight"].T, backward


def cross_entropy(logits, targets):
    shifted = logits - logits.max(-1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    right = targets[..., None] == np.arange(logits.shape[-1])
    return -log_p[right].mean(), (np.exp(log_p) - right) / targets.size


RATE, DECAY, LIMIT, HEADS = 1e-3, 0.1, 1.0, 4


def train(params, batches):
    params.pop("lm_head.weight")  # it is wte.weight
    means, squares = ({name: np.zeros_like(w) for name, w in params.items()} for _ in range(2))
    for step, (ids, targets) in enumerate(batches, 1):
        logits, backward = gpt(ids, params, HEADS)
        loss, dlogits = cross_entropy(logits, targets)
        grads = backward(dlogits)
        norm = math.sqrt(sum(np.vdot(g, g) for g in grads.values()))
        shrink = min(LIMIT / (norm + 1e-6), 1.0)
        rate = RATE * (1 + math.cos(math.pi * (step - 1) / len(batches))) / 2
        for name, w in params.items():
            g = grads[name] * shrink
            means[name] += 0.1 * (g - means[name])
            squares[name] += 0.05 * (g * g - squares[name])
            mean, square = means[name] / (1 - 0.9**step), squares[name] / (1 - 0.95**step)
            w -= rate * (mean / (np.sqrt(square) + 1e-8) + DECAY * (w.ndim > 1) * w)
        yield loss, params, grads


# The twin.


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.heads = heads

    def forward(self, x):
        q, k, v = self.c_attn(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.c_fc, self.c_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(width), Attention(width, heads)
        self.ln_2, self.mlp = nn.LayerNorm(width), MLP(width)

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, vocabulary, context, width, layers, heads=HEADS):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.h = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.ln_f, self.lm_head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.lm_head.weight = self.wte.weight
        for table in (self.wte, self.wpe):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, ids):
        x = self.wte(ids) + self.wpe.weight[: ids.shape[1]]
        for layer in self.h:
            x = layer(x)
        return self.lm_head(self.ln_f(x))


def adamw(parameters):
    parameters = list(parameters)
    matrices = {"params": [w for w in parameters if w.dim() > 1], "weight_decay": DECAY}
    others = {"params": [w for w in parameters if w.dim() == 1], "weight_decay": 0.0}
    return torch.optim.AdamW([matrices, others], lr=RATE, betas=(0.9, 0.95))


def recipe(layers=4, width=32, steps=8):
    """What `check_training` needs to know of the torch side."""
    torch.manual_seed(0)
    text = np.random.default_rng(0).integers(0, 50, (steps, 4, 17))
    return {
        "like": GPT(vocabulary=50, context=16, width=width, layers=layers),
        "loss": lambda logits, targets: F.cross_entropy(logits.flatten(0, 1), targets.flatten()),
        "optimizer": adamw,
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps),
        "clip": LIMIT,
        "batches": [(rows[:, :-1], rows[:, 1:]) for rows in text],
    }


if __name__ == "__main__":
    from scratchnet_conformance import check_training

    print(check_training(train, **recipe()))
