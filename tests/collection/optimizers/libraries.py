"""Correct optimisers, as fused kernels, as library classes and as exercises."""

import math

import numpy as np

from tests.collection.registry import correct, optimizer


def pack(arrays):
    return np.concatenate([np.ravel(a) for a in arrays])


def unpack(flat, arrays):
    pieces = np.split(flat, np.cumsum([a.size for a in arrays])[:-1])
    return [piece.reshape(a.shape) for piece, a in zip(pieces, arrays)]


def tiles(size, block):
    return [slice(start, start + block) for start in range(0, size, block)]


class Stepper:
    """Keeps a state and a step count for each tensor, and skips tensors with no gradient."""

    def __init__(self, params, rule, weight_decay, maximize=False):
        self.params, self.rule = params, rule
        self.weight_decay, self.sign = weight_decay, -1 if maximize else 1
        self.states = [{"step": 0} for _ in params]

    def step(self, grads):
        for p, g, state in zip(self.params, grads, self.states):
            if g is None:
                continue
            state["step"] += 1
            p -= self.rule(self.sign * g + self.weight_decay * p, state)


def average(state, name, value, beta):
    state[name] = beta * state.get(name, 0) + (1 - beta) * value
    return state[name]


@correct
def adamw_fused_over_a_flat_buffer():
    """AdamW over one flat buffer in blocks that straddle tensors, with a rate for each step."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
        first, second = np.zeros_like(pack(params)), np.zeros_like(pack(params))
        count = 0

        def step(grads, lr=lr):
            nonlocal count
            count += 1
            flat, g = pack(params), pack(grads)
            size, root = lr / (1 - betas[0] ** count), math.sqrt(1 - betas[1] ** count)
            for t in tiles(flat.size, 128):
                first[t] += (1 - betas[0]) * (g[t] - first[t])
                second[t] = betas[1] * second[t] + (1 - betas[1]) * g[t] * g[t]
                move = size * first[t] / (np.sqrt(second[t]) / root + eps)
                flat[t] = flat[t] * (1 - lr * weight_decay) - move
            for p, new in zip(params, unpack(flat, params)):
                p[...] = new

        return step

    return optimizer(make, like="AdamW")


@correct
def sgd_from_a_table_of_chunks():
    """Float32 SGD with momentum and decay, launched from a table of tensor and chunk pairs."""

    def make(params, lr=1e-3, momentum=0.0, weight_decay=0.0, nesterov=False):
        table = [(i, t) for i, p in enumerate(params) for t in tiles(p.size, 64)]
        buffers = [np.zeros(p.size, p.dtype) for p in params]

        def step(grads):
            for i, t in table:
                p = params[i].flat[t]
                g = grads[i].flat[t] + weight_decay * p
                buffers[i][t] = momentum * buffers[i][t] + g
                direction = g + momentum * buffers[i][t] if nesterov else buffers[i][t]
                params[i].flat[t] = p - lr * direction

        return step

    return optimizer(make, like="SGD", dtype="float32")


@correct
def adam_with_corrections_folded_into_scalars():
    """Flat Adam and AMSGrad that folds both bias corrections into the rate and into eps."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, amsgrad=False):
        flat = pack(params)
        state, powers = np.zeros((3, flat.size), flat.dtype), np.ones(2)

        def step(grads):
            powers[:] = powers * betas
            root, packed = math.sqrt(1 - powers[1]), pack(grads)
            for t in tiles(flat.size, 256):
                (first, second, peak), g = state[:, t], packed[t]
                first[:] = betas[0] * first + (1 - betas[0]) * g
                second[:] = betas[1] * second + (1 - betas[1]) * g * g
                peak[:] = np.maximum(peak, second) if amsgrad else second
                flat[t] -= lr * root / (1 - powers[0]) * first / (np.sqrt(peak) + eps * root)
            return unpack(flat.copy(), params)

        return step

    return optimizer(make, like="Adam")


@correct
def rmsprop_with_interleaved_state():
    """Float32 RMSprop with momentum, whose two states are interleaved in one flat buffer."""

    def make(params, lr=1e-2, alpha=0.99, eps=1e-8, momentum=0.0, weight_decay=0.0):
        state = np.zeros((sum(p.size for p in params), 2), params[0].dtype)

        def step(grads, lr=lr):
            flat, packed = pack(params), pack(grads)
            for t in tiles(flat.size, 96):
                g = packed[t] + weight_decay * flat[t]
                state[t, 0] = alpha * state[t, 0] + (1 - alpha) * g * g
                state[t, 1] = momentum * state[t, 1] + g / (np.sqrt(state[t, 0]) + eps)
                flat[t] -= lr * state[t, 1]
            for p, new in zip(params, unpack(flat, params)):
                np.copyto(p, new)

        return step

    return optimizer(make, like="RMSprop", dtype="float32")


@correct
def adam_counting_steps_for_each_tensor():
    """Adam with lazy state, which neither decays nor counts a tensor whose gradient is None."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, maximize=False):
        def rule(g, state):
            first = average(state, "first", g, betas[0]) / (1 - betas[0] ** state["step"])
            second = average(state, "second", g * g, betas[1]) / (1 - betas[1] ** state["step"])
            return lr * first / (np.sqrt(second) + eps)

        return Stepper(params, rule, weight_decay, maximize).step

    return optimizer(make, like="Adam")


@correct
def sgd_starting_each_buffer_at_its_first_gradient():
    """SGD with every option, whose buffer starts undamped at a tensor's first real gradient."""

    def make(
        params, lr, momentum=0.0, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False
    ):
        def rule(g, state):
            if not momentum:
                return lr * g
            fresh = state["step"] == 1
            state["buffer"] = g if fresh else momentum * state["buffer"] + (1 - dampening) * g
            return lr * (g + momentum * state["buffer"] if nesterov else state["buffer"])

        return Stepper(params, rule, weight_decay, maximize).step

    return optimizer(make, like="SGD")


@correct
def adagrad_decaying_its_rate_for_each_tensor():
    """Adagrad that skips None, so that each tensor's rate decays by its own count of steps."""

    def make(
        params, lr=1e-2, lr_decay=0.0, weight_decay=0.0, initial_accumulator_value=0.0, eps=1e-10
    ):
        def rule(g, state):
            state["sum"] = state.get("sum", initial_accumulator_value) + g * g
            return lr / (1 + (state["step"] - 1) * lr_decay) * g / (np.sqrt(state["sum"]) + eps)

        return Stepper(params, rule, weight_decay).step

    return optimizer(make, like="Adagrad")


@correct
def adamax_skipping_absent_gradients():
    """Adamax that skips None and keeps eps inside its running maximum."""

    def make(params, lr=2e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0):
        def rule(g, state):
            state["peak"] = np.maximum(betas[1] * state.get("peak", 0), np.abs(g) + eps)
            size = lr / (1 - betas[0] ** state["step"])
            return size * average(state, "first", g, betas[0]) / state["peak"]

        return Stepper(params, rule, weight_decay).step

    return optimizer(make, like="Adamax")


@correct
def momentum_with_the_rate_inside_the_velocity():
    """Momentum at a fixed rate, which is kept inside the velocity, returning new arrays."""

    def make(params, learning_rate, momentum=0.0):
        current, velocity = list(params), [0] * len(params)

        def step(grads):
            for i in range(len(current)):
                velocity[i] = momentum * velocity[i] - learning_rate * grads[i]
                current[i] = current[i] + velocity[i]
            return list(current)

        return step

    return optimizer(make, like="SGD")


@correct
def adam_with_textbook_names():
    """Adam as it is usually taught, with separate betas and a single counter."""

    def make(params, learning_rate=0.001, beta1=0.9, beta2=0.999, epsilon=1e-8):
        m, v = [np.zeros(p.shape) for p in params], [np.zeros(p.shape) for p in params]
        t = 0

        def step(grads):
            nonlocal t
            t += 1
            for i in range(len(params)):
                m[i] = beta1 * m[i] + (1 - beta1) * grads[i]
                v[i] = beta2 * v[i] + (1 - beta2) * grads[i] ** 2
                m_hat, v_hat = m[i] / (1 - beta1**t), v[i] / (1 - beta2**t)
                params[i] -= learning_rate * m_hat / (v_hat**0.5 + epsilon)
            return params

        return step

    return optimizer(make, like="Adam")


@correct
def adadelta_with_one_square_root():
    """Adadelta that takes a single square root of the ratio of its two averages."""

    def make(params, lr=1.0, rho=0.9, eps=1e-6):
        squares, moves = [0.0] * len(params), [0.0] * len(params)

        def step(grads):
            for i, g in enumerate(grads):
                squares[i] = rho * squares[i] + (1 - rho) * g**2
                move = -g * np.sqrt((moves[i] + eps) / (squares[i] + eps))
                moves[i] = rho * moves[i] + (1 - rho) * move**2
                params[i] += lr * move

        return step

    return optimizer(make, like="Adadelta")


@correct
def rmsprop_one_weight_at_a_time():
    """Plain RMSprop that loops over single weights and keeps their averages in a dict."""

    def make(params, lr=0.01, alpha=0.99, eps=1e-8):
        averages = {}

        def step(grads):
            for i in range(len(params)):
                for at in np.ndindex(params[i].shape):
                    g = float(grads[i][at])
                    averages[i, at] = alpha * averages.get((i, at), 0.0) + (1 - alpha) * g * g
                    params[i][at] -= lr * g / (math.sqrt(averages[i, at]) + eps)

        return step

    return optimizer(make, like="RMSprop")
