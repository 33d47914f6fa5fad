"""Known slips, each a prediction of what a tensor would be if the code had made it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..answers import Answer
from ..bound import Bound
from ..device import read_answers, to_torch
from .candidate import Case
from .oracle import Oracle
from .problem import Problem
from .table import OPS, RUNNING, Twin
from .variants import with_slope

CLIP_LIMITS = (1, 5, 10, 15, 20, 30, 50, 100, 500)
RATES = (1.0, 0.5, 0.1, 0.05, 0.01, 0.001)


class Slip(NamedTuple):
    kind: str
    text: str
    predict: Callable[[Case], Answer]


def normalised(axis: int, root: Callable[[Tensor, float], Tensor], correction: int = 0) -> Twin:
    def twin(x: Tensor, weight: Any = 1.0, bias: Any = 0.0, eps: float = 1e-5, **_: Any) -> Any:
        centred = x - x.mean(axis, keepdim=True)
        variance = centred.square().sum(axis, keepdim=True) / (x.shape[axis] - correction)
        return centred / root(variance, eps) * weight + bias

    return twin


def eps_inside(variance: Tensor, eps: float) -> Tensor:
    return (variance + eps).sqrt()


NORM_AXES = {"layer_norm": -1, "batch_norm": 0}
# Each derivative as a function of the output, which is how it is usually written.
FROM_OUTPUT: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda y: y * (1 - y),
    "tanh": lambda y: 1 - y * y,
}
ALONG_AXIS: dict[str, Callable[[Tensor, Tensor, Any], Tensor]] = {
    "softmax": lambda g, y, axis: y * (g - (g * y).sum(axis, keepdim=True)),
    "log_softmax": lambda g, y, axis: g - y.exp() * g.sum(axis, keepdim=True),
}


def _whole_columns(twin: Twin, x: Tensor, target: Tensor, **options: Any) -> Any:
    hit = (target[:, None] == torch.arange(x.shape[1], device=x.device)).any(0).to(x.dtype)
    value = twin(x, target, **options)
    return with_slope(x, value, (x.softmax(-1) - hit) / len(x))


class Slips:
    """The slips that could account for one wrong tensor, the most specific first."""

    def __init__(self, problem: Problem, oracle: Oracle, name: str) -> None:
        # A slip may leave an op's domain, and on a GPU that failed assertion would be fatal.
        oracle = replace(oracle, device=torch.device("cpu")) if problem.name else oracle
        self.problem, self.oracle, self.name = problem, oracle, name
        self.backward = name.startswith("grad ")

    def ask(self, case: Case, name: str | None = None, **changes: Any) -> Answer:
        if not self.backward:
            case = replace(case, upstream=[])  # the output's shape may be another
        return replace(self.oracle, **changes).answers(case)[name or self.name]

    def _twin(self, twin: Twin) -> Callable[[Case], Answer]:
        return lambda case: self.ask(case, twin=twin)

    def with_input(self, name: str, change: Callable[[Any], Any]) -> Callable[[Case], Answer]:
        return lambda c: self.ask(replace(c, inputs=c.inputs | {name: change(c.inputs[name])}))

    def _upstream(self, change: Callable[[Any], Any]) -> Callable[[Case], Answer]:
        return lambda c: self.ask(replace(c, upstream=[np.asarray(change(g)) for g in c.upstream]))

    def _option(self, name: str, change: Callable[[Any], Any]) -> Callable[[Case], Answer]:
        return lambda c: self.ask(
            replace(c, options=c.options | {name: change(c.options.get(name))})
        )

    def _formula(self, formula: Callable[..., Tensor]) -> Callable[[Case], Answer]:
        """`formula(g, x, y, options)`, for an op of one input."""

        def predict(case: Case) -> Answer:
            arrays = case.upstream[0], next(iter(case.inputs.values()))
            g, x = (to_torch(array, self.oracle.device) for array in arrays)
            with Bound(self.oracle.dtype) as bound:
                value = formula(g, x, self.oracle.twin(x, **case.options), case.options)
            return read_answers(bound, {"": (value, "backward")}, self.oracle.dtype)[""]

        return predict

    def _reshaped(self, change: Callable[[Any], Any]) -> Callable[[Case], Answer]:
        return lambda c: Answer(change((a := self.ask(c)).value), change(a.bound), a.stage)

    def _after_update(self, rate: float, case: Case) -> Answer:
        weight = case.inputs["weight"] - rate * self.ask(case, "grad weight").value
        return self.with_input("weight", lambda _: weight)(case)

    def transposes(self, case: Case) -> Iterator[Slip]:
        def flip(array: Any) -> Any:
            return array.swapaxes(-1, -2)

        yield Slip("transpose", f"{self.name} is transposed", self._reshaped(flip))
        for name in case.learns:
            text = f"a transpose of {name} is left out, or is one too many"
            yield Slip("transpose", text, self.with_input(name, flip))
        if self.backward:
            yield Slip("transpose", "the upstream gradient is transposed", self._upstream(flip))
            for other in (f"grad {name}" for name in case.learns):
                text = f"the gradients come back in another order: this is {other}"
                yield Slip("swapped", text, lambda c, other=other: self.ask(c, other))  # type: ignore[misc]
        if self.problem.name == "conv2d":
            flipped = self.with_input("weight", lambda weight: weight[..., ::-1, ::-1])
            yield Slip("transpose", f"the kernel is the wrong way round for {self.name}", flipped)

    def _of_options(self) -> Iterator[Slip]:
        for name, values in self.problem.row.options.items() if self.backward else ():
            for value in values[1:] if name not in self.problem.passed else ():
                text = f"the backward is that for {name}={value!r}, and the forward is not"
                yield Slip("wrong-function", text, self._option(name, lambda _, v=value: v))  # type: ignore[misc]
        for name in [*self.problem.varied, *self.problem.pinned]:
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
                y = self.ask(case, "output").value.astype(self.oracle.dtype)
                return self.ask(replace(case, inputs={x: y}))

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

        if self.backward:
            text = "the backward uses the input where the output belongs"
            yield Slip(
                "wrong-argument", text, self._formula(lambda g, x, y, o: along(g, x, o["dim"]))
            )
            text = "the backward uses log-probabilities where probabilities belong"
            predict = self._formula(lambda g, x, y, o: g - y * g.sum(o["dim"], keepdim=True))
            yield Slip("wrong-argument", text, predict)

    def _of_norms(self) -> Iterator[Slip]:
        axis, twin = NORM_AXES[self.problem.name], self.oracle.twin

        def in_training(formula: Twin) -> Callable[[Case], Answer]:
            return self._twin(lambda *t, **o: (formula if o.get("training", 1) else twin)(*t, **o))

        if self.name in RUNNING:
            frozen = self._option("momentum", lambda _: 0.0)
            yield Slip("running-statistics", f"{self.name} is never updated", frozen)

            def deviation(correction: int, x: Tensor, *affine: Tensor, **options: Any) -> Any:
                running = options["running_var"]
                y = twin(x, *affine, **options | {"running_var": running.clone()})
                spread = x.detach().std(0, correction=correction)
                running.lerp_(spread, options.get("momentum", 0.1) * options.get("training", 1))
                return y

            for correction in (0, 1):
                text = "the running variance tracks the standard deviation"
                yield Slip("running-statistics", text, self._twin(partial(deviation, correction)))

        def rescaled(x: Tensor, *affine: Tensor, **options: Any) -> Any:
            variance = x.detach().var(axis, correction=0, keepdim=True)
            ratio = eps_inside(variance, options.get("eps", 1e-5)) / variance.sqrt()
            return twin(with_slope(x, x, ratio.expand_as(x)), *affine, **options)

        yield Slip("eps", "eps is missing from the backward's divisor", in_training(rescaled))
        for kind, text, formula in (
            ("eps", "eps is outside the root", normalised(axis, lambda v, eps: v.sqrt() + eps)),
            ("eps", "eps is missing", normalised(axis, lambda v, eps: v.sqrt())),
            ("size-factor", "the variance divides by n - 1", normalised(axis, eps_inside, 1)),
            ("wrong-function", "the root is missing", normalised(axis, lambda v, eps: v + eps)),
            ("wrong-axis", "it normalises along the other axis", normalised(-1 - axis, eps_inside)),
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
                    return self.ask(replace(case, options=options), twin=twin)

                yield Slip("wrong-function", f"{self.name} is that of {name}", predict)

    def specific(self, case: Case) -> Iterator[Slip]:
        op, twin, first = self.problem.name, self.oracle.twin, next(iter(case.inputs))
        if self.backward:
            text = "the backward ignores the upstream gradient"
            text += "" if case.upstream[0].ndim else "; loss() multiplies it in for you"
            yield Slip("ignored-upstream", text, self._upstream(np.ones_like))
        if self.backward and len(case.inputs) == 1:
            kind = "mask" if op in ("relu", "dropout") else "missing-term"
            text = "the backward hands the upstream gradient on unchanged"
            yield Slip(kind, text, self._formula(lambda g, x, y, _: g.clone()))
            text = "the backward applies the forward map, where its transpose belongs"
            linear = self._formula(lambda g, x, y, options: twin(g, **options))
            yield from [Slip("transpose", text, linear)] * (not op)
        if op == "dropout":
            yield Slip("mask", f"the mask is not applied to {self.name}", self.ask)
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
            text = "[:, target] selects whole columns, where [arange(n), target] belongs"
            yield Slip("wrong-axis", text, self._twin(partial(_whole_columns, twin)))
        if op == "linear" and self.name == "grad x":
            text = "the weights are updated before the gradient passes through them"
            yield from (Slip("stale-weights", text, partial(self._after_update, r)) for r in RATES)
        if "target" in case.inputs:
            crossed = self._twin(
                lambda x, t, **o: twin(*torch.broadcast_tensors(x.reshape(-1, 1), t.flatten()), **o)
            )
            yield Slip("shape", "a prediction (n, 1) is broadcast against a target (n,)", crossed)
        if op:
            yield from self._of_other_ops()
        reals = [item.name for item in self.problem.inputs if op or item.kind == "real"]
        for one, other in permutations(reals, 2) if len(case.inputs) < 4 else ():

            def exchanged(c: Case, one: str = one, other: str = other) -> Answer:
                return self.ask(replace(c, inputs=c.inputs | {one: c.inputs[other]}))

            yield Slip("wrong-argument", f"{other} is used where {one} belongs", exchanged)

    def clips(self, case: Case) -> Iterator[Slip]:
        first = next(iter(case.inputs))
        for limit in CLIP_LIMITS:

            def clip(array: Any, limit: int = limit) -> Any:
                return array.clip(-limit, limit)

            yield Slip("clipping", f"{first} is clipped at ±{limit}", self.with_input(first, clip))
            text = f"the upstream gradient is clipped at ±{limit}"
            yield Slip("clipping", text, self._upstream(clip))
