"""Optimisers, each with one fault."""

import numpy as np

from tests.collection.registry import faulty, optimizer


def zeros(params):
    return [np.zeros_like(p) for p in params]


def adam_direction(m, v, g, t, betas, eps):
    """Update both moments in place, and return the corrected direction."""
    m[...] = betas[0] * m + (1 - betas[0]) * g
    v[...] = betas[1] * v + (1 - betas[1]) * g * g
    return m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)


@faulty("step-count")
def another_adam_counts_a_step_for_every_tensor():
    """The shared step counter advances inside the loop over the parameters."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8):
        first, second, t = zeros(params), zeros(params), 0

        def step(grads):
            nonlocal t
            for p, m, v, g in zip(params, first, second, grads, strict=True):
                t += 1
                p -= lr * adam_direction(m, v, g, t, betas, eps)

        return step

    return optimizer(make, like="Adam")


@faulty("step-count")
def adam_ages_tensors_that_had_no_gradient():
    """Tensors without a gradient are skipped, but one step count serves all of them."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8):
        first, second, t = zeros(params), zeros(params), 0

        def step(grads):
            nonlocal t
            t += 1
            for i, g in enumerate(grads):
                if g is None:
                    continue
                params[i] -= lr * adam_direction(first[i], second[i], g, t, betas, eps)

        return step

    return optimizer(make, like="Adam")


@faulty("decay", "schedule", "leftover-state")
def adamw_decay_keeps_the_initial_rate():
    """The decay factor is worked out once, and does not follow the changing rate."""

    def make(params, lr, weight_decay=0.01):
        first, second, t = zeros(params), zeros(params), 0
        shrink = 1 - lr * weight_decay

        def step(grads, lr=lr):
            nonlocal t
            t += 1
            for p, m, v, g in zip(params, first, second, grads, strict=True):
                p *= shrink
                p -= lr * adam_direction(m, v, g, t, (0.9, 0.999), 1e-8)

        return step

    return optimizer(make, like="AdamW")


@faulty("block", "indexing", "leftover-state", "momentum")
def fused_adam_chunks_share_their_moments():
    """The moment pointers miss the chunk offset, so chunks of 1,024 share one state."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8):
        moments, t = [np.zeros((2, p.size)) for p in params], 0

        def step(grads):
            nonlocal t
            t += 1
            for p, state, g in zip(params, moments, grads, strict=True):
                flat, move = g.ravel(), np.empty(p.size)
                for start in range(0, p.size, 1024):
                    part = flat[start : start + 1024]
                    m, v = state[:, : part.size]
                    move[start : start + 1024] = adam_direction(m, v, part, t, betas, eps)
                p -= lr * move.reshape(p.shape)

        return step

    return optimizer(make, like="Adam")


@faulty("wrong-argument", "misused-option", "other")
def amsgrad_remembers_only_the_previous_moment():
    """The ceiling is the larger of the last two second moments, not of all so far."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8, amsgrad=True):
        first, second, peaks, t = zeros(params), zeros(params), zeros(params), 0

        def step(grads):
            nonlocal t
            t += 1
            for p, m, v, peak, g in zip(params, first, second, peaks, grads, strict=True):
                m[...] = betas[0] * m + (1 - betas[0]) * g
                fresh = betas[1] * v + (1 - betas[1]) * g * g
                peak[...] = np.maximum(v, fresh)
                v[...] = fresh
                spread = np.sqrt((peak if amsgrad else v) / (1 - betas[1] ** t))
                p -= lr * m / (1 - betas[0] ** t) / (spread + eps)

        return step

    return optimizer(make, like="Adam", amsgrad=True)


@faulty("mutation", "decay")
def weight_decay_is_added_into_the_given_gradient():
    """The decay term is added in place, which changes the caller's gradient arrays."""

    def make(params, lr, weight_decay=0.0):
        def step(grads):
            for p, g in zip(params, grads, strict=True):
                g += weight_decay * p
                p -= lr * g

        return step

    return optimizer(make, like="SGD")


@faulty("momentum", "wrong-argument", "stale-weights", "ignored-option")
def third_nesterov_looks_ahead_with_the_old_velocity():
    """The look-ahead uses the velocity from before this step's gradient was added."""

    def make(params, lr, momentum, nesterov=True):
        velocities = zeros(params)

        def step(grads):
            for p, v, g in zip(params, velocities, grads, strict=True):
                fresh = momentum * v + g
                p -= lr * (g + momentum * v if nesterov else fresh)
                v[...] = fresh

        return step

    return optimizer(make, like="SGD", momentum=0.9, nesterov=True)


@faulty("leftover-state", "momentum", "indexing")
def velocities_are_keyed_by_shape():
    """State is stored under each tensor's shape, so tensors of one shape share a velocity."""

    def make(params, lr, momentum):
        velocities = {}

        def step(grads):
            for p, g in zip(params, grads, strict=True):
                key = p.shape
                velocities[key] = momentum * velocities.get(key, 0.0) + g
                p -= lr * velocities[key]

        return step

    return optimizer(make, like="SGD", momentum=0.9)


@faulty("misused-option", "missing-term", "wrong-argument")
def centred_rmsprop_never_stores_its_mean():
    """The gradient's running mean is rebound to a local name, so it restarts at every step."""

    def make(params, lr, alpha=0.99, eps=1e-8, centered=True):
        squares, means = zeros(params), zeros(params)

        def step(grads):
            for p, square, mean, g in zip(params, squares, means, grads, strict=True):
                square[...] = alpha * square + (1 - alpha) * g * g
                mean = alpha * mean + (1 - alpha) * g
                variance = square - mean**2 if centered else square
                p -= lr * g / (np.sqrt(variance) + eps)

        return step

    return optimizer(make, like="RMSprop", centered=True)


@faulty("schedule", "decay", "misused-option", "leftover-state")
def another_adagrad_rate_decay_compounds():
    """The decayed rate is stored over the base rate, so each step decays it again."""

    def make(params, lr, lr_decay, eps=1e-10):
        sums, t, rate = zeros(params), 0, lr

        def step(grads):
            nonlocal t, rate
            rate = rate / (1 + t * lr_decay)
            t += 1
            for p, total, g in zip(params, sums, grads, strict=True):
                total += g * g
                p -= rate * g / (np.sqrt(total) + eps)

        return step

    return optimizer(make, like="Adagrad", lr_decay=0.02)


@faulty("wrong-argument", "misused-option", "factor")
def adadelta_averages_the_scaled_update():
    """The running mean of squared updates takes the update after it is scaled by the rate."""

    def make(params, lr, rho=0.9, eps=1e-6):
        squares, moves = zeros(params), zeros(params)

        def step(grads):
            for p, square, moved, g in zip(params, squares, moves, grads, strict=True):
                square[...] = rho * square + (1 - rho) * g * g
                update = lr * g * np.sqrt(moved + eps) / np.sqrt(square + eps)
                moved[...] = rho * moved + (1 - rho) * update**2
                p -= update

        return step

    return optimizer(make, like="Adadelta", lr=0.5)


@faulty("missing-term", "wrong-function", "wrong-argument")
def adamax_norm_takes_the_signed_gradient():
    """The infinity norm is updated without the absolute value, so it misses negative gradients."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8):
        first, norms, t = zeros(params), zeros(params), 0

        def step(grads):
            nonlocal t
            t += 1
            for p, m, u, g in zip(params, first, norms, grads, strict=True):
                m[...] = betas[0] * m + (1 - betas[0]) * g
                u[...] = np.maximum(betas[1] * u, g + eps)
                p -= lr / (1 - betas[0] ** t) * m / np.maximum(u, eps)

        return step

    return optimizer(make, like="Adamax")
