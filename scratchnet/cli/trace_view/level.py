"""A layer with weights, and those that follow it up to the next such layer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from ...ops import Array
from ...tools.tracing import LayerTrace
from .terms import at, factor, number

SLOPE_FORMS = {"sigmoid": "a (1 - a)", "tanh": "1 - a²", "relu": "1 if z > 0 else 0"}
Place = tuple[int, ...]


class Level(ABC):
    letter = "a"  # of what it hands on

    def __init__(self, layers: list[LayerTrace], below: "Level | None") -> None:
        self.k: int = below.k + 1 if below else 1
        self.input: str = f"{below.letter}{below.k}" if below else "x"
        self.layers, self.first = layers, layers[0]
        self.activation = layers[1] if layers[1:] else None
        assert self.first.signal is not None
        self.error: Array = self.first.signal

    @abstractmethod
    def forward(self) -> Iterator[str]: ...

    @abstractmethod
    def shares(self, above: "Level") -> Iterator[str]:
        """How the error comes down from the level above."""

    @abstractmethod
    def backward(self) -> Iterator[str]: ...

    @abstractmethod
    def handed_down(self, place: Place) -> tuple[Array, Array]:
        """The errors and weights whose products add up to the gradient of one input."""

    @abstractmethod
    def shown(self) -> list[tuple[int, Place]]:
        """The weights (0) and biases (1) that are followed."""

    def through_activation(self, place: Place) -> Iterator[str]:
        k, after, here = self.k, self.activation, at(*place)
        if not after or after.signal is None:
            return
        error = number(self.error[place])
        if after.slope is None:
            yield f"  dL/dz{k}{here} = dL/da{k} through {after.name} = {error}"
        else:
            slope = SLOPE_FORMS.get(after.name, number(after.slope[place]))
            factors = f"{factor(after.signal[place])} × {factor(after.slope[place])}"
            yield f"  dL/dz{k}{here} = dL/da{k}{here} × ({slope}) = {factors} = {error}"

    def update(self, plain_rate: float | None) -> Iterator[str]:
        layer = self.first
        for which, place in self.shown():
            old, g, new = (a[which][place] for a in (layer.before, layer.gradients, layer.after))
            move = f"- {plain_rate:g} × {factor(g)}" if plain_rate else f"+ {factor(new - old)}"
            yield f"  {'Wb'[which]}{self.k}{at(*place)} = {number(old)} {move} = {number(new)}"
