"""A small batch-norm ResNet of three blocks, trained by SGD with momentum and weight decay."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

STAGES = [(8, 8, 1), (8, 16, 2), (16, 16, 1)]
CLASSES = 5
LR, MU, WD = 0.05, 0.9, 5e-4

NORMS = ["stem.1", "blocks.1.shortcut.1"] + [f"blocks.{i}.bn{j}" for i in range(3) for j in (1, 2)]
FAULTS = {
    "shortcut_skips_relu_mask": {
        "pass": "backward",
        "modules": ["blocks.2"],
        "what": "The last block gives its shortcut the gradient from before the ReLU's mask.",
    },
    "bn_backward_as_in_eval": {
        "pass": "backward",
        "modules": NORMS,
        "what": "Batch norm's backward treats the batch statistics as constants.",
    },
    "bn_backward_unbiased_std": {
        "pass": "backward",
        "modules": ["blocks.1.bn2"],
        "what": "One batch norm's backward divides by the unbiased standard deviation (subtle).",
    },
    "same_padding_off_centre": {
        "pass": "forward",
        "modules": ["blocks.1.conv1"],
        "what": "The strided 3x3 convolution pads only the bottom and right, as SAME padding does.",
    },
    "relu_before_addition": {
        "pass": "forward",
        "modules": ["blocks.0"],
        "what": "The first block applies its last ReLU before adding the shortcut.",
    },
}


class BasicBlock(nn.Module):
    def __init__(self, cin, cout, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(cin, cout, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(cout)
        self.conv2 = nn.Conv2d(cout, cout, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(cout)
        self.shortcut = nn.Identity()
        if stride != 1:
            self.shortcut = nn.Sequential(
                nn.Conv2d(cin, cout, 1, stride, bias=False), nn.BatchNorm2d(cout)
            )

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        out += self.shortcut(x)
        return F.relu(out)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        )
        self.blocks = nn.Sequential(*(BasicBlock(*stage) for stage in STAGES))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(16, CLASSES)

    def forward(self, x):
        return self.fc(self.avgpool(self.blocks(self.stem(x))).flatten(1))


# Activations are NHWC here, so each kernel offset is a plain matrix product.
def taps(k, stride, size):
    for i, j in itertools.product(range(k), repeat=2):
        yield i, j, np.s_[:, i : i + size : stride, j : j + size : stride]


def conv_fw(S, name, x, stride, bug):
    W = S[name + ".weight"]
    k, size = W.shape[-1], x.shape[1]
    lo = hi = k // 2
    if bug == "same_padding_off_centre" and name == "blocks.1.conv1":
        lo = 0
    xp = np.pad(x, ((0, 0), (lo, hi), (lo, hi), (0, 0)))
    y = sum(xp[at] @ W[:, :, i, j].T for i, j, at in taps(k, stride, size))
    return y, (name, xp, stride, size, lo)


def conv_bw(S, G, memo, dy):
    name, xp, stride, size, lo = memo
    W = S[name + ".weight"]
    dW, dxp = np.empty_like(W), np.zeros_like(xp)
    for i, j, at in taps(W.shape[-1], stride, size):
        dW[:, :, i, j] = np.tensordot(dy, xp[at], ((0, 1, 2), (0, 1, 2)))
        dxp[at] += dy @ W[:, :, i, j]
    G[name + ".weight"] = dW
    return dxp[:, lo : lo + size, lo : lo + size]


def avg(a):
    return a.mean(axis=(0, 1, 2))


def bn_fw(S, name, x):
    n = x[..., 0].size
    mu = avg(x)
    var = avg(x * x) - mu * mu
    S[name + ".running_mean"] = S[name + ".running_mean"] * 0.9 + mu * 0.1
    S[name + ".running_var"] = S[name + ".running_var"] * 0.9 + var * (0.1 * n / (n - 1))
    S[name + ".num_batches_tracked"] = S[name + ".num_batches_tracked"] + 1
    # Folding the statistics into one scale and shift saves a pass over x.
    a = S[name + ".weight"] * (var + 1e-5) ** -0.5
    return x * a + (S[name + ".bias"] - mu * a), (name, x, mu, var, n)


def bn_bw(S, G, memo, dy, bug):
    name, x, mu, var, n = memo
    inv = (var + 1e-5) ** -0.5
    cov = avg(dy * (x - mu))
    G[name + ".weight"], G[name + ".bias"] = n * cov * inv, n * avg(dy)
    if bug == "bn_backward_as_in_eval":
        return dy * S[name + ".weight"] * inv
    dx = dy - avg(dy) - (x - mu) * cov * inv * inv
    if bug == "bn_backward_unbiased_std" and name == "blocks.1.bn2":
        inv = (var * n / (n - 1) + 1e-5) ** -0.5
    return dx * S[name + ".weight"] * inv


def unit_fw(S, conv, bn, x, stride, bug):
    y, conv_memo = conv_fw(S, conv, x, stride, bug)
    y, bn_memo = bn_fw(S, bn, y)
    return y, (conv_memo, bn_memo)


def unit_bw(S, G, memo, dy, bug):
    return conv_bw(S, G, memo[0], bn_bw(S, G, memo[1], dy, bug))


def block_fw(S, b, x, stride, bug):
    h, first = unit_fw(S, b + ".conv1", b + ".bn1", x, stride, bug)
    y, second = unit_fw(S, b + ".conv2", b + ".bn2", h.clip(min=0), 1, bug)
    side = None
    if stride != 1:
        x, side = unit_fw(S, b + ".shortcut.0", b + ".shortcut.1", x, stride, bug)
    early = bug == "relu_before_addition" and b == "blocks.0"
    z = y if early else y + x
    out = z.clip(min=0) + x if early else z.clip(min=0)
    return out, (b, first, second, side, h, z, early)


def block_bw(S, G, memo, dy, bug):
    b, first, second, side, h, z, early = memo
    dz = np.where(z < 0, 0, dy)
    dh = np.where(h < 0, 0, unit_bw(S, G, second, dz, bug))
    dskip = dy if early or (bug == "shortcut_skips_relu_mask" and b == "blocks.2") else dz
    if side is not None:
        dskip = unit_bw(S, G, side, dskip, bug)
    return unit_bw(S, G, first, dh, bug) + dskip


def step(S, images, labels, bug):
    z, stem = unit_fw(S, "stem.0", "stem.1", images.transpose(0, 2, 3, 1), 1, bug)
    x, memos = z.clip(min=0), []
    for i, (_, _, stride) in enumerate(STAGES):
        x, memo = block_fw(S, f"blocks.{i}", x, stride, bug)
        memos.append(memo)
    feat = x.mean(axis=(1, 2))
    logits = feat @ S["fc.weight"].T + S["fc.bias"]
    top = logits.max(axis=1)
    lse = top + np.log(np.exp(logits - top[:, None]).sum(axis=1))
    hit = labels[:, None] == np.arange(CLASSES)
    loss = (lse - logits[hit]).mean()

    d = (np.exp(logits - lse[:, None]) - hit) / len(labels)
    G = {"fc.weight": d.T @ feat, "fc.bias": d.sum(axis=0)}
    dx = np.broadcast_to((d @ S["fc.weight"])[:, None, None] / (x.shape[1] * x.shape[2]), x.shape)
    for memo in reversed(memos):
        dx = block_bw(S, G, memo, dx, bug)
    unit_bw(S, G, stem, np.where(z < 0, 0, dx), bug)
    return loss, G


def build(fault=None) -> dict:
    def train(params, batches):
        S, buf = dict(params), {}
        for images, labels in batches:
            loss, G = step(S, images, labels, fault)
            for k in G:
                d = G[k] + WD * S[k]
                buf[k] = MU * buf[k] + d if k in buf else d
                S[k] = S[k] - LR * buf[k]
            yield loss, dict(S), G

    torch.manual_seed(18)
    rng = np.random.default_rng(18)
    return {
        "train": train,
        "like": ResNet(),
        "loss": F.cross_entropy,
        "optimizer": lambda params: torch.optim.SGD(params, LR, momentum=MU, weight_decay=WD),
        "batches": [(rng.random((6, 3, 8, 8)), rng.integers(CLASSES, size=6)) for _ in range(6)],
    }
