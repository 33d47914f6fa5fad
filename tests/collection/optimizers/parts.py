"""Update rules: what the samples share."""

from collections import defaultdict

import numpy as np

from ..parts import average
from ..registry import optimizer


def stepper(params, rule):
    """`rule(p, g, state, t)` gives one tensor's new value; its state starts as zeros."""
    params, t = list(params), 0
    states = [defaultdict(float) for _ in params]

    def step(grads):
        nonlocal params, t
        t += 1
        params = [rule(p, g, state, t) for p, g, state in zip(params, grads, states)]
        return params

    return step


def stored_moments(state, g, betas):
    state["m"] = betas[0] * state["m"] + (1 - betas[0]) * g
    state["v"] = betas[1] * state["v"] + (1 - betas[1]) * g * g
    return state["m"], state["v"]


def solver(rule, params, **config):
    """Each tensor has its own config, which also holds its state."""
    weights, configs = list(params), [dict(config) for _ in params]

    def step(grads, lr=None):
        for i, dw in enumerate(grads):
            if lr is not None:
                configs[i]["lr"] = lr
            weights[i] = rule(weights[i], dw, configs[i])
        return list(weights)

    return step


def sgd_call(rule, **pinned):
    def make(params, lr=0.01, momentum=0.9):
        return solver(rule, params, lr=lr, mu=momentum)

    return optimizer(make, like="SGD", **pinned)


def sgd_momentum(w, dw, c):
    c["v"] = c["mu"] * c.get("v", 0) + dw
    return w - c["lr"] * c["v"]


def nesterov_call(look_ahead_decayed):
    def rule(w, dw, c):
        decayed = dw + c["reg"] * w
        c["v"] = c["mu"] * c.get("v", 0) + decayed
        ahead = (decayed if look_ahead_decayed else dw) + c["mu"] * c["v"]
        return w - c["lr"] * (ahead if c["nesterov"] else c["v"])

    def make(params, lr=0.01, momentum=0.9, nesterov=False, weight_decay=0.0):
        return solver(rule, params, lr=lr, mu=momentum, nesterov=nesterov, reg=weight_decay)

    return optimizer(make, like="SGD", momentum=0.9)


def config_moments(dw, c):
    b1, b2 = c["betas"]
    c["t"] = c.get("t", 0) + 1
    c["m"] = b1 * c.get("m", 0) + (1 - b1) * dw
    c["v"] = b2 * c.get("v", 0) + (1 - b2) * dw * dw


def adam_update(w, c, t):
    b1, b2 = c["betas"]
    return w - c["lr"] * (c["m"] / (1 - b1**t)) / (np.sqrt(c["v"] / (1 - b2**t)) + c["eps"])


def adam(w, dw, c):
    config_moments(dw, c)
    return adam_update(w, c, c["t"])


def adam_call(rule, **pinned):
    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        return solver(rule, params, lr=lr, betas=betas, eps=eps)

    return optimizer(make, like="Adam", **pinned)


def adamw_call(rule, **pinned):
    def make(params, lr=1e-3, weight_decay=0.01):
        return solver(rule, params, lr=lr, reg=weight_decay, betas=(0.9, 0.999), eps=1e-8)

    return optimizer(make, like="AdamW", **pinned)


def zeros(params):
    return [np.zeros_like(p) for p in params]


def per_tensor(params, rule):
    """A step that calls `rule(p, g, state, t)` for each tensor's new value; t counts from 1."""
    current, states, t = list(params), [{} for _ in params], 0

    def step(grads):
        nonlocal current, t
        t += 1
        current = [rule(p, g, state, t) for p, g, state in zip(current, grads, states)]
        return current

    return step


def adadelta_direction(state, g, rho, eps):
    spread = np.sqrt(average(state, "square", g * g, rho) + eps)
    delta = np.sqrt(state.get("moved", 0) + eps) / spread * g
    average(state, "moved", delta * delta, rho)
    return delta


def rate_inside_velocity(params, lr, momentum):
    velocity = zeros(params)

    def step(grads, lr=lr):
        for p, g, v in zip(params, grads, velocity):
            v[...] = momentum * v - lr * g
            p += v

    return step
