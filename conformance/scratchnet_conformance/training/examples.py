"""Where a training check gets its twin, first weights and batches: a milestone, or the caller."""

import copy
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Any

import torch
from torch import nn

from scratchnet.data.examples import Data, Examples
from scratchnet.network import Network
from scratchnet.ops import Array
from scratchnet.plumbing.errors import InputError, require
from scratchnet.runs.options import milestone, takes_images
from scratchnet.runs.training import Run, prepare
from scratchnet_reference import TWINS, Twin
from scratchnet_reference.custom import custom, filters, stack

from ..core.arrays import cast, to_numpy, to_torch
from ..core.call import Call
from ..core.example import Choices, Example
from ..core.keywords import declared
from ..engine.check import Space
from ..ops.posing import require_small_enough
from .side import applied

SHORT_RUN, SMALL_BATCHES = 10, (1, 2, 3, 7)
LARGE_NETWORK = 10_000  # parameters; its long run is shorter
# Changing these leaves the milestone's own twin in force.
OUTSIDE_THE_TWIN = "lr seed dtype epochs batch_size spread weights first_bias".split()  # noqa: SIM905
Batches = Sequence[Sequence[Array]]
BATCHES = (
    "batches= takes a list of (inputs, targets) pairs of arrays; inputs may be a tuple or dict"
)


def _shapes(network: Network) -> list[Any]:
    return [layer.shapes for layer in network.layers]


def twin_of(run: Run) -> Twin:
    recipe, network, base = run.recipe, run.network, milestone(run.name)
    unchanged = {name: getattr(base.recipe, name) for name in OUTSIDE_THE_TWIN}
    fits = _shapes(base.lesson.network) == _shapes(network)
    if fits and replace(recipe, **unchanged) == base.recipe:
        twin = TWINS[run.name]()
        other_rate = partial(twin.optimizer, lr=recipe.lr)
        return twin if recipe.lr == base.recipe.lr else replace(twin, optimizer=other_rate)
    *channels, outputs = sizes = network.sizes
    front = nn.Sequential()
    if recipe.kernel:
        front = filters(channels, recipe.kernel, recipe.activation)
        sizes = front(torch.zeros(1, *run.data.train.x.shape[1:])).shape[1], outputs
    return custom(
        front + stack(sizes, recipe.activation, recipe.output, recipe.bias),
        recipe.loss,
        recipe.optimizer,
        perceptron=recipe.rule == "perceptron",
        cosine=recipe.schedule == "cosine",
        descended_share=recipe.descended_share,
        loss_offset=recipe.loss_offset,
        **recipe.hyper,
    )


class FromMilestone:
    def __init__(self, call: Call) -> None:
        for name in ("loss", "optimizer", "batches", "scheduler", "clip"):
            require(name not in call.details, f"{name}= goes with a module; use options= here")
        self.call, self.options = call, dict(call.details.get("options", {}))
        self.takes_rate = "lr" in declared(call.functions["train"], 2)
        self.first = prepare(milestone(call.like, **self.options))
        self.images = self.first.data.name if takes_images(call.like) else ""
        if self.images:
            self.options["data"] = self.first.data  # read once
        self.runs = call.profile.training_runs
        self.own_batch = self.first.recipe.batch_size or len(self.first.data.train)
        # Under filters one image costs as much as a whole batch does in a dense network.
        self.dear = bool(self.first.windows) and not call.profile.deep

    @property
    def space(self) -> dict[str, Sequence[Any]]:
        rows, own = len(self.first.data.train), self.own_batch
        sizes = [size for size in SMALL_BATCHES if size < rows]
        sizes += [] if self.dear else [64] * (rows > 64) + [own]
        return {
            "steps": (SHORT_RUN // 2 if self.dear else SHORT_RUN,),
            "batch_size": [own] if "batch_size" in self.options else sizes or [own],
            "rate": (1.0, 0.1, 0.5, 2.0)
            if self.takes_rate and "lr" not in self.options
            else (1.0,),
            "jostled": (False, True),
        }

    def corners(self) -> list[Choices]:
        """A short run that ends in a short batch, and the long run of the recipe itself."""
        profile = self.call.profile
        large = self.first.network.flat.size > LARGE_NETWORK
        steps = profile.long_run // (10 if self.dear else 5 if large else 1)
        whole_epoch = profile.deep and bool(self.images)
        sizes = self.space["batch_size"]
        return [
            {"batch_size": 3 if 3 in sizes else sizes[-1], "jostled": True},
            {
                "batch_size": sizes[-1],
                "free run": True,
                "steps": self.first.steps_per_epoch if whole_epoch else steps,
                "all rows": whole_epoch,
            },
            *[{"batch_size": self.own_batch, "steps": 2}] * (self.own_batch not in sizes),
        ]

    def _run(self, choices: Choices) -> Run:
        changes = {"seed": choices["seed"], "epochs": choices["steps"]}
        changes["dtype"] = self.call.precision.held
        changes["batch_size"] = choices["batch_size"]
        changes["lr"] = self.first.recipe.lr * choices["rate"]
        return prepare(milestone(self.call.like, **self.options | changes))

    def twin(self, choices: Choices) -> Twin:
        return twin_of(self._run(choices))

    def example(self, choices: Choices) -> Example:
        run, size, steps = self._run(choices), choices["batch_size"], choices["steps"]
        data: Data = run.data
        if not choices.get("all rows"):
            rows = run.rng.permutation(len(data.train))[: size * steps - size // 2]
            some = Examples(data.train.x[rows], data.train.y[rows], data.train.full_scale)
            data = replace(data, train=some)
        params = {}
        for name, start in run.network.parameters.items():
            noise = run.rng.normal(0, 0.05, start.shape) if choices["jostled"] else 0.0
            # Half precision holds these exactly, which keeps a baseline small.
            params[name] = cast(cast(start + noise, "float16"), self.call.dtype)
        some_batches = islice(replace(run, data=data).batches(), steps)
        batches = [tuple(cast(a, self.call.dtype) for a in batch) for batch in some_batches]
        keywords = {"lr": run.recipe.lr} if self.takes_rate else {}
        classes = data.outputs if run.recipe.takes_labels else 0
        return Example(params, keywords, batches, choices, [*keywords], [*params], classes=classes)

    def for_torch(self, batches: Batches) -> Batches:
        return batches


def _as_array(value: Any, dtype: str) -> Array:
    array = to_numpy(value)
    require(array is not None, BATCHES)
    return cast(array, dtype)  # type: ignore[no-any-return]


def _unpacked(batch: Any, dtype: str) -> tuple[tuple[str, ...], tuple[Array, ...]]:
    """How its inputs were packed, and its arrays with the target last."""
    require(isinstance(batch, (tuple, list)) and len(batch) >= 2, BATCHES)
    *inputs, target = batch
    keys: tuple[str, ...] = ()
    if isinstance(first := inputs[0], Mapping) and not inputs[1:]:
        keys, inputs = tuple(first), list(first.values())
    elif type(first) is tuple and not inputs[1:] and all(hasattr(x, "shape") for x in first):
        keys, inputs = ("",) * len(first), list(first)
    require(inputs, BATCHES)
    return keys, tuple(_as_array(array, dtype) for array in (*inputs, target))


class FromModule:
    runs, images = 0, ""
    space: Space = {}  # noqa: RUF012

    def __init__(self, call: Call, device: torch.device) -> None:
        module, details, dtype = call.like, call.details, call.dtype
        require(
            isinstance(module, nn.Module), f"like= takes a milestone or a module, not {module!r}"
        )
        require_small_enough(module)
        missing = [name for name in ("loss", "optimizer", "batches") if name not in details]
        require(not missing, f"with a module, check_training also needs {', '.join(missing)}")
        require(callable(details["optimizer"]), "optimizer= takes a function of the parameters")
        usable = callable(details["loss"]) and not isinstance(details["loss"], type)
        require(usable, "loss= takes a function such as F.mse_loss, or an instance: nn.MSELoss()")
        require("options" not in details, "options= goes with a milestone, not with a module")
        require(
            callable(details.get("scheduler", print)),
            "scheduler= takes a function of the optimiser",
        )
        clip = details.get("clip", 1.0)
        limit = isinstance(clip, numbers.Real) and float(clip) > 0
        require(
            limit or callable(clip),
            "clip= takes a limit on the norm, or a function of the parameters",
        )
        given = list(details["batches"]) if isinstance(details["batches"], Iterable) else []
        require(given, BATCHES)
        packings, batches = zip(*(_unpacked(batch, dtype) for batch in given))
        forms = {(packing, len(batch)) for packing, batch in zip(packings, batches)}
        require(len(forms) == 1, "batches= must all have the same inputs, in the same order")
        self.packing = packings[0]
        params = {name: _as_array(value, dtype) for name, value in module.state_dict().items()}
        trained = [name for name, p in module.named_parameters() if p.requires_grad]
        require(trained, "the module has no parameters to train")
        self._twin = Twin(module, details["loss"], details["optimizer"])
        self.types, classes = self._types_that_torch_takes(batches[0], device)
        first = {id(p): name for name, p in module.named_parameters()}
        every = module.named_parameters(remove_duplicate=False)
        aliases = {name: first[id(p)] for name, p in every if name != first[id(p)]}
        self._example = Example(
            params,
            {},
            batches,
            learns=trained,
            classes=classes,
            aliases=aliases,
            packing=self.packing,
        )

    def _types_that_torch_takes(
        self, batch: Sequence[Array], device: torch.device
    ) -> tuple[tuple[str, ...], int]:
        """Integers may be labels, or numbers that torch wants as floats."""
        failure: Exception | None = None
        ways = {"f": ["float64"], "b": ["bool", "float64"]}
        choices = [ways.get(array.dtype.kind, ["float64", "int64"]) for array in batch]
        for types in product(*choices):
            model = copy.deepcopy(self._twin.model).to(device, torch.float64)
            *xs, y = (to_torch(a.astype(t), device) for a, t in zip(batch, types))
            try:
                self._twin.loss(output := applied(model, self.packing, xs), y).backward()
                labels = types[-1] == "int64" and y.dim() == 1 and hasattr(output, "shape")
                return types, output.shape[-1] if labels else 0
            except Exception as error:
                failure = error
        raise InputError(f"the torch side failed on the first batch: {failure}")

    def corners(self) -> list[Choices]:
        return [{"free run": True}]

    def twin(self, choices: Choices) -> Twin:
        return self._twin

    def example(self, choices: Choices) -> Example:
        return replace(self._example, choices=choices)

    def for_torch(self, batches: Batches) -> Batches:
        return [
            [a if a.dtype.kind == "f" else a.astype(t) for a, t in zip(b, self.types)]
            for b in batches
        ]
