"""A convolution with its activation and pool, followed at one output and one weight."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ...ops import Array
from .level import Level, Place
from .terms import at, factor, number, products, vector


def _largest_place(values: Array) -> Place:
    return tuple(map(int, np.unravel_index(np.abs(values).argmax(), values.shape)))


class Filters(Level):
    letter = "p"

    @cached_property
    def place(self) -> Place:
        """The filter, row and column."""
        return _largest_place(self.error)

    @cached_property
    def weight(self) -> Place:
        return self.place[0], *_largest_place(self.first.gradients[0][self.place[0]])

    @cached_property
    def tile(self) -> Place:
        """That of the pool's output."""
        (o, i, j), size = self.place, self.layers[2].cache.size
        return o, i // size, j // size

    @property
    def handed_on(self) -> Place:
        """Where the next level finds that output."""
        flat = int(np.ravel_multi_index(self.tile, self.layers[2].y.shape))
        return (flat,) if self.layers[3:] else self.tile

    def forward(self) -> Iterator[str]:
        (conv, after, pool, *flattened), k, (o, i, j) = self.layers, self.k, self.place
        (weight, bias), here, tile = conv.before, at(*self.place), at(*self.tile)
        side, size = weight.shape[-1], pool.cache.size
        yield f"  (layer {k}: of {' × '.join(map(str, conv.y.shape))}, the output with most error)"
        window = conv.x[:, i : i + side, j : j + side]
        form = f"W{k}[{o}]·{self.input}[:,{i}:{i + side},{j}:{j + side}] + b{k}[{o}]"
        total = f"{products(weight[o].ravel(), window.ravel())} + {factor(bias[o])}"
        z, a = (number(layer.y[self.place]) for layer in (conv, after))
        yield f"  z{k}{here} = {form} = {total} = {z}"
        yield f"  a{k}{here} = {after.name}({z}) = {a}"
        top, left = i - i % size, j - j % size
        rivals = vector(after.y[o, top : top + size, left : left + size])
        form = f"max a{k}[{o},{top}:{top + size},{left}:{left + size}]"
        yield f"  p{k}{tile} = {form} = max {rivals} = {number(pool.y[self.tile])}"
        if flattened:
            yield f"  flattened, that is p{k}{at(*self.handed_on)} of {pool.y.size}"
        yield f"    cache: each window of {self.input}, W{k}, a{k}, p{k}"

    def shares(self, above: Level) -> Iterator[str]:
        (_, after, pool, *_), k, tile = self.layers, self.k, at(*self.tile)
        assert pool.signal is not None and after.signal is not None
        total, signal = products(*above.handed_down(self.handed_on)), pool.signal[self.tile]
        form = f"Σ dL/dz{above.k} × W{above.k} wherever it was used"
        yield f"  dL/dp{k}{tile} = {form} = {total} = {number(signal)}"
        form = f"dL/dp{k}{tile} if it is its tile's first maximum, else 0"
        yield f"  dL/da{k}{at(*self.place)} = {form} = {number(after.signal[self.place])}"

    def backward(self) -> Iterator[str]:
        yield from self.through_activation(self.place)
        k, (o, c, p, q), (grad_weight, grad_bias) = self.k, self.weight, self.first.gradients
        rows, columns = self.error[o].shape
        total = products(
            self.error[o].ravel(), self.first.x[c, p : p + rows, q : q + columns].ravel()
        )
        form = f"Σ dL/dz{k}[{o},i,j] × {self.input}[{c},i+{p},j+{q}]"
        gradient = number(grad_weight[self.weight])
        yield f"  dL/dW{k}{at(*self.weight)} = {form} = {total} = {gradient}"
        yield f"  dL/db{k}[{o}] = Σ dL/dz{k}[{o},i,j] = {number(grad_bias[o])}"

    def handed_down(self, place: Place) -> tuple[Array, Array]:
        (c, i, j), weight, (_, rows, columns) = place, self.first.before[0], self.error.shape
        spots = np.ndindex(weight.shape[2:])
        p, q = np.transpose(
            [(p, q) for p, q in spots if 0 <= i - p < rows and 0 <= j - q < columns]
        )
        return self.error[:, i - p, j - q].ravel(), weight[:, c, p, q].ravel()

    def shown(self) -> list[tuple[int, Place]]:
        return [(0, self.weight), (1, self.place[:1])]
