"""Asks torch about one example of an op."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scratchnet.plumbing.errors import InputError, require

from ..core.arrays import to_torch
from ..core.example import Example
from ..core.expected import Expectations, Key, Probed, Results, agrees, shares
from ..core.precision import Precision
from ..core.report import Undecidable
from ..oracle import probes
from ..oracle.bound import Bound, Meter, Mode
from ..oracle.device import torch_side
from ..oracle.reading import read_expected, read_results
from ..oracle.subgradients import Samples, impossible
from .candidate import output_keys

Twin = Callable[..., Any]
FACTORS, LARGEST = 3, 1e5


def _largest(example: Example) -> float:
    """Of its numbers, from 1 to the largest that are drawn. A mask's infinity is none."""
    arrays = (a for a in (*example.inputs.values(), *chain(*example.batches)) if a.size)
    sizes = (max(float(a.max()), -float(a.min())) for a in arrays)
    return min(max([1.0, *filter(math.isfinite, sizes)]), LARGEST)


def flattened(outputs: Any) -> Iterator[Tensor]:
    if isinstance(outputs, (tuple, list)):
        for output in outputs:
            yield from flattened(output)
    elif isinstance(outputs, Tensor) and outputs.is_floating_point():
        yield outputs


@dataclass(frozen=True)
class TorchOp:
    twin: Twin
    outputs: int | None  # how many of them count
    precision: Precision
    device: torch.device
    # Sees the outputs and inputs before the backward pass; a diagnosis plants a bug with it.
    meddle: Callable[[list[Tensor], dict[str, Tensor]], None] | None = None

    @contextmanager
    def _asking(self, example: Example, bounded: bool = False) -> Iterator[None]:
        with torch_side(self.device):
            try:
                yield
            except (Undecidable, torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except Exception as error:
                if bounded and not self.meddle:
                    self.plain(example)  # raises if the fault is not the bound's own
                    raise Undecidable(f"the bound could not follow torch ({error!r})") from error
                shapes = ", ".join(f"{name} {x.shape}" for name, x in example.inputs.items())
                raise InputError(f"the torch side failed on {shapes}: {error}") from error

    def forward(self, example: Example, dtype: str = "float64", tracking: Any = None) -> Any:
        """The inputs, options and outputs, as tensors."""
        inputs = {name: to_torch(x, self.device, dtype) for name, x in example.inputs.items()}
        options = {name: to_torch(x, self.device, dtype) for name, x in example.options.items()}
        for name in example.learns:
            if isinstance(tracking, Mode):
                tracking.given(inputs[name], name in example.parameters)
            inputs[name].requires_grad_()
        with tracking or nullcontext():
            outputs = list(flattened(self.twin(*inputs.values(), **options)))[: self.outputs]
        require(outputs, "it returned no floating-point tensor")
        return inputs, options, outputs

    def _run(self, example: Example, bound: Mode | None) -> tuple[dict[Key, Tensor], Any]:
        """Without an upstream gradient, only the forward."""
        dtype, tracking = ("float64", bound) if bound else (self.precision.held, nullcontext())
        if isinstance(bound, Bound) and not self.precision.fitting:
            # Taken in another order, a product may underflow before it meets its large factors.
            bound.floor = bound.underflow * _largest(example) ** FACTORS
        inputs, options, outputs = self.forward(example, dtype, tracking)
        found = dict(zip(output_keys(len(outputs)), outputs))
        found |= {Key("forward", name): options[name] for name in example.updated}
        if example.batches and example.learns:
            given, shapes = ([tuple(a.shape) for a in s] for s in (example.upstream, outputs))
            require(given == shapes, f"the upstream gradient has shape {given}; expected {shapes}")
            if self.meddle:
                self.meddle(outputs, inputs)
            upstream = [to_torch(np.asarray(g), self.device, dtype) for g in example.upstream]
            for g in upstream if bound and self.precision.half else ():
                bound.given(g, False)  # type: ignore[union-attr]
            live = [(y, g) for y, g in zip(outputs, upstream) if y.requires_grad]
            require(live, "its output has no gradient")
            with tracking:
                (ys, gs), learning = zip(*live), [inputs[name] for name in example.learns]
                gradients = torch.autograd.grad(ys, learning, gs, materialize_grads=True)
            found |= {Key("backward", name): g for name, g in zip(example.learns, gradients)}
        return found, inputs

    def shapes(self, example: Example) -> list[tuple[int, ...]]:
        """Those of the outputs."""
        with self._asking(example):
            return [tuple(y.shape) for y in self.forward(example)[2]]

    def dtypes(self, example: Example) -> list[torch.dtype]:
        """Those of the outputs, from inputs in float64."""
        with self._asking(example):
            return [y.dtype for y in self.forward(example)[2]]

    def promotes(self, example: Example) -> bool:
        """Whether torch too answers in float64, given the candidate's dtype."""
        with self._asking(example):
            outputs = self.forward(example, self.precision.held)[2]
        return any(y.dtype == torch.float64 for y in outputs)

    def plain(self, example: Example) -> Results:
        """What torch itself gets in the candidate's dtype, or in float32 for half precision."""
        with self._asking(example):
            return read_results(self._run(example, None)[0])

    def expected(self, example: Example) -> Expectations:
        """With torch's own choice at each kink."""
        return self._under(example, Bound(self.precision))

    def _under(self, example: Example, bound: Bound) -> Expectations:
        with self._asking(example, bounded=True):
            return read_expected(bound, self._run(example, bound)[0])

    def at_kinks(self, example: Example, yours: Results | None = None) -> Expectations:
        """Spans of the valid subgradients, but for those of `yours` that cannot be one."""
        with self._asking(example, bounded=True):
            found, inputs = self._run(example, bound := Bound(self.precision, lenient=True))
            spans = read_expected(bound, found)
        # Where torch's own float32 overflows, the function as written has no answer.
        for key, own in self.plain(example).items() if self.precision.name != "float64" else ():
            value = np.where(np.isfinite(own), spans[key].value, np.nan)
            spans[key] = replace(spans[key], value=value)
        places = {inputs[name].untyped_storage().data_ptr(): name for name in example.learns}
        tied = [places.get(x.untyped_storage().data_ptr(), "") for x in bound.maxima]
        direct = bool(tied) and all(tied) and not any(bound.kinks)
        for name in tied if direct else ():
            ties = np.unique(example.inputs[name], return_inverse=True)[1].ravel()
            spans[Key("backward", name)] = replace(spans[Key("backward", name)], ties=ties)
        grads = {key: array for key, array in (yours or {}).items() if key.stage == "backward"}
        if grads and any(bound.ties) and all(agrees(grads[key], spans[key]) for key in grads):
            for key in impossible(grads, self.precision, partial(self._under, example)):
                del spans[key]
        return spans

    def probed(self, example: Example, results: Results, torchs: Expectations) -> Probed:
        """Without results, as for a baseline, any valid decision at a kink gets room."""
        values = {key: expected.value for key, expected in torchs.items()}
        with self._asking(example, bounded=True):
            return probes.probed(
                self.precision, lambda p: self._run(example, p)[0], values, results
            )

    def tied(self, example: Example) -> bool:
        self._under(example, bound := Bound(self.precision, lenient=True))
        return any(bound.ties)

    def varies(self, example: Example, yours: Results) -> bool:
        """Whether valid subgradients differ at any place where `yours` is not torch's."""
        (samples := Samples(self.precision, partial(self._under, example))).grow(12)
        off = {k: shares(yours[k], e) > 1 for k, e in self.expected(example).items() if k in yours}
        return any(np.isinf(samples.fixed(key).bound[places]).any() for key, places in off.items())

    def cost(self, example: Example) -> float:
        """Of `expected`, roughly in seconds."""
        with self._asking(example):
            self.forward(example, tracking=(meter := Meter()))
        return (
            1e-4 * meter.operators + 1e-7 * (meter.elements + example.size) + 1e-9 * meter.products
        )

    def takes_logits(self, example: Example) -> bool:
        with self._asking(example):
            nodes = [y.grad_fn for y in self.forward(example)[2]]
        for node in filter(None, nodes):
            nodes += [child for child, _ in node.next_functions if child not in nodes]
        return any(re.match("(Log)?Softmax|Logsumexp", node.name()) for node in nodes if node)
