"""Fused and plain optimisers, each with one bug."""

import numpy as np

from tests.collection.registry import faulty, optimizer


def _zeros(params):
    return [np.zeros(p.shape, p.dtype) for p in params]


def _adam_direction(g, m, v, t, betas, eps):
    """Update both moments in place and return the step for a rate of 1."""
    m[...] = betas[0] * m + (1 - betas[0]) * g
    v[...] = betas[1] * v + (1 - betas[1]) * g * g
    return m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)


@faulty("block", "step-count")
def fused_adam_counts_a_step_for_every_chunk():
    """A tensor's step count rises once for each chunk of 256 elements, not once per update."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8):
        ms, vs = ([np.zeros(p.size, p.dtype) for p in params] for _ in range(2))
        counts = [0] * len(params)

        def step(grads):
            for i, p in enumerate(params):
                g, move = np.ravel(grads[i]), np.empty(p.size, p.dtype)
                for start in range(0, p.size, 256):
                    counts[i] += 1
                    s = slice(start, start + 256)
                    move[s] = _adam_direction(g[s], ms[i][s], vs[i][s], counts[i], betas, eps)
                p -= lr * move.reshape(p.shape)

        return step

    return optimizer(make, like="Adam")


@faulty("memory-order", "transpose")
def flat_momentum_packs_gradients_in_their_storage_order():
    """Gradients are packed as they lie in memory, so a transposed one moves the wrong weights."""

    def make(params, lr, momentum=0.9):
        ends = np.cumsum([p.size for p in params])
        velocity = np.zeros(ends[-1], params[0].dtype)

        def step(grads):
            flat = np.concatenate([np.ravel(g, order="K") for g in grads])
            velocity[...] = momentum * velocity + flat
            for p, part in zip(params, np.split(velocity, ends[:-1]), strict=True):
                p -= lr * part.reshape(p.shape)

        return step

    return optimizer(make, like="SGD")


@faulty("lost-precision", "overflow")
def fused_rmsprop_stores_its_squares_in_half_precision():
    """The mean square is kept in float16, where small gradients vanish and large ones overflow."""

    def make(params, lr, alpha=0.99, eps=1e-8):
        squares = [np.zeros(p.shape, np.float16) for p in params]

        def step(grads):
            for p, stored, g in zip(params, squares, grads, strict=True):
                square = alpha * stored.astype(p.dtype) + (1 - alpha) * g * g
                p -= lr * g / (np.sqrt(square) + eps)
                with np.errstate(over="ignore"):
                    stored[...] = square

        return step

    return optimizer(make, like="RMSprop")


@faulty("mutation", "decay")
def fused_sgd_adds_its_decay_into_the_callers_gradients():
    """Weight decay is added in place to the gradient arrays that the step is given."""

    def make(params, lr, weight_decay=0.01):
        def step(grads):
            for p, g in zip(params, grads, strict=True):
                g += weight_decay * p
                p -= lr * g

        return step

    return optimizer(make, like="SGD")


@faulty("step-count")
def adam_shares_one_clock_with_tensors_that_it_skips():
    """Tensors with no gradient are skipped, yet their bias correction uses the global count."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8):
        ms, vs, t = _zeros(params), _zeros(params), 0

        def step(grads):
            nonlocal t
            t += 1
            for p, m, v, g in zip(params, ms, vs, grads, strict=True):
                if g is not None:
                    p -= lr * _adam_direction(g, m, v, t, betas, eps)

        return step

    return optimizer(make, like="Adam")


@faulty("misused-option", "wrong-argument", "missing-term")
def amsgrad_remembers_only_one_step_back():
    """The maximum is taken with the previous second moment, not with the largest so far."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8, amsgrad=True):
        ms, vs, peaks, t = _zeros(params), _zeros(params), _zeros(params), 0

        def step(grads):
            nonlocal t
            t += 1
            for p, m, v, peak, g in zip(params, ms, vs, peaks, grads, strict=True):
                m[...] = betas[0] * m + (1 - betas[0]) * g
                new_v = betas[1] * v + (1 - betas[1]) * g * g
                peak[...] = np.maximum(v, new_v)
                v[...] = new_v
                root = np.sqrt((peak if amsgrad else v) / (1 - betas[1] ** t))
                p -= lr * m / (1 - betas[0] ** t) / (root + eps)

        return step

    return optimizer(make, like="Adam", amsgrad=True)


@faulty("decay", "misused-option", "factor")
def maximising_sgd_negates_its_decay_as_well():
    """With maximize the sign is flipped after the decay is added, so the decay grows weights."""

    def make(params, lr, weight_decay=0.01, maximize=True):
        sign = -1 if maximize else 1

        def step(grads):
            for p, g in zip(params, grads, strict=True):
                p -= lr * sign * (g + weight_decay * p)

        return step

    return optimizer(make, like="SGD", maximize=True)


@faulty("decay", "schedule", "leftover-state")
def adamw_shrinks_by_the_rate_it_was_built_with():
    """The decay factor is worked out once, so it does not follow a changing learning rate."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        ms, vs, t = _zeros(params), _zeros(params), 0
        shrink = 1 - lr * weight_decay

        def step(grads, lr=lr):
            nonlocal t
            t += 1
            for p, m, v, g in zip(params, ms, vs, grads, strict=True):
                p *= shrink
                p -= lr * _adam_direction(g, m, v, t, betas, eps)

        return step

    return optimizer(make, like="AdamW")


@faulty("momentum", "step-count", "leftover-state")
def adam_stores_its_corrected_first_moment():
    """The bias correction is applied in place to the first moment, so it compounds each step."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8):
        ms, vs, t = _zeros(params), _zeros(params), 0

        def step(grads):
            nonlocal t
            t += 1
            for p, m, v, g in zip(params, ms, vs, grads, strict=True):
                m[...] = betas[0] * m + (1 - betas[0]) * g
                v[...] = betas[1] * v + (1 - betas[1]) * g * g
                m /= 1 - betas[0] ** t
                p -= lr * m / (np.sqrt(v / (1 - betas[1] ** t)) + eps)

        return step

    return optimizer(make, like="Adam")


@faulty("wrong-argument")
def adadelta_averages_gradients_in_place_of_its_moves():
    """The average of squared moves is fed the squared gradient, copied from the line above."""

    def make(params, lr, rho=0.9, eps=1e-6):
        squares, moves = _zeros(params), _zeros(params)

        def step(grads):
            for p, square, moved, g in zip(params, squares, moves, grads, strict=True):
                square[...] = rho * square + (1 - rho) * g**2
                delta = np.sqrt(moved + eps) / np.sqrt(square + eps) * g
                moved[...] = rho * moved + (1 - rho) * g**2
                p -= lr * delta

        return step

    return optimizer(make, like="Adadelta")


@faulty("momentum", "misused-option", "ignored-option", "wrong-argument")
def another_nesterov_looks_ahead_with_the_old_velocity():
    """The look-ahead uses the velocity from before this gradient, which is plain momentum."""

    def make(params, lr, momentum=0.9, nesterov=True):
        velocities = _zeros(params)

        def step(grads):
            for p, v, g in zip(params, velocities, grads, strict=True):
                new_v = momentum * v + g
                p -= lr * (g + momentum * v if nesterov else new_v)
                v[...] = new_v

        return step

    return optimizer(make, like="SGD", nesterov=True, momentum=0.9)


@faulty("schedule", "misused-option", "decay", "leftover-state")
def adagrad_decays_a_rate_that_it_has_already_decayed():
    """Each step divides the previous step's rate, not the initial one, so the decay compounds."""

    def make(params, lr, lr_decay=0.05, eps=1e-10):
        sums, t, rate = _zeros(params), 0, lr

        def step(grads):
            nonlocal t, rate
            rate = rate / (1 + t * lr_decay)
            t += 1
            for p, total, g in zip(params, sums, grads, strict=True):
                total += g * g
                p -= rate * g / (np.sqrt(total) + eps)

        return step

    return optimizer(make, like="Adagrad", lr_decay=0.05)
