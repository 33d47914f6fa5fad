"""How an optimiser may differ from torch's, by convention or by a bug. The formulas obey these."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..core.report import CauseKind
from ..core.variant import ALPHA, EPS, MOMENTUM, Variant, constant

ADAMS = ("Adam", "AdamW")
SQUARES = ("RMSprop", "Adagrad", "Adadelta")  # they keep squares, and no mean
WITH_MEAN, ROOTED = ("SGD", *ADAMS), (*ADAMS, "RMSprop", "Adagrad")
FAMILIES = (*WITH_MEAN, *SQUARES)
SWITCHES: list[tuple[Variant, Collection[str]]] = []  # with the families that each concerns


def _switch(variant: Variant, families: Collection[str]) -> Variant:
    SWITCHES.append((variant, families))
    return variant


def _convention(name: str, text: str, *families: str, group: str = "") -> Variant:
    return _switch(Variant(name, text, group=group), families)


def _bug(cause: CauseKind, text: str, *families: str) -> Variant:
    return _switch(Variant(text, text, cause, value=1, stage="update"), families or FAMILIES)


MOVING_AVERAGE = _convention(
    "momentum_average", "momentum is a moving average: v = μ v + (1 - μ) g", "SGD"
)
RATE_INSIDE = _convention(
    "rate_in_velocity", "the rate is inside the velocity: v = μ v + lr g", "SGD", "RMSprop"
)
DAMPENED_FIRST = _convention(
    "dampened_first_step", "dampening applies to the first step too", "SGD"
)
EPS_INSIDE = _convention("eps_inside_root", "eps is inside the square root", *ROOTED, group="place")
EPS_EARLY = _convention(
    "eps_before_correction", "eps is added before the bias correction", *ADAMS, group="place"
)
UNCORRECTED = _convention(
    "no_bias_correction", "the averages are not corrected for their start at zero", *ADAMS
)
CONSTANTS = (
    *(EPS, ALPHA, MOMENTUM),
    *(constant(name, (0.05, 0.999999)) for name in ("beta1", "beta2", "rho")),
    constant("weight_decay", (1e-8, 0.9), "the weight decay"),
    # Any smaller start is an eps inside the root, by another name.
    constant("initial_accumulator_value", (1e-5, 10.0), "the accumulator's start"),
)
CONVENTIONS = (*(variant for variant, _ in SWITCHES), *CONSTANTS)

DECAY_MOVED = _bug("decay", "weight decay is AdamW's where Adam's belongs, or the reverse")
DECAY_NEGATED = _bug("decay", "weight decay has the wrong sign")
DECAY_UNSCALED = _bug("decay", "weight decay is not multiplied by the rate")
DECAY_LAST = _bug("decay", "weight decay is applied after the update, not before")
RESET = _bug("momentum", "the momentum is reset at each step", *WITH_MEAN)
_switch(replace(RESET, cause="missing-term", text="earlier gradients are forgotten"), SQUARES)
SHARED_STATE = _bug("leftover-state", "tensors share one running state")
ON_THE_GRADIENT = _bug("momentum", "μ multiplies g, not the velocity", "SGD")
_switch(ON_THE_GRADIENT.at(0), ["SGD"])  # on the first step too
STALE_VELOCITY = _bug("momentum", "the step uses the velocity from before g", "SGD")
EXCHANGED = _bug("momentum", "β and 1 - β are exchanged", *WITH_MEAN)
_switch(replace(EXCHANGED, cause="misused-option"), SQUARES)
NO_SHARE = _bug("missing-term", "an average lacks its 1 - β", *ADAMS, "RMSprop", "Adadelta")
NO_ROOT = _bug("wrong-function", "the square root is missing", *ROOTED)
BETAS_SWAPPED = _bug("misused-option", "beta1 and beta2 are swapped", *ADAMS)
STEP_PER_TENSOR = _bug("step-count", "the step count goes up once per tensor", *ADAMS)
ONE_COUNT = _bug("step-count", "a tensor's step count goes up even when its gradient is None")
STEP_STUCK = _bug("step-count", "the step count does not go up with each step", *ADAMS)
STEP_AHEAD = _bug("step-count", "the step count is one ahead", *ADAMS, "Adagrad")
MEAN_UNCORRECTED = _bug("missing-term", "the mean's bias correction is missing", *ADAMS)
SQUARE_UNCORRECTED = _bug("missing-term", "the square's bias correction is missing", *ADAMS)
CORRECTIONS_KEPT = _bug("momentum", "the corrected moments are kept as the state", *ADAMS)
EPS_OUTSIDE = _bug("eps", "eps is outside the square roots", "Adadelta")
# These are tried at each length of an epoch.
STEP_PER_EPOCH = _bug("step-count", "the step count goes up once in {value} steps", *ADAMS)
_switch(replace(RESET, text="the momentum is reset every {value} steps"), WITH_MEAN)
EPOCHS = range(2, 17)


def _never(option: str, cause: CauseKind = "ignored-option", off: Any = 0.0) -> Variant:
    text = f"{option} has no effect"
    return Variant(text, text, cause, option=option, value=off, stage="update")


NEVER_APPLIED = (
    *(
        _never("weight_decay", "decay"),
        _never("nesterov", off=False),
        _never("momentum", "momentum"),
    ),
    *(_never(option, off=False) for option in ("amsgrad", "centered", "maximize")),
    *(_never("dampening"), _never("lr_decay"), _never("eps", "eps")),
)
FIXED_RATE = Variant(
    "fixed rate", "the rate stays at its first value", "ignored-option", stage="update"
)


def switches_of(family: str, hyper: Mapping[str, Any]) -> Iterator[Variant]:
    """Those that change anything, given the hyperparameters that are fixed."""
    for variant, families in SWITCHES:
        needs = "weight_decay" if variant.cause == "decay" else "momentum" * (family == "SGD")
        if family in families and hyper.get(needs) != 0:
            yield variant


def bugs_of(family: str, hyper: Mapping[str, Any], right_steps: int) -> Iterator[Variant]:
    """The steps that were right may be one epoch."""
    yield from (v for v in NEVER_APPLIED if not hyper or hyper.get(v.option, v.value) != v.value)
    yield FIXED_RATE
    epochs = [right_steps] if right_steps > EPOCHS[-1] else EPOCHS
    for bug in (variant for variant in switches_of(family, hyper) if variant.cause):
        yield from map(bug.at, epochs) if "{value}" in bug.text else [bug]
