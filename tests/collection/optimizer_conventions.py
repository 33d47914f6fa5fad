"""Self-consistent optimisers that differ from torch's by a convention."""

import math

import numpy as np

from .optimizers import (
    adadelta_direction,
    adam_direction,
    average,
    moments,
    per_tensor,
    rate_inside_velocity,
)
from .registry import convention, optimizer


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
