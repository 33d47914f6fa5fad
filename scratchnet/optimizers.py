"""Update rules. Each changes its arrays in place and follows the torch.optim class of its name."""

import math
from collections.abc import Sequence

import numpy as np

from .ops import Array

FLUSH_EVERY = 64


def _flush_denormals(state: Sequence[Array], steps: int) -> None:
    """A weight that gets no gradient lets its average decay to where processors crawl."""
    if steps % FLUSH_EVERY == 0:
        for average in state:
            average[np.abs(average) < np.finfo(average.dtype).tiny] = 0.0


class SGD:
    """v = μ v + g;  w -= lr v"""

    def __init__(
        self,
        parameters: Sequence[Array],
        lr: float,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        self.parameters, self.lr, self.weight_decay = parameters, lr, weight_decay
        self.momentum, self.nesterov = momentum, nesterov
        self.velocities = [np.zeros_like(weight) for weight in parameters]
        self.steps = 0

    def step(self, gradients: Sequence[Array]) -> None:
        for weight, direction, velocity in zip(self.parameters, gradients, self.velocities):
            if self.weight_decay:
                direction = direction + self.weight_decay * weight
            if self.momentum:
                velocity *= self.momentum
                velocity += direction
                direction = direction + self.momentum * velocity if self.nesterov else velocity
            weight -= self.lr * direction
        self.steps += 1
        _flush_denormals(self.velocities, self.steps)


class Adam:
    """m and v average g and g²;  w -= lr m̂ / (√v̂ + ε), the hats undoing their start at zero."""

    def __init__(
        self,
        parameters: Sequence[Array],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        self.parameters, self.lr, self.weight_decay = parameters, lr, weight_decay
        self.betas, self.eps = betas, eps
        self.means = [np.zeros_like(weight) for weight in parameters]
        self.squares = [np.zeros_like(weight) for weight in parameters]
        self.steps = 0

    def decay(self, weight: Array, gradient: Array) -> Array:
        """Adam's decay is part of the gradient, and so is rescaled with it."""
        decayed: Array = gradient + self.weight_decay * weight
        return decayed

    def step(self, gradients: Sequence[Array]) -> None:
        self.steps += 1
        beta1, beta2 = self.betas
        # Folding both hats into the rate and ε saves two passes over the weights.
        root_correction = math.sqrt(1.0 - beta2**self.steps)
        rate = self.lr * root_correction / (1.0 - beta1**self.steps)
        for weight, gradient, mean, square in zip(
            self.parameters, gradients, self.means, self.squares
        ):
            if self.weight_decay:
                gradient = self.decay(weight, gradient)
            mean *= beta1
            mean += (1.0 - beta1) * gradient
            square *= beta2
            square += (1.0 - beta2) * gradient * gradient
            weight -= rate * mean / (np.sqrt(square) + self.eps * root_correction)
        _flush_denormals(self.means + self.squares, self.steps)


class AdamW(Adam):
    def __init__(
        self,
        parameters: Sequence[Array],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(parameters, lr, betas, eps, weight_decay)

    def decay(self, weight: Array, gradient: Array) -> Array:
        """AdamW shrinks the weight directly and leaves the gradient alone."""
        weight *= 1.0 - self.lr * self.weight_decay
        return gradient


def cosine_decay(lr: float, step: int, steps: int) -> float:
    """Half a cosine wave, from lr at step 0 towards 0 at the end."""
    return lr * (1.0 + math.cos(math.pi * step / steps)) / 2.0


OPTIMIZERS: dict[str, type[SGD] | type[Adam]] = {"sgd": SGD, "adam": Adam, "adamw": AdamW}
