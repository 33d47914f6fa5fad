"""Update rules that take one tensor and a config dict, and optimiser objects over a dict."""

import numpy as np

from .registry import convention, correct, faulty, optimizer


def solver(rule, params, **config):
    """Each tensor has its own config, which also holds its state."""
    weights, configs = list(params), [dict(config) for _ in params]

    def step(grads, lr=None):
        for i, dw in enumerate(grads):
            if lr is not None:
                configs[i]["lr"] = lr
            weights[i] = rule(weights[i], dw, configs[i])
        return list(weights)

    return step


def sgd_call(rule, **pinned):
    def make(params, lr=0.01, momentum=0.9):
        return solver(rule, params, lr=lr, mu=momentum)

    return optimizer(make, like="SGD", **pinned)


def sgd_momentum(w, dw, c):
    c["v"] = c["mu"] * c.get("v", 0) + dw
    return w - c["lr"] * c["v"]


@correct
def momentum_rule():
    """The velocity lives in the config, and the rate may change."""
    return sgd_call(sgd_momentum)


@faulty("momentum", "ignored-option", "missing-term")
def momentum_never_stored():
    """The rule works on a copy of its config, so the velocity starts again each step."""
    return sgd_call(lambda w, dw, c: sgd_momentum(w, dw, dict(c)), momentum=0.9)


@faulty("momentum", "clipping")
def velocity_capped_above():
    """Only positive velocities are capped, at 5."""

    def rule(w, dw, c):
        c["v"] = np.minimum(c["mu"] * c.get("v", 0) + dw, 5)
        return w - c["lr"] * c["v"]

    return sgd_call(rule, momentum=0.9)


@convention
def velocity_holds_the_rate():
    """The rate is inside the velocity, and changes between steps."""

    def rule(w, dw, c):
        c["v"] = c["mu"] * c.get("v", 0) - c["lr"] * dw
        return w + c["v"]

    return sgd_call(rule, momentum=0.9)


@convention
def velocity_is_an_average():
    """Momentum is a moving average that starts at zero."""
    return sgd_call(lambda w, dw, c: sgd_momentum(w, (1 - c["mu"]) * dw, c), momentum=0.9)


def nesterov_call(look_ahead_decayed):
    def rule(w, dw, c):
        decayed = dw + c["reg"] * w
        c["v"] = c["mu"] * c.get("v", 0) + decayed
        ahead = (decayed if look_ahead_decayed else dw) + c["mu"] * c["v"]
        return w - c["lr"] * (ahead if c["nesterov"] else c["v"])

    def make(params, lr=0.01, momentum=0.9, nesterov=False, weight_decay=0.0):
        return solver(rule, params, lr=lr, mu=momentum, nesterov=nesterov, reg=weight_decay)

    return optimizer(make, like="SGD", momentum=0.9)


@correct
def nesterov_with_decay():
    """Decay joins the gradient before the velocity and the look-ahead."""
    return nesterov_call(look_ahead_decayed=True)


@faulty("decay", "momentum", "missing-term", "misused-option")
def nesterov_looks_ahead_without_decay():
    """Wrong only when Nesterov's form and weight decay are both on."""
    return nesterov_call(look_ahead_decayed=False)


def moments(dw, c):
    b1, b2 = c["betas"]
    c["t"] = c.get("t", 0) + 1
    c["m"] = b1 * c.get("m", 0) + (1 - b1) * dw
    c["v"] = b2 * c.get("v", 0) + (1 - b2) * dw * dw


def adam_update(w, c, t):
    b1, b2 = c["betas"]
    return w - c["lr"] * (c["m"] / (1 - b1**t)) / (np.sqrt(c["v"] / (1 - b2**t)) + c["eps"])


def adam(w, dw, c):
    moments(dw, c)
    return adam_update(w, c, c["t"])


def adam_call(rule, **pinned):
    def make(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        return solver(rule, params, lr=lr, betas=betas, eps=eps)

    return optimizer(make, like="Adam", **pinned)


@correct
def adam_rule_float32():
    """Each tensor counts its own steps."""
    return adam_call(adam, dtype="float32")


@correct
def adam_rule_folded():
    """Both corrections are folded into the rate, and eps is scaled to match."""

    def rule(w, dw, c):
        moments(dw, c)
        first, root = 1 - c["betas"][0] ** c["t"], (1 - c["betas"][1] ** c["t"]) ** 0.5
        return w - c["lr"] * root / first * c["m"] / (np.sqrt(c["v"]) + c["eps"] * root)

    return adam_call(rule)


@faulty("step-count")
def adam_object_shared_by_all_tensors():
    """One object updates every tensor and counts each call as a step."""

    def make(params, lr=1e-3):
        calls = []

        def rule(w, dw, c):
            calls.append(None)
            moments(dw, c)
            return adam_update(w, c, len(calls))

        return solver(rule, params, lr=lr, betas=(0.9, 0.999), eps=1e-8)

    return optimizer(make, like="Adam")


@faulty("step-count", "clipping")
def adam_corrections_stop_at_forty():
    """The corrections stay at those of step 40."""

    def rule(w, dw, c):
        moments(dw, c)
        return adam_update(w, c, min(c["t"], 40))

    return adam_call(rule)


@faulty("lost-precision")
def adam_second_moment_in_float32():
    """The second moment is stored in float32 beside float64 weights."""

    def rule(w, dw, c):
        new = adam(w, dw, c)
        c["v"] = np.asarray(c["v"], dtype=np.float32).astype(w.dtype)
        return new

    return adam_call(rule, lr=0.01)


@convention
def adam_keras_style():
    """Eps is 1e-7 and is added before the bias correction."""

    def rule(w, dw, c):
        moments(dw, c)
        rate = c["lr"] * (1 - 0.999 ** c["t"]) ** 0.5 / (1 - 0.9 ** c["t"])
        return w - rate * c["m"] / (np.sqrt(c["v"]) + 1e-7)

    def make(params, lr=1e-3):
        return solver(rule, params, lr=lr, betas=(0.9, 0.999))

    return optimizer(make, like="Adam")


@convention
def adam_uncorrected_eps_in_root():
    """There is no bias correction, and eps is inside the root."""

    def rule(w, dw, c):
        moments(dw, c)
        return w - c["lr"] * c["m"] / np.sqrt(c["v"] + c["eps"])

    return adam_call(rule)


def adamw_call(rule, **pinned):
    def make(params, lr=1e-3, weight_decay=0.01):
        return solver(rule, params, lr=lr, reg=weight_decay, betas=(0.9, 0.999), eps=1e-8)

    return optimizer(make, like="AdamW", **pinned)


@correct
def adamw_decay_subtracted_last():
    """The decay of the old weights is subtracted after Adam's step."""
    return adamw_call(lambda w, dw, c: adam(w, dw, c) - c["lr"] * c["reg"] * w)


@faulty("decay", "misused-option", "wrong-function")
def adamw_is_l2():
    """The decay goes through the moments, as in Adam."""
    return adamw_call(lambda w, dw, c: adam(w, dw + c["reg"] * w, c))


@faulty("decay", "stale-weights", "misused-option", "factor")
def adamw_decays_the_new_weights():
    """Decay follows the step, an error of about 1e-8 at these settings."""

    def rule(w, dw, c):
        return adam(w, dw, c) * (1 - c["lr"] * c["reg"])

    return adamw_call(rule, lr=1e-3, weight_decay=0.01)


@convention
def rmsprop_lecture_style():
    """The decay rate is 0.9, and eps is inside the root."""

    def rule(w, dw, c):
        c["cache"] = 0.9 * c.get("cache", 0) + 0.1 * dw**2
        return w - c["lr"] * dw / np.sqrt(c["cache"] + 1e-8)

    return optimizer(lambda params, lr=0.01: solver(rule, params, lr=lr), like="RMSprop")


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
