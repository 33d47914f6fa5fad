"""A twelve-layer MLP with a frozen first layer, trained by SGD on accumulated half batches."""

import math

import numpy as np
import torch
from torch import nn

SIZES = [10] + [24] * 11 + [4]
ACTS = (["relu", "tanh", "leaky", "gelu"] * 3)[:11]
SLOPE = 0.01
ETA = 0.02

# In the Sequential, linear layer k is entry 2k and its activation is entry 2k + 1.
FAULTS = {
    "tanh_applied_twice": {
        "pass": "backward",
        "modules": ["3", "11", "19"],
        "what": "The derivative of tanh is evaluated at the output instead of the input.",
    },
    "leaky_slope_dropped": {
        "pass": "backward",
        "modules": ["13"],
        "what": "One leaky ReLU uses the plain ReLU's derivative (subtle).",
    },
    "square_weight_transposed": {
        "pass": "backward",
        "modules": ["10"],
        "what": "One square layer passes the gradient back through its transposed weight.",
    },
    "gelu_by_sigmoid": {
        "pass": "forward",
        "modules": ["7", "15"],
        "what": "GELU is approximated by x * sigmoid(1.702 x) (subtle).",
    },
    "bias_left_out": {
        "pass": "forward",
        "modules": ["16"],
        "what": "One linear layer does not add its bias.",
    },
}


def normal_cdf(z):
    # NumPy has no erf of its own.
    return 0.5 * (1 + np.vectorize(math.erf, otypes=[z.dtype])(z / math.sqrt(2)))


def activate(kind, z, fault):
    if kind == "relu":
        return np.maximum(0, z)
    if kind == "tanh":
        return np.tanh(z)
    if kind == "leaky":
        return np.maximum(SLOPE * z, z)
    if fault == "gelu_by_sigmoid":
        return z / (1 + np.exp(-1.702 * z))
    return z * normal_cdf(z)


def prime(kind, z, fault):
    if kind == "relu" or fault == "leaky_slope_dropped":
        return (z > 0).astype(z.dtype)
    if kind == "tanh":
        return 1 / np.cosh(np.tanh(z) if fault == "tanh_applied_twice" else z) ** 2
    if kind == "leaky":
        return np.where(z >= 0, np.ones_like(z), SLOPE)
    if fault == "gelu_by_sigmoid":
        s = 1 / (1 + np.exp(-1.702 * z))
        return s + 1.702 * z * s * (1 - s)
    return normal_cdf(z) + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def backprop(params, x, y, nabla, share, fault):
    def at(entry):
        return fault if fault and str(entry) in FAULTS[fault]["modules"] else None

    values = [x]
    for k in range(len(SIZES) - 1):
        z = values[-1] @ params[f"{2 * k}.weight"].T
        if at(2 * k) != "bias_left_out":
            z = z + params[f"{2 * k}.bias"]
        values.append(z)
        if k < len(ACTS):
            values.append(activate(ACTS[k], z, at(2 * k + 1)))

    shifted = values[-1] - values[-1].max(axis=1)[:, None]
    total = np.exp(shifted).sum(axis=1)
    cost = np.mean(np.log(total) - shifted[np.arange(len(y)), y])
    delta = np.exp(shifted) / total[:, None]
    delta[np.arange(len(y)), y] -= 1
    delta *= share / len(y)
    # Layer 0 is frozen, so the loop ends above it.
    for k in range(len(SIZES) - 2, 0, -1):
        nabla[f"{2 * k}.weight"] += delta.T @ values[2 * k]
        nabla[f"{2 * k}.bias"] += delta.sum(axis=0)
        w = params[f"{2 * k}.weight"]
        delta = delta @ (w.T if at(2 * k) == "square_weight_transposed" else w)
        delta = delta * prime(ACTS[k - 1], values[2 * k - 1], at(2 * k - 1))
    return share * cost, values[1:]


def network():
    kinds = {"relu": nn.ReLU, "tanh": nn.Tanh, "leaky": nn.LeakyReLU, "gelu": nn.GELU}
    net = nn.Sequential()
    for k in range(len(SIZES) - 1):
        net.append(nn.Linear(SIZES[k], SIZES[k + 1]))
        # The default initialisation lets the signal fade over twelve layers.
        nn.init.kaiming_normal_(net[-1].weight)
        if k < len(ACTS):
            net.append(kinds[ACTS[k]]())
    net[0].requires_grad_(False)
    return net


def build(fault=None) -> dict:
    def train(params, batches):
        for x, y in batches:
            nabla = {k: np.zeros_like(v) for k, v in params.items() if not k.startswith("0.")}
            loss, halves = 0, []
            for x_half, y_half in zip(np.split(x, 2), np.split(y, 2)):
                cost, values = backprop(params, x_half, y_half, nabla, 0.5, fault)
                loss += cost
                halves.append(values)
            for k in nabla:
                params[k] = params[k] - ETA * nabla[k]
            outputs = {str(i): np.concatenate(pair) for i, pair in enumerate(zip(*halves))}
            yield loss, params, nabla, outputs

    torch.manual_seed(12)
    xs = np.random.default_rng(12).normal(size=(6, 8, SIZES[0]))
    return {
        "train": train,
        "like": network(),
        "loss": nn.functional.cross_entropy,
        "optimizer": lambda params: torch.optim.SGD([p for p in params if p.requires_grad], ETA),
        "batches": [(x, x[:, :4].argmax(axis=1).astype(np.int64)) for x in xs],
    }
