"""Update rules: sound samples that depart from torch's defaults."""

import math

import numpy as np

from ..parts import adam_direction, average, moments
from ..registry import convention, optimizer
from .parts import (
    adadelta_direction,
    adam_call,
    config_moments,
    per_tensor,
    rate_inside_velocity,
    sgd_call,
    sgd_momentum,
    solver,
    stepper,
    stored_moments,
)


@convention
def adam_with_an_early_and_larger_eps():
    """eps is 1e-7 and is added before the bias correction."""

    def make(params, lr, betas=(0.9, 0.999)):
        def rule(p, g, state, t):
            m, v = stored_moments(state, g, betas)
            rate = lr * math.sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t)
            return p - rate * m / (np.sqrt(v) + 1e-7)

        return stepper(params, rule)

    return optimizer(make, like="Adam", lr=0.01)


@convention
def rmsprop_faster_decay_and_eps_in_the_root():
    """The decay is fixed at 0.9 and eps is inside the root."""

    def make(params, lr, eps=1e-8):
        def rule(p, g, state, t):
            state["v"] = 0.9 * state["v"] + 0.1 * g * g
            return p - lr * g * (state["v"] + eps) ** -0.5

        return stepper(params, rule)

    return optimizer(make, like="RMSprop", lr=0.01)


@convention
def momentum_as_an_interpolation():
    """The velocity moves part of the way to each gradient: a moving average."""

    def make(params, lr, momentum):
        def rule(p, g, state, t):
            state["mean"] = g + momentum * (state["mean"] - g)
            return p - lr * state["mean"]

        return stepper(params, rule)

    return optimizer(make, like="SGD", lr=0.1, momentum=0.8)


@convention
def velocity_holds_the_rate():
    """The rate is inside the velocity, and changes between steps."""

    def rule(w, dw, c):
        c["v"] = c["mu"] * c.get("v", 0) - c["lr"] * dw
        return w + c["v"]

    return sgd_call(rule, momentum=0.9)


@convention
def velocity_is_an_average():
    """Momentum is a moving average that starts at zero."""
    return sgd_call(lambda w, dw, c: sgd_momentum(w, (1 - c["mu"]) * dw, c), momentum=0.9)


@convention
def adam_keras_style():
    """Eps is 1e-7 and is added before the bias correction."""

    def rule(w, dw, c):
        config_moments(dw, c)
        rate = c["lr"] * (1 - 0.999 ** c["t"]) ** 0.5 / (1 - 0.9 ** c["t"])
        return w - rate * c["m"] / (np.sqrt(c["v"]) + 1e-7)

    def make(params, lr=1e-3):
        return solver(rule, params, lr=lr, betas=(0.9, 0.999))

    return optimizer(make, like="Adam")


@convention
def adam_uncorrected_eps_in_root():
    """There is no bias correction, and eps is inside the root."""

    def rule(w, dw, c):
        config_moments(dw, c)
        return w - c["lr"] * c["m"] / np.sqrt(c["v"] + c["eps"])

    return adam_call(rule)


@convention
def rmsprop_lecture_style():
    """The decay rate is 0.9, and eps is inside the root."""

    def rule(w, dw, c):
        c["cache"] = 0.9 * c.get("cache", 0) + 0.1 * dw**2
        return w - c["lr"] * dw / np.sqrt(c["cache"] + 1e-8)

    return optimizer(lambda params, lr=0.01: solver(rule, params, lr=lr), like="RMSprop")


@convention
def adam_eps_before_bias_correction():
    """The corrections are folded into the rate, and eps is added to the uncorrected root."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8):
        def rule(p, g, state, t):
            m, v = moments(state, g, betas)
            rate = lr * math.sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t)
            return p - rate * m / (np.sqrt(v) + eps)

        return per_tensor(params, rule)

    return optimizer(make, like="Adam", lr=0.01)


@convention
def adam_eps_inside_root():
    """The denominator is sqrt(v + eps)."""

    def make(params, lr):
        def rule(p, g, state, t):
            m, v = moments(state, g, (0.9, 0.999))
            return p - lr * m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.999**t) + 1e-8)

        return per_tensor(params, rule)

    return optimizer(make, like="Adam", lr=0.01)


@convention
def adam_without_bias_correction():
    """The moments are used as they are."""

    def make(params, lr=0.001, betas=(0.9, 0.999), eps=1e-8):
        def rule(p, g, state, t):
            m, v = moments(state, g, betas)
            return p - lr * m / (np.sqrt(v) + eps)

        return per_tensor(params, rule)

    return optimizer(make, like="Adam")


@convention
def adam_other_eps():
    """eps is fixed at 1e-7, where torch has 1e-8."""

    def make(params, lr):
        return per_tensor(params, lambda p, g, s, t: p - lr * adam_direction(s, g, t, eps=1e-7))

    return optimizer(make, like="Adam", lr=0.001)


@convention
def adamw_other_decay():
    """The decay is fixed at 0.004, where torch has 0.01."""

    def make(params, lr):
        def rule(p, g, state, t):
            return p * (1 - lr * 0.004) - lr * adam_direction(state, g, t)

        return per_tensor(params, rule)

    return optimizer(make, like="AdamW", lr=0.01)


@convention
def rmsprop_eps_inside_root():
    """The denominator is sqrt(mean square + eps)."""

    def make(params, lr=0.01, alpha=0.99, eps=1e-8):
        def rule(p, g, state, t):
            return p - lr * g / np.sqrt(average(state, "square", g * g, alpha) + eps)

        return per_tensor(params, rule)

    return optimizer(make, like="RMSprop")


@convention
def rmsprop_other_decay():
    """The mean square decays by 0.9, where torch has 0.99."""

    def make(params, lr):
        def rule(p, g, state, t):
            return p - lr * g / (np.sqrt(average(state, "square", g * g, 0.9)) + 1e-8)

        return per_tensor(params, rule)

    return optimizer(make, like="RMSprop", lr=0.001)


@convention
def adadelta_other_decay():
    """Both averages decay by 0.95, where torch has 0.9."""

    def make(params, lr):
        return per_tensor(params, lambda p, g, s, t: p - lr * adadelta_direction(s, g, 0.95, 1e-6))

    return optimizer(make, like="Adadelta", lr=1.0)


@convention
def momentum_as_moving_average():
    """The gradient enters the velocity with weight 1 - momentum."""

    def make(params, lr, momentum):
        return per_tensor(params, lambda p, g, s, t: p - lr * average(s, "v", g, momentum))

    return optimizer(make, like="SGD", lr=0.1, momentum=0.9)


@convention
def rate_inside_velocity_under_a_schedule():
    """Old gradients keep the rate of the step that they arrived in."""
    return optimizer(rate_inside_velocity, like="SGD", lr=0.05, momentum=0.9)


@convention
def float32_promoted_by_the_velocity():
    """np.zeros makes a float64 velocity, so float32 parameters come back as float64."""

    def make(params, lr, momentum):
        def rule(p, g, state, t):
            state["v"] = momentum * state.get("v", np.zeros(p.shape)) + g
            return p - lr * state["v"]

        return per_tensor(params, rule)

    return optimizer(make, like="SGD", lr=0.05, momentum=0.9, dtype="float32")
