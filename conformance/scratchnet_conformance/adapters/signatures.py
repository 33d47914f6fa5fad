"""The keywords that an adapter declares, which are those that a check varies."""

import inspect
from typing import Any

from scratchnet.plumbing.errors import require_known

from ..core.keywords import Function, declared, parameters_of, takes_any_keyword


def with_keywords(function: Function, *sources: tuple[Function, int], **more: Any) -> Function:
    """Declare the keywords that each source names after so many arguments, and `more`."""
    keywords = more | {k: v for source in sources for k, v in declared(*source).items()}
    own = [p for p in parameters_of(function) if p.kind is not p.VAR_KEYWORD]
    kind = inspect.Parameter.KEYWORD_ONLY
    taken = {parameter.name for parameter in own}
    own += [inspect.Parameter(k, kind, default=v) for k, v in keywords.items() if k not in taken]
    if any(takes_any_keyword(source) for source, _ in sources):
        own.append(inspect.Parameter("_others", inspect.Parameter.VAR_KEYWORD))
    vars(function)["__signature__"] = inspect.Signature(own)
    return function


def required(function: Function) -> list[str]:
    """The names of the arguments that have no default."""
    named = (p for p in parameters_of(function) if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [parameter.name for parameter in named if parameter.default is parameter.empty]


def renamed(function: Function, **own: str) -> Function:
    """The same function or class under torch's names for its options, as in `lr="eta"`."""
    parameters, torchs = parameters_of(function), {word: name for name, word in own.items()}
    for word in torchs:
        require_known(word, [parameter.name for parameter in parameters], "parameter")

    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **{own.get(name, name): v for name, v in keywords.items()})

    kept = (p for p in parameters if p.name in torchs or p.name not in own)
    spelt = [
        parameter.replace(name=torchs.get(parameter.name, parameter.name)) for parameter in kept
    ]
    vars(call)["__signature__"] = inspect.Signature(spelt)
    return call
