"""A trace as equations with the numbers in. Layer k turns a{k-1} into z{k}, and that into a{k}."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..ops import Array
from ..tracing import LayerTrace, Trace

MOST_NEURONS, MOST_TERMS, MOST_SHARES = 3, 4, 16
# By loss: its formula and that of its derivative, for output y, target t and n outputs.
LOSS_FORMS = {
    "mse": ("mean (y - t)²", "2 (y - t) / n"),
    "bce": ("-mean (t log y + (1 - t) log(1 - y))", "(y - t) / (y (1 - y)) / n"),
    "bce-logits": ("mean (log(1 + eʸ) - t y)", "(sigmoid(y) - t) / n"),
    "cross-entropy": ("-log softmax(y)[t]", "softmax(y) - one_hot(t)"),
}
SLOPE_FORMS = {"sigmoid": "a (1 - a)", "tanh": "1 - a²", "relu": "1 if z > 0 else 0"}


def _n(value: Any) -> str:
    return f"{value + 0.0:.4g}"


def _factor(value: Any) -> str:
    return f"({_n(value)})" if value < 0 else _n(value)


def _vector(values: Array) -> str:
    flat = np.ravel(values)
    return f"[{', '.join(map(_n, flat[:10]))}{f', … {len(flat)} in all' * (len(flat) > 10)}]"


def _largest(sizes: Array, most: int) -> Sequence[int]:
    return sorted(np.argsort(-np.abs(sizes), kind="stable")[:most].tolist())


def _products(left: Array, right: Array) -> str:
    shown = _largest(left * right, MOST_TERMS)
    terms = [f"{_factor(left[i])} × {_factor(right[i])}" for i in shown]
    return " + ".join(terms + [f"({len(left) - len(shown)} more)"] * (len(left) > len(shown)))


class _Level:
    """A linear layer with the activation after it, if any."""

    def __init__(self, number: int, layers: list[LayerTrace]) -> None:
        self.k, self.linear = number, layers[0]
        self.activation = layers[1] if len(layers) > 1 else None
        self.input = "x" if number == 1 else f"a{number - 1}"
        assert self.linear.signal is not None
        self.error: Array = self.linear.signal
        self.neurons = _largest(self.error, MOST_NEURONS)

    def forward(self) -> Iterator[str]:
        k, (weight, *bias) = self.k, self.linear.before
        if len(self.neurons) < len(weight):
            yield f"  (layer {k}: the {len(self.neurons)} of {len(weight)} neurons with most error)"
        for j in self.neurons:
            total = _products(weight[j], self.linear.x) + "".join(
                f" + {_factor(b[j])}" for b in bias
            )
            form = f"W{k}[{j}]·{self.input}" + f" + b{k}[{j}]" * len(bias)
            yield f"  z{k}[{j}] = {form} = {total} = {_n(self.linear.y[j])}"
            if after := self.activation:
                argument = _n(after.x[j]) if after.slope is not None else f"z{k}"
                yield f"  a{k}[{j}] = {after.name}({argument}) = {_n(after.y[j])}"
        yield f"    cache: {self.input} = {_vector(self.linear.x)}, W{k}" + (
            f", a{k} = {_vector(self.activation.y)}" if self.activation else ""
        )

    def shares(self, above: "_Level") -> Iterator[str]:
        assert self.activation is not None and self.activation.signal is not None
        k, signal, weight = self.k, self.activation.signal, above.linear.before[0]
        shown = _largest(signal, MOST_SHARES)
        some = f" (the largest {len(shown)} of {len(signal)})" * (len(shown) < len(signal))
        yield f"  each neuron's share of the error, dL/da{k} = dL/dz{above.k}·W{above.k}{some}:"
        for j in shown:
            share = abs(signal[j]) / (np.abs(signal).sum() or 1)
            total = _products(above.error, weight[:, j])
            yield f"    dL/da{k}[{j}] = {total} = {_n(signal[j])}   {share:.0%}"

    def _pairs(self) -> Iterator[tuple[int, int]]:
        return ((j, i) for j in self.neurons for i in _largest(self.linear.x, MOST_TERMS))

    def backward(self) -> Iterator[str]:
        k, after, (grad_weight, *grad_bias) = self.k, self.activation, self.linear.gradients
        for j in self.neurons if after and after.signal is not None else ():
            assert after is not None and after.signal is not None
            if after.slope is None:
                yield f"  dL/dz{k}[{j}] = dL/da{k} through {after.name} = {_n(self.error[j])}"
                continue
            slope = SLOPE_FORMS.get(after.name, _n(after.slope[j]))
            factors = f"{_factor(after.signal[j])} × {_factor(after.slope[j])}"
            yield f"  dL/dz{k}[{j}] = dL/da{k}[{j}] × ({slope}) = {factors} = {_n(self.error[j])}"
        for j, i in self._pairs():
            factors = f"{_factor(self.error[j])} × {_factor(self.linear.x[i])}"
            form = f"dL/dz{k}[{j}] × {self.input}[{i}]"
            yield f"  dL/dW{k}[{j},{i}] = {form} = {factors} = {_n(grad_weight[j, i])}"
        for gradient in grad_bias:
            yield from (
                f"  dL/db{k}[{j}] = dL/dz{k}[{j}] = {_n(gradient[j])}" for j in self.neurons
            )

    def update(self, plain_rate: float | None) -> Iterator[str]:
        places = [(0, pair) for pair in self._pairs()]
        places += [(1, (j,)) for j in self.neurons if len(self.linear.before) > 1]  # type: ignore[misc]
        for which, place in places:
            layer = self.linear
            old, g, new = (a[which][place] for a in (layer.before, layer.gradients, layer.after))
            move = f"- {plain_rate:g} × {_factor(g)}" if plain_rate else f"+ {_factor(new - old)}"
            name = f"{'Wb'[which]}{self.k}[{','.join(map(str, place))}]"
            yield f"  {name} = {_n(old)} {move} = {_n(new)}"


def equations(trace: Trace) -> Iterator[str]:
    recipe, layers = trace.run.recipe, trace.layers
    levels = [_Level(i // 2 + 1, layers[i : i + 2]) for i in range(0, len(layers), 2)]
    top, (loss_form, slope_form) = levels[-1], LOSS_FORMS[recipe.loss]
    output = f"{'a' if top.activation else 'z'}{top.k}"
    yield f"{trace.run.name}: one step on one example (data: {trace.run.data.name})"
    yield "Forward"
    for level in levels:
        yield from level.forward()
    yield f"  y = {output} = {_vector(layers[-1].y)}, t = {_vector(trace.target)}"
    offset = f" + {recipe.loss_offset:g}" * bool(recipe.loss_offset)
    yield f"  L = {loss_form}{offset} = {_n(trace.loss)}"
    yield "Backward"
    if (signal := layers[-1].signal) is None:
        yield f"  the step has no slope; the rule takes dL/dz1 = y - t = {_vector(top.error)}"
    else:
        share = f"{recipe.descended_share:g} × " * (recipe.descended_share != 1)
        why = " (the rule descends half of L)" * (recipe.descended_share == 0.5)
        yield f"  dL/d{output} = {share}{slope_form} = {_vector(signal)}{why}"
    for level in reversed(levels):
        if level is not top:
            yield from level.shares(levels[level.k])
        yield from level.backward()
    plain = recipe.optimizer == "sgd" and not (recipe.nesterov or recipe.weight_decay)
    yield (
        "Update: w - rate × gradient" if plain else f"Update: the first step of {recipe.optimizer}"
    )
    for level in levels:
        yield from level.update(recipe.lr if plain else None)


def facts(trace: Trace) -> dict[str, Any]:
    layers = [{k: v for k, v in layer._asdict().items() if k != "cache"} for layer in trace.layers]
    run = {"milestone": trace.run.name, "data": trace.run.data.name}
    return run | {"target": trace.target, "loss": trace.loss, "layers": layers}
