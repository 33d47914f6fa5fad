"""Update rules: faulty samples."""

import itertools

import numpy as np

from ..parts import adam_direction, average, moments
from ..registry import faulty, optimizer
from .parts import (
    adam,
    adam_call,
    adam_update,
    adamw_call,
    config_moments,
    nesterov_call,
    per_tensor,
    sgd_call,
    sgd_momentum,
    solver,
    stepper,
    stored_moments,
    zeros,
)


@faulty("step-count", "other")
def adam_correction_never_advances():
    """The corrections divide by 1 - beta, with the power left off."""

    def make(params, lr, betas=(0.9, 0.999)):
        def rule(p, g, state, t):
            m, v = stored_moments(state, g, betas)
            return p - lr * m / (1 - betas[0]) / (np.sqrt(v / (1 - betas[1])) + 1e-8)

        return stepper(params, rule)

    return optimizer(make, like="Adam", lr=0.01)


@faulty("mutation", "leftover-state", "momentum", "step-count", "other")
def adam_corrects_its_state_in_place():
    """The corrected moments are written back, so the corrections compound."""

    def make(params, lr, betas=(0.9, 0.999)):
        def rule(p, g, state, t):
            m, v = stored_moments(state, g, betas)
            m /= 1 - betas[0] ** t
            v /= 1 - betas[1] ** t
            return p - lr * m / (np.sqrt(v) + 1e-8)

        return stepper(params, rule)

    return optimizer(make, like="Adam", lr=0.01)


@faulty("decay", "misused-option", "factor")
def adamw_shrinks_by_the_bare_decay():
    """The weights shrink by weight_decay, not by lr times weight_decay."""

    def make(params, lr, weight_decay):
        def rule(p, g, state, t):
            m, v = stored_moments(state, g, (0.9, 0.999))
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


@faulty("momentum", "ignored-option", "missing-term")
def momentum_never_stored():
    """The rule works on a copy of its config, so the velocity starts again each step."""
    return sgd_call(lambda w, dw, c: sgd_momentum(w, dw, dict(c)), momentum=0.9)


@faulty("momentum", "clipping")
def velocity_capped_above():
    """Only positive velocities are capped, at 5."""

    def rule(w, dw, c):
        c["v"] = np.minimum(c["mu"] * c.get("v", 0) + dw, 5)
        return w - c["lr"] * c["v"]

    return sgd_call(rule, momentum=0.9)


@faulty("decay", "momentum", "missing-term", "misused-option")
def nesterov_looks_ahead_without_decay():
    """Wrong only when Nesterov's form and weight decay are both on."""
    return nesterov_call(look_ahead_decayed=False)


@faulty("step-count")
def adam_object_shared_by_all_tensors():
    """One object updates every tensor and counts each call as a step."""

    def make(params, lr=1e-3):
        calls = []

        def rule(w, dw, c):
            calls.append(None)
            config_moments(dw, c)
            return adam_update(w, c, len(calls))

        return solver(rule, params, lr=lr, betas=(0.9, 0.999), eps=1e-8)

    return optimizer(make, like="Adam")


@faulty("step-count", "clipping")
def adam_corrections_stop_at_forty():
    """The corrections stay at those of step 40."""

    def rule(w, dw, c):
        config_moments(dw, c)
        return adam_update(w, c, min(c["t"], 40))

    return adam_call(rule)


@faulty("lost-precision")
def adam_second_moment_in_float32():
    """The second moment is stored in float32 beside float64 weights."""

    def rule(w, dw, c):
        new = adam(w, dw, c)
        c["v"] = np.asarray(c["v"], dtype=np.float32).astype(w.dtype)
        return new

    return adam_call(rule, lr=0.01)


@faulty("decay", "misused-option", "wrong-function")
def adamw_is_l2():
    """The decay goes through the moments, as in Adam."""
    return adamw_call(lambda w, dw, c: adam(w, dw + c["reg"] * w, c))


@faulty("decay", "stale-weights", "misused-option", "factor")
def adamw_decays_the_new_weights():
    """Decay follows the step, an error of about 1e-8 at these settings."""

    def rule(w, dw, c):
        return adam(w, dw, c) * (1 - c["lr"] * c["reg"])

    return adamw_call(rule, lr=1e-3, weight_decay=0.01)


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
