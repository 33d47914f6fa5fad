"""Which of torch's options the user's function takes, and under what names."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

Function = Callable[..., Any]
# Other spellings of torch's names. A pair of words takes the two parts of a tuple.
SPELLINGS: dict[str, list[tuple[str, ...]]] = {
    "lr": [("learning_rate",), ("eta",), ("step_size",)],
    "alpha": [("rho",), ("decay_rate",)],
    "eps": [("epsilon",)],
    "betas": [("beta1", "beta2"), ("beta_1", "beta_2"), ("b1", "b2")],
    "dim": [("axis",)],
    "padding": [("pad",)],
    "stride": [("strides",)],
    "kernel_size": [("pool_size",)],
    "p": [("rate",), ("drop_prob",), ("drop_rate",), ("dropout_rate",), ("dropout_ratio",)],
    "is_causal": [("causal",)],
    "negative_slope": [("alpha",), ("slope",)],
}


def spellings_in(keywords: Mapping[str, Any], options: Collection[str]) -> dict[str, list[str]]:
    """By torch's name, the keywords that stand for it. A flag or a word stands for no number."""
    found = {}
    for option in (option for option in options if option not in keywords):
        for words in SPELLINGS.get(option, ()):
            defaults = [
                keywords[word] for word in words if word in keywords and word not in options
            ]
            numeric = option == "is_causal" or not any(
                isinstance(d, (bool, str, tuple)) for d in defaults
            )
            if len(defaults) == len(words) and numeric:
                found[option] = list(words)
    return found


def untried(keywords: Mapping[str, Any], passed: Collection[str], spellings: Any) -> list[str]:
    """The user's own settings, which stay at their defaults."""
    used = {*passed, *(word for words in spellings.values() for word in words)}
    plain = (int, float, str, tuple, type(None))
    return [k for k, default in keywords.items() if k not in used and isinstance(default, plain)]


def function_class(function: Function) -> Any:
    """The `autograd.Function` whose `apply` this is, if any."""
    owner = getattr(function, "__name__", "") == "apply" and getattr(function, "__self__", None)
    return owner if isinstance(owner, type) and hasattr(owner, "setup_context") else None


def parameters_of(function: Any) -> list[inspect.Parameter]:
    if owner := function_class(function):
        own = (kind for kind in owner.__mro__ if not kind.__module__.startswith("torch.autograd"))
        takes_context = not any("setup_context" in vars(kind) for kind in own)
        return parameters_of(owner.forward)[takes_context:]
    if hasattr(function, "named_parameters"):
        function = function.forward
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # a ufunc or other built-in
        return []


def declared(function: Function, after: int) -> dict[str, Any]:
    """The keywords that a function names after its first `after` arguments, with defaults."""
    return {
        parameter.name: parameter.default
        for index, parameter in enumerate(parameters_of(function))
        if parameter.kind is parameter.KEYWORD_ONLY
        or (index >= after and parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
    }


def takes_any_keyword(function: Function) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters_of(function))
