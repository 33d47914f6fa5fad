"""Correct optimisers, and the plumbing that the faulty and conventional ones share."""

import math

import numpy as np

from .registry import correct, optimizer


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


def average(state, key, value, keep):
    """Update and return a moving average that starts at zero."""
    state[key] = keep * state.get(key, 0) + (1 - keep) * value
    return state[key]


def moments(state, g, betas):
    return average(state, "m", g, betas[0]), average(state, "v", g * g, betas[1])


def adam_direction(state, g, t, betas=(0.9, 0.999), eps=1e-8):
    m, v = moments(state, g, betas)
    return m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)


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
            for adam, p, g in zip(objects, params, grads):
                adam.update(p, g)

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
