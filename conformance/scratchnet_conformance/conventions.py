"""The ways in which sound code may differ from torch's defaults, by the names `accept=` takes."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from scratchnet.errors import InputError, require, require_known

Accepted = dict[str, float | None]


class Convention(NamedTuple):
    meaning: str
    group: str = ""  # conventions of one group exclude each other
    span: tuple[float, float] | None = None  # for one that takes a number: where to look for it


_GUARD = (1e-30, 1e-3)
_NEAR_ONE = (0.05, 0.999999)
CONVENTIONS = {
    "weights_in_out": Convention("weights are stored as (in, out)", "weights"),
    "weights_hwio": Convention("kernels are stored as (height, width, in, out)", "weights"),
    "weights_ohwi": Convention("kernels are stored as (out, height, width, in)", "weights"),
    "bias_row": Convention("biases have shape (1, n)", "bias"),
    "bias_column": Convention("biases have shape (n, 1)", "bias"),
    "examples_as_columns": Convention("each example is a column"),
    "channels_last": Convention("images are (batch, height, width, channels)"),
    "one_hot_targets": Convention("targets are one-hot rows"),
    "hard_targets": Convention("targets must be exactly 0 or 1"),
    "single_sequence": Convention("attention takes one sequence, with no batch axis", "rank"),
    "head_axis": Convention("attention takes (batch, heads, length, features)", "rank"),
    "flipped_kernel": Convention("the kernel is flipped, as in a true convolution"),
    "square_kernel": Convention("the kernel must be square"),
    "padding_not_counted": Convention("the average leaves the padding out"),
    "sum": Convention("the loss is a sum, not a mean", "reduction"),
    "mean_over_rows": Convention("the loss sums each row and averages the rows", "reduction"),
    "mean_over_classes": Convention("the loss is also divided by the classes", "reduction"),
    "unreduced": Convention("the loss is not reduced", "reduction"),
    "row_sums": Convention("the loss is one sum for each example", "reduction"),
    "row_means": Convention("the loss is one mean for each example", "reduction"),
    "half": Convention("the squared error is halved"),
    "probabilities": Convention("the loss takes probabilities, not logits", "input"),
    "gradient_for_logits": Convention(
        "the loss takes probabilities and returns the gradient for the logits", "input"
    ),
    "log_guard": Convention("{} is added inside the logarithm", "guard", _GUARD),
    "log_and_denominator_guard": Convention(
        "{} is added inside the logarithm and to p (1 - p)", "guard", _GUARD
    ),
    "clip": Convention("probabilities are kept {} away from 0 and 1", "guard", _GUARD),
    "floor": Convention("probabilities are kept above {}", "guard", _GUARD),
    "differentiated_guard": Convention("the gradient is that of the guarded loss"),
    "guard_only_in_loss": Convention("the gradient is that of the unguarded loss"),
    "gelu_tanh": Convention("GELU takes its tanh form"),
    "biased_running_variance": Convention("the running variance divides by n, not n - 1"),
    "momentum_complement": Convention("momentum is the share of the old value that is kept"),
    "scaled_at_test_time": Convention("dropout scales by 1 - p at test time, not in training"),
    "keep_probability": Convention("p is the share that is kept"),
    "eps_inside_root": Convention("eps is inside the square root", "eps place"),
    "eps_before_correction": Convention("eps is added before the bias correction", "eps place"),
    "no_bias_correction": Convention("the averages are not corrected for their start at zero"),
    "momentum_average": Convention("momentum is a moving average: v = μ v + (1 - μ) g"),
    "rate_in_velocity": Convention("the rate is inside the velocity: v = μ v + lr g"),
    "dampened_first_step": Convention("dampening applies to the first step too"),
    "loss_after_update": Convention("the loss is measured after the update"),
    "float64_promotion": Convention("float32 comes back as float64"),
    "eps": Convention("eps is {}", span=(1e-20, 0.1)),
    "negative_slope": Convention("the negative slope is {}", span=(1e-4, 0.9)),
    "alpha": Convention("alpha is {}", span=(1e-3, 10.0)),
    "beta": Convention("beta is {}", span=(1e-2, 100.0)),
    "delta": Convention("delta is {}", span=(1e-2, 100.0)),
    "p": Convention("p is {}", span=(0.01, 0.95)),
    "momentum": Convention("momentum is {}", span=(1e-3, 0.9999)),
    "weight_decay": Convention("the weight decay is {}", span=(1e-8, 0.9)),
    "beta1": Convention("beta1 is {}", span=_NEAR_ONE),
    "beta2": Convention("beta2 is {}", span=_NEAR_ONE),
    "rho": Convention("rho is {}", span=_NEAR_ONE),
    "initial_accumulator_value": Convention("the accumulator starts at {}", span=(1e-12, 10.0)),
}


def compatible(names: Iterable[str]) -> bool:
    groups = [CONVENTIONS[name].group or name for name in names]
    return len(groups) == len(set(groups))


def parse(accept: str | Iterable[str]) -> Accepted:
    accepted: Accepted = {}
    for item in [accept] if isinstance(accept, str) else accept:
        name, _, number = (part.strip() for part in str(item).partition("="))
        require_known(name, CONVENTIONS, "convention")
        if CONVENTIONS[name].span is None:
            require(not number, f"the convention {name!r} takes no number")
            accepted[name] = None
            continue
        try:
            accepted[name] = value = float(number)
        except ValueError:
            raise InputError(f"the convention {name!r} needs a number: '{name}=0.001'") from None
        require(0 <= value < math.inf, f"{item!r}: the number must be finite, and 0 or more")
    require(compatible(accepted), f"these conventions exclude each other: {list(accepted)}")
    return accepted


def spell(accepted: Accepted) -> list[str]:
    return [name if value is None else f"{name}={value!r}" for name, value in accepted.items()]


def meanings(accepted: Accepted) -> str:
    return "; ".join(CONVENTIONS[name].meaning.format(value) for name, value in accepted.items())
