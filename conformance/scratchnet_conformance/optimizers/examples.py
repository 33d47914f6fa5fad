"""What Hypothesis chooses for an optimiser, the explicit examples, and the runs that follow."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch

from scratchnet.ops import Array
from scratchnet.plumbing.errors import InputError, require, require_known

from ..core.arrays import cast, fitted
from ..core.example import Choices
from ..core.keywords import declared
from ..core.precision import Precision
from ..engine.check import Space

Hyper = dict[str, Any]
# Besides torch's default, which comes first.
DRAWN: dict[str, Sequence[Any]] = {
    "lr": (0.5, 0.03),
    "momentum": (0.9, 0.5),
    "dampening": (0.3,),
    "nesterov": (True,),
    "weight_decay": (0.1, 0.003),
    "betas": ((0.5, 0.9), (0.8, 0.99)),
    "eps": (1e-3, 1e-6),
    "amsgrad": (True,),
    "alpha": (0.9, 0.5),
    "centered": (True,),
    "rho": (0.5, 0.95),
    "lr_decay": (0.2,),
    "initial_accumulator_value": (0.1,),
    "maximize": (True,),
}
SHAPES = (
    ((1,),),
    ((1,), (1,)),
    ((3,), (3,)),
    ((2, 3), (2,)),
    ((4, 5), (4,), (1, 4)),
    ((40, 9), (2,)),
)
LARGE = ((4099,), (140, 30))  # past the usual blocks
KINDS = ("ordinary", "tiny gradients", "large gradients", "zero gradients", "fading gradients")
TRANSPOSED = "gradients that are transposed in memory"
DORMANT_STEPS = 100
UNSUPPORTED = ("LBFGS", "SparseAdam")


def _gradients(rng: np.random.Generator, shape: tuple[int, ...], kind: str, step: int) -> Array:
    g = rng.standard_normal(shape)
    match kind:
        case "tiny gradients":
            return g * 10 ** rng.uniform(-10, -5)
        case "large gradients":
            return g * 1e4
        case "zero gradients":
            return np.asarray(g * (rng.random(shape) < 0.5) + 0.0)
        case "fading gradients":
            return g * 0.01 ** min(step, 3)
    g = g.round(1) + 0.05  # short to print, and never zero
    if g.size > 100 and step < DORMANT_STEPS:
        g[0] = 0.0  # like the weights of a pixel that is almost always blank
    return g


def class_of(like: Any) -> Any:
    classes = {k: v for k, v in vars(torch.optim).items() if isinstance(v, type)}
    if isinstance(like, str):
        require_known(like, [name for name in classes if name != "Optimizer"], "optimiser")
        like = classes[like]
    is_optimizer = isinstance(like, type) and issubclass(like, torch.optim.Optimizer)
    require(is_optimizer, f"like= takes a name or class of torch.optim, not {like!r}")
    require(like.__name__ not in UNSUPPORTED, f"{like.__name__} needs a closure or sparse tensors")
    return like


def defaults_of(optimizer: Any) -> Hyper:
    return declared(inspect.unwrap(optimizer.__init__), 2)


def drawable(defaults: Hyper) -> list[str]:
    """Adafactor's eps is a pair, and so is not the eps that is drawn."""
    return [k for k in DRAWN if k in defaults and np.shape(defaults[k]) == np.shape(DRAWN[k][0])]


def hyper_space(defaults: Hyper, varied: Iterable[str]) -> Space:
    return {name: (defaults[name], *DRAWN[name]) for name in varied}


# Whether a gradient is None, by its step and by its tensor's place from the end.
MISSING: dict[str, Callable[[int, int], bool]] = {
    "a gradient of None": lambda step, place: (step, place) == (1, -1),
    "a gradient that is None at first": lambda step, place: step < 2 and place == -2,
    "gradients that are None in turn": lambda step, place: (step + place) % 3 == 0,
}
RUN_SPACE: Space = {
    "form": [""],
    "steps": (1, 2, 3, 5, 8, 8, 12),
    "shapes": SHAPES,
    "kind": KINDS,
    "changing rate": (False, True),
    "start": (0.0, 1.0, 1.0, 1e-3),
}


def corners(varied: Sequence[str]) -> list[Choices]:
    """Every hyperparameter at once on each kind of gradient, then each alone."""
    busy = {name: DRAWN[name][0] for name in varied}
    needs = {"nesterov": "momentum", "dampening": "momentum", "amsgrad": "betas"}
    alone = [{k: v for k, v in busy.items() if k in (name, needs.get(name))} for name in busy]
    busy.pop("maximize", None)
    chosen = [busy | {"kind": kind} for kind in KINDS] + [{"kind": kind} for kind in KINDS[:2]]
    chosen += [c | {"kind": "fading gradients" if "amsgrad" in c else "ordinary"} for c in alone]
    run = {"steps": 5, "shapes": SHAPES[4], "changing rate": True, "start": 1.0}
    return [run | corner for corner in (*chosen, busy | {"shapes": SHAPES[2]})]


def settled(hyper: Hyper, varied: Sequence[str]) -> Hyper:
    """torch takes Nesterov's step only with momentum and no dampening."""
    if hyper.get("nesterov"):
        wanted = {"dampening": 0.0, "momentum": hyper.get("momentum") or 0.9}
        hyper = hyper | {name: value for name, value in wanted.items() if name in varied}
        if "nesterov" in varied:
            hyper["nesterov"] = bool(hyper.get("momentum")) and not hyper.get("dampening")
    return hyper


def drawn_run(choices: Choices, precision: Precision) -> dict[str, Any]:
    rng, shapes = np.random.default_rng(choices["seed"]), choices["shapes"]
    params = [rng.standard_normal(shape).round(1) * choices["start"] + 0.0 for shape in shapes]
    steps = range(choices["steps"])
    grads: Any = [
        [fitted(_gradients(rng, shape, choices["kind"], t), precision) for shape in shapes]
        for t in steps
    ]
    for step, place in product(steps, range(len(shapes)) if choices["form"] else ()):
        grads[step][place] = (
            None if MISSING[choices["form"]](step, place - len(shapes)) else grads[step][place]
        )
    return {"params": params, "grads": grads}


def arrays_of(run: Any, dtype: str) -> tuple[list[Array], list[list[Any]]]:
    try:
        params = [cast(np.array(p, float), dtype) for p in run["params"]]
        grads = [
            [g if g is None else cast(np.array(g, float), dtype) for g in step]
            for step in run["grads"]
        ]
    except (KeyError, TypeError, ValueError):
        raise InputError("example= needs params, and grads for each step, as arrays") from None
    shapes = [p.shape for p in params]
    for step in grads:
        fit = len(step) == len(params) and all(
            g is None or g.shape == s for g, s in zip(step, shapes)
        )
        require(fit, f"example= needs, for each step, grads of shapes {shapes}")
    return params, grads
