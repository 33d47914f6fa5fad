"""A four-layer pre-norm GPT with a tied head, trained by AdamW with clipping and cosine decay."""

import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

VOCAB, BLOCK, N_EMBD, N_HEAD, N_LAYER = 23, 12, 16, 4, 4
MAX_LR, MIN_LR, DECAY_STEPS = 3e-3, 3e-4, 10
BETA1, BETA2, WEIGHT_DECAY, GRAD_CLIP = 0.9, 0.95, 0.1, 0.5
GELU_K = math.sqrt(2 / math.pi)

BLOCKS = [f"transformer.h.{i}" for i in range(N_LAYER)]
FAULTS = {
    "layernorm_no_variance_term": {
        "pass": "backward",
        "modules": [f"{b}.ln_{j}" for b in BLOCKS for j in (1, 2)] + ["transformer.ln_f"],
        "what": "Layer norm's backward treats the variance as a constant.",
    },
    "residual_overwritten": {
        "pass": "backward",
        "modules": ["transformer.h.2"],
        "what": "The third block overwrites the stream's gradient with the MLP branch's.",
    },
    "gelu_cubic_derivative": {
        "pass": "backward",
        "modules": [f"{b}.mlp.gelu" for b in BLOCKS],
        "what": "GELU's derivative lacks the factor 3 that comes from the cubic term (subtle).",
    },
    "scale_by_model_width": {
        "pass": "forward",
        "modules": [f"{b}.attn" for b in BLOCKS],
        "what": "Scores are divided by the root of the model width instead of the head width.",
    },
    "first_norm_eps": {
        "pass": "forward",
        "modules": ["transformer.h.0.ln_1"],
        "what": "The first layer norm uses eps 1e-6 instead of 1e-5 (subtle).",
    },
}


class CausalSelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn = nn.Linear(N_EMBD, 3 * N_EMBD)
        self.c_proj = nn.Linear(N_EMBD, N_EMBD)
        self.register_buffer("bias", torch.ones(BLOCK, BLOCK).tril().view(1, 1, BLOCK, BLOCK))

    def forward(self, x):
        B, T, C = x.shape
        q, k, v = (t.view(B, T, N_HEAD, -1).transpose(1, 2) for t in self.c_attn(x).split(C, 2))
        att = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        att = att.masked_fill(self.bias[:, :, :T, :T] == 0, float("-inf")).softmax(-1)
        return self.c_proj((att @ v).transpose(1, 2).reshape(B, T, C))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_fc = nn.Linear(N_EMBD, 2 * N_EMBD)
        self.gelu = nn.GELU(approximate="tanh")
        self.c_proj = nn.Linear(2 * N_EMBD, N_EMBD)

    def forward(self, x):
        return self.c_proj(self.gelu(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1 = nn.LayerNorm(N_EMBD)
        self.attn = CausalSelfAttention()
        self.ln_2 = nn.LayerNorm(N_EMBD)
        self.mlp = MLP()

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(VOCAB, N_EMBD),
                "wpe": nn.Embedding(BLOCK, N_EMBD),
                "h": nn.ModuleList(Block() for _ in range(N_LAYER)),
                "ln_f": nn.LayerNorm(N_EMBD),
            }
        )
        self.lm_head = nn.Linear(N_EMBD, VOCAB, bias=False)
        self.lm_head.weight = self.transformer.wte.weight
        # Small embeddings keep the tied head's first logits near uniform.
        nn.init.normal_(self.transformer.wte.weight, std=0.02)
        nn.init.normal_(self.transformer.wpe.weight, std=0.02)

    def forward(self, idx):
        x = self.transformer.wte(idx) + self.transformer.wpe(torch.arange(idx.size(1)))
        for block in self.transformer.h:
            x = block(x)
        return self.lm_head(self.transformer.ln_f(x))


# Each layer returns its output and a closure, so no cache has to be passed around.
def linear(p, g, name, x):
    w = p[name + ".weight"]

    def back(dy):
        rows = dy.reshape(-1, dy.shape[-1])
        g[name + ".weight"] = rows.T @ x.reshape(-1, x.shape[-1])
        g[name + ".bias"] = rows.sum(0)
        return dy @ w

    return x @ w.T + p[name + ".bias"], back


def layernorm(p, g, name, x, fault):
    eps = 1e-6 if fault == "first_norm_eps" and name == "transformer.h.0.ln_1" else 1e-5
    rstd = 1 / np.sqrt(x.var(-1, keepdims=True) + eps)
    norm = (x - x.mean(-1, keepdims=True)) * rstd

    def back(dy):
        g[name + ".weight"] = (dy * norm).sum((0, 1))
        g[name + ".bias"] = dy.sum((0, 1))
        dnorm = dy * p[name + ".weight"]
        dx = dnorm - dnorm.mean(-1, keepdims=True)
        if fault != "layernorm_no_variance_term":
            dx -= norm * (dnorm * norm).mean(-1, keepdims=True)
        return dx * rstd

    return norm * p[name + ".weight"] + p[name + ".bias"], back


def gelu(x, fault):
    t = np.tanh(GELU_K * (x + 0.044715 * x**3))

    def back(dy):
        power = 1 if fault == "gelu_cubic_derivative" else 3
        inner = GELU_K * (1 + power * 0.044715 * x * x)
        return dy * 0.5 * (1 + t + x * (1 - t * t) * inner)

    return 0.5 * x * (1 + t), back


def attention(p, g, name, x, fault):
    B, T, C = x.shape
    scale = 1 / math.sqrt(C if fault == "scale_by_model_width" else C // N_HEAD)
    qkv, back_in = linear(p, g, name + ".c_attn", x)
    q, k, v = qkv.reshape(B, T, 3, N_HEAD, -1).transpose(2, 0, 3, 1, 4)
    scores = np.where(p[name + ".bias"][:, :, :T, :T] == 0, -np.inf, q @ k.swapaxes(2, 3) * scale)
    att = np.exp(scores - scores.max(-1, keepdims=True))
    att /= att.sum(-1, keepdims=True)
    y, back_out = linear(p, g, name + ".c_proj", (att @ v).swapaxes(1, 2).reshape(B, T, C))

    def back(dy):
        do = back_out(dy).reshape(B, T, N_HEAD, -1).swapaxes(1, 2)
        datt = do @ v.swapaxes(2, 3)
        ds = att * (datt - (datt * att).sum(-1, keepdims=True)) * scale
        dqkv = np.stack([ds @ k, ds.swapaxes(2, 3) @ q, att.swapaxes(2, 3) @ do])
        return back_in(dqkv.transpose(1, 3, 0, 2, 4).reshape(B, T, 3 * C))

    return y, back


def block(p, g, name, x, fault):
    h, back_ln1 = layernorm(p, g, name + ".ln_1", x, fault)
    h, back_attn = attention(p, g, name + ".attn", h, fault)
    x = x + h
    h, back_ln2 = layernorm(p, g, name + ".ln_2", x, fault)
    h, back_fc = linear(p, g, name + ".mlp.c_fc", h)
    h, back_gelu = gelu(h, fault)
    h, back_proj = linear(p, g, name + ".mlp.c_proj", h)

    def back(dx):
        branch = back_ln2(back_fc(back_gelu(back_proj(dx))))
        dx = branch if fault == "residual_overwritten" and name == BLOCKS[2] else dx + branch
        return dx + back_ln1(back_attn(dx))

    return x + h, back


def loss_and_grads(p, idx, targets, fault):
    g, tape = {}, []
    wte, wpe = p["transformer.wte.weight"], p["transformer.wpe.weight"]
    x = wte[idx] + wpe[: idx.shape[1]]
    for name in BLOCKS:
        x, back = block(p, g, name, x, fault)
        tape.append(back)
    x, back = layernorm(p, g, "transformer.ln_f", x, fault)
    tape.append(back)

    rows = x.reshape(-1, N_EMBD)
    logits = rows @ wte.T
    logits -= logits.max(1, keepdims=True)
    logp = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    picked = np.arange(targets.size), targets.ravel()
    dlogits = np.exp(logp)
    dlogits[picked] -= 1
    dlogits /= targets.size

    dx = (dlogits @ wte).reshape(x.shape)
    while tape:
        dx = tape.pop()(dx)
    # The tied table collects from both the head and the lookup.
    g["transformer.wte.weight"] = dlogits.T @ rows
    np.add.at(g["transformer.wte.weight"], idx, dx)
    g["transformer.wpe.weight"] = np.zeros_like(wpe)
    g["transformer.wpe.weight"][: idx.shape[1]] = dx.sum(0)
    return -logp[picked].mean(), g


def train(params, batches, fault=None):
    p, m, v = dict(params), {}, {}
    for it, (idx, targets) in enumerate(batches):
        loss, grads = loss_and_grads(p, idx, targets, fault)
        norm = math.sqrt(sum(float((g * g).sum()) for g in grads.values()))
        shrink = min(1.0, GRAD_CLIP / (norm + 1e-6))
        lr = MIN_LR + 0.5 * (MAX_LR - MIN_LR) * (1 + math.cos(math.pi * it / DECAY_STEPS))
        for name, raw in grads.items():
            g = raw * shrink
            m[name] = BETA1 * m.get(name, 0) + (1 - BETA1) * g
            v[name] = BETA2 * v.get(name, 0) + (1 - BETA2) * g * g
            m_hat = m[name] / (1 - BETA1 ** (it + 1))
            v_hat = v[name] / (1 - BETA2 ** (it + 1))
            decay = WEIGHT_DECAY if g.ndim >= 2 else 0.0
            p[name] = p[name] - lr * (m_hat / (np.sqrt(v_hat) + 1e-8) + decay * p[name])
        p["lm_head.weight"] = p["transformer.wte.weight"]
        yield loss, dict(p), grads


def configure_optimizer(params):
    params = list(params)
    groups = [
        {"params": [p for p in params if p.dim() >= 2], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in params if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=MAX_LR, betas=(BETA1, BETA2))


def build(fault=None) -> dict:
    torch.manual_seed(1337)
    steps = np.random.default_rng(1337).integers(1, 4, (6, 4, BLOCK + 1))
    text = steps.cumsum(-1) % VOCAB
    return {
        "train": partial(train, fault=fault),
        "like": GPT(),
        "loss": lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten()),
        "optimizer": configure_optimizer,
        "scheduler": lambda opt: torch.optim.lr_scheduler.CosineAnnealingLR(
            opt, DECAY_STEPS, eta_min=MIN_LR
        ),
        "clip": GRAD_CLIP,
        "batches": [(t[:, :-1].copy(), t[:, 1:].copy()) for t in text],
    }
