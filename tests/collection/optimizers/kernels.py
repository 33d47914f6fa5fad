"""Correct optimisers: fused over flat buffers, library classes and lessons."""

import math

import numpy as np

from tests.collection.registry import correct, optimizer


def flatten(arrays):
    return np.concatenate([a.reshape(-1) for a in arrays])


def unflatten(flat, models):
    ends = np.cumsum([a.size for a in models])
    return [flat[end - a.size : end].reshape(a.shape).copy() for a, end in zip(models, ends)]


def chunks(size, width):
    return [slice(start, start + width) for start in range(0, size, width)]


def skipping(params, rule):
    """A step that calls rule(param, grad, state, count) on each tensor that has a gradient."""
    states, counts = [{} for _ in params], [0] * len(params)

    def step(grads):
        for i, grad in enumerate(grads):
            if grad is not None:
                counts[i] += 1
                rule(params[i], grad, states[i], counts[i])

    return step


def blend(state, name, value, decay):
    state[name] = decay * state.get(name, 0) + (1 - decay) * value
    return state[name]


@correct
def adamw_fused_over_one_flat_buffer():
    """Float32 AdamW over chunks of one flat buffer, which returns new arrays."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
        flat, count = flatten(params), 0
        m, v = np.zeros_like(flat), np.zeros_like(flat)

        def step(grads):
            nonlocal count
            g, count = flatten(grads), count + 1
            rate, root = lr / (1 - betas[0] ** count), math.sqrt(1 - betas[1] ** count)
            for at in chunks(flat.size, 256):
                m[at] += (1 - betas[0]) * (g[at] - m[at])
                v[at] = betas[1] * v[at] + (1 - betas[1]) * g[at] * g[at]
                flat[at] *= 1 - lr * weight_decay
                flat[at] -= rate * m[at] / (np.sqrt(v[at]) / root + eps)
            return unflatten(flat, params)

        return step

    return optimizer(make, like="AdamW", dtype="float32")


@correct
def adam_folds_both_corrections_into_scalars():
    """Fused Adam that moves its bias corrections into the rate and eps, with a changing rate."""

    def make(params, lr=1e-3, beta1=0.9, beta2=0.999, epsilon=1e-8):
        flat, powers = flatten(params), np.ones(2)
        m, v = np.zeros_like(flat), np.zeros_like(flat)

        def step(grads, lr=lr):
            g = flatten(grads)
            powers[:] *= beta1, beta2
            root = math.sqrt(1 - powers[1])
            rate, floor = lr * root / (1 - powers[0]), epsilon * root
            for at in chunks(flat.size, 64):
                m[at] = beta1 * m[at] + (1 - beta1) * g[at]
                v[at] = beta2 * v[at] + (1 - beta2) * g[at] ** 2
                flat[at] -= rate * m[at] / (np.sqrt(v[at]) + floor)
            return unflatten(flat, params)

        return step

    return optimizer(make, like="Adam")


@correct
def sgd_launches_a_table_of_tensor_chunks():
    """Multi-tensor float32 SGD with every option, whose work table leaves out missing gradients."""

    def make(params, lr=1e-3, momentum=0, dampening=0, weight_decay=0, nesterov=False):
        buffers, started = [np.zeros(p.size, p.dtype) for p in params], set()

        def step(grads):
            live = [i for i, g in enumerate(grads) if g is not None]
            table = [(i, at) for i in live for at in chunks(params[i].size, 128)]
            for i, at in table:
                p = params[i].flat[at]
                g = grads[i].flat[at] + weight_decay * p
                if momentum:
                    buffer = buffers[i][at]
                    buffer[:] = momentum * buffer + (1 - dampening) * g if i in started else g
                    g = g + momentum * buffer if nesterov else buffer
                params[i].flat[at] = p - lr * g
            started.update(live)

        return step

    return optimizer(make, like="SGD", dtype="float32")


@correct
def rmsprop_state_sharded_across_workers():
    """RMSprop whose padded flat state is split among four workers and gathered after each step."""

    def shard(arrays):
        flat = flatten(arrays)
        return np.pad(flat, (0, -flat.size % 4)).reshape(4, -1)

    def make(params, lr=1e-2, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0):
        shards = shard(params)
        squares, velocities = np.zeros_like(shards), np.zeros_like(shards)

        def step(grads):
            for p, g, square, velocity in zip(shards, shard(grads), squares, velocities):
                g = g + weight_decay * p
                square[:] = alpha * square + (1 - alpha) * g * g
                velocity[:] = momentum * velocity + g / (np.sqrt(square) + eps)
                p -= lr * velocity
            return unflatten(shards.reshape(-1), params)

        return step

    return optimizer(make, like="RMSprop")


@correct
def adam_counts_steps_for_each_tensor():
    """Library Adam with AMSGrad, decay and maximising, which skips a gradient of None."""

    def make(
        params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False, maximize=False
    ):
        def rule(p, g, state, count):
            g = (-g if maximize else g) + weight_decay * p
            m, v = blend(state, "m", g, betas[0]), blend(state, "v", g * g, betas[1])
            if amsgrad:
                v = state["peak"] = np.maximum(state.get("peak", 0), v)
            p -= lr * m / (1 - betas[0] ** count) / (np.sqrt(v / (1 - betas[1] ** count)) + eps)

        return skipping(params, rule)

    return optimizer(make, like="Adam")


@correct
def adagrad_decays_its_rate_for_each_tensor():
    """Library Adagrad whose rate decays by each tensor's own count of steps."""

    def make(params, lr=1e-2, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10):
        def rule(p, g, state, count):
            g = g + weight_decay * p
            state["sum"] = state.get("sum", initial_accumulator_value) + g * g
            p -= lr / (1 + (count - 1) * lr_decay) * g / (np.sqrt(state["sum"]) + eps)

        return skipping(params, rule)

    return optimizer(make, like="Adagrad")


@correct
def adamax_with_lazily_made_state():
    """Library Adamax that makes its state on first use and skips a gradient of None."""

    def make(params, lr=2e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0):
        def rule(p, g, state, count):
            g = g + weight_decay * p
            state["norm"] = np.maximum(betas[1] * state.get("norm", 0), np.abs(g) + eps)
            p -= lr / (1 - betas[0] ** count) * blend(state, "m", g, betas[0]) / state["norm"]

        return skipping(params, rule)

    return optimizer(make, like="Adamax")


@correct
def nadam_keeps_a_momentum_product_for_each_tensor():
    """Library NAdam with its momentum schedule kept per tensor, skipping a gradient of None."""

    def make(params, lr=2e-3, betas=(0.9, 0.999), eps=1e-8, momentum_decay=4e-3):
        def rule(p, g, state, count):
            now, then = (
                betas[0] * (1 - 0.5 * 0.96 ** (t * momentum_decay)) for t in (count, count + 1)
            )
            product = state["product"] = state.get("product", 1.0) * now
            m, v = blend(state, "m", g, betas[0]), blend(state, "v", g * g, betas[1])
            ahead = (1 - now) / (1 - product) * g + then / (1 - product * then) * m
            p -= lr * ahead / (np.sqrt(v / (1 - betas[1] ** count)) + eps)

        return skipping(params, rule)

    return optimizer(make, like="NAdam", dtype="float32")


@correct
def gradient_descent_one_weight_at_a_time():
    """A learner's gradient descent that visits every weight by its index."""

    def make(params, learning_rate):
        def step(grads):
            for p, g in zip(params, grads):
                for index in np.ndindex(p.shape):
                    p[index] = p[index] - learning_rate * g[index]

        return step

    return optimizer(make, like="SGD")


@correct
def momentum_keeps_the_rate_inside_its_velocity():
    """A learner's momentum whose velocity includes the rate, the same while the rate is fixed."""

    def make(params, lr, momentum):
        velocities = [np.zeros(p.shape) for p in params]

        def step(grads):
            for i in range(len(params)):
                velocities[i] = momentum * velocities[i] - lr * grads[i]
                params[i] += velocities[i]

        return step

    return optimizer(make, like="SGD")


@correct
def adam_line_by_line_with_fixed_constants():
    """A learner's Adam that takes only a rate and returns a new list on each step."""

    def make(params, lr):
        current, t = list(params), 0
        m, v = [0.0] * len(params), [0.0] * len(params)

        def step(grads):
            nonlocal t
            t += 1
            for i, g in enumerate(grads):
                m[i] = 0.9 * m[i] + 0.1 * g
                v[i] = 0.999 * v[i] + 0.001 * g**2
                m_hat, v_hat = m[i] / (1 - 0.9**t), v[i] / (1 - 0.999**t)
                current[i] = current[i] - lr * m_hat / (np.sqrt(v_hat) + 1e-8)
            return list(current)

        return step

    return optimizer(make, like="Adam")


@correct
def adadelta_from_two_running_averages():
    """A learner's Adadelta, as a ratio of two root mean squares kept in lists."""

    def make(params, lr=1.0, rho=0.9, eps=1e-6):
        grad_squares, step_squares = [0.0] * len(params), [0.0] * len(params)

        def step(grads):
            for i, g in enumerate(grads):
                grad_squares[i] = rho * grad_squares[i] + (1 - rho) * g**2
                change = g * np.sqrt((step_squares[i] + eps) / (grad_squares[i] + eps))
                step_squares[i] = rho * step_squares[i] + (1 - rho) * change**2
                params[i] -= lr * change

        return step

    return optimizer(make, like="Adadelta")
