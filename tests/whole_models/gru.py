"""A GRU that regresses from the last of 48 states, trained by RMSprop."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

STEPS, FEATURES, HIDDEN, TARGETS = 48, 3, 16, 2
LR, ALPHA, EPS = 2e-3, 0.99, 1e-8

FAULTS = {
    "truncated_history": {
        "pass": "backward",
        "modules": ["gru"],
        "what": "Backpropagation stops after the last 12 of the 48 steps (subtle).",
    },
    "candidate_bias_misses_reset": {
        "pass": "backward",
        "modules": ["gru"],
        "what": "The recurrent bias gets the input bias's gradient, without the reset gate.",
    },
    "head_bias_averaged_twice": {
        "pass": "backward",
        "modules": ["readout"],
        "what": "The readout's bias gradient takes the mean of rows that were already averaged.",
    },
    "update_gate_reversed": {
        "pass": "forward",
        "modules": ["gru"],
        "what": "The update gate weights the candidate instead of the old state.",
    },
    "reads_previous_state": {
        "pass": "forward",
        "modules": [""],
        "what": "The readout gets the state before the last, an off-by-one from the initial state.",
    },
}


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(FEATURES, HIDDEN, batch_first=True)
        self.readout = nn.Linear(HIDDEN, TARGETS)

    def forward(self, series: torch.Tensor) -> torch.Tensor:
        states, _ = self.gru(series)
        return self.readout(states[:, -1])


@dataclass
class Trace:
    states: np.ndarray
    reset: np.ndarray
    keep: np.ndarray
    candidate: np.ndarray
    recurrent: np.ndarray


def logistic(a: np.ndarray) -> np.ndarray:
    # The exponent is never positive, so it cannot overflow.
    e = np.exp(-np.abs(a))
    return np.where(a >= 0, 1, e) / (1 + e)


def scan(w: dict, x: np.ndarray, fault: str | None) -> Trace:
    steps, rows, _ = x.shape
    trace = Trace(
        np.zeros((steps + 1, rows, HIDDEN), x.dtype), *np.empty((4, steps, rows, HIDDEN), x.dtype)
    )
    # The input's share does not depend on the state, so it is done for all steps at once.
    xr, xz, xn = np.split(x @ w["gru.weight_ih_l0"].T + w["gru.bias_ih_l0"], 3, axis=2)
    for t in range(steps):
        h = trace.states[t]
        hr, hz, hn = np.split(h @ w["gru.weight_hh_l0"].T + w["gru.bias_hh_l0"], 3, axis=1)
        r, z = logistic(xr[t] + hr), logistic(xz[t] + hz)
        keep = 1 - z if fault == "update_gate_reversed" else z
        n = np.tanh(xn[t] + r * hn)
        trace.states[t + 1] = n + keep * (h - n)
        trace.reset[t], trace.keep[t], trace.candidate[t], trace.recurrent[t] = r, keep, n, hn
    return trace


def unscan(w: dict, x: np.ndarray, trace: Trace, dh: np.ndarray, last: int, fault: str | None):
    d_in, d_rec = np.zeros((2, *x.shape[:2], 3 * HIDDEN), x.dtype)
    first = last - 12 if fault == "truncated_history" else 0
    sign = -1 if fault == "update_gate_reversed" else 1
    for t in range(last - 1, first - 1, -1):
        r, keep, n = trace.reset[t], trace.keep[t], trace.candidate[t]
        dn = dh * (1 - keep) * (1 - n) * (1 + n)
        dz = sign * dh * (trace.states[t] - n) * (keep - keep**2)
        dr = dn * trace.recurrent[t] * (r - r**2)
        d_in[t] = np.concatenate((dr, dz, dn), axis=1)
        d_rec[t] = np.concatenate((dr, dz, dn * r), axis=1)
        dh = dh * keep + d_rec[t] @ w["gru.weight_hh_l0"]
    d_bias = d_in if fault == "candidate_bias_misses_reset" else d_rec
    return {
        "gru.weight_ih_l0": np.einsum("tbg,tbf->gf", d_in, x),
        "gru.weight_hh_l0": np.einsum("tbg,tbh->gh", d_rec, trace.states[:-1]),
        "gru.bias_ih_l0": d_in.sum(axis=(0, 1)),
        "gru.bias_hh_l0": d_bias.sum(axis=(0, 1)),
    }


def make_batch(rng: np.random.Generator, rows: int = 8) -> tuple[np.ndarray, np.ndarray]:
    speed = rng.uniform(0.1, 0.5, (rows, 1, FEATURES))
    phase = rng.uniform(0, 2 * np.pi, (rows, 1, FEATURES))
    wave = np.sin(speed * np.arange(STEPS + 1)[:, None] + phase)
    noise = 0.1 * rng.standard_normal((rows, STEPS, FEATURES))
    return wave[:, :-1] + noise, wave[:, -1, :TARGETS].copy()


def build(fault=None) -> dict:
    def train(params, batches):
        w = params
        power = dict.fromkeys(w, 0.0)
        for series, target in batches:
            x = series.swapaxes(0, 1)
            trace = scan(w, x, fault)
            last = len(x) - 1 if fault == "reads_previous_state" else len(x)
            error = trace.states[last] @ w["readout.weight"].T + w["readout.bias"] - target
            dy = 2 * error / error.size
            grads = unscan(w, x, trace, dy @ w["readout.weight"], last, fault)
            grads["readout.weight"] = dy.T @ trace.states[last]
            grads["readout.bias"] = dy.mean(0) if fault == "head_bias_averaged_twice" else dy.sum(0)
            power = {k: ALPHA * power[k] + (1 - ALPHA) * grads[k] ** 2 for k in w}
            w = {k: w[k] - LR * grads[k] / (np.sqrt(power[k]) + EPS) for k in w}
            yield np.mean(error**2), w, grads

    torch.manual_seed(14)
    rng = np.random.default_rng(14)
    return {
        "train": train,
        "like": Forecaster(),
        "loss": nn.functional.mse_loss,
        "optimizer": lambda params: torch.optim.RMSprop(params, lr=LR, alpha=ALPHA, eps=EPS),
        "batches": [make_batch(rng) for _ in range(6)],
    }
