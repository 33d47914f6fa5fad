"""Optimisers of a small library, with one bug each."""

import numpy as np

from tests.collection.registry import faulty, optimizer


def zeros(params):
    return [np.zeros_like(p) for p in params]


def blend(average, value, keep):
    average[...] = keep * average + (1 - keep) * value


def adam_direction(m, v, g, t, betas, eps):
    blend(m, g, betas[0])
    blend(v, g * g, betas[1])
    return m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)


@faulty("step-count")
def adam_counts_steps_that_a_tensor_sat_out():
    """Skips gradients of None, but corrects every tensor's bias with one shared step count."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8):
        means, squares, t = zeros(params), zeros(params), 0

        def step(grads):
            nonlocal t
            t += 1
            for p, m, v, g in zip(params, means, squares, grads):
                if g is None:
                    continue
                p -= lr * adam_direction(m, v, g, t, betas, eps)

        return step

    return optimizer(make, like="Adam")


@faulty("step-count")
def adam_advances_its_clock_once_for_each_tensor():
    """The shared step count rises inside the loop over tensors, so bias correction fades early."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8):
        means, squares, t = zeros(params), zeros(params), 0

        def step(grads):
            nonlocal t
            for p, m, v, g in zip(params, means, squares, grads):
                t += 1
                p -= lr * adam_direction(m, v, g, t, betas, eps)

        return step

    return optimizer(make, like="Adam")


@faulty("decay", "schedule", "wrong-argument", "leftover-state", "ignored-option")
def adamw_decays_at_the_rate_it_was_built_with():
    """The shrink factor is worked out once, so weight decay does not follow a changing rate."""

    def make(params, lr, weight_decay=0.01, betas=(0.9, 0.999), eps=1e-8):
        means, squares, t = zeros(params), zeros(params), 0
        shrink = 1 - lr * weight_decay

        def step(grads, lr=lr):
            nonlocal t
            t += 1
            for p, m, v, g in zip(params, means, squares, grads):
                p *= shrink
                p -= lr * adam_direction(m, v, g, t, betas, eps)

        return step

    return optimizer(make, like="AdamW")


@faulty("ignored-option", "misused-option", "wrong-argument", "missing-term", "leftover-state")
def amsgrad_never_stores_its_running_maximum():
    """The maximum is bound to a local name and lost, so amsgrad behaves as plain Adam."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8, amsgrad=False):
        means, squares, peaks, t = zeros(params), zeros(params), zeros(params), 0

        def step(grads):
            nonlocal t
            t += 1
            for p, m, v, peak, g in zip(params, means, squares, peaks, grads):
                blend(m, g, betas[0])
                blend(v, g * g, betas[1])
                used = np.maximum(peak, v) if amsgrad else v
                p -= lr * m / (1 - betas[0] ** t) / (np.sqrt(used / (1 - betas[1] ** t)) + eps)

        return step

    return optimizer(make, like="Adam", amsgrad=True)


@faulty("decay", "factor", "misused-option")
def maximising_adam_negates_its_weight_decay_too():
    """With maximize the sign flips after the decay is added, so the decay grows the weights."""

    def make(params, lr, weight_decay=0.0, maximize=False):
        means, squares, t = zeros(params), zeros(params), 0
        sign = -1 if maximize else 1

        def step(grads):
            nonlocal t
            t += 1
            for p, m, v, g in zip(params, means, squares, grads):
                total = sign * (g + weight_decay * p)
                p -= lr * adam_direction(m, v, total, t, (0.9, 0.999), 1e-8)

        return step

    return optimizer(make, like="Adam")


@faulty("leftover-state", "momentum", "wrong-argument")
def adam_files_its_moments_under_each_tensors_shape():
    """State is looked up by shape, so two tensors of one shape share their moments."""

    def make(params, lr, betas=(0.9, 0.999), eps=1e-8):
        state, t = {}, 0

        def step(grads):
            nonlocal t
            t += 1
            for p, g in zip(params, grads):
                m, v = state.setdefault(p.shape, zeros([p, p]))
                p -= lr * adam_direction(m, v, g, t, betas, eps)

        return step

    return optimizer(make, like="Adam")


@faulty("mutation", "decay")
def sgd_adds_its_weight_decay_into_the_callers_gradients():
    """The steps are right, but g += weight_decay * p edits the gradients that it was handed."""

    def make(params, lr, weight_decay=0.0):
        def step(grads):
            for p, g in zip(params, grads):
                if weight_decay:
                    g += weight_decay * p
                p -= lr * g

        return step

    return optimizer(make, like="SGD")


@faulty("momentum", "wrong-argument", "misused-option", "ignored-option", "missing-term")
def nesterov_looks_ahead_with_the_previous_velocity():
    """Nesterov's direction is built before the velocity is updated, so it is plain momentum."""

    def make(params, lr, momentum, nesterov=False):
        velocities = zeros(params)

        def step(grads):
            for p, v, g in zip(params, velocities, grads):
                new = momentum * v + g
                p -= lr * (g + momentum * v if nesterov else new)
                v[...] = new

        return step

    return optimizer(make, like="SGD", momentum=0.9, nesterov=True)


@faulty("momentum", "decay", "missing-term", "zeros")
def sgd_skips_a_tensor_whose_gradient_is_all_zero():
    """Treats an all-zero gradient as a missing one, so its momentum and decay stall."""

    def make(params, lr, momentum=0.0, weight_decay=0.0):
        velocities = zeros(params)

        def step(grads):
            for p, v, g in zip(params, velocities, grads):
                if g is None or not np.any(g):
                    continue
                v[...] = momentum * v + g + weight_decay * p
                p -= lr * v

        return step

    return optimizer(make, like="SGD")


@faulty("wrong-argument", "missing-term", "misused-option")
def centred_rmsprop_squares_the_mean_from_the_step_before():
    """The centred variance is taken before the mean gradient is updated, so it lags one step."""

    def make(params, lr, alpha=0.99, eps=1e-8, centered=False):
        means, squares = zeros(params), zeros(params)

        def step(grads):
            for p, m, v, g in zip(params, means, squares, grads):
                blend(v, g * g, alpha)
                variance = np.maximum(v - m * m, 0) if centered else v
                blend(m, g, alpha)
                p -= lr * g / (np.sqrt(variance) + eps)

        return step

    return optimizer(make, like="RMSprop")


@faulty("schedule", "decay", "misused-option", "leftover-state")
def adagrad_compounds_its_rate_decay():
    """The decayed rate is stored back as the base rate, so every step divides it again."""

    def make(params, lr, lr_decay=0.0, eps=1e-10):
        sums, done = zeros(params), 0

        def step(grads):
            nonlocal lr, done
            lr = lr / (1 + done * lr_decay)
            done += 1
            for p, total, g in zip(params, sums, grads):
                total += g * g
                p -= lr * g / (np.sqrt(total) + eps)

        return step

    return optimizer(make, like="Adagrad")


@faulty("misused-option", "wrong-argument", "factor")
def adadelta_remembers_its_steps_after_the_rate():
    """The average of squared updates is fed lr * delta instead of delta, right only for lr = 1."""

    def make(params, lr=1.0, rho=0.9, eps=1e-6):
        squares, updates = zeros(params), zeros(params)

        def step(grads):
            for p, v, u, g in zip(params, squares, updates, grads):
                blend(v, g * g, rho)
                delta = np.sqrt(u + eps) / np.sqrt(v + eps) * g
                change = lr * delta
                blend(u, change**2, rho)
                p -= change

        return step

    return optimizer(make, like="Adadelta")
