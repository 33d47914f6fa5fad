"""A four-layer Llama stack with RoPE, SwiGLU and grouped-query attention, trained by Adam."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

VOCAB, SEQ, DIM, HIDDEN, DEPTH = 29, 10, 24, 32, 4
HEADS, KV_HEADS, HEAD_DIM = 4, 2, 6
GROUP = HEADS // KV_HEADS
THETA, NORM_EPS, LR = 10000.0, 1e-5, 2e-3

FAULTS = {
    "rope_not_inverted": {
        "pass": "backward",
        "modules": [f"layers.{i}.self_attn" for i in range(DEPTH)],
        "what": "RoPE's backward rotates the gradient forwards instead of backwards.",
    },
    "kv_group_averaged": {
        "pass": "backward",
        "modules": ["layers.1.self_attn"],
        "what": "One layer averages the key and value gradients over the group instead of summing.",
    },
    "rms_backward_off_by_one": {
        "pass": "backward",
        "modules": ["layers.2.post_attention_layernorm"],
        "what": "One RMS norm's backward divides its correction term by n - 1, not n (subtle).",
    },
    "gate_and_up_swapped": {
        "pass": "forward",
        "modules": ["layers.3.mlp"],
        "what": "The last MLP applies SiLU to the up projection instead of the gate.",
    },
    "rope_base": {
        "pass": "forward",
        "modules": [f"layers.{i}.self_attn" for i in range(DEPTH)],
        "what": "RoPE uses the base 500000 instead of 10000.",
    },
}


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(DIM))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + NORM_EPS)


def apply_rotary(x):
    freq = THETA ** (-torch.arange(0, HEAD_DIM, 2, dtype=x.dtype) / HEAD_DIM)
    angle = torch.outer(torch.arange(x.shape[-2], dtype=x.dtype), freq).repeat(1, 2)
    a, b = x.chunk(2, -1)
    return x * angle.cos() + torch.cat([-b, a], -1) * angle.sin()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(DIM, HEADS * HEAD_DIM, bias=False)
        self.k_proj = nn.Linear(DIM, KV_HEADS * HEAD_DIM, bias=False)
        self.v_proj = nn.Linear(DIM, KV_HEADS * HEAD_DIM, bias=False)
        self.o_proj = nn.Linear(HEADS * HEAD_DIM, DIM, bias=False)

    def forward(self, x):
        q, k, v = (
            proj(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)
            for proj in (self.q_proj, self.k_proj, self.v_proj)
        )
        out = F.scaled_dot_product_attention(
            apply_rotary(q), apply_rotary(k), v, is_causal=True, enable_gqa=True
        )
        return self.o_proj(out.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj = nn.Linear(DIM, HIDDEN, bias=False)
        self.up_proj = nn.Linear(DIM, HIDDEN, bias=False)
        self.down_proj = nn.Linear(HIDDEN, DIM, bias=False)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = RMSNorm()
        self.self_attn = Attention()
        self.post_attention_layernorm = RMSNorm()
        self.mlp = SwiGLU()

    def forward(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCAB, DIM)
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(DEPTH))
        self.norm = RMSNorm()
        self.lm_head = nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(self.norm(x))


class NumpyLlama:
    def __init__(self, weights, fault):
        self.w, self.fault = weights, fault
        self.saved, self.grad = {}, {}

    def proj(self, name, x):
        self.saved[name] = x
        return np.einsum("bti,oi->bto", x, self.w[f"{name}.weight"])

    def proj_grad(self, name, dy):
        self.grad[f"{name}.weight"] = np.einsum("bto,bti->oi", dy, self.saved[name])
        return np.einsum("bto,oi->bti", dy, self.w[f"{name}.weight"])

    def rms(self, name, x):
        r = np.sqrt(np.einsum("btd,btd->bt", x, x)[..., None] / DIM + NORM_EPS)
        self.saved[name] = x, r
        return x / r * self.w[f"{name}.weight"]

    def rms_grad(self, name, dy):
        x, r = self.saved[name]
        self.grad[f"{name}.weight"] = np.einsum("btd,btd->d", dy, x / r)
        u = dy * self.w[f"{name}.weight"]
        n = DIM
        if self.fault == "rms_backward_off_by_one" and name == "layers.2.post_attention_layernorm":
            n -= 1
        return u / r - x * np.einsum("btd,btd->bt", u, x)[..., None] / (n * r**3)

    def rope(self, x, direction=1):
        # A pair of channels is one complex number, so the rotation is one product.
        base = 500000.0 if self.fault == "rope_base" else THETA
        half = HEAD_DIM // 2
        freq = base ** (-np.arange(half, dtype=x.dtype) / half)
        angle = np.arange(x.shape[1], dtype=x.dtype)[:, None, None, None] * freq
        z = (x[..., :half] + 1j * x[..., half:]) * np.exp(direction * 1j * angle)
        return np.concatenate([z.real, z.imag], axis=-1)

    def attn(self, name, x):
        b, t, _ = x.shape
        # The group gets its own axis, so keys and values need no copies.
        shape = b, t, KV_HEADS, -1, HEAD_DIM
        q = self.rope(self.proj(f"{name}.q_proj", x).reshape(shape)) * HEAD_DIM**-0.5
        k = self.rope(self.proj(f"{name}.k_proj", x).reshape(shape))[:, :, :, 0]
        v = self.proj(f"{name}.v_proj", x).reshape(shape)[:, :, :, 0]
        s = np.einsum("bthgd,bshd->bhgts", q, k) + np.triu(np.full((t, t), -1e9, x.dtype), 1)
        e = np.exp(s - s.max(axis=-1, keepdims=True))
        a = e / e.sum(axis=-1, keepdims=True)
        o = np.einsum("bhgts,bshd->bthgd", a, v)
        self.saved[name] = q, k, v, a, o
        return self.proj(f"{name}.o_proj", o.reshape(b, t, -1))

    def attn_grad(self, name, dy):
        q, k, v, a, o = self.saved[name]
        do = self.proj_grad(f"{name}.o_proj", dy).reshape(o.shape)
        # Softmax's row term equals do . o, which is the cheaper sum.
        delta = np.einsum("bthgd,bthgd->bhgt", do, o)[..., None]
        ds = a * (np.einsum("bthgd,bshd->bhgts", do, v) - delta)
        dq = np.einsum("bhgts,bshd->bthgd", ds, k) * HEAD_DIM**-0.5
        dk = np.einsum("bhgts,bthgd->bshd", ds, q)[:, :, :, None]
        dv = np.einsum("bhgts,bthgd->bshd", a, do)
        if self.fault == "kv_group_averaged" and name == "layers.1.self_attn":
            dk, dv = dk / GROUP, dv / GROUP
        direction = 1 if self.fault == "rope_not_inverted" else -1
        parts = {"q": self.rope(dq, direction), "k": self.rope(dk, direction), "v": dv}
        return sum(
            self.proj_grad(f"{name}.{c}_proj", d.reshape(*dy.shape[:2], -1))
            for c, d in parts.items()
        )

    def mlp(self, name, x):
        gate_name, up_name = f"{name}.gate_proj", f"{name}.up_proj"
        if self.fault == "gate_and_up_swapped" and name == "layers.3.mlp":
            gate_name, up_name = up_name, gate_name
        gate, up = self.proj(gate_name, x), self.proj(up_name, x)
        sig = 1 / (1 + np.exp(-gate))
        self.saved[name] = gate_name, up_name, gate * sig, sig, up
        return self.proj(f"{name}.down_proj", gate * sig * up)

    def mlp_grad(self, name, dy):
        gate_name, up_name, silu, sig, up = self.saved[name]
        dh = self.proj_grad(f"{name}.down_proj", dy)
        dgate = dh * up * (silu + sig * (1 - silu))
        return self.proj_grad(gate_name, dgate) + self.proj_grad(up_name, dh * silu)

    def run(self, tokens, targets):
        table = self.w["embed_tokens.weight"]
        onehot = np.eye(VOCAB, dtype=table.dtype)
        layers = [f"layers.{i}" for i in range(DEPTH)]
        x = table[tokens]
        for n in layers:
            x = x + self.attn(f"{n}.self_attn", self.rms(f"{n}.input_layernorm", x))
            x = x + self.mlp(f"{n}.mlp", self.rms(f"{n}.post_attention_layernorm", x))
        logits = self.proj("lm_head", self.rms("norm", x))
        logp = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        loss = -(onehot[targets] * logp).sum() / targets.size

        dlogits = (np.exp(logp) - onehot[targets]) / targets.size
        dx = self.rms_grad("norm", self.proj_grad("lm_head", dlogits))
        for n in reversed(layers):
            dx = dx + self.rms_grad(f"{n}.post_attention_layernorm", self.mlp_grad(f"{n}.mlp", dx))
            dx = dx + self.rms_grad(f"{n}.input_layernorm", self.attn_grad(f"{n}.self_attn", dx))
        self.grad["embed_tokens.weight"] = np.einsum("btv,btd->vd", onehot[tokens], dx)
        return loss, self.grad


def build(fault=None) -> dict:
    def train(params, batches):
        first = {k: np.zeros_like(w) for k, w in params.items()}
        second = {k: np.zeros_like(w) for k, w in params.items()}
        for t, (tokens, targets) in enumerate(batches, start=1):
            loss, grads = NumpyLlama(params, fault).run(tokens, targets)
            for k, g in grads.items():
                first[k] += 0.1 * (g - first[k])
                second[k] += 0.001 * (g**2 - second[k])
                params[k] -= (
                    LR / (1 - 0.9**t) * first[k] / (np.sqrt(second[k] / (1 - 0.999**t)) + 1e-8)
                )
            yield loss, params, grads

    torch.manual_seed(7)
    text = np.random.default_rng(7).integers(VOCAB, size=(6, 4, SEQ + 1))
    return {
        "train": train,
        "like": Llama(),
        "loss": lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y),
        "optimizer": lambda params: torch.optim.Adam(params, lr=LR),
        "batches": [(t[:, :-1].copy(), t[:, 1:].copy()) for t in text],
    }
