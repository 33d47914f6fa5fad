"""Layers that build on their first call, channels-last images, (y_true, y_pred) losses."""

import numpy as np


class Layer:
    def __init__(self):
        self.built = False
        self.params = {}
        self.grads = {}

    def build(self, input_shape):
        pass

    def __call__(self, inputs, **kwargs):
        if not self.built:
            many = isinstance(inputs, (list, tuple))
            self.build([x.shape for x in inputs] if many else inputs.shape)
            self.built = True
        return self.call(inputs, **kwargs)


def glorot_uniform(shape, fan_in, fan_out):
    limit = np.sqrt(6 / (fan_in + fan_out))
    return np.random.uniform(-limit, limit, shape)


class Dense(Layer):
    def __init__(self, units, use_bias=True):
        super().__init__()
        self.units = units
        self.use_bias = use_bias

    def build(self, input_shape):
        width = input_shape[-1]
        self.params["kernel"] = glorot_uniform((width, self.units), width, self.units)
        if self.use_bias:
            self.params["bias"] = np.zeros(self.units)

    def call(self, inputs):
        self.inputs = inputs
        outputs = inputs @ self.params["kernel"]
        return outputs + self.params["bias"] if self.use_bias else outputs

    def backward(self, grad):
        rows = grad.reshape(-1, grad.shape[-1])
        self.grads["kernel"] = self.inputs.reshape(-1, self.inputs.shape[-1]).T @ rows
        if self.use_bias:
            self.grads["bias"] = rows.sum(axis=0)
        return grad @ self.params["kernel"].T


class Conv2D(Layer):
    def __init__(self, filters, kernel_size, strides=1):
        super().__init__()
        self.filters = filters
        self.kernel_size = kernel_size
        self.strides = strides

    def build(self, input_shape):
        k, channels = self.kernel_size, input_shape[-1]
        shape = (k, k, channels, self.filters)
        self.params["kernel"] = glorot_uniform(shape, k * k * channels, k * k * self.filters)
        self.params["bias"] = np.zeros(self.filters)

    def _taps(self):
        kh, kw = self.params["kernel"].shape[:2]
        _, height, width, _ = self.inputs.shape
        s = self.strides
        for i, j in np.ndindex(kh, kw):
            yield i, j, np.s_[:, i : i + height - kh + 1 : s, j : j + width - kw + 1 : s]

    def call(self, inputs):
        assert inputs.ndim == 4, "expected (batch, height, width, channels)"
        self.inputs = inputs
        kernel = self.params["kernel"]
        return sum(inputs[at] @ kernel[i, j] for i, j, at in self._taps()) + self.params["bias"]

    def backward(self, grad):
        kernel = self.params["kernel"]
        d_inputs, d_kernel = np.zeros(self.inputs.shape), np.zeros(kernel.shape)
        for i, j, at in self._taps():
            d_kernel[i, j] = np.tensordot(self.inputs[at], grad, axes=([0, 1, 2], [0, 1, 2]))
            d_inputs[at] += grad @ kernel[i, j].T
        self.grads = {"kernel": d_kernel, "bias": grad.sum(axis=(0, 1, 2))}
        return d_inputs


class MaxPooling2D(Layer):
    def __init__(self, pool_size=2):
        super().__init__()
        self.pool_size = pool_size

    def call(self, inputs):
        p = self.pool_size
        n, height, width, c = self.input_shape = inputs.shape
        h, w = height // p, width // p
        tiles = inputs[:, : h * p, : w * p].reshape(n, h, p, w, p, c)
        tiles = tiles.transpose(0, 1, 3, 5, 2, 4).reshape(n, h, w, c, p * p)
        # One winner per window, so that ties do not double the gradient.
        self.winner = tiles.argmax(axis=-1)
        return tiles.max(axis=-1)

    def backward(self, grad):
        p = self.pool_size
        n, i, j, c = np.indices(grad.shape)
        d_inputs = np.zeros(self.input_shape)
        d_inputs[n, i * p + self.winner // p, j * p + self.winner % p, c] = grad
        return d_inputs


class BatchNormalization(Layer):
    def __init__(self, momentum=0.99, epsilon=1e-3):
        super().__init__()
        self.momentum = momentum
        self.epsilon = epsilon

    def build(self, input_shape):
        width = input_shape[-1]
        self.params = {"gamma": np.ones(width), "beta": np.zeros(width)}
        self.moving_mean = np.zeros(width)
        self.moving_variance = np.ones(width)

    def call(self, inputs, training):
        self.training = training
        self.axes = tuple(range(inputs.ndim - 1))
        if training:
            mean, variance = inputs.mean(axis=self.axes), inputs.var(axis=self.axes)
            keep = self.momentum
            self.moving_mean = keep * self.moving_mean + (1 - keep) * mean
            self.moving_variance = keep * self.moving_variance + (1 - keep) * variance
        else:
            mean, variance = self.moving_mean, self.moving_variance
        self.std = np.sqrt(variance + self.epsilon)
        self.normed = (inputs - mean) / self.std
        return self.params["gamma"] * self.normed + self.params["beta"]

    def backward(self, grad):
        self.grads["gamma"] = (grad * self.normed).sum(axis=self.axes)
        self.grads["beta"] = grad.sum(axis=self.axes)
        g = grad * self.params["gamma"]
        if self.training:
            g = g - g.mean(axis=self.axes) - self.normed * (g * self.normed).mean(axis=self.axes)
        return g / self.std


class Dropout(Layer):
    def __init__(self, rate):
        super().__init__()
        assert 0 <= rate < 1
        self.rate = rate

    def call(self, inputs, training):
        self.mask = 1.0
        if training:
            self.mask = (np.random.rand(*inputs.shape) >= self.rate) / (1 - self.rate)
        return inputs * self.mask

    def backward(self, grad):
        return grad * self.mask


class Add(Layer):
    def call(self, inputs):
        assert isinstance(inputs, (list, tuple)), "a merge layer takes a list"
        assert all(x.shape == inputs[0].shape for x in inputs), "shapes must match"
        self.count = len(inputs)
        return sum(inputs)

    def backward(self, grad):
        return [grad.copy() for _ in range(self.count)]


class Concatenate(Layer):
    def __init__(self, axis=-1):
        super().__init__()
        self.axis = axis

    def call(self, inputs):
        assert isinstance(inputs, (list, tuple)), "a merge layer takes a list"
        self.cuts = np.cumsum([x.shape[self.axis] for x in inputs])[:-1]
        return np.concatenate(inputs, axis=self.axis)

    def backward(self, grad):
        return np.split(grad, self.cuts, axis=self.axis)


class CategoricalCrossentropy:
    """Takes one-hot targets and probabilities."""

    epsilon = 1e-12

    def __call__(self, y_true, y_pred):
        assert y_true.shape == y_pred.shape, "targets must be one-hot"
        return -np.mean(np.sum(y_true * np.log(np.clip(y_pred, self.epsilon, None)), axis=-1))

    def gradient(self, y_true, y_pred):
        count = y_pred.size // y_pred.shape[-1]
        # The loss is flat where the clip is active.
        live = y_pred >= self.epsilon
        return -y_true * live / np.clip(y_pred, self.epsilon, None) / count


class Adam:
    def __init__(self, learning_rate=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-7):
        self.learning_rate = learning_rate
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.iterations = 0
        self.slots = {}

    def apply_gradients(self, grads_and_vars):
        self.iterations += 1
        for index, (grad, var) in enumerate(grads_and_vars):
            m, v = self.slots.get(index, (0.0, 0.0))
            m = self.beta_1 * m + (1 - self.beta_1) * grad
            v = self.beta_2 * v + (1 - self.beta_2) * grad**2
            self.slots[index] = m, v
            m_hat = m / (1 - self.beta_1**self.iterations)
            v_hat = v / (1 - self.beta_2**self.iterations)
            var -= self.learning_rate * m_hat / (np.sqrt(v_hat) + self.epsilon)


class RMSprop:
    def __init__(self, learning_rate=0.001, rho=0.9, epsilon=1e-7):
        self.learning_rate = learning_rate
        self.rho = rho
        self.epsilon = epsilon
        self.averages = None

    def get_updates(self, params, grads):
        if self.averages is None:
            self.averages = [np.zeros_like(p) for p in params]
        updated = []
        for i, (p, g) in enumerate(zip(params, grads, strict=True)):
            self.averages[i] = self.rho * self.averages[i] + (1 - self.rho) * g**2
            updated.append(p - self.learning_rate * g / (np.sqrt(self.averages[i]) + self.epsilon))
        return updated
