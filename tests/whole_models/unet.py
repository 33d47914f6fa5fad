"""A two-level 1-D U-Net with group norm and SiLU that denoises signals, trained by Adam."""

import numpy as np
import torch
from torch import nn

LENGTH, GROUPS, LR = 32, 2, 2e-3
STAGES = {"enc1": (1, 8), "enc2": (8, 16), "mid": (16, 16), "dec2": (32, 8), "dec1": (16, 8)}

FAULTS = {
    "skip_gradient_dropped": {
        "pass": "backward",
        "modules": [""],
        "what": "The inner skip connection's gradient never reaches the encoder.",
    },
    "upsample_takes_every_other": {
        "pass": "backward",
        "modules": ["up2", "up1"],
        "what": "Upsampling's backward keeps every other gradient instead of summing each pair.",
    },
    "kernel_not_flipped": {
        "pass": "backward",
        "modules": ["mid.conv2"],
        "what": "One convolution computes its input gradient without flipping the kernel.",
    },
    "group_norm_unbiased": {
        "pass": "forward",
        "modules": ["dec2.norm1"],
        "what": "One group norm uses the unbiased variance (subtle).",
    },
    "concat_order_swapped": {
        "pass": "forward",
        "modules": [""],
        "what": "The outer skip is concatenated before the upsampled features instead of after.",
    },
}


class DoubleConv(nn.Sequential):
    def __init__(self, cin, cout):
        super().__init__()
        for i, width in (1, cin), (2, cout):
            self.add_module(f"conv{i}", nn.Conv1d(width, cout, 3, padding=1))
            self.add_module(f"norm{i}", nn.GroupNorm(GROUPS, cout))
            self.add_module(f"act{i}", nn.SiLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc1 = DoubleConv(*STAGES["enc1"])
        self.down1 = nn.MaxPool1d(2)
        self.enc2 = DoubleConv(*STAGES["enc2"])
        self.down2 = nn.MaxPool1d(2)
        self.mid = DoubleConv(*STAGES["mid"])
        self.up2 = nn.Upsample(scale_factor=2, mode="nearest")
        self.dec2 = DoubleConv(*STAGES["dec2"])
        self.up1 = nn.Upsample(scale_factor=2, mode="nearest")
        self.dec1 = DoubleConv(*STAGES["dec1"])
        self.out = nn.Conv1d(8, 1, 1)

    def forward(self, x):
        skip1 = self.enc1(x)
        skip2 = self.enc2(self.down1(skip1))
        x = self.mid(self.down2(skip2))
        x = self.dec2(torch.cat([self.up2(x), skip2], dim=1))
        x = self.dec1(torch.cat([self.up1(x), skip1], dim=1))
        return self.out(x)


def windows(x, k):
    padded = np.pad(x, ((0, 0), (0, 0), (k // 2, k // 2)))
    return padded[:, :, np.arange(x.shape[2])[:, None] + np.arange(k)]


def conv(x, w, b):
    return np.einsum("nclk,ock->nol", windows(x, w.shape[2]), w) + b[:, None]


def conv_vjp(g, x, w, flip=True):
    k = w.shape[2]
    # The input gradient is itself a convolution, with the kernel reversed.
    gx = np.einsum("nolk,ock->ncl", windows(g, k), w[:, :, ::-1] if flip else w)
    return gx, np.einsum("nol,nclk->ock", g, windows(x, k)), g.sum(axis=(0, 2))


def standardise(x, ddof):
    grouped = x.reshape(len(x), GROUPS, -1)
    scale = np.sqrt(grouped.var(axis=2, ddof=ddof, keepdims=True) + 1e-5)
    return (grouped - grouped.mean(axis=2, keepdims=True)) / scale, scale


def group_norm(x, w, b, ddof):
    return standardise(x, ddof)[0].reshape(x.shape) * w[:, None] + b[:, None]


def group_norm_vjp(g, x, w, ddof):
    # Recomputing the statistics is cheap and keeps the forward free of caches.
    z, scale = standardise(x, ddof)
    gz = (g * w[:, None]).reshape(z.shape)
    along = (gz * z).sum(axis=2, keepdims=True) / (z.shape[2] - ddof)
    gx = (gz - gz.mean(axis=2, keepdims=True) - z * along) / scale
    return gx.reshape(x.shape), (g * z.reshape(x.shape)).sum(axis=(0, 2)), g.sum(axis=(0, 2))


def expit(x):
    return np.exp(-np.logaddexp(0, -x))


def silu_vjp(g, x):
    return g * expit(x) * (1 + x * expit(-x))


def pool(x):
    return np.maximum(x[:, :, 0::2], x[:, :, 1::2])


def pool_vjp(g, x):
    # A tie goes to the right-hand sample, so the gradient is counted once.
    right = x[:, :, 1::2] >= x[:, :, 0::2]
    return np.stack([g * ~right, g * right], axis=3).reshape(x.shape)


def value_and_grad(p, noisy, clean, fault):
    ins, outs, grads = {}, {}, {}

    def call(name, fn, x, *args):
        ins[name], outs[name] = x, fn(x, *args)
        return outs[name]

    def pull(name, vjp, g, *args):
        g, grads[f"{name}.weight"], grads[f"{name}.bias"] = vjp(
            g, ins[name], p[f"{name}.weight"], *args
        )
        return g

    def ddof(name):
        return int(fault == "group_norm_unbiased" and name == "dec2.norm1")

    def stage(name, x):
        for i in 1, 2:
            c, n = f"{name}.conv{i}", f"{name}.norm{i}"
            x = call(c, conv, x, p[f"{c}.weight"], p[f"{c}.bias"])
            x = call(n, group_norm, x, p[f"{n}.weight"], p[f"{n}.bias"], ddof(n))
            x = call(f"{name}.act{i}", lambda a: a * expit(a), x)
        outs[name] = x
        return x

    def stage_vjp(name, g):
        for i in 2, 1:
            c, n = f"{name}.conv{i}", f"{name}.norm{i}"
            g = pull(n, group_norm_vjp, silu_vjp(g, ins[f"{name}.act{i}"]), ddof(n))
            g = pull(c, conv_vjp, g, not (fault == "kernel_not_flipped" and c == "mid.conv2"))
        return g

    def up_vjp(g):
        even, odd = g[:, :, 0::2], g[:, :, 1::2]
        return even if fault == "upsample_takes_every_other" else even + odd

    order = -1 if fault == "concat_order_swapped" else 1
    skip1 = stage("enc1", noisy)
    skip2 = stage("enc2", call("down1", pool, skip1))
    x = stage("mid", call("down2", pool, skip2))
    x = stage("dec2", np.concatenate([call("up2", np.repeat, x, 2, 2), skip2], axis=1))
    x = stage("dec1", np.concatenate([call("up1", np.repeat, x, 2, 2), skip1][::order], axis=1))
    residual = call("out", conv, x, p["out.weight"], p["out.bias"]) - clean

    g = pull("out", conv_vjp, residual * (2 / residual.size))
    g, g_skip1 = np.split(stage_vjp("dec1", g), 2, axis=1)[::order]
    g, g_skip2 = np.split(stage_vjp("dec2", up_vjp(g)), 2, axis=1)
    g = pool_vjp(stage_vjp("mid", up_vjp(g)), skip2)
    if fault != "skip_gradient_dropped":
        g = g + g_skip2
    stage_vjp("enc1", pool_vjp(stage_vjp("enc2", g), skip1) + g_skip1)
    return np.square(residual).mean(), grads, outs


def build(fault=None) -> dict:
    def train(params, batches):
        # One flat vector makes Adam three lines.
        names = list(params)
        cuts = np.cumsum([params[k].size for k in names])[:-1]
        flat = np.concatenate([params[k].ravel() for k in names])
        m, v = np.zeros_like(flat), np.zeros_like(flat)
        for t, (noisy, clean) in enumerate(batches, 1):
            loss, grads, outs = value_and_grad(params, noisy, clean, fault)
            g = np.concatenate([grads[k].ravel() for k in names])
            m = 0.9 * m + (1 - 0.9) * g
            v = 0.999 * v + (1 - 0.999) * g**2
            flat = flat - LR * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
            params = {k: a.reshape(params[k].shape) for k, a in zip(names, np.split(flat, cuts))}
            yield loss, params, grads, outs

    torch.manual_seed(15)
    rng = np.random.default_rng(15)
    rate, phase = rng.uniform(0.2, 0.8, (6, 4, 1, 1)), rng.uniform(0, 6, (6, 4, 1, 1))
    signals = np.sin(rate * np.arange(LENGTH) + phase)
    return {
        "train": train,
        "like": UNet(),
        "loss": nn.MSELoss(),
        "optimizer": lambda params: torch.optim.Adam(params, lr=LR),
        "batches": [(s + 0.3 * rng.standard_normal(s.shape), s) for s in signals],
    }
