"""Before each step torch takes the candidate's weights, so no drift enters the verdict."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scratchnet.data.examples import Batch
from scratchnet_reference import Twin

from ..answers import Answer, Answers, compare
from ..bound import Bound
from ..conventions import Accepted
from ..device import read_answers, to_numpy, torch_side_note
from ..ops.slips import FROM_OUTPUT
from ..ops.variants import with_slope
from .candidate import Case, Step
from .side import Side

# Each activation's function, and its derivative in terms of the output.
ACTIVATIONS: dict[type, Callable[[Tensor], Tensor]] = {
    nn.Sigmoid: FROM_OUTPUT["sigmoid"],
    nn.Tanh: FROM_OUTPUT["tanh"],
    nn.ReLU: lambda y: (y > 0).to(y.dtype),
}
WHOLE_PASS = {
    "stale weights": (
        "stale-weights",
        "weights are updated before the gradient passes through them",
    ),
    "never zeroed": ("leftover-state", "gradients add up from step to step, never reset"),
    "never zeroed: bias": ("leftover-state", "the bias gradients add up from step to step"),
    "never zeroed: weight": ("leftover-state", "the weight gradients add up from step to step"),
    "untransposed": ("transpose", "the backward uses a square weight the wrong way round"),
}
SLOPES = {
    "no slope": ("missing-term", "is left out, or is 1 everywhere"),
    "slope of input": ("wrong-argument", "is written for the output but given the input"),
    "sigmoid's slope": ("wrong-function", "is that of a sigmoid"),
    "tanh's slope": ("wrong-function", "is that of tanh"),
    "slope applied twice": ("wrong-argument", "is written for the input but given the output"),
}
PLACES = {
    "hidden": "the hidden activations'",
    "last": "the last activation's",
    "all": "each activation's",
}


def backward_slips(model: nn.Module) -> Iterator[tuple[Accepted, str, str]]:
    """Each slip's switch, kind and wording."""
    for switch, (kind, text) in WHOLE_PASS.items():
        yield {switch: None}, kind, text
    masks = any(isinstance(module, nn.ReLU) for module in model.modules())
    for slope, (kind, text) in SLOPES.items():
        for place, whose in PLACES.items():
            masked = masks and slope == "no slope" and place == "hidden"
            yield (
                {f"{slope}: {place}": None},
                "mask" if masked else kind,
                f"{whose} slope {text}",
            )


def _bend_slopes(model: nn.Module, accepted: Accepted) -> None:
    modules = list(model.modules())
    for module in modules:
        places = ("all", "last" if module is modules[-1] else "hidden")
        slope = next((s for s in SLOPES for place in places if f"{s}: {place}" in accepted), None)
        if slope and type(module) in ACTIVATIONS:

            def bend(module: Any, inputs: Any, y: Tensor, slope: str = slope) -> Tensor:
                x, derivative = inputs[0], ACTIVATIONS[type(module)]
                if other := FROM_OUTPUT.get(slope.partition("'")[0]):
                    return with_slope(x, y, other(y))
                at = x if slope == "slope of input" else module.forward(y)
                return with_slope(
                    x, y, torch.ones_like(x) if slope == "no slope" else derivative(at)
                )

            module.register_forward_hook(bend)


def _tight(answer: Answer) -> bool:
    """A gradient known to two thirds of float64's digits; saturation takes that away."""
    limit = np.finfo(np.float64).eps ** (2 / 3)
    return answer.stage != "backward" or answer.bound.max() <= limit * np.abs(answer.value).max()


class Lockstep:
    def __init__(
        self,
        twin: Twin,
        case: Case,
        accepted: Accepted,
        device: torch.device,
        dtype: str,
        steps: int = 0,
    ) -> None:
        self.accepted, self.dtype = accepted, dtype
        self.bound = Bound(dtype, lenient=True, centred=False)
        self.side = Side(twin, case, accepted, device, "float64", self.bound, steps)
        _bend_slopes(self.side.model, accepted)
        checks_torch = device.type == "cuda" and dtype != "float64"
        self.witness = Side(twin, case, accepted, device, dtype) if checks_torch else None
        self.torch_side_off = ""
        # In float64, and no step so far came near a kink, a tie or saturation.
        self.smooth = dtype == "float64"
        self.totals: dict[str, Tensor] = {}

    def _backward(self, step: Step | None, batch: Batch) -> Tensor:
        side, swapped = self.side, {}
        if step and "stale weights" in self.accepted:
            swapped = step.after
        elif step and "untransposed" in self.accepted:
            swapped = {k: v.T for k, v in step.before.items() if v.shape == v.shape[::-1]}
        if not step or not swapped:
            return side.backward(batch)
        side.model.zero_grad()
        with self.bound:
            x, target = side.tensors(batch)
            loss = side.twin.loss(side.model(x), target)
        side.load({name: array for name, array in swapped.items() if name in side.trained})
        with self.bound:
            loss.backward()
        side.load({name: step.before[name] for name in side.trained})
        return loss.detach()

    def _gradients(self) -> dict[str, Tensor]:
        grads = {name: p.grad for name, p in self.side.trained.items() if p.grad is not None}
        for name, gradient in grads.items():
            if self.accepted.keys() & {"never zeroed", f"never zeroed: {name.rpartition('.')[2]}"}:
                with self.bound:
                    self.totals[name] = gradient + self.totals.get(name, 0)
                grads[name] = self.side.trained[name].grad = self.totals[name]
        return grads

    def _hold_torch_to(self, answers: Answers, step: Step, batch: Batch) -> None:
        if self.witness and not self.torch_side_off:
            self.witness.load(step.before)
            own = {"loss": self.witness.backward(batch)}
            own |= {
                f"grad {k}": p.grad for k, p in self.witness.trained.items() if p.grad is not None
            }
            for name, array in zip(own, to_numpy(list(own.values()))):
                if (outcome := compare(array, answers[name])).wrong:
                    device = self.witness.device
                    self.torch_side_off = torch_side_note(name, self.dtype, device, outcome.used)

    def answers(self, batch: Batch, step: Step | None) -> Answers:
        """Without a `step`, torch goes on from its own weights and errors."""
        side, bound = self.side, self.bound
        if step:
            side.load(step.before)
        real = {name: p for name, p in side.state.items() if p.is_floating_point()}
        before = {name: p.detach().clone() for name, p in real.items()}
        found = {"loss": (self._backward(step, batch), "forward")}
        found |= {f"grad {name}": (g, "backward") for name, g in self._gradients().items()}
        side.update(step and step.grads)
        for name, p in real.items():
            if name in side.trained or not step or name in step.after:
                move = bound.track(before[name].neg_().add_(p.detach()), bound.error(p).clone())
                found[f"update {name}"] = move, "update"
        answers = read_answers(bound, found, self.dtype)
        if step:
            self._hold_torch_to(answers, step, batch)
        if "loss_after_update" in self.accepted:
            side.load(step.after if step else {})
            answers |= read_answers(bound, {"loss": (side.backward(batch), "forward")}, self.dtype)
        self.smooth = (
            self.smooth
            and not (bound.maxima or any(bound.kinks))
            and all(map(_tight, answers.values()))
        )
        bound.kinks.clear()
        bound.maxima.clear()
        return answers

    def diverged(self, loss: Answer) -> bool:
        """Past the root of the largest float, a product can overflow in any correct code."""
        return not abs(loss.value).max() < np.sqrt(np.finfo(self.dtype).max)
