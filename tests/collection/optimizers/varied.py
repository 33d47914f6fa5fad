"""Correct optimisers: plain loops, objects with state, and fused flat updates."""

import math

import numpy as np

from scratchnet_conformance import per_tensor
from tests.collection.registry import correct, optimizer


def flatten(arrays):
    return np.concatenate([np.ravel(a) for a in arrays])


def unflatten(flat, templates):
    parts = np.split(flat, np.cumsum([a.size for a in templates])[:-1])
    return [part.reshape(templates[i].shape) for i, part in enumerate(parts)]


@correct
def another_gradient_descent_one_weight_at_a_time():
    """Plain descent with weight decay, as a loop over every single number."""

    def make(params, learning_rate, weight_decay=0.0):
        def step(grads):
            for k, p in enumerate(params):
                for at in np.ndindex(p.shape):
                    p[at] = p[at] - learning_rate * (grads[k][at] + weight_decay * p[at])

        return step

    return optimizer(make, like="SGD")


@correct
def sgd_with_lazy_buffers_and_every_option():
    """SGD that skips missing gradients and starts each buffer from its first gradient."""

    def make(params, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=False):
        buffers = {}

        def step(grads):
            for k, p in enumerate(params):
                if grads[k] is None:
                    continue
                d = (-grads[k] if maximize else grads[k]) + weight_decay * p
                if momentum:
                    buffers[k] = momentum * buffers[k] + (1 - dampening) * d if k in buffers else d
                    d = d + momentum * buffers[k] if nesterov else buffers[k]
                p -= lr * d

        return step

    return optimizer(make, like="SGD")


@correct
def momentum_as_a_velocity_that_points_downhill():
    """Momentum with a fixed rate folded into the velocity, returning new arrays."""

    def make(params, lr, momentum=0.0):
        positions = [p.copy() for p in params]
        velocities = [np.zeros(p.shape) for p in params]

        def step(grads):
            for k in range(len(positions)):
                velocities[k] = momentum * velocities[k] - lr * grads[k]
                positions[k] = positions[k] + velocities[k]
            return list(positions)

        return step

    return optimizer(make, like="SGD")


@correct
def adam_with_corrected_averages_by_the_book():
    """Adam with its two averages and their corrections written on separate lines."""

    def make(params, learning_rate=0.001, beta1=0.9, beta2=0.999, epsilon=1e-8):
        m = [np.zeros(p.shape) for p in params]
        v = [np.zeros(p.shape) for p in params]
        t = 0

        def step(grads):
            nonlocal t
            t += 1
            for k, p in enumerate(params):
                m[k] = beta1 * m[k] + (1 - beta1) * grads[k]
                v[k] = beta2 * v[k] + (1 - beta2) * grads[k] ** 2
                m_hat = m[k] / (1 - beta1**t)
                v_hat = v[k] / (1 - beta2**t)
                p -= learning_rate * m_hat / (np.sqrt(v_hat) + epsilon)

        return step

    return optimizer(make, like="Adam")


@correct
def adam_fused_over_one_flat_buffer():
    """Single precision Adam on one buffer, with the corrections folded into rate and eps."""

    def make(params, lr=0.001, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0):
        first, second = np.zeros_like(flatten(params)), np.zeros_like(flatten(params))
        b1, b2 = map(float, betas)
        count = 0

        def step(grads):
            nonlocal count
            count += 1
            root = math.sqrt(1 - b2**count)
            rate, floor = float(lr) * root / (1 - b1**count), float(eps) * root
            flat, slope = flatten(params), flatten(grads)
            for start in range(0, flat.size, 512):
                at = slice(start, start + 512)
                g = slope[at] + float(weight_decay) * flat[at]
                first[at] = b1 * first[at] + (1 - b1) * g
                second[at] = b2 * second[at] + (1 - b2) * g * g
                flat[at] -= rate * (first[at] / (np.sqrt(second[at]) + floor))
            for k, new in enumerate(unflatten(flat, params)):
                params[k][...] = new

        return step

    return optimizer(make, like="Adam", dtype="float32")


@correct
def adamw_with_a_count_for_each_tensor():
    """AdamW that takes a rate at each step, skips missing gradients and can keep a peak."""

    def make(params, lr=0.001, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, amsgrad=False):
        states = [{"count": 0, "mean": 0.0, "square": 0.0, "peak": 0.0} for _ in params]

        def step(grads, lr=lr):
            for k, g in enumerate(grads):
                if g is None:
                    continue
                p, state = params[k], states[k]
                state["count"] += 1
                state["mean"] = state["mean"] + (1 - betas[0]) * (g - state["mean"])
                state["square"] = betas[1] * state["square"] + (1 - betas[1]) * g * g
                state["peak"] = np.maximum(state["peak"], state["square"])
                first, second = (1 - beta ** state["count"] for beta in betas)
                spread = np.sqrt(state["peak" if amsgrad else "square"] / second) + eps
                p -= lr * (state["mean"] / first / spread + weight_decay * p)

        return step

    return optimizer(make, like="AdamW")


@correct
def another_rmsprop_as_a_chain_of_transforms():
    """RMSprop put together from separate stages for decay, scaling and momentum."""

    def decay(amount):
        return lambda g, p: g + amount * p

    def rescale(alpha, eps):
        square = 0.0

        def stage(g, p):
            nonlocal square
            square = alpha * square + (1 - alpha) * np.square(g)
            return g / (np.sqrt(square) + eps)

        return stage

    def trail(momentum):
        total = 0.0

        def stage(g, p):
            nonlocal total
            total = momentum * total + g
            return total

        return stage

    def make(params, lr=0.01, alpha=0.99, eps=1e-8, weight_decay=0.0, momentum=0.0):
        chains = [[decay(weight_decay), rescale(alpha, eps), trail(momentum)] for _ in params]

        def step(grads, lr=lr):
            for k, p in enumerate(params):
                update = grads[k]
                for stage in chains[k]:
                    update = stage(update, p)
                p -= lr * update

        return step

    return optimizer(make, like="RMSprop")


@correct
def adagrad_object_for_a_single_tensor():
    """One Adagrad object for each tensor, which returns the moved weights."""

    class Adagrad:
        def __init__(self, lr=0.01, eps=1e-10):
            self.lr, self.eps, self.history = lr, eps, 0.0

        def update(self, weights, gradient):
            self.history = self.history + gradient**2
            return weights - self.lr * gradient / (np.sqrt(self.history) + self.eps)

    return optimizer(per_tensor(Adagrad, update="update"), like="Adagrad")


@correct
def adadelta_from_a_table_of_chunks():
    """Adadelta run from a list of tensor and offset pairs, each with its own state."""

    def make(params, lr=1.0, rho=0.9, eps=1e-6, weight_decay=0.0):
        chunks = [
            (k, slice(start, start + 96), np.zeros((2, min(96, p.size - start))))
            for k, p in enumerate(params)
            for start in range(0, p.size, 96)
        ]

        def step(grads):
            for k, at, (squares, moves) in chunks:
                weights = params[k].flat[at]
                g = grads[k].flat[at] + weight_decay * weights
                squares[:] = rho * squares + (1 - rho) * g * g
                move = g * np.sqrt((moves + eps) / (squares + eps))
                moves[:] = rho * moves + (1 - rho) * move * move
                params[k].flat[at] = weights - lr * move

        return step

    return optimizer(make, like="Adadelta")


@correct
def adamax_with_state_sharded_by_stride():
    """Adamax whose state is dealt out to three shards, each owning every third number."""

    def make(params, lr=0.002, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0):
        means, peaks = [0.0] * 3, [0.0] * 3
        count = 0

        def step(grads):
            nonlocal count
            count += 1
            flat, slope = flatten(params), flatten(grads)
            for shard in range(3):
                g = slope[shard::3] + weight_decay * flat[shard::3]
                means[shard] = betas[0] * means[shard] + (1 - betas[0]) * g
                peaks[shard] = np.maximum(betas[1] * peaks[shard], np.abs(g) + eps)
                flat[shard::3] -= lr / (1 - betas[0] ** count) * means[shard] / peaks[shard]
            for k, new in enumerate(unflatten(flat, params)):
                params[k][...] = new

        return step

    return optimizer(make, like="Adamax")


@correct
def radam_as_a_pure_function_of_its_state():
    """Rectified Adam whose update returns new state and changes nothing in place."""

    def update(state, g, t, lr, betas, eps):
        p, m, v = state
        b1, b2 = betas
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        limit = 2 / (1 - b2) - 1
        length = limit - 2 * t * b2**t / (1 - b2**t)
        move = m / (1 - b1**t)
        if length > 5:
            trust = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
            move = move * math.sqrt(trust * (1 - b2**t)) / (np.sqrt(v) + eps)
        return p - lr * move, m, v

    def make(params, lr=0.001, betas=(0.9, 0.999), eps=1e-8):
        states, t = [(p, 0.0, 0.0) for p in params], 0

        def step(grads):
            nonlocal states, t
            t += 1
            states = [update(state, grads[k], t, lr, betas, eps) for k, state in enumerate(states)]
            return [state[0] for state in states]

        return step

    return optimizer(make, like="RAdam")


@correct
def rprop_without_branches_in_single_precision():
    """Rprop that looks its growth factor up from the product of two signs."""

    def make(params, lr=0.01, etas=(0.5, 1.2), step_sizes=(1e-6, 50)):
        sizes = [np.full_like(p, lr) for p in params]
        signs = [np.zeros(p.shape, np.int8) for p in params]

        def step(grads):
            for k, p in enumerate(params):
                sign = np.sign(grads[k]).astype(np.int8)
                agreement = sign * signs[k]
                factors = np.array([etas[0], 1, etas[1]], p.dtype)
                sizes[k][...] = np.clip(sizes[k] * factors[agreement + 1], *step_sizes)
                signs[k] = sign * (agreement >= 0)
                p -= signs[k] * sizes[k]

        return step

    return optimizer(make, like="Rprop", dtype="float32")
