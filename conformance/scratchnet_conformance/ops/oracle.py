"""Asks torch about one case."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scratchnet.errors import InputError, require

from ..answers import Answers, Results, compare
from ..bound import Bound, NoRule
from ..device import read_answers, to_numpy, to_torch, torch_side_note
from . import fill
from .candidate import Case, Lenient, output_names
from .table import Twin

Found = dict[str, tuple[Tensor, str]]


def _flattened(outputs: Any) -> Iterator[Tensor]:
    if isinstance(outputs, (tuple, list)):
        for output in outputs:
            yield from _flattened(output)
    elif isinstance(outputs, Tensor) and outputs.is_floating_point():
        yield outputs


@dataclass
class Oracle:
    twin: Twin
    outputs: int | None
    dtype: str
    device: torch.device
    # Sees outputs and inputs before the backward pass; a diagnosis plants a slip with it.
    meddle: Callable[[list[Tensor], dict[str, Tensor]], None] | None = None

    def _upstream(self, case: Case, outputs: list[Tensor]) -> None:
        shapes = [tuple(output.shape) for output in outputs]
        if not case.upstream:
            rng = np.random.default_rng(case.seed + 1)
            drawn = (fill.upstream(rng, shape, case.regime) for shape in shapes)
            case.upstream = [np.asarray(g, self.dtype) for g in drawn]
        given = [g.shape for g in case.upstream]
        require(given == shapes, f"the upstream gradient has shape {given}; expected {shapes}")

    def _run(self, case: Case, bound: Bound | None, dtype: str) -> tuple[Found, dict[str, Tensor]]:
        inputs = {name: to_torch(array, self.device, dtype) for name, array in case.inputs.items()}
        learning = [inputs[name].requires_grad_() for name in case.learns]
        options = {
            name: to_torch(value, self.device, dtype) if isinstance(value, np.ndarray) else value
            for name, value in case.options.items()
        }
        tracking: Any = bound or nullcontext()
        try:
            with tracking:
                outputs = list(_flattened(self.twin(*inputs.values(), **options)))[: self.outputs]
            require(outputs, "it returned no floating-point tensor")
            self._upstream(case, outputs)
            if self.meddle:
                self.meddle(outputs, inputs)
            upstream = [to_torch(g, self.device, dtype) for g in case.upstream]
            live = [(y, g) for y, g in zip(outputs, upstream) if y.requires_grad]
            require(live, "its output has no gradient")
            with tracking:
                ys, gs = zip(*live)
                gradients = torch.autograd.grad(ys, learning, gs, materialize_grads=True)
        except (NoRule, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            if bound and not self.meddle:
                self._run(case, None, dtype)  # raises if the fault is not the bound's own
                raise NoRule(f"{type(error).__name__}: {error}") from error
            shapes = ", ".join(f"{name} {array.shape}" for name, array in case.inputs.items())
            raise InputError(f"the torch side failed on {shapes}: {error}") from error
        found = {name: (y, "forward") for name, y in zip(output_names(len(outputs)), outputs)}
        found |= {name: (options[name], "forward") for name in case.updated}
        found |= {f"grad {name}": (g, "backward") for name, g in zip(case.learns, gradients)}
        return found, inputs

    def answers(self, case: Case, dtype: str | None = None) -> Answers:
        """With torch's own choice at each kink. Draws the upstream gradient if there is none."""
        bound = Bound(dtype or self.dtype)
        return read_answers(bound, self._run(case, bound, "float64")[0], self.dtype)

    def plain(self, case: Case) -> Results:
        """What torch itself gets in the candidate's dtype."""
        found = self._run(case, None, self.dtype)[0]
        return dict(zip(found, to_numpy([tensor for tensor, _ in found.values()])))

    def lenient(self, case: Case) -> Lenient:
        bound = Bound(self.dtype, lenient=True)
        found, inputs = self._run(case, bound, "float64")
        answers = read_answers(bound, found, self.dtype)
        if self.dtype != "float64":
            # Where torch's own float32 overflows, the function as written has no answer.
            for name, own in self.plain(case).items():
                answers[name].value = np.where(np.isfinite(own), answers[name].value, np.nan)
        places = {inputs[name].untyped_storage().data_ptr(): name for name in case.learns}
        tied = [places.get(x.untyped_storage().data_ptr()) for x in bound.maxima]
        only_ties = None not in tied and not any(bound.kinks)
        return answers, [name for name in tied if name and only_ties]

    def own_error(self, case: Case, answers: Answers) -> str:
        """Holds torch's result in the candidate's dtype to the same bound."""
        own = self.plain(case)
        if any(compare(own[name], answer).wrong for name, answer in answers.items()):
            for name, answer in self.lenient(case)[0].items():
                if (outcome := compare(own[name], answer)).wrong:
                    return torch_side_note(name, self.dtype, self.device, outcome.used)
        return ""
