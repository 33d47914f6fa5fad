"""Runs a differentiable torch callable on one example, under its author's own settings."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from scratchnet.ops import Array

from ..core.arrays import to_torch
from ..core.call import Call
from ..core.candidate import Breakage, Crash, Step, invoke, snapshot, unexpected
from ..core.example import Example
from ..core.expected import OUTPUT, Key, Results, Stage
from ..core.layout import Layout
from ..core.variant import FIXED_MASK, Variant, Variants
from ..ops import masks
from ..ops.candidate import output_keys
from ..ops.torch_op import flattened
from ..oracle.device import is_lost, resolve
from .calling import callable_of, parameters_by_name
from .memory import Allocations, Loan
from .stock import StockKernelsInFloat32

UPSTREAM, ITS_OUTPUT = "the upstream gradient", "its output"
OVERWRITES = {
    "": Variant("overwrites_inputs", "it overwrites its inputs", sought=False),
    UPSTREAM: Variant("overwrites_upstream", f"it overwrites {UPSTREAM}", sought=False),
    ITS_OUTPUT: Variant("overwrites_output", "its backward overwrites its output", sought=False),
}
OWN_DTYPE = Variant("own_dtype", "its output has a dtype of its own", sought=False)
BY_DESIGN = (*OVERWRITES.values(), OWN_DTYPE)
# What an example's manner may hold.
TWICE, FIRST_ALONE, LAST_ALONE = "twice", "first output alone", "last output alone"
CLEAN_AROUND, CLEAN_NEW = "zeros around inputs", "zeros in new tensors"
STOCK_WIDENED = "torch's own kernels in float32"


class _Computed(torch.autograd.Function):
    """The same memory, as if an earlier layer had made it: a leaf may not be edited in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return g


class Pending(NamedTuple):
    """A call whose backward has not run yet."""

    example: Example
    outputs: list[Tensor]
    leaves: list[Tensor]
    state: dict[str, Tensor]  # options that it updates in place


class Candidate:
    def __init__(
        self,
        call: Call,
        variants: Variants,
        example: Example,
        watch: Callable[[nn.Module], None] | None = None,
    ) -> None:
        self.call, self.variants, self.example = call, variants, example
        self.device = resolve(call.device)
        self.layout = Layout(variants, call.precision.held)
        self.loans: list[Loan] = []
        self.allocations = Allocations(CLEAN_NEW not in example.manner)
        self.stock = StockKernelsInFloat32()
        self.parameters = {
            name: nn.Parameter(self._lend(name, example.inputs[name]), name in example.learns)
            for name in parameters_by_name(call.first)
        }
        self.function, module = callable_of(call, self.parameters)
        if watch:
            watch(module)

    def _lend(self, name: str, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        example, (layout, _, whom) = self.example, self.example.view.partition(" ")
        if example.classes and array.dtype.kind == "i":
            array = self.layout.give_labels(array, example.classes)
        else:
            array = self.layout.give(array, name in example.parameters)
        is_input = name != UPSTREAM and name not in parameters_by_name(self.call.first)
        meant = whom == name.replace(UPSTREAM, "upstream") or (whom == "inputs" and is_input)
        # An example that was widened, to see whether only digits were lost, stays so.
        dtype = self.call.dtype if self.call.precision.half else array.dtype.name
        values = to_torch(array, self.device, dtype)
        loan = Loan(name, values, layout * meant, CLEAN_AROUND not in example.manner)
        self.loans.append(loan)
        return loan.tensor

    def _run(self, stage: Stage, function: Callable[[], Any]) -> Any:
        def finished() -> Any:
            widened = STOCK_WIDENED in self.example.manner
            with self.allocations, self.stock if widened else nullcontext():
                result = function()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)  # or its error would surface somewhere else
            return result

        try:
            return invoke(stage, stage, finished)
        except Breakage as breakage:
            if is_lost(self.device):
                raise Crash(self.example, breakage) from None
            raise

    def forward(self, example: Example) -> Pending:
        leaves = {
            name: self.parameters[name] if name in self.parameters else self._lend(name, array)
            for name, array in example.inputs.items()
        }
        inputs = [
            _Computed.apply(x.requires_grad_()) if name in example.learns else x
            for name, x in leaves.items()
            if name not in self.parameters
        ]
        keywords = {name: self._lend(name, value) for name, value in example.keywords.items()}
        returned = self._run("forward", lambda: self.function(*inputs, **keywords))
        count = len(example.upstream)
        if len(outputs := list(flattened(returned))[:count]) < count:
            wanted = f"{count} floating-point tensor{'s' * (count > 1)}"
            raise unexpected("your forward returned", returned, wanted, "forward")
        state = {name: keywords[name] for name in example.updated}
        return Pending(example, outputs, [leaves[name] for name in example.learns], state)

    def backward(self, pending: Pending, again: bool = False) -> list[Tensor]:
        example, pairs = pending.example, [*zip(pending.outputs, pending.example.upstream)]
        pairs = pairs[:1] if FIRST_ALONE in example.manner else pairs
        pairs = pairs[-1:] if LAST_ALONE in example.manner else pairs
        live = [(y, self._lend(UPSTREAM, np.asarray(g))) for y, g in pairs if y.requires_grad]
        if not live:
            return [torch.zeros_like(leaf) for leaf in pending.leaves]
        ys, gs = zip(*live)
        return self._run(  # type: ignore[no-any-return]
            "backward",
            lambda: torch.autograd.grad(ys, pending.leaves, gs, again, materialize_grads=True),
        )

    def _take(self, tensor: Tensor, key: Key, axes: int) -> Array:
        array = snapshot(tensor.to_dense(), key, key.stage, self.call.dtype)
        return self.layout.take(array, axes, key.name in self.example.parameters)

    def _outputs(self, pending: Pending) -> Results:
        triples = zip(output_keys(len(pending.outputs)), pending.outputs, self.example.upstream)
        state = ((Key("forward", name), tensor) for name, tensor in pending.state.items())
        results = {key: self._take(y, key, g.ndim) for key, y, g in triples}
        return results | {key: self._take(tensor, key, 1) for key, tensor in state}

    def _gradients(self, tensors: list[Tensor]) -> Results:
        keys = (Key("backward", name) for name in self.example.learns)
        inputs = self.example.inputs
        return {key: self._take(g, key, inputs[key.name].ndim) for key, g in zip(keys, tensors)}

    def _edit(self, name: str, stage: Stage) -> Breakage | None:
        if (design := OVERWRITES.get(name, OVERWRITES[""])) in self.variants:
            return None
        text = f"your {stage} overwrites {name} (if that is by design, accept {design.name!r})"
        return Breakage("mutation", text, stage)

    def _damage(self, stage: Stage) -> Breakage | None:
        if shape := self.allocations.overrun():
            text = f"your {stage} writes past the end of a new tensor of shape {tuple(shape)}"
            return Breakage("out-of-bounds", text, stage)
        for loan in self.loans:
            edited, around = loan.damage()
            if around:
                return Breakage("out-of-bounds", f"your {stage} writes outside {loan.name}", stage)
            unasked = edited and loan.name not in self.example.updated
            if unasked and (breakage := self._edit(loan.name, stage)):
                return breakage
        return None

    def _other_dtype(self, pending: Pending) -> Breakage | None:
        keys, dtypes = output_keys(len(pending.outputs)), self.example.output_dtypes
        given = next(loan.tensor.dtype for loan in self.loans if loan.tensor.is_floating_point())
        for key, y, dtype in zip(
            keys, pending.outputs, () if OWN_DTYPE in self.variants else dtypes
        ):
            if y.dtype != (wanted := getattr(torch, dtype) if dtype else given):
                text = f"{key} is {y.dtype}, and torch's is {wanted}"
                text += f" (if that is by design, accept {OWN_DTYPE.name!r})"
                return Breakage("dtype", text, "forward")
        return None

    def _passes(self, results: Results) -> Iterator[Breakage | None]:
        """Fills in the results as they come, and yields what went wrong on the way."""
        example, pending = self.example, self.forward(self.example)
        yield self._damage("forward") or self._other_dtype(pending)
        others = [*map(self.forward, example.meanwhile)]
        results |= (outputs := self._outputs(pending))
        shapes = zip(outputs.values(), example.upstream)
        if not example.learns or any(y.shape != g.shape for y, g in shapes):
            return
        gradients = self.backward(pending, again=TWICE in example.manner)
        for other in others:
            self.backward(other)
        results |= self._gradients(gradients)
        yield self._damage("backward")
        if any(a.tobytes() != outputs[k].tobytes() for k, a in self._outputs(pending).items()):
            aliased = OVERWRITES[""] in self.variants  # the output may be an input's memory
            yield None if aliased else self._edit(ITS_OUTPUT, "backward")
        if TWICE in example.manner:
            results |= self._gradients(self.backward(pending))

    @torch.enable_grad()
    def step(self) -> tuple[Step, Breakage | None]:
        """What it gave before it broke is judged too."""
        results, example, breakages, kept, fixed = Results(), self.example, [], None, False
        try:
            for breakage in self._passes(results):
                breakages.append(breakage)
            if example.drop_rate is not None and results[OUTPUT].shape == example.upstream[0].shape:
                second = self._outputs(self.forward(example))[OUTPUT]
                kept, fixed = masks.recovered(example, results, second)
                breakages.append(masks.flaw_of(kept, example.drop_rate))
        except Breakage as breakage:
            breakages.append(breakage)
        first = next(filter(None, breakages), None)
        needs = (FIXED_MASK,) * (fixed and not first)
        return Step(None, results, kept=kept, needs=needs, notes=self.stock.notes), first


def run(call: Call, variants: Variants, example: Example) -> Iterator[Step]:
    with torch.inference_mode(False):
        step, breakage = Candidate(call, variants, example).step()
    yield from [step] * bool(step.results)
    if breakage:
        raise breakage
