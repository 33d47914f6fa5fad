"""Update rules: correct samples."""

import math
from collections import defaultdict

import numpy as np
import torch

from ..parts import adam_direction, average, moments
from ..registry import correct, optimizer
from .parts import (
    adadelta_direction,
    adam,
    adam_call,
    adamw_call,
    config_moments,
    nesterov_call,
    per_tensor,
    rate_inside_velocity,
    sgd_call,
    sgd_momentum,
    stepper,
    stored_moments,
    zeros,
)


@correct
def adam_with_running_products():
    """The powers of beta are running products, folded into the rate and into eps."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        def rule(p, g, state, t):
            m, v = stored_moments(state, g, betas)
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
def adamw_flat_with_decay_in_the_step():
    """All tensors share one vector, and the decay is a term of the step."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        state, cuts = defaultdict(float), np.cumsum([p.size for p in params])[:-1]

        def step(grads, lr=lr):
            state["t"] += 1
            m, v = stored_moments(state, np.concatenate([g.ravel() for g in grads]), betas)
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
            m, v = stored_moments(state, g, betas)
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
            m, v = stored_moments(state, g, betas)
            power = betas[1] ** t
            length, move = limit - 2 * t * power / (1 - power), lr / (1 - betas[0] ** t) * m
            if length <= 5:
                return p - move
            ratio = (length - 4) / (limit - 4) * (length - 2) / (limit - 2) * limit / length
            return p - move * math.sqrt(ratio * (1 - power)) / (np.sqrt(v) + eps)

        return stepper(params, rule)

    return optimizer(make, like=torch.optim.RAdam, lr=0.01)


@correct
def momentum_rule():
    """The velocity lives in the config, and the rate may change."""
    return sgd_call(sgd_momentum)


@correct
def nesterov_with_decay():
    """Decay joins the gradient before the velocity and the look-ahead."""
    return nesterov_call(look_ahead_decayed=True)


@correct
def adam_rule_float32():
    """Each tensor counts its own steps."""
    return adam_call(adam, dtype="float32")


@correct
def adam_rule_folded():
    """Both corrections are folded into the rate, and eps is scaled to match."""

    def rule(w, dw, c):
        config_moments(dw, c)
        first, root = 1 - c["betas"][0] ** c["t"], (1 - c["betas"][1] ** c["t"]) ** 0.5
        return w - c["lr"] * root / first * c["m"] / (np.sqrt(c["v"]) + c["eps"] * root)

    return adam_call(rule)


@correct
def adamw_decay_subtracted_last():
    """The decay of the old weights is subtracted after Adam's step."""
    return adamw_call(lambda w, dw, c: adam(w, dw, c) - c["lr"] * c["reg"] * w)


class DictOptimizer:
    """Updates a dict of parameters in place."""

    def __init__(self, params, **settings):
        self.params = {f"W{i}": p for i, p in enumerate(params)}
        self.h = {key: np.zeros_like(p) for key, p in self.params.items()}
        vars(self).update(settings)

    def step(self, grads):
        for key, grad in zip(self.params, grads):
            self.params[key] -= self.lr * self.direction(key, grad)


@correct
def adagrad_over_a_dict():
    """The squares accumulate in place."""

    class AdaGrad(DictOptimizer):
        def direction(self, key, grad):
            self.h[key] += grad * grad
            return grad / (np.sqrt(self.h[key]) + self.eps)

    def make(params, lr=0.01, eps=1e-10):
        return AdaGrad(params, lr=lr, eps=eps).step

    return optimizer(make, like="Adagrad")


@correct
def rmsprop_over_a_dict():
    """The average decays in place."""

    class RMSprop(DictOptimizer):
        def direction(self, key, grad):
            self.h[key] *= self.alpha
            self.h[key] += (1 - self.alpha) * grad * grad
            return grad / (np.sqrt(self.h[key]) + self.eps)

    def make(params, lr=0.01, alpha=0.99, eps=1e-8):
        return RMSprop(params, lr=lr, alpha=alpha, eps=eps).step

    return optimizer(make, like="RMSprop")


def textbook_adam(params, lr=0.001, betas=(0.9, 0.999), eps=1e-8):
    return per_tensor(params, lambda p, g, s, t: p - lr * adam_direction(s, g, t, betas, eps))


@correct
def sgd_in_place():
    """Plain descent that edits the arrays and returns nothing."""

    def make(params, lr):
        def step(grads):
            for p, g in zip(params, grads):
                p -= lr * g

        return step

    return optimizer(make, like="SGD", lr=0.1)


@correct
def sgd_with_every_option():
    """Momentum, dampening, Nesterov and decay, with the first velocity set to the gradient."""

    def make(params, lr=0.01, momentum=0.0, dampening=0.0, nesterov=False, weight_decay=0.0):
        def rule(p, g, state, t):
            g = g + weight_decay * p
            if momentum:
                state["v"] = g if t == 1 else momentum * state["v"] + (1 - dampening) * g
                g = g + momentum * state["v"] if nesterov else state["v"]
            return p - lr * g

        return per_tensor(params, rule)

    return optimizer(make, like="SGD")


@correct
def momentum_under_a_schedule():
    """The rate stays outside the velocity, and may change at every step."""

    def make(params, lr, momentum):
        velocity = zeros(params)

        def step(grads, lr=lr):
            for i, g in enumerate(grads):
                velocity[i] = momentum * velocity[i] + g
                params[i] -= lr * velocity[i]

        return step

    return optimizer(make, like="SGD", lr=0.05, momentum=0.9)


@correct
def rate_inside_velocity_held_constant():
    """With a constant rate, keeping it inside the velocity changes only the rounding."""

    def make(params, lr, momentum):
        step = rate_inside_velocity(params, lr, momentum)
        return lambda grads: step(grads)

    return optimizer(make, like="SGD", lr=0.05, momentum=0.9)


@correct
def adam_textbook():
    """Both moments are corrected, then divided."""
    return optimizer(textbook_adam, like="Adam")


@correct
def adam_float32():
    """The same in single precision."""
    return optimizer(textbook_adam, like="Adam", lr=0.01, dtype="float32")


@correct
def adam_corrections_folded_into_rate():
    """Both corrections go into the rate, and eps is rescaled to match."""

    def make(params, lr=0.001, betas=(0.9, 0.999), eps=1e-8):
        def rule(p, g, state, t):
            m, v = moments(state, g, betas)
            root = math.sqrt(1 - betas[1] ** t)
            return p - lr * root / (1 - betas[0] ** t) * m / (np.sqrt(v) + eps * root)

        return per_tensor(params, rule)

    return optimizer(make, like="Adam")


@correct
def amsgrad_with_one_object_per_tensor():
    """Each tensor has its own optimiser object, with its own running powers of the betas."""

    class Adam:
        def __init__(self, lr, betas, eps, weight_decay, amsgrad):
            self.lr, self.betas, self.eps = lr, betas, eps
            self.weight_decay, self.amsgrad = weight_decay, amsgrad
            self.m = self.v = self.peak = 0.0
            self.power1 = self.power2 = 1.0

        def update(self, p, g):
            beta1, beta2 = self.betas
            g = g + self.weight_decay * p
            self.power1 *= beta1
            self.power2 *= beta2
            self.m = beta1 * self.m + (1 - beta1) * g
            self.v = beta2 * self.v + (1 - beta2) * g**2
            self.peak = np.maximum(self.peak, self.v) if self.amsgrad else self.v
            spread = np.sqrt(self.peak / (1 - self.power2)) + self.eps
            p -= self.lr * self.m / (1 - self.power1) / spread

    def make(params, lr=0.001, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, amsgrad=False):
        objects = [Adam(lr, betas, eps, weight_decay, amsgrad) for _ in params]

        def step(grads):
            for own, p, g in zip(objects, params, grads):
                own.update(p, g)

        return step

    return optimizer(make, like="Adam")


@correct
def adamw_on_one_flat_vector():
    """All tensors share one vector; the decay is part of the step, under a changing rate."""

    def make(params, lr=0.001, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        flat, state, t = np.concatenate([p.ravel() for p in params]), {}, 0
        cuts = np.cumsum([p.size for p in params])[:-1]

        def step(grads, lr=lr):
            nonlocal flat, t
            t += 1
            g = np.concatenate([g.ravel() for g in grads])
            flat = flat - lr * (adam_direction(state, g, t, betas, eps) + weight_decay * flat)
            return [part.reshape(p.shape) for part, p in zip(np.split(flat, cuts), params)]

        return step

    return optimizer(make, like="AdamW")


@correct
def rmsprop_with_every_option():
    """Centring, momentum and decay."""

    def make(params, lr=0.01, alpha=0.99, eps=1e-8, weight_decay=0.0, momentum=0.0, centered=False):
        def rule(p, g, state, t):
            g = g + weight_decay * p
            square = average(state, "square", g**2, alpha)
            if centered:
                square = square - average(state, "mean", g, alpha) ** 2
            state["v"] = momentum * state.get("v", 0) + g / (np.sqrt(square) + eps)
            return p - lr * state["v"]

        return per_tensor(params, rule)

    return optimizer(make, like="RMSprop")


@correct
def adagrad_with_every_option():
    """A decaying rate and an accumulator that need not start at zero."""

    def make(
        params, lr=0.01, lr_decay=0.0, weight_decay=0.0, initial_accumulator_value=0.0, eps=1e-10
    ):
        def rule(p, g, state, t):
            g = g + weight_decay * p
            state["sum"] = state.get("sum", initial_accumulator_value) + g * g
            return p - lr / (1 + (t - 1) * lr_decay) * g / (state["sum"] ** 0.5 + eps)

        return per_tensor(params, rule)

    return optimizer(make, like="Adagrad")


@correct
def adadelta():
    """Here eps does belong inside both roots."""

    def make(params, lr=1.0, rho=0.9, eps=1e-6):
        return per_tensor(params, lambda p, g, s, t: p - lr * adadelta_direction(s, g, rho, eps))

    return optimizer(make, like="Adadelta")
