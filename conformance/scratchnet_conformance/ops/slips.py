"""Known slips, each a prediction of what a tensor would be if the code had made it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations, permutations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..answers import Answer
from ..bound import Bound
from ..device import read_answers, to_torch
from .candidate import Case
from .oracle import Oracle
from .problem import Problem
from .table import OPS, RUNNING, Twin

CLIP_LIMITS = (1, 5, 10, 15, 20, 30, 50, 100, 500)
MAX_CUTS = 150


class Slip(NamedTuple):
    kind: str
    text: str
    predict: Callable[[Case], Answer]


def _normalised(axis: int, root: Callable[[Tensor, float], Tensor], correction: int = 0) -> Twin:
    def twin(x: Tensor, weight: Any = 1.0, bias: Any = 0.0, eps: float = 1e-5, **_: Any) -> Any:
        centred = x - x.mean(axis, keepdim=True)
        variance = centred.square().sum(axis, keepdim=True) / (x.shape[axis] - correction)
        return centred / root(variance, eps) * weight + bias

    return twin


def _inside(variance: Tensor, eps: float) -> Tensor:
    return (variance + eps).sqrt()


def _softmax(x: Tensor, dim: int = -1) -> Tensor:
    return (exp := x.exp()) / exp.sum(dim, keepdim=True)


NORM_AXES = {"layer_norm": -1, "batch_norm": 0}
# The fused ops step by step, so that a path through them can be left out.
UNFUSED: dict[str, Twin] = {
    "silu": lambda x: x * x.sigmoid(),
    "softmax": _softmax,
    "log_softmax": lambda x, dim=-1: x - x.logsumexp(dim, keepdim=True),
    "gelu": lambda x, **_: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "cross_entropy": lambda x, t, **o: F.nll_loss(x - x.logsumexp(-1, keepdim=True), t, **o),
    "binary_cross_entropy": lambda p, t, **_: -(t * p.log() + (1 - t) * (1 - p).log()).mean(),
    "scaled_dot_product_attention": lambda q, k, v, **_: (
        _softmax(q @ k.mT / math.sqrt(q.shape[-1])) @ v
    ),
    **{name: _normalised(axis, _inside) for name, axis in NORM_AXES.items()},
}
# Each derivative as a function of the output, which is how it is usually written.
FROM_OUTPUT: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda y: y * (1 - y),
    "tanh": lambda y: 1 - y * y,
}
ALONG_AXIS: dict[str, Callable[[Tensor, Tensor, Any], Tensor]] = {
    "softmax": lambda g, y, axis: y * (g - (g * y).sum(axis, keepdim=True)),
    "log_softmax": lambda g, y, axis: g - y.exp() * g.sum(axis, keepdim=True),
}


def _edges(outputs: list[Tensor]) -> list[tuple[Any, int]]:
    nodes, edges = [y.grad_fn for y in outputs if y.grad_fn], []
    for node in nodes:
        for index, (child, _) in enumerate(node.next_functions):
            if child is not None:
                edges.append((node, index))
                nodes += [child] if child not in nodes else []
    return edges


def _cutting(cut: tuple[int, ...]) -> Callable[[list[Tensor]], None]:
    def meddle(outputs: list[Tensor]) -> None:
        edges = _edges(outputs)
        for node, index in (edges[number] for number in cut):
            node.register_hook(
                lambda grads, _, at=index: tuple(
                    torch.zeros_like(g) if i == at else g for i, g in enumerate(grads)
                )
            )

    return meddle


class Slips:
    """The slips that could account for one wrong tensor, the most specific first."""

    def __init__(self, problem: Problem, oracle: Oracle, name: str) -> None:
        self.problem, self.oracle, self.name = problem, oracle, name
        self.backward = name.startswith("grad ")

    def _ask(self, case: Case, name: str | None = None, **changes: Any) -> Answer:
        if not self.backward:
            case = replace(case, upstream=[])  # the output's shape may be another
        return replace(self.oracle, **changes).answers(case)[name or self.name]

    def _twin(self, twin: Twin) -> Callable[[Case], Answer]:
        return lambda case: self._ask(case, twin=twin)

    def _input(self, name: str, change: Callable[[Any], Any]) -> Callable[[Case], Answer]:
        return lambda c: self._ask(replace(c, inputs=c.inputs | {name: change(c.inputs[name])}))

    def _upstream(self, change: Callable[[Any], Any]) -> Callable[[Case], Answer]:
        return lambda c: self._ask(replace(c, upstream=[np.asarray(change(g)) for g in c.upstream]))

    def _option(self, name: str, change: Callable[[Any], Any]) -> Callable[[Case], Answer]:
        return lambda c: self._ask(replace(c, options=c.options | {name: change(c.options[name])}))

    def _formula(self, formula: Callable[..., Tensor]) -> Callable[[Case], Answer]:
        """`formula(g, x, y, options)`, for an op of one input."""

        def predict(case: Case) -> Answer:
            arrays = case.upstream[0], next(iter(case.inputs.values()))
            g, x = (to_torch(array, self.oracle.device) for array in arrays)
            with Bound(self.oracle.dtype) as bound:
                value = formula(g, x, self.oracle.twin(x, **case.options), case.options)
            return read_answers(bound, {"": (value, "backward")}, self.oracle.dtype)[""]

        return predict

    def _diagonal(self, axis: int) -> Callable[[Case], Answer]:
        def predict(case: Case) -> Answer:
            parts = []
            for place in range(case.upstream[0].shape[axis]):
                masked = [g * (np.indices(g.shape)[axis] == place) for g in case.upstream]
                parts.append(self._ask(replace(case, upstream=masked)))
            value, bound = (
                np.stack([getattr(a, part).take(i, axis) for i, a in enumerate(parts)], axis)
                for part in ("value", "bound")
            )
            return Answer(value, bound, "backward")

        return predict

    def _reshaped(self, change: Callable[[Any], Any]) -> Callable[[Case], Answer]:
        return lambda c: Answer(change((a := self._ask(c)).value), change(a.bound), a.stage)

    def transposes(self, case: Case) -> Iterator[Slip]:
        def flip(array: Any) -> Any:
            return array.swapaxes(-1, -2)

        yield Slip("transpose", f"{self.name} is transposed", self._reshaped(flip))
        for name in case.learns:
            text = f"a transpose of {name} is left out, or is one too many"
            yield Slip("transpose", text, self._input(name, flip))
        if self.backward:
            yield Slip("transpose", "the upstream gradient is transposed", self._upstream(flip))
            for other in (f"grad {name}" for name in case.learns):
                text = f"the gradients come back in another order: this is {other}"
                yield Slip("swapped", text, lambda c, other=other: self._ask(c, other))  # type: ignore[misc]
        if self.problem.name == "conv2d":
            flipped = self._input("weight", lambda weight: weight[..., ::-1, ::-1])
            yield Slip("transpose", f"the kernel is flipped for {self.name}", flipped)

    def _of_options(self) -> Iterator[Slip]:
        for name in self.problem.varied:
            if name in RUNNING:
                continue
            default = self.problem.row.options.get(name, [None])[0]
            where = "the backward" if self.backward else "the forward"
            ignoring = self._option(name, lambda _, default=default: default)  # type: ignore[misc]
            yield Slip("ignored-option", f"{where} ignores {name}", ignoring)
            for how, change in (
                ("twice", lambda v: v * v),
                (f"as 1 - {name}", lambda v: 1 - v),
                (f"as 1 / {name}", lambda v: 1 / v),
                ("with the wrong sign", lambda v: -v),
            ):
                if isinstance(default, float):
                    text = f"{where} applies {name} {how}"
                    yield Slip("misused-option", text, self._option(name, change))

    def _of_activations(self, x: str) -> Iterator[Slip]:
        op = self.problem.name
        if self.backward and op in FROM_OUTPUT:
            text = "a derivative written in terms of the output is given the input"
            slope = FROM_OUTPUT[op]
            yield Slip("wrong-argument", text, self._formula(lambda g, x, y, _: g * slope(x)))
        if self.backward:

            def at_output(case: Case) -> Answer:
                y = self._ask(case, "output").value.astype(self.oracle.dtype)
                return self._ask(replace(case, inputs={x: y}))

            text = "a derivative written in terms of the input is given the output"
            yield Slip("wrong-argument", text, at_output)
            text = "the upstream gradient is multiplied by the function, not by its derivative"
            yield Slip("wrong-function", text, self._formula(lambda g, x, y, _: g * y))
            for other, rule in FROM_OUTPUT.items():
                predict = self._formula(lambda g, x, y, _, rule=rule: g * rule(y))
                yield Slip("wrong-function", f"the derivative is that of {other}", predict)

    def _of_softmax(self) -> Iterator[Slip]:
        twin, along = self.oracle.twin, ALONG_AXIS[self.problem.name]
        whole = self._twin(lambda x, dim: twin(x.flatten(), dim=0).reshape(x.shape))
        yield Slip("wrong-axis", "it normalises over the whole array, not along one axis", whole)
        for axis, place in ((-1, "the last axis"), (0, "axis 0"), (None, "all axes")):
            ignored = axis == -1 and "dim" in self.problem.varied
            predict = self._formula(lambda g, x, y, _, axis=axis: along(g, y, axis))
            kind = "ignored-option" if ignored else "wrong-axis"
            if self.backward:
                yield Slip(kind, f"the backward always sums over {place}", predict)

    def _of_norms(self) -> Iterator[Slip]:
        axis, twin = NORM_AXES[self.problem.name], self.oracle.twin

        def in_training(formula: Twin) -> Callable[[Case], Answer]:
            return self._twin(lambda *t, **o: (formula if o.get("training", 1) else twin)(*t, **o))

        if self.name in RUNNING:
            frozen = self._option("momentum", lambda _: 0.0)

            def untouched(case: Case) -> Answer:
                return frozen(replace(case, options=case.options | {"momentum": 0.0}))

            yield Slip("running-statistics", f"{self.name} is never updated", untouched)
        for kind, text, formula in (
            ("eps", "eps is outside the root", _normalised(axis, lambda v, eps: v.sqrt() + eps)),
            ("eps", "eps is missing", _normalised(axis, lambda v, eps: v.sqrt())),
            ("size-factor", "the variance divides by n - 1", _normalised(axis, _inside, 1)),
            ("wrong-function", "the root is missing", _normalised(axis, lambda v, eps: v + eps)),
            ("wrong-axis", "it normalises along the other axis", _normalised(-1 - axis, _inside)),
        ):
            yield Slip(kind, text, in_training(formula))

    def _of_other_ops(self) -> Iterator[Slip]:
        row = self.problem.row
        for name, other in OPS.items():
            alike = [i.axes for i in other.inputs] == [i.axes for i in row.inputs]
            if alike and name not in (self.problem.name, "dropout"):
                twin = other.twin

                def predict(case: Case, twin: Twin = twin, known: Any = other.options) -> Answer:
                    options = {k: v for k, v in case.options.items() if k in known}
                    return self._ask(replace(case, options=options), twin=twin)

                yield Slip("wrong-function", f"{self.name} is that of {name}", predict)

    def specific(self, case: Case) -> Iterator[Slip]:
        op, twin, first = self.problem.name, self.oracle.twin, next(iter(case.inputs))
        if self.backward:
            text = "the backward ignores the upstream gradient"
            yield Slip("ignored-upstream", text, self._upstream(np.ones_like))
        if self.backward and len(case.inputs) == 1:
            kind = "mask" if op in ("relu", "dropout") else "missing-term"
            text = "the backward hands the upstream gradient on unchanged"
            yield Slip(kind, text, self._formula(lambda g, x, y, _: g.clone()))
        if op == "dropout":
            yield Slip("mask", f"the mask is not applied to {self.name}", self._ask)
            return
        yield from self._of_options()
        yield from self.transposes(case)
        if self.problem.row.elementwise:
            yield from self._of_activations(first)
        if op in ALONG_AXIS:
            yield from self._of_softmax()
        if op in NORM_AXES:
            yield from self._of_norms()
        if op == "cross_entropy":
            twice = self._twin(lambda x, *rest, **o: twin(x.softmax(-1), *rest, **o))
            yield Slip("wrong-function", "the softmax is applied twice", twice)
        if "target" in case.inputs:
            crossed = self._twin(
                lambda x, t, **o: twin(*torch.broadcast_tensors(x, t.squeeze(-1)), **o)
            )
            yield Slip("shape", "a prediction (n, 1) is broadcast against a target (n,)", crossed)
        if op:
            yield from self._of_other_ops()
        for limit in CLIP_LIMITS:

            def clip(array: Any, limit: int = limit) -> Any:
                return array.clip(-limit, limit)

            yield Slip("clipping", f"{first} is clipped at ±{limit}", self._input(first, clip))
            text = f"the upstream gradient is clipped at ±{limit}"
            yield Slip("clipping", text, self._upstream(clip))
        for one, other in permutations(case.inputs, 2) if len(case.inputs) < 4 else ():

            def exchanged(c: Case, one: str = one, other: str = other) -> Answer:
                return self._ask(replace(c, inputs=c.inputs | {one: c.inputs[other]}))

            yield Slip("wrong-argument", f"{other} is used where {one} belongs", exchanged)

    def missing_terms(self, case: Case) -> Iterator[Slip]:
        if not self.backward:
            for name in case.learns[1:]:
                yield Slip("missing-term", f"{name} is left out", self._input(name, np.zeros_like))
                yield Slip("missing-term", f"{name} is left out", self._input(name, np.ones_like))
            return
        for axis in range(case.upstream[0].ndim):
            text = (
                f"only the diagonal of the Jacobian: what each place along axis {axis} "
                "does to the others is left out"
            )
            yield Slip("missing-term", text, self._diagonal(axis))
        twin = UNFUSED.get(self.problem.name, self.oracle.twin)
        names: list[str] = []

        def look(outputs: list[Tensor]) -> None:
            names.extend(node.name().partition("Backward")[0] for node, _ in _edges(outputs))

        self._ask(case, twin=twin, meddle=look)
        cuts = [cut for size in (1, 2) for cut in combinations(range(len(names)), size)]
        for cut in cuts[:MAX_CUTS]:
            steps = " and ".join(names[number].lower() for number in cut)
            text = f"a missing term: a path of the chain rule, through {steps}, is left out"

            def predict(c: Case, cut: tuple[int, ...] = cut) -> Answer:
                return self._ask(c, twin=twin, meddle=_cutting(cut))

            yield Slip("missing-term", text, predict)
