"""Faulty optimisers."""

import itertools

import numpy as np

from .optimizers import adam_direction, average, moments, per_tensor, zeros
from .registry import faulty, optimizer


def adam_counting(count):
    """Adam whose corrections use `count(t)` in place of the step number t."""

    def make(params, lr):
        return per_tensor(params, lambda p, g, s, t: p - lr * adam_direction(s, g, count(t)))

    return optimizer(make, like="Adam", lr=0.01)


@faulty("step-count")
def adam_step_counted_per_tensor():
    """One counter is shared by the tensors, and each of them advances it."""

    def make(params, lr=0.001, betas=(0.9, 0.999), eps=1e-8):
        calls = itertools.count(1)

        def rule(p, g, state, t):
            return p - lr * adam_direction(state, g, next(calls), betas, eps)

        return per_tensor(params, rule)

    return optimizer(make, like="Adam")


@faulty("step-count")
def adam_step_counted_per_epoch():
    """The counter advances once for every four batches."""
    return adam_counting(lambda t: (t - 1) // 4 + 1)


@faulty("step-count")
def adam_step_never_advanced():
    """Every step is corrected as if it were the first."""
    return adam_counting(lambda t: 1)


@faulty("step-count")
def adam_step_off_by_one():
    """The counter starts at 1 and is advanced before its first use."""
    return adam_counting(lambda t: t + 1)


@faulty("misused-option", "momentum")
def adam_betas_swapped():
    """Each moment decays by the other's beta."""

    def make(params, lr=0.001, betas=(0.9, 0.999)):
        return per_tensor(params, lambda p, g, s, t: p - lr * adam_direction(s, g, t, betas[::-1]))

    return optimizer(make, like="Adam")


@faulty("momentum", "other")
def adam_corrected_moments_stored():
    """The bias correction overwrites the moments, so it compounds."""

    def make(params, lr):
        def rule(p, g, state, t):
            moments(state, g, (0.9, 0.999))
            state["m"] /= 1 - 0.9**t
            state["v"] /= 1 - 0.999**t
            return p - lr * state["m"] / (np.sqrt(state["v"]) + 1e-8)

        return per_tensor(params, rule)

    return optimizer(make, like="Adam", lr=0.01)


@faulty("ignored-option", "missing-term")
def amsgrad_ignored():
    """The option is accepted, but the largest second moment is never kept."""

    def make(params, lr=0.001, betas=(0.9, 0.999), amsgrad=False):
        return per_tensor(params, lambda p, g, s, t: p - lr * adam_direction(s, g, t, betas))

    return optimizer(make, like="Adam")


@faulty("decay", "wrong-function", "misused-option")
def adamw_acts_as_adam():
    """The decay is added to the gradient, and so passes through the moments."""

    def make(params, lr=0.001, weight_decay=0.01):
        def rule(p, g, state, t):
            return p - lr * adam_direction(state, g + weight_decay * p, t)

        return per_tensor(params, rule)

    return optimizer(make, like="AdamW")


@faulty("decay", "ignored-option", "missing-term", "wrong-function")
def adamw_decay_never_applied():
    """The decayed weights are computed, then the update starts from the old ones."""

    def make(params, lr, weight_decay=0.01):
        def rule(p, g, state, t):
            new = p * (1 - lr * weight_decay)
            new = p - lr * adam_direction(state, g, t)
            return new

        return per_tensor(params, rule)

    return optimizer(make, like="AdamW", lr=0.01)


@faulty("decay", "misused-option")
def adamw_decay_without_the_rate():
    """The weights shrink by the decay itself, not by the rate times the decay."""

    def make(params, lr, weight_decay):
        def rule(p, g, state, t):
            return p * (1 - weight_decay) - lr * adam_direction(state, g, t)

        return per_tensor(params, rule)

    return optimizer(make, like="AdamW", lr=0.01, weight_decay=0.01)


@faulty("decay", "misused-option")
def adamw_decay_after_the_update():
    """The decay shrinks the updated weights, which is wrong by a term in the rate squared."""

    def make(params, lr, weight_decay):
        def rule(p, g, state, t):
            return (p - lr * adam_direction(state, g, t)) * (1 - lr * weight_decay)

        return per_tensor(params, rule)

    return optimizer(make, like="AdamW", lr=0.001, weight_decay=0.01)


@faulty("decay", "misused-option", "factor")
def sgd_decay_grows_the_weights():
    """The decay has the wrong sign."""

    def make(params, lr=0.01, weight_decay=0.0):
        return per_tensor(params, lambda p, g, s, t: p - lr * g + lr * weight_decay * p)

    return optimizer(make, like="SGD")


@faulty("momentum", "ignored-option", "missing-term")
def momentum_reset_each_step():
    """The velocity is created inside the step."""

    def make(params, lr, momentum):
        def step(grads):
            velocity = zeros(params)
            for i, g in enumerate(grads):
                velocity[i] = momentum * velocity[i] + g
                params[i] -= lr * velocity[i]

        return step

    return optimizer(make, like="SGD", lr=0.05, momentum=0.9)


@faulty("momentum", "misused-option")
def momentum_coefficient_on_the_gradient():
    """After a right first step, v = v + momentum * g."""

    def make(params, lr, momentum):
        def rule(p, g, state, t):
            state["v"] = g.copy() if t == 1 else state["v"] + momentum * g
            return p - lr * state["v"]

        return per_tensor(params, rule)

    return optimizer(make, like="SGD", lr=0.05, momentum=0.9)


@faulty("momentum", "misused-option", "ignored-option")
def nesterov_looks_along_the_old_velocity():
    """The look-ahead uses the velocity from before this gradient, which is plain momentum."""

    def make(params, lr, momentum, nesterov):
        def rule(p, g, state, t):
            old = state.get("v", 0)
            state["v"] = momentum * old + g
            return p - lr * (g + momentum * old if nesterov else state["v"])

        return per_tensor(params, rule)

    return optimizer(make, like="SGD", lr=0.05, momentum=0.9, nesterov=True)


@faulty("factor")
def sgd_climbs():
    """The step is added."""

    def make(params, lr=0.01):
        return per_tensor(params, lambda p, g, s, t: p + lr * g)

    return optimizer(make, like="SGD")


@faulty("ignored-option")
def schedule_ignored():
    """The step accepts a new rate and goes on using the first."""

    def make(params, lr):
        settings = {"lr": lr}

        def step(grads, lr=None):
            for p, g in zip(params, grads):
                p -= settings["lr"] * g

        return step

    return optimizer(make, like="SGD", lr=0.1)


@faulty("eps", "overflow")
def rmsprop_without_eps():
    """A gradient that has only ever been zero gives 0 / 0."""

    def make(params, lr):
        def rule(p, g, state, t):
            return p - lr * g / np.sqrt(average(state, "square", g * g, 0.99))

        return per_tensor(params, rule)

    return optimizer(make, like="RMSprop", lr=0.01)


@faulty("misused-option")
def rmsprop_alpha_inverted():
    """alpha weighs the new square, not the old average."""

    def make(params, lr=0.01, alpha=0.99, eps=1e-8):
        def rule(p, g, state, t):
            return p - lr * g / (np.sqrt(average(state, "square", g * g, 1 - alpha)) + eps)

        return per_tensor(params, rule)

    return optimizer(make, like="RMSprop")


@faulty("missing-term", "other")
def adagrad_forgets_its_sum():
    """The sum of squares is assigned, not added to."""

    def make(params, lr=0.01, eps=1e-10):
        def rule(p, g, state, t):
            state["sum"] = g * g
            return p - lr * g / (np.sqrt(state["sum"]) + eps)

        return per_tensor(params, rule)

    return optimizer(make, like="Adagrad")
