"""A two-block batch-norm CNN on mostly empty 14x14 stroke images, trained by momentum SGD."""

from collections import OrderedDict

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

LR, MOMENTUM = 0.01, 0.9

FAULTS = {
    "ties_all_get_gradient": {
        "pass": "backward",
        "modules": ["pool1", "pool2"],
        "what": "Every tied maximum of a pooling window gets the whole gradient.",
    },
    "col2im_overwrites": {
        "pass": "backward",
        "modules": ["conv2"],
        "what": "The second convolution scatters overlapping patches with = instead of +=.",
    },
    "bn_backward_no_mean_term": {
        "pass": "backward",
        "modules": ["bn1"],
        "what": "The first batch norm's backward leaves out the path through the batch mean.",
    },
    "bn_unbiased_variance": {
        "pass": "forward",
        "modules": ["bn2"],
        "what": "The second batch norm normalises with the unbiased variance (subtle).",
    },
    "kernel_flipped": {
        "pass": "forward",
        "modules": ["conv1", "conv2"],
        "what": "The layers flip their kernels, a true convolution instead of a correlation.",
    },
}


class Layer:
    def __init__(self, name, params, fault):
        self.name, self.params = name, params
        self.fault = fault if fault and name in FAULTS[fault]["modules"] else None
        self.grads = {}

    def get(self, key):
        return self.params[f"{self.name}.{key}"]


class Conv(Layer):
    def forward(self, x):
        n, _, h, w = self.shape = x.shape
        self.order = -1 if self.fault == "kernel_flipped" else 1
        kernel = self.get("weight")[:, :, :: self.order, :: self.order]
        self.matrix = kernel.reshape(len(kernel), -1)
        windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
        self.cols = windows.transpose(0, 2, 3, 1, 4, 5).reshape(n * h * w, -1)
        out = self.cols @ self.matrix.T + self.get("bias")
        return out.reshape(n, h, w, -1).transpose(0, 3, 1, 2)

    def backward(self, grad):
        n, c, h, w = self.shape
        grad = grad.transpose(0, 2, 3, 1).reshape(n * h * w, -1)
        dkernel = (grad.T @ self.cols).reshape(-1, c, 3, 3)
        self.grads = {"weight": dkernel[:, :, :: self.order, :: self.order], "bias": grad.sum(0)}
        dcols = (grad @ self.matrix).reshape(n, h, w, c, 3, 3).transpose(4, 5, 0, 3, 1, 2)
        dx = np.zeros((n, c, h + 2, w + 2), grad.dtype)
        for i, j in np.ndindex(3, 3):
            if self.fault == "col2im_overwrites":
                dx[:, :, i : i + h, j : j + w] = dcols[i, j]
            else:
                dx[:, :, i : i + h, j : j + w] += dcols[i, j]
        return dx[:, :, 1:-1, 1:-1]


class BatchNorm(Layer):
    def forward(self, x):
        # With channels last, the per-channel vectors broadcast as they are.
        x = np.moveaxis(x, 1, -1)
        rows = x.reshape(-1, x.shape[-1])
        mean = rows.mean(0)
        self.std = np.sqrt(rows.var(0, ddof=int(self.fault == "bn_unbiased_variance")) + 1e-5)
        self.xhat = (x - mean) / self.std
        for key, value in ("running_mean", mean), ("running_var", rows.var(0, ddof=1)):
            self.params[f"{self.name}.{key}"] = 0.9 * self.get(key) + 0.1 * value
        self.params[f"{self.name}.num_batches_tracked"] += 1
        return np.moveaxis(self.xhat * self.get("weight") + self.get("bias"), -1, 1)

    def backward(self, grad):
        grad = np.moveaxis(grad, 1, -1)
        m = grad.size // grad.shape[-1]
        dgamma, dbeta = (grad * self.xhat).sum((0, 1, 2)), grad.sum((0, 1, 2))
        self.grads = {"weight": dgamma, "bias": dbeta}
        inner = m * grad - self.xhat * dgamma
        if self.fault != "bn_backward_no_mean_term":
            inner -= dbeta
        return np.moveaxis(self.get("weight") / (m * self.std) * inner, -1, 1)


class ReLU(Layer):
    def forward(self, x):
        self.mask = x > 0
        return x * self.mask

    def backward(self, grad):
        return grad * self.mask


class MaxPool(Layer):
    def forward(self, x):
        n, c, h, w = self.shape = x.shape
        # An odd last row and column belong to no window.
        tiles = x[:, :, : h // 2 * 2, : w // 2 * 2].reshape(n, c, h // 2, 2, w // 2, 2)
        top = tiles.max((3, 5), keepdims=True)
        self.winners = (tiles == top).astype(x.dtype)
        return top[:, :, :, 0, :, 0]

    def backward(self, grad):
        n, c, h, w = grad.shape
        share = self.winners
        if self.fault != "ties_all_get_gradient":
            # The flat background ties whole windows, so the winners split the gradient.
            share = share / share.sum((3, 5), keepdims=True)
        dx = np.zeros(self.shape, grad.dtype)
        spread = share * grad[:, :, :, None, :, None]
        dx[:, :, : 2 * h, : 2 * w] = spread.reshape(n, c, 2 * h, 2 * w)
        return dx


class Flatten(Layer):
    def forward(self, x):
        self.shape = x.shape
        return x.reshape(len(x), -1)

    def backward(self, grad):
        return grad.reshape(self.shape)


class Dense(Layer):
    def forward(self, x):
        self.x = x
        return x @ self.get("weight").T + self.get("bias")

    def backward(self, grad):
        self.grads = {"weight": grad.T @ self.x, "bias": grad.sum(0)}
        return grad @ self.get("weight")


def draw(rng, label):
    image = np.zeros((1, 14, 14))
    dr, dc = [(0, 1), (1, 0), (1, 1), (1, -1)][label]
    for _ in range(2):
        r, c = rng.integers(3, 11, 2)
        along = np.arange(-2, 3)
        image[0, r + dr * along, c + dc * along] = rng.uniform(0.5, 1.0, 5)
    return image


def build(fault=None) -> dict:
    def train(params, batches):
        params = {key: value.copy() for key, value in params.items()}
        kinds = {"conv": Conv, "bn": BatchNorm, "relu": ReLU, "pool": MaxPool}
        net = [kind(f"{stem}{i}", params, fault) for i in (1, 2) for stem, kind in kinds.items()]
        net += [Flatten("flatten", params, fault), Dense("fc", params, fault)]
        velocity = {}
        for x, y in batches:
            outputs = {}
            for layer in net:
                x = outputs[layer.name] = layer.forward(x)
            probs = np.exp(x - x.max(1, keepdims=True))
            probs /= probs.sum(1, keepdims=True)
            loss = -np.log(probs[np.arange(len(y)), y]).mean()
            grad = (probs - np.eye(4, dtype=x.dtype)[y]) / len(y)
            grads = {}
            for layer in net[::-1]:
                grad = layer.backward(grad)
                grads.update({f"{layer.name}.{key}": g for key, g in layer.grads.items()})
            for key, g in grads.items():
                velocity[key] = MOMENTUM * velocity.get(key, 0) + g
                params[key] -= LR * velocity[key]
            yield loss, params, grads, outputs

    torch.manual_seed(3)
    layers = OrderedDict()
    for i, (cin, cout) in enumerate([(1, 8), (8, 12)], 1):
        layers[f"conv{i}"] = nn.Conv2d(cin, cout, 3, padding=1)
        layers[f"bn{i}"] = nn.BatchNorm2d(cout)
        layers[f"relu{i}"] = nn.ReLU()
        layers[f"pool{i}"] = nn.MaxPool2d(2)
    layers["flatten"] = nn.Flatten()
    layers["fc"] = nn.Linear(12 * 3 * 3, 4)
    rng = np.random.default_rng(3)
    labels = rng.integers(0, 4, (6, 6))
    return {
        "train": train,
        "like": nn.Sequential(layers),
        "loss": nn.CrossEntropyLoss(),
        "optimizer": lambda params: torch.optim.SGD(params, lr=LR, momentum=MOMENTUM),
        "batches": [(np.stack([draw(rng, k) for k in y]), y) for y in labels],
    }
