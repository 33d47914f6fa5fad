"""A two-layer model and a solver in the manner of small libraries, with methods to override."""

import numpy as np

from .registry import convention, correct, faulty, training


class Solver:
    """Linear, ReLU, linear under softmax cross-entropy, trained by plain descent."""

    lr = 0.1

    def __init__(self, params):
        self.params = {name: value.copy() for name, value in params.items()}
        self.state, self.t = {}, 0

    @classmethod
    def train(cls, params, batches):
        solver = cls(params)
        for x, y in solver.iterate(batches):
            solver.t += 1
            loss = solver.step(x, y)
            yield loss, dict(solver.params)

    def iterate(self, batches):
        return batches

    def matrix(self, layer):
        return self.params[f"{layer}.weight"].T

    def gradients(self, inputs, dout):
        return dout.T @ inputs, dout.sum(axis=0)

    def affine(self, layer, inputs):
        return inputs @ self.matrix(layer) + self.params[f"{layer}.bias"]

    def criterion(self, scores, y):
        shifted = scores - scores.max(axis=1, keepdims=True)
        logp = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        onehot = np.eye(scores.shape[1], dtype=scores.dtype)[y]
        return -(onehot * logp).sum() / len(y), (np.exp(logp) - onehot) / len(y)

    def direction(self, name, grad):
        return grad

    def update(self, layer, inputs, dout):
        for kind, grad in zip(("weight", "bias"), self.gradients(inputs, dout)):
            name = f"{layer}.{kind}"
            self.params[name] = self.params[name] - self.lr * self.direction(name, grad)

    def backward(self, layer, inputs, dout):
        below = dout @ self.matrix(layer).T
        self.update(layer, inputs, dout)
        return below

    def step(self, x, y):
        hidden = np.maximum(self.affine(0, x), 0)
        loss, dscores = self.criterion(self.affine(2, hidden), y)
        self.backward(0, x, self.backward(2, hidden, dscores) * (hidden > 0))
        return loss


class Momentum(Solver):
    def direction(self, name, grad):
        self.state[name] = 0.9 * self.state.get(name, 0) + grad
        return self.state[name]


class Adam(Solver):
    lr = 0.01

    def moments(self, name, grad):
        m, v = self.state.get(name, (0, 0))
        self.state[name] = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
        return self.state[name]

    def direction(self, name, grad):
        m, v = self.moments(name, grad)
        return m / (1 - 0.9**self.t) / (np.sqrt(v / (1 - 0.999**self.t)) + 1e-8)


class InOut(Solver):
    """Weights are (in, out)."""

    def matrix(self, layer):
        return self.params[f"{layer}.weight"]

    def gradients(self, inputs, dout):
        return inputs.T @ dout, dout.sum(axis=0)


def blobs(cls, sizes=(8,) * 10, dtype="float64"):
    """The call that checks a solver on three classes of five features."""
    import torch
    from torch import nn

    def make_optimizer(params):
        if issubclass(cls, Adam):
            return torch.optim.Adam(params, lr=0.01)
        return torch.optim.SGD(params, lr=0.1, momentum=0.9 if issubclass(cls, Momentum) else 0)

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(17)
        module = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3))
    rng = np.random.default_rng(17)
    centres, labels = rng.normal(size=(3, 5)), [rng.integers(3, size=n) for n in sizes]
    return training(
        cls.train,
        like=module,
        loss=nn.functional.cross_entropy,
        optimizer=make_optimizer,
        batches=[((centres[y] + rng.normal(size=(len(y), 5))).astype(dtype), y) for y in labels],
        dtype=dtype,
    )


@correct
def solver_momentum_float32():
    """Momentum in float32, with a short last batch."""
    return blobs(Momentum, (8,) * 11 + (3,), "float32")


@correct
def solver_adam():
    """Each layer's backward also takes its Adam step."""
    return blobs(Adam, (8,) * 24)


@correct
def solver_shuffles_within_batches():
    """Inputs and labels share one permutation, which changes only the order of the sums."""

    class Shuffled(Solver):
        def step(self, x, y):
            order = np.random.default_rng(self.t).permutation(len(x))
            return super().step(x[order], y[order])

    return blobs(Shuffled)


@faulty("stale-weights")
def solver_updates_then_propagates():
    """A layer passes the gradient down through weights that it has already updated."""

    class Eager(Solver):
        def backward(self, layer, inputs, dout):
            self.update(layer, inputs, dout)
            return dout @ self.matrix(layer).T

    return blobs(Eager)


@faulty("labels")
def solver_shuffles_twice():
    """Inputs and labels each get their own permutation."""

    class Shuffled(Solver):
        def iterate(self, batches):
            rng = np.random.default_rng(0)
            return ((rng.permutation(x), rng.permutation(y)) for x, y in batches)

    return blobs(Shuffled)


@faulty("dropped-batch")
def solver_counts_whole_batches():
    """The number of batches is rounded down."""

    class Floored(Solver):
        def iterate(self, batches):
            batches = list(batches)
            return batches[: sum(len(x) for x, _ in batches) // 8]

    return blobs(Floored, (8,) * 7 + (5,))


@faulty("size-factor", "factor")
def solver_divides_by_nominal_batch():
    """The gradient is divided by 8 even for the short batch at step 21."""

    class Nominal(Momentum):
        def criterion(self, scores, y):
            loss, dscores = super().criterion(scores, y)
            return loss, dscores * len(y) / 8

    return blobs(Nominal, (8,) * 20 + (7,))


@faulty("momentum", "other")
def solver_clears_velocity_each_epoch():
    """The velocity is lost after 25 steps."""

    class Forgetful(Momentum):
        def step(self, x, y):
            if self.t % 25 == 1:
                self.state.clear()
            return super().step(x, y)

    return blobs(Forgetful, (6,) * 28)


@faulty("factor", "decay", "other")
def solver_rate_decays_slightly():
    """The rate falls by one part in a million each step."""

    class Decaying(Solver):
        def step(self, x, y):
            self.lr = 0.1 / (1 + 1e-6 * (self.t - 1))
            return super().step(x, y)

    return blobs(Decaying)


@faulty("lost-precision")
def solver_keeps_activations_in_half():
    """A float32 run keeps each layer's inputs for backward in float16."""

    class Thrifty(Solver):
        def gradients(self, inputs, dout):
            return super().gradients(inputs.astype(np.float16), dout)

    return blobs(Thrifty, dtype="float32")


@convention
def solver_in_out_row_bias_summed():
    """Weights are (in, out), biases (1, out), and the loss is summed."""

    class Summed(InOut):
        def gradients(self, inputs, dout):
            return inputs.T @ dout, dout.sum(axis=0, keepdims=True)

        def criterion(self, scores, y):
            loss, dscores = super().criterion(scores, y)
            return loss * len(y), dscores * len(y)

    return blobs(Summed, (4,) * 10)


@convention
def solver_in_out_adam_eps_in_root():
    """Weights are (in, out), and Adam's eps is inside the root."""

    class Rooted(InOut, Adam):
        def direction(self, name, grad):
            m, v = self.moments(name, grad)
            return m / (1 - 0.9**self.t) / np.sqrt(v / (1 - 0.999**self.t) + 1e-8)

    return blobs(Rooted)


@convention
def solver_one_hot_averaged_momentum():
    """Targets are one-hot, and momentum is a moving average."""

    class Averaged(Momentum):
        def criterion(self, scores, y):
            logp = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
            return -(y * logp).sum() / len(y), (np.exp(logp) - y) / len(y)

        def direction(self, name, grad):
            return super().direction(name, 0.1 * grad)

    return blobs(Averaged)


@convention
def ball_in_out_guarded_log():
    """Weights are (in, out), and 1e-9 sits inside each logarithm."""

    class Detector(InOut):
        lr = 0.5

        def criterion(self, scores, y):
            p = np.exp(-np.logaddexp(0, -scores))
            loss = -np.mean(y * np.log(p + 1e-9) + (1 - y) * np.log(1 - p + 1e-9))
            return loss, ((1 - y) / (1 - p + 1e-9) - y / (p + 1e-9)) * p * (1 - p) / y.size

    return training(Detector.train, like="ball")
