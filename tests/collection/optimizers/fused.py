"""Correct optimisers, as fused kernels, library classes and plain lessons."""

import math

import numpy as np

from scratchnet_conformance import per_tensor
from tests.collection.registry import correct, optimizer


def _flatten(arrays):
    return np.concatenate([np.ravel(a) for a in arrays])


def _unflatten(flat, like):
    parts = np.split(flat, np.cumsum([a.size for a in like])[:-1])
    return [part.reshape(a.shape).copy() for part, a in zip(parts, like, strict=True)]


def _blocks(size, width):
    return [slice(start, start + width) for start in range(0, size, width)]


@correct
def adamw_over_one_flat_buffer():
    """AdamW in blocks of one flat buffer, with both corrections folded into the rate and eps."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
        flat = _flatten(params)
        first, second, count = np.zeros_like(flat), np.zeros_like(flat), 0

        def step(grads, lr=lr):
            nonlocal count
            count += 1
            root = math.sqrt(1 - betas[1] ** count)
            rate, packed = lr * root / (1 - betas[0] ** count), _flatten(grads)
            for block in _blocks(flat.size, 256):
                p, m, v, g = flat[block], first[block], second[block], packed[block]
                m += (1 - betas[0]) * (g - m)
                v[...] = betas[1] * v + (1 - betas[1]) * g * g
                p -= lr * weight_decay * p + rate * m / (np.sqrt(v) + eps * root)
            return _unflatten(flat, params)

        return step

    return optimizer(make, like="AdamW")


@correct
def adam_with_packed_state_in_single_precision():
    """Adam with its three states side by side, an optional running maximum and coupled decay."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, amsgrad=False):
        states = [np.zeros((p.size, 3), p.dtype) for p in params]
        (b1, b2), count = map(float, betas), 0

        def step(grads):
            nonlocal count
            count += 1
            rate, gain = float(lr) / (1 - b1**count), (1 - b2**count) ** -0.5
            for p, grad, state in zip(params, grads, states, strict=True):
                values, slopes = p.flatten(), grad.ravel()
                for block in _blocks(p.size, 128):
                    m, v, highest = state[block].T
                    g = slopes[block] + float(weight_decay) * values[block]
                    m[...] = b1 * m + (1 - b1) * g
                    v[...] = b2 * v + (1 - b2) * g * g
                    np.maximum(highest, v, out=highest)
                    root = np.sqrt(highest if amsgrad else v)
                    values[block] -= rate * (m / (root * gain + float(eps)))
                p[...] = values.reshape(p.shape)

        return step

    return optimizer(make, like="Adam", dtype="float32")


@correct
def sgd_over_a_table_of_chunks():
    """One launch walks a table of tensors and chunks, with every option of momentum SGD."""

    def make(
        params,
        lr=1e-3,
        momentum=0.0,
        dampening=0.0,
        weight_decay=0.0,
        nesterov=False,
        maximize=False,
    ):
        values = [p.flatten() for p in params]
        buffers = [np.zeros_like(v) for v in values]
        table = [(i, block) for i, v in enumerate(values) for block in _blocks(v.size, 64)]
        started = False

        def step(grads, lr=lr):
            nonlocal started
            flat = [-g.ravel() if maximize else g.ravel() for g in grads]
            for i, block in table:
                move = flat[i][block] + weight_decay * values[i][block]
                if momentum:
                    held = buffers[i][block]
                    held[...] = momentum * held + (1 - dampening) * move if started else move
                    move = move + momentum * held if nesterov else held
                values[i][block] -= lr * move
            started = True
            return [v.reshape(p.shape).copy() for v, p in zip(values, params, strict=True)]

        return step

    return optimizer(make, like="SGD")


@correct
def adagrad_sharded_across_workers():
    """Three workers each own the sums of every third element, in single precision."""

    def make(
        params, lr=1e-2, lr_decay=0.0, weight_decay=0.0, initial_accumulator_value=0.0, eps=1e-10
    ):
        flat = _flatten(params)
        sums = [np.full_like(flat[worker::3], initial_accumulator_value) for worker in range(3)]
        done = 0

        def step(grads):
            nonlocal done
            rate, packed = float(lr / (1 + done * lr_decay)), _flatten(grads)
            done += 1
            for worker, squares in enumerate(sums):
                g = packed[worker::3] + float(weight_decay) * flat[worker::3]
                squares += g * g
                flat[worker::3] -= g * (rate / (np.sqrt(squares) + float(eps)))
            return _unflatten(flat, params)

        return step

    return optimizer(make, like="Adagrad", dtype="float32")


@correct
def adam_skips_missing_gradients():
    """Adam with lazy state and a step count for each tensor, which passes over a None."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, maximize=False):
        state = {}

        def step(grads, lr=lr):
            for i, (p, g) in enumerate(zip(params, grads, strict=True)):
                if g is None:
                    continue
                g = (-g if maximize else g) + weight_decay * p
                t, m, v = state.get(i, (0, 0.0, 0.0))
                t += 1
                m = betas[0] * m + (1 - betas[0]) * g
                v = betas[1] * v + (1 - betas[1]) * np.square(g)
                state[i] = t, m, v
                p -= lr * (m / (1 - betas[0] ** t)) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)

        return step

    return optimizer(make, like="Adam")


@correct
def rmsprop_as_a_chain_of_transforms():
    """RMSprop as decay, scaling and momentum in a chain, each with state of its own."""

    def make(params, lr=1e-2, alpha=0.99, eps=1e-8, weight_decay=0.0, momentum=0.0, centered=False):
        def decay(g, p, state):
            return g + weight_decay * p

        def rescale(g, p, state):
            state["square"] = alpha * state.get("square", 0.0) + (1 - alpha) * g * g
            state["mean"] = alpha * state.get("mean", 0.0) + (1 - alpha) * g
            power = state["square"] - state["mean"] ** 2 if centered else state["square"]
            return g / (np.sqrt(power) + eps)

        def trace(g, p, state):
            state["trace"] = momentum * state.get("trace", 0.0) + g
            return state["trace"]

        states = [{} for _ in params]

        def step(grads):
            for p, update, state in zip(params, grads, states, strict=True):
                if update is not None:
                    for transform in (decay, rescale, trace):
                        update = transform(update, p, state)
                    p -= lr * update

        return step

    return optimizer(make, like="RMSprop")


@correct
def adamax_object_for_each_tensor():
    """Adamax as one small object per tensor, with eps inside the running maximum."""

    class Adamax:
        def __init__(self, lr=2e-3, betas=(0.9, 0.999), eps=1e-8):
            self.lr, self.betas, self.eps = lr, betas, eps
            self.mean, self.largest, self.count = 0.0, 0.0, 0

        def update(self, param, grad):
            b1, b2 = self.betas
            self.count += 1
            self.mean = b1 * self.mean + (1 - b1) * grad
            self.largest = np.maximum(b2 * self.largest, np.abs(grad) + self.eps)
            return param - self.lr / (1 - b1**self.count) * self.mean / self.largest

    return optimizer(per_tensor(Adamax, update="update"), like="Adamax")


@correct
def radam_as_a_pure_function():
    """Rectified Adam as a function from old state to new, with no array changed in place."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0):
        b1, b2 = betas
        limit = 2 / (1 - b2) - 1

        def advance(state, g):
            if g is None:
                return state
            p, m, v, t = state
            g, t = g + weight_decay * p, t + 1
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
            length = limit - 2 * t * b2**t / (1 - b2**t)
            move = m / (1 - b1**t)
            if length > 5:
                trust = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
                move = move * math.sqrt(trust * (1 - b2**t)) / (np.sqrt(v) + eps)
            return p - lr * move, m, v, t

        states = [(p.copy(), 0.0, 0.0, 0) for p in params]

        def step(grads):
            states[:] = [advance(s, g) for s, g in zip(states, grads, strict=True)]
            return [np.array(s[0]) for s in states]

        return step

    return optimizer(make, like="RAdam")


@correct
def gradient_descent_number_by_number():
    """Plain gradient descent that visits every position of every array."""

    def make(params, learning_rate):
        def step(grads):
            for k in range(len(params)):
                for position in np.ndindex(params[k].shape):
                    params[k][position] -= learning_rate * grads[k][position]

        return step

    return optimizer(make, like="SGD")


@correct
def momentum_keeps_the_rate_in_its_velocity():
    """Momentum whose velocity includes the rate, the same as torch's while the rate is fixed."""

    def make(params, lr, momentum):
        velocities = [0.0] * len(params)

        def step(grads):
            for k in range(len(params)):
                velocities[k] = momentum * velocities[k] - lr * grads[k]
                params[k] += velocities[k]

        return step

    return optimizer(make, like="SGD", momentum=0.9)


@correct
def adam_with_running_powers():
    """Textbook Adam that multiplies up the powers of its two betas instead of counting steps."""

    def make(params, learning_rate=0.001, beta1=0.9, beta2=0.999, epsilon=1e-8):
        m = [np.zeros(p.shape) for p in params]
        v = [np.zeros(p.shape) for p in params]
        powers = [1.0, 1.0]

        def step(grads):
            powers[0] *= beta1
            powers[1] *= beta2
            for k in range(len(params)):
                m[k] = beta1 * m[k] + (1 - beta1) * grads[k]
                v[k] = beta2 * v[k] + (1 - beta2) * grads[k] ** 2
                m_hat = m[k] / (1 - powers[0])
                v_hat = v[k] / (1 - powers[1])
                params[k] -= learning_rate * m_hat / (v_hat**0.5 + epsilon)

        return step

    return optimizer(make, like="Adam")


@correct
def adadelta_from_one_square_root():
    """Adadelta that takes a single root of the ratio of its two running averages."""

    def make(params, lr=1.0, rho=0.9, eps=1e-6):
        past_grads = [0.0] * len(params)
        past_moves = [0.0] * len(params)

        def step(grads):
            for k, g in enumerate(grads):
                past_grads[k] = rho * past_grads[k] + (1 - rho) * g**2
                move = g * np.sqrt((past_moves[k] + eps) / (past_grads[k] + eps))
                past_moves[k] = rho * past_moves[k] + (1 - rho) * move**2
                params[k] -= lr * move

        return step

    return optimizer(make, like="Adadelta")
