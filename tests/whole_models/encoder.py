"""A three-layer post-norm encoder that classifies padded sequences, trained by momentum SGD."""

import math

import numpy as np
import torch
from torch import nn

VOCAB_SIZE, MAX_LEN, D_MODEL, D_FF, NUM_HEADS, NUM_LAYERS, NUM_CLASSES = 20, 9, 16, 32, 2, 3, 3
LEARNING_RATE, MOMENTUM = 0.05, 0.9

FAULTS = {
    "pool_backward_ignores_mask": {
        "pass": "backward",
        "modules": [""],
        "what": "Mean pooling's backward also sends gradient to the padded positions.",
    },
    "out_proj_transposed": {
        "pass": "backward",
        "modules": ["layers.1.self_attn"],
        "what": "One attention's backward multiplies by the transposed square output weight.",
    },
    "softmax_diagonal_only": {
        "pass": "backward",
        "modules": [f"layers.{i}.self_attn" for i in range(NUM_LAYERS)],
        "what": "Softmax's backward keeps only the diagonal of the Jacobian.",
    },
    "padding_mask_not_passed": {
        "pass": "forward",
        "modules": ["layers.2.self_attn"],
        "what": "The last attention also attends to padded keys.",
    },
    "norm_eps_too_large": {
        "pass": "forward",
        "modules": ["layers.0.norm2"],
        "what": "One layer norm uses eps 1e-2 instead of 1e-5 (subtle).",
    },
}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB_SIZE, D_MODEL)
        self.position = nn.Parameter(0.3 * torch.randn(MAX_LEN, D_MODEL))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(D_MODEL, NUM_HEADS, D_FF, dropout=0.0, batch_first=True)
            for _ in range(NUM_LAYERS)
        )
        self.classifier = nn.Linear(D_MODEL, NUM_CLASSES)

    def forward(self, tokens, padding):
        x = self.embedding(tokens) + self.position
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        keep = (~padding).unsqueeze(-1).to(x.dtype)
        return self.classifier((x * keep).sum(1) / keep.sum(1))


def affine_forward(x, w, b):
    return x.dot(w.T) + b, (x, w)


def affine_backward(dout, cache):
    x, w = cache
    lead = tuple(range(x.ndim - 1))
    return dout.dot(w), np.tensordot(dout, x, axes=(lead, lead)), dout.sum(axis=lead)


def layernorm_forward(x, gamma, beta, eps):
    centered = x - np.mean(x, axis=-1, keepdims=True)
    var = np.mean(centered**2, axis=-1, keepdims=True) + eps
    return gamma * centered / np.sqrt(var) + beta, (centered, var, gamma)


def layernorm_backward(dout, cache):
    # One node of the graph at a time is easier to compare with the derivation.
    centered, var, gamma = cache
    dxhat = dout * gamma
    dvar = -0.5 * np.sum(dxhat * centered, axis=-1, keepdims=True) * var**-1.5
    dcentered = dxhat / np.sqrt(var) + 2.0 * centered * dvar / D_MODEL
    dx = dcentered - np.sum(dcentered, axis=-1, keepdims=True) / D_MODEL
    return dx, np.sum(dout * centered / np.sqrt(var), axis=(0, 1)), np.sum(dout, axis=(0, 1))


def softmax(z):
    e = np.exp(z - np.max(z, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


def heads_forward(qkv, padding):
    outputs, cache = [], []
    pieces = np.split(qkv, 3 * NUM_HEADS, axis=-1)
    for h in range(NUM_HEADS):
        q, k, v = pieces[h::NUM_HEADS]
        scores = np.matmul(q, k.transpose(0, 2, 1)) / math.sqrt(q.shape[-1])
        if padding is not None:
            scores[np.broadcast_to(padding[:, None, :], scores.shape)] = -1e30
        weights = softmax(scores)
        outputs.append(np.matmul(weights, v))
        cache.append((q, k, v, weights))
    return np.concatenate(outputs, axis=-1), cache


def heads_backward(dout, cache, fault):
    dq, dk, dv = [], [], []
    for dhead, (q, k, v, weights) in zip(np.split(dout, NUM_HEADS, axis=-1), cache):
        dweights = np.matmul(dhead, v.transpose(0, 2, 1))
        if fault == "softmax_diagonal_only":
            dscores = dweights * weights * (1 - weights)
        else:
            eye = np.eye(weights.shape[-1], dtype=weights.dtype)
            jacobian = weights[..., :, None] * (eye - weights[..., None, :])
            dscores = np.matmul(jacobian, dweights[..., None])[..., 0]
        dscores /= math.sqrt(q.shape[-1])
        dq.append(np.matmul(dscores, k))
        dk.append(np.matmul(dscores.transpose(0, 2, 1), q))
        dv.append(np.matmul(weights.transpose(0, 2, 1), dhead))
    return np.concatenate(dq + dk + dv, axis=-1)


def layer_forward(x, padding, params, index, fault):
    def pair(stem):
        return params[f"layers.{index}.{stem}weight"], params[f"layers.{index}.{stem}bias"]

    if fault == "padding_mask_not_passed" and index == 2:
        padding = None
    eps2 = 1e-2 if fault == "norm_eps_too_large" and index == 0 else 1e-5
    c = {}
    qkv, c["self_attn.in_proj_"] = affine_forward(x, *pair("self_attn.in_proj_"))
    context, c["heads"] = heads_forward(qkv, padding)
    attended, c["self_attn.out_proj."] = affine_forward(context, *pair("self_attn.out_proj."))
    x, c["norm1."] = layernorm_forward(x + attended, *pair("norm1."), 1e-5)
    c["relu"], c["linear1."] = affine_forward(x, *pair("linear1."))
    fed, c["linear2."] = affine_forward(np.maximum(c["relu"], 0), *pair("linear2."))
    out, c["norm2."] = layernorm_forward(x + fed, *pair("norm2."), eps2)
    return out, c


def layer_backward(dout, c, grads, index, fault):
    def through(backward, stem, upstream):
        dx, dw, db = backward(upstream, c[stem])
        grads[f"layers.{index}.{stem}weight"], grads[f"layers.{index}.{stem}bias"] = dw, db
        return dx

    dsum = through(layernorm_backward, "norm2.", dout)
    dhidden = through(affine_backward, "linear2.", dsum) * (c["relu"] >= 0)
    dsum = through(
        layernorm_backward, "norm1.", dsum + through(affine_backward, "linear1.", dhidden)
    )
    dcontext = through(affine_backward, "self_attn.out_proj.", dsum)
    if fault == "out_proj_transposed" and index == 1:
        dcontext = dsum.dot(c["self_attn.out_proj."][1].T)
    dqkv = heads_backward(dcontext, c["heads"], fault)
    return dsum + through(affine_backward, "self_attn.in_proj_", dqkv)


def model_loss(params, tokens, padding, labels, fault):
    x = params["embedding.weight"][tokens] + params["position"]
    caches = []
    for index in range(NUM_LAYERS):
        x, cache = layer_forward(x, padding, params, index, fault)
        caches.append(cache)
    keep = np.logical_not(padding)[:, :, None].astype(x.dtype)
    lengths = keep.sum(axis=1)
    pooled = np.sum(x * keep, axis=1) / lengths
    scores, cache = affine_forward(pooled, params["classifier.weight"], params["classifier.bias"])
    probs = softmax(scores)
    n = len(labels)
    loss = -np.sum(np.log(probs[range(n), labels])) / n

    grads = {}
    probs[range(n), labels] -= 1
    dpooled, grads["classifier.weight"], grads["classifier.bias"] = affine_backward(
        probs / n, cache
    )
    dx = np.repeat((dpooled / lengths)[:, None, :], MAX_LEN, axis=1)
    if fault != "pool_backward_ignores_mask":
        dx *= keep
    for index in reversed(range(NUM_LAYERS)):
        dx = layer_backward(dx, caches[index], grads, index, fault)
    grads["position"] = dx.sum(axis=0)
    grads["embedding.weight"] = np.zeros_like(params["embedding.weight"])
    np.add.at(grads["embedding.weight"], tokens, dx)
    return loss, grads


def build(fault=None) -> dict:
    def train(params, batches):
        velocity = {name: np.zeros_like(value) for name, value in params.items()}
        for (tokens, padding), labels in batches:
            loss, grads = model_loss(params, tokens, padding, labels, fault)
            # The rate is constant, so it can live inside the velocity.
            velocity = {k: MOMENTUM * v - LEARNING_RATE * grads[k] for k, v in velocity.items()}
            params = {k: value + velocity[k] for k, value in params.items()}
            yield loss, params, grads

    rng = np.random.default_rng(231)
    batches = []
    for _ in range(6):
        padding = np.arange(MAX_LEN) >= rng.integers(3, MAX_LEN + 1, size=(6, 1))
        tokens = np.where(padding, 0, rng.integers(1, VOCAB_SIZE, size=padding.shape))
        batches.append(((tokens, padding), tokens[:, 0] % NUM_CLASSES))
    torch.manual_seed(231)
    return {
        "train": train,
        "like": Classifier(),
        "loss": nn.functional.cross_entropy,
        "optimizer": lambda params: torch.optim.SGD(params, lr=LEARNING_RATE, momentum=MOMENTUM),
        "batches": batches,
    }
