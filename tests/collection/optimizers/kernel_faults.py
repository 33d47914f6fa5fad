"""Faulty optimisers: fused kernels, library options and lessons."""

import numpy as np

from tests.collection.registry import faulty, optimizer


def _zeros(params):
    return [np.zeros_like(p) for p in params]


def _moments(m, v, g, betas):
    m[...] = betas[0] * m + (1 - betas[0]) * g
    v[...] = betas[1] * v + (1 - betas[1]) * g * g


def _direction(m, v, t, betas, eps):
    return m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)


@faulty("block", "momentum", "leftover-state", "wrong-argument")
def chunked_adam_reads_moments_without_the_chunk_offset():
    """Every chunk of 1024 elements uses the first chunk's slots in the moment buffers."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        states = [np.zeros((2, p.size), p.dtype) for p in params]
        t = 0

        def step(grads):
            nonlocal t
            t += 1
            for p, g, state in zip(params, grads, states):
                update = np.empty(p.size, p.dtype)
                for start in range(0, p.size, 1024):
                    chunk = g.ravel()[start : start + 1024]
                    m, v = state[:, : len(chunk)]
                    _moments(m, v, chunk, betas)
                    update[start : start + 1024] = _direction(m, v, t, betas, eps)
                p -= lr * update.reshape(p.shape)

        return step

    return optimizer(make, like="Adam")


@faulty("step-count")
def multi_tensor_adam_has_one_counter_for_all():
    """Tensors without a gradient are skipped, but one shared count drives the bias correction."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        first, second, counts = _zeros(params), _zeros(params), np.zeros(len(params), int)

        def step(grads):
            live = [i for i, g in enumerate(grads) if g is not None]
            counts[:] += 1
            for i in live:
                _moments(first[i], second[i], grads[i], betas)
                params[i] -= lr * _direction(first[i], second[i], int(counts[i]), betas, eps)

        return step

    return optimizer(make, like="Adam")


@faulty("mutation", "momentum")
def momentum_buffer_is_the_first_gradient_itself():
    """The buffer starts as the caller's gradient, not a copy, and later steps write into it."""

    def make(params, lr=0.01, momentum=0.9):
        buffers = {}

        def step(grads):
            for i, (p, g) in enumerate(zip(params, grads)):
                if i in buffers:
                    buffers[i][...] = momentum * buffers[i] + g
                else:
                    buffers[i] = g
                p -= lr * buffers[i]

        return step

    return optimizer(make, like="SGD", momentum=0.9)


@faulty("misused-option", "wrong-argument", "other")
def amsgrad_remembers_only_the_previous_step():
    """The ceiling is the larger of the last two second moments, not the largest so far."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, amsgrad=False):
        first, second, ceilings, t = _zeros(params), _zeros(params), _zeros(params), 0

        def step(grads):
            nonlocal t
            t += 1
            for p, g, m, v, ceiling in zip(params, grads, first, second, ceilings):
                _moments(m, v, g, betas)
                used = np.maximum(ceiling, v) if amsgrad else v
                ceiling[...] = v
                p -= lr * _direction(m, used, t, betas, eps)

        return step

    return optimizer(make, like="Adam", amsgrad=True)


@faulty("decay", "schedule")
def adamw_decay_is_fixed_at_the_initial_rate():
    """The shrink factor is computed once, so the decay does not follow a changing rate."""

    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        first, second, t = _zeros(params), _zeros(params), 0
        shrink = 1 - lr * weight_decay

        def step(grads, lr=lr):
            nonlocal t
            t += 1
            for p, g, m, v in zip(params, grads, first, second):
                _moments(m, v, g, betas)
                p *= shrink
                p -= lr * _direction(m, v, t, betas, eps)

        return step

    return optimizer(make, like="AdamW")


@faulty("misused-option", "factor")
def centered_rmsprop_adds_the_squared_mean():
    """The centred variance adds the squared mean gradient where it should subtract it."""

    def make(params, lr=0.01, alpha=0.99, eps=1e-8, centered=False):
        means, squares = _zeros(params), _zeros(params)

        def step(grads):
            for p, g, mean, square in zip(params, grads, means, squares):
                _moments(mean, square, g, (alpha, alpha))
                variance = square + mean**2 if centered else square
                p -= lr * g / (np.sqrt(variance) + eps)

        return step

    return optimizer(make, like="RMSprop")


@faulty("schedule", "misused-option", "decay")
def adagrad_rate_decay_compounds():
    """The decayed rate is stored and decayed again, instead of being derived from the first."""

    def make(params, lr=0.01, lr_decay=0.0, eps=1e-10):
        sums, rate, t = _zeros(params), lr, 0

        def step(grads):
            nonlocal rate, t
            rate = rate / (1 + t * lr_decay)
            t += 1
            for p, g, total in zip(params, grads, sums):
                total += g * g
                p -= rate * g / (np.sqrt(total) + eps)

        return step

    return optimizer(make, like="Adagrad")


@faulty("decay", "factor", "misused-option")
def maximize_flips_the_weight_decay_too():
    """The sign is flipped after the decay has been added, so maximising makes weights grow."""

    def make(params, lr=0.01, weight_decay=0.0, maximize=False):
        sign = -1 if maximize else 1

        def step(grads):
            for p, g in zip(params, grads):
                p -= lr * sign * (g + weight_decay * p)

        return step

    return optimizer(make, like="SGD")


@faulty("momentum", "misused-option", "wrong-argument", "ignored-option")
def nesterov_looks_ahead_with_the_old_velocity():
    """The look-ahead is taken before the velocity is updated, which is plain momentum."""

    def make(params, lr=0.01, momentum=0.9, nesterov=False):
        velocities = _zeros(params)

        def step(grads):
            for p, g, v in zip(params, grads, velocities):
                ahead = g + momentum * v
                v[...] = momentum * v + g
                p -= lr * (ahead if nesterov else v)

        return step

    return optimizer(make, like="SGD", momentum=0.9, nesterov=True, dtype="float32")


@faulty("step-count")
def adam_counts_a_step_for_every_tensor():
    """The step count goes up inside the loop over the parameters."""

    def make(params, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8):
        first, second, t = _zeros(params), _zeros(params), 0

        def step(grads):
            nonlocal t
            for p, g, m, v in zip(params, grads, first, second):
                t += 1
                _moments(m, v, g, (beta1, beta2))
                p -= lr * _direction(m, v, t, (beta1, beta2), eps)

        return step

    return optimizer(make, like="Adam")


@faulty("momentum", "leftover-state", "step-count")
def adam_stores_its_corrected_moments():
    """The bias correction is applied in place, so it is carried into the next step's averages."""

    def make(params, learning_rate=1e-3, beta1=0.9, beta2=0.999, epsilon=1e-8):
        first, second, t = _zeros(params), _zeros(params), 0

        def step(grads):
            nonlocal t
            t += 1
            for p, g, m, v in zip(params, grads, first, second):
                _moments(m, v, g, (beta1, beta2))
                m /= 1 - beta1**t
                v /= 1 - beta2**t
                p -= learning_rate * m / (np.sqrt(v) + epsilon)

        return step

    return optimizer(make, like="Adam")


@faulty("momentum", "missing-term", "other")
def rmsprop_cache_is_rebound_and_lost():
    """The new average is bound to the loop's variable, so the stored one stays at zero."""

    def make(params, lr=0.01, alpha=0.99, eps=1e-8):
        caches = _zeros(params)

        def step(grads):
            for p, g, cache in zip(params, grads, caches):
                cache = alpha * cache + (1 - alpha) * g**2
                p -= lr * g / (np.sqrt(cache) + eps)

        return step

    return optimizer(make, like="RMSprop")
