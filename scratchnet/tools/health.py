"""Whether a finished run diverged, saturated or stalled, at which step, and what to try."""

from typing import Any, NamedTuple

import numpy as np

from ..ops import Array
from ..runs.training import Run

BLOWN_UP = 10  # times the first loss
TOO_SHORT = 10  # steps, to call anything a stall
FLAT = 1e-3  # a slope below this passes nothing back
CONFIDENT = 0.4  # the furthest that a solved output may be from its target


class Trouble(NamedTuple):
    kind: str  # diverged, saturated, stalled or inseparable
    step: int
    what: str
    advice: str


def probabilities(run: Run, outputs: Array) -> Array:
    return np.exp(-np.logaddexp(0, -outputs)) if run.recipe.loss == "bce-logits" else outputs


def solved(run: Run) -> Any:
    """Whether every row of a truth table is clearly right; None for other data."""
    if run.separability is None:
        return None
    errors = np.abs(probabilities(run, run.outputs(run.data.train)) - run.data.train.y)
    return (errors < CONFIDENT).all(axis=(-2, -1)).tolist()


def _settled_at(by_epoch: Array, per_epoch: int) -> int:
    """The first step of the epoch from which the loss stayed within 1% of its last value."""
    moving = np.flatnonzero(np.abs(by_epoch - by_epoch[-1]) > 0.01 * by_epoch[-1])
    return int(moving[-1] + 1 if len(moving) else 0) * per_epoch + 1


def _flat_layer(run: Run) -> str | None:
    x, target = run.batch(slice(run.prediction_rows))
    output, caches = run.network.forward(x)
    for index, (layer, cache) in enumerate(zip(run.network.layers, caches)):
        if layer.name in ("sigmoid", "tanh", "relu", "step") and run.recipe.rule == "backprop":
            flat = np.abs(layer.op.backward(np.ones_like(cache.y), cache)) < FLAT
            if index == len(caches) - 1:
                wrong = np.abs(output - target) > CONFIDENT
                if wrong.any() and flat[wrong].mean() > 0.9:
                    return f"the output {layer.name} is flat exactly where it is wrong"
            elif flat.mean() > 0.98:
                return f"the {layer.name} at layer {index} is flat for almost every example"
    return None


@np.errstate(all="ignore")
def diagnose(run: Run) -> Trouble | None:
    losses, per_epoch = np.array(run.losses), run.steps_per_epoch
    lower = f"a lower rate than {run.recipe.lr:g}"
    if not len(losses):
        return None
    by_epoch = losses.reshape(-1, per_epoch).mean(axis=1)
    finite = np.isfinite(by_epoch[-1]) and np.isfinite(run.network.flat).all()
    rising = run.recipe.regression and len(losses) > 2 and (np.diff(by_epoch) > 0).all()
    if run.hopeless:
        what = "this truth table is not linearly separable, so no single line can learn it"
        return Trouble("inseparable", len(losses), what, "a hidden layer: scratchnet train xor")
    done = solved(run)
    flat = _flat_layer(run) if finite else None
    if not finite or rising or (by_epoch[-1] > BLOWN_UP * losses[0] and not flat):
        calm = np.flatnonzero(losses <= losses[0])
        what = f"the loss never came back to {losses[0]:.4g}, and ended at {losses[-1]:.4g}"
        return Trouble("diverged", min(int(calm.max(initial=-1)) + 2, len(losses)), what, lower)
    floor = run.recipe.loss_offset
    stuck = by_epoch[-1] - floor > 0.7 * (losses[0] - floor) > 1e-6
    if done or (done is None and not stuck) or (len(losses) < TOO_SHORT and not flat):
        return None
    step = _settled_at(by_epoch, per_epoch)
    if flat:
        advice = "an activation with a slope" if run.recipe.activation == "step" else lower
        return Trouble("saturated", step, f"{flat}, so no gradient gets through", advice)
    late = by_epoch[len(by_epoch) // 2 :]
    swinging = len(run.path) > 2 and np.prod(np.diff(run.path[-3:])) < 0
    if swinging or by_epoch[-1] > 1.05 * by_epoch[0] or (np.diff(late) > 0.01 * late[-1]).any():
        what = f"the loss does not fall, but swings or sits near {by_epoch[-1]:.3g}"
        return Trouble("stalled", min(step, len(losses)), what, lower)
    if run.recipe.hidden and step < len(losses) / 2 and by_epoch[-1] < 0.9 * by_epoch[0]:
        what = f"the loss rests at {by_epoch[-1]:.3g}, in a local minimum"
        return Trouble("stalled", step, what, "another seed, or a wider hidden layer")
    what = f"the loss barely moves: {losses[0]:.3g} to {by_epoch[-1]:.3g}"
    sudden = step < len(losses) / 2
    return Trouble("stalled", step if sudden else 1, what, "more epochs, or a higher rate")
