"""A linear layer with its activation, neuron by neuron."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from ...ops import Array
from .level import Level, Place
from .terms import MOST_TERMS, factor, largest, number, products, vector

MOST_NEURONS, MOST_SHARES = 3, 16


class Dense(Level):
    @cached_property
    def neurons(self) -> Sequence[int]:
        return largest(self.error, MOST_NEURONS)

    def forward(self) -> Iterator[str]:
        k, (weight, *bias) = self.k, self.first.before
        if len(self.neurons) < len(weight):
            yield f"  (layer {k}: the {len(self.neurons)} of {len(weight)} neurons with most error)"
        for j in self.neurons:
            total = products(weight[j], self.first.x) + "".join(f" + {factor(b[j])}" for b in bias)
            form = f"W{k}[{j}]·{self.input}" + f" + b{k}[{j}]" * len(bias)
            yield f"  z{k}[{j}] = {form} = {total} = {number(self.first.y[j])}"
            if after := self.activation:
                argument = number(after.x[j]) if after.slope is not None else f"z{k}"
                yield f"  a{k}[{j}] = {after.name}({argument}) = {number(after.y[j])}"
        yield f"    cache: {self.input} = {vector(self.first.x)}, W{k}" + (
            f", a{k} = {vector(self.activation.y)}" if self.activation else ""
        )

    def shares(self, above: Level) -> Iterator[str]:
        assert self.activation is not None and self.activation.signal is not None
        k, signal = self.k, self.activation.signal
        shown = largest(signal, MOST_SHARES)
        some = f" (the largest {len(shown)} of {len(signal)})" * (len(shown) < len(signal))
        yield f"  each neuron's share of the error, dL/da{k} = dL/dz{above.k}·W{above.k}{some}:"
        for j in shown:
            share = abs(signal[j]) / (np.abs(signal).sum() or 1)
            total = products(*above.handed_down((j,)))
            yield f"    dL/da{k}[{j}] = {total} = {number(signal[j])}   {share:.0%}"

    def _pairs(self) -> Iterator[tuple[int, int]]:
        return ((j, i) for j in self.neurons for i in largest(self.first.x, MOST_TERMS))

    def backward(self) -> Iterator[str]:
        k, (grad_weight, *grad_bias) = self.k, self.first.gradients
        for j in self.neurons:
            yield from self.through_activation((j,))
        for j, i in self._pairs():
            factors = f"{factor(self.error[j])} × {factor(self.first.x[i])}"
            form = f"dL/dz{k}[{j}] × {self.input}[{i}]"
            yield f"  dL/dW{k}[{j},{i}] = {form} = {factors} = {number(grad_weight[j, i])}"
        for gradient in grad_bias:
            yield from (
                f"  dL/db{k}[{j}] = dL/dz{k}[{j}] = {number(gradient[j])}" for j in self.neurons
            )

    def handed_down(self, place: Place) -> tuple[Array, Array]:
        return self.error, self.first.before[0][:, place[0]]

    def shown(self) -> list[tuple[int, Place]]:
        weights: list[tuple[int, Place]] = [(0, pair) for pair in self._pairs()]
        return weights + [(1, (j,)) for j in self.neurons if self.first.before[1:]]
