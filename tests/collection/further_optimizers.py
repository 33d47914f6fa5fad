"""Update rules in rearranged forms, less common torch.optim classes, and slips in both."""

import math
from collections import defaultdict

import numpy as np
import torch

from .registry import correct, faulty, optimizer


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


def moments(state, g, betas):
    state["m"] = betas[0] * state["m"] + (1 - betas[0]) * g
    state["v"] = betas[1] * state["v"] + (1 - betas[1]) * g * g
    return state["m"], state["v"]


@correct
def adam_with_running_products():
    """The powers of beta are running products, folded into the rate and into eps."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        def rule(p, g, state, t):
            m, v = moments(state, g, betas)
            first, second = state["powers"] = np.multiply(state.get("powers", 1.0), betas)
            root = math.sqrt(1 - second)
            return p - float(lr * root / (1 - first)) * m / (np.sqrt(v) + eps * root)

        return stepper(params, rule)

    return optimizer(make, like="Adam")


@correct
def adam_stores_corrected_moments():
    """The float32 moments are kept unbiased by a mixing rate that shrinks."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        def rule(p, g, state, t):
            for name, value, beta in zip("mv", (g, g * g), betas):
                rate = (1 - beta) / (1 - beta**t)
                state[name] = (1 - rate) * state[name] + rate * value
            return p - lr * state["m"] / (np.sqrt(state["v"]) + eps)

        return stepper(params, rule)

    return optimizer(make, like="Adam", dtype="float32")


@correct
def adamw_on_one_flat_vector():
    """All tensors share one vector, and the decay is a term of the step."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        state, cuts = defaultdict(float), np.cumsum([p.size for p in params])[:-1]

        def step(grads, lr=lr):
            state["t"] += 1
            m, v = moments(state, np.concatenate([g.ravel() for g in grads]), betas)
            m, v = m / (1 - betas[0] ** state["t"]), v / (1 - betas[1] ** state["t"])
            for p, piece in zip(params, np.split(m / (v**0.5 + eps), cuts)):
                p -= lr * (piece.reshape(p.shape) + weight_decay * p)

        return step

    return optimizer(make, like="AdamW")


@correct
def rmsprop_keeps_the_root():
    """The state is the root mean square itself, updated by hypot."""

    def make(params, lr=0.01, alpha=0.99, eps=1e-8, momentum=0.0):
        def rule(p, g, state, t):
            state["rms"] = np.hypot(math.sqrt(alpha) * state["rms"], math.sqrt(1 - alpha) * g)
            state["velocity"] = momentum * state["velocity"] + g / (state["rms"] + eps)
            return p - lr * state["velocity"]

        return stepper(params, rule)

    return optimizer(make, like="RMSprop")


@correct
def nesterov_from_the_whole_history():
    """No velocity: every step is a weighted sum of all the gradients so far."""

    def make(params, lr, momentum, nesterov):
        def rule(p, g, state, t):
            state[t] = g.copy()
            velocity = sum(momentum ** (t - k) * past for k, past in state.items())
            return p - lr * g - lr * momentum * velocity

        return stepper(params, rule)

    return optimizer(make, like="SGD", lr=0.05, momentum=0.8, nesterov=True)


@correct
def nadam_with_a_float64_product():
    """The product of the momentum schedule is a Python float, where torch keeps a float32."""

    def make(params, lr=2e-3, betas=(0.9, 0.999), eps=1e-8):
        def rule(p, g, state, t):
            m, v = moments(state, g, betas)
            now, then = (betas[0] * (1 - 0.96 ** (0.004 * k) / 2) for k in (t, t + 1))
            product = state["product"] = state.get("product", 1.0) * now
            ahead = then * m / (1 - product * then) + (1 - now) * g / (1 - product)
            return p - lr * ahead / (np.sqrt(v / (1 - betas[1] ** t)) + eps)

        return stepper(params, rule)

    return optimizer(make, like=torch.optim.NAdam, lr=0.01)


@correct
def adamax_one_number_at_a_time():
    """Python floats in a dictionary keyed by tensor and position."""

    def make(params, lr=2e-3, betas=(0.9, 0.999), eps=1e-8):
        def rule(p, g, state, t):
            new = p.copy()
            for at in np.ndindex(p.shape):
                m, u = state.get(at, (0.0, 0.0))
                m = betas[0] * m + (1 - betas[0]) * float(g[at])
                u = max(betas[1] * u, abs(float(g[at])) + eps)
                state[at] = m, u
                new[at] -= lr * m / u / (1 - betas[0] ** t)
            return new

        return stepper(params, rule)

    return optimizer(make, like="Adamax", lr=0.01)


@correct
def radam_under_one_root():
    """The rectifier and the second correction share a square root."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        limit = 2 / (1 - betas[1]) - 1

        def rule(p, g, state, t):
            m, v = moments(state, g, betas)
            power = betas[1] ** t
            length, move = limit - 2 * t * power / (1 - power), lr / (1 - betas[0] ** t) * m
            if length <= 5:
                return p - move
            ratio = (length - 4) / (limit - 4) * (length - 2) / (limit - 2) * limit / length
            return p - move * math.sqrt(ratio * (1 - power)) / (np.sqrt(v) + eps)

        return stepper(params, rule)

    return optimizer(make, like=torch.optim.RAdam, lr=0.01)


@faulty("step-count", "other")
def adam_correction_never_advances():
    """The corrections divide by 1 - beta, with the power left off."""

    def make(params, lr, betas=(0.9, 0.999)):
        def rule(p, g, state, t):
            m, v = moments(state, g, betas)
            return p - lr * m / (1 - betas[0]) / (np.sqrt(v / (1 - betas[1])) + 1e-8)

        return stepper(params, rule)

    return optimizer(make, like="Adam", lr=0.01)


@faulty("mutation", "leftover-state", "momentum", "step-count", "other")
def adam_corrects_its_state_in_place():
    """The corrected moments are written back, so the corrections compound."""

    def make(params, lr, betas=(0.9, 0.999)):
        def rule(p, g, state, t):
            m, v = moments(state, g, betas)
            m /= 1 - betas[0] ** t
            v /= 1 - betas[1] ** t
            return p - lr * m / (np.sqrt(v) + 1e-8)

        return stepper(params, rule)

    return optimizer(make, like="Adam", lr=0.01)


@faulty("decay", "misused-option", "factor")
def adamw_decay_without_the_rate():
    """The weights shrink by weight_decay, not by lr times weight_decay."""

    def make(params, lr, weight_decay):
        def rule(p, g, state, t):
            m, v = moments(state, g, (0.9, 0.999))
            move = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
            return p * (1 - weight_decay) - lr * move

        return stepper(params, rule)

    return optimizer(make, like="AdamW", lr=0.01, weight_decay=0.02)


@faulty("momentum", "missing-term", "step-count")
def momentum_remembers_one_gradient():
    """The last gradient is stored in place of the velocity."""

    def make(params, lr, momentum):
        def rule(p, g, state, t):
            velocity, state["last"] = g + momentum * state["last"], g.copy()
            return p - lr * velocity

        return stepper(params, rule)

    return optimizer(make, like="SGD", lr=0.1, momentum=0.9)


@faulty("misused-option", "swapped", "momentum", "decay")
def rmsprop_mixes_the_wrong_way():
    """alpha weighs the new square and 1 - alpha the history."""

    def make(params, lr, alpha=0.99):
        def rule(p, g, state, t):
            state["v"] = (1 - alpha) * state["v"] + alpha * g * g
            return p - lr * g / (np.sqrt(state["v"]) + 1e-8)

        return stepper(params, rule)

    return optimizer(make, like="RMSprop", lr=0.01)


@faulty("wrong-axis", "shape", "other")
def adagrad_sums_over_the_tensor():
    """One accumulator per tensor collects the squares of all its entries."""

    def make(params, lr):
        def rule(p, g, state, t):
            state["sum"] += np.sum(g * g)
            return p - lr * g / (np.sqrt(state["sum"]) + 1e-10)

        return stepper(params, rule)

    return optimizer(make, like="Adagrad", lr=0.1)


@faulty("ignored-option")
def sgd_keeps_its_first_rate():
    """step accepts a scheduled rate and uses the one it was made with."""

    def make(params, lr=0.1):
        step = stepper(params, lambda p, g, state, t: p - lr * g)
        return lambda grads, lr=lr: step(grads)

    return optimizer(make, like="SGD")
