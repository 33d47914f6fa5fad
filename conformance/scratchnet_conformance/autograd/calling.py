"""Calls a function, a `Function.apply` or a module in one way, and tells when they do not fit."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scratchnet.plumbing.errors import InputError, require

from ..core.call import Call
from ..core.keywords import function_class, parameters_of
from ..core.statuses import listed
from ..ops.posing import Posed, as_arguments


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")  # torch.compile's wrapper


def parameters_by_name(module: Any) -> dict[str, Tensor]:
    named = module.named_parameters() if isinstance(module, nn.Module) else ()
    return {plain_name(name): parameter for name, parameter in named}


def require_fitting(call: Call, posed: Posed) -> None:
    own, theirs = parameters_by_name(call.first), posed.weights
    if isinstance(call.first, nn.Module):
        require(theirs or not own, "your module has parameters, so like= must be a module too")
        for whose, one, other in (("your module", own, theirs), ("like=", theirs, own)):
            alone = listed(name for name in one if name not in other)
            require(not alone, f"parameters are matched by name, and only {whose} has {alone}")
        for name, tensor in own.items():
            shapes = f"{tuple(tensor.shape)} in your module, and {theirs[name].shape} in like="
            require(tensor.shape == theirs[name].shape, f"{name} has shape {shapes}")
    count = len(posed.row.inputs) - len(own)
    words = {word for name in posed.passed for word in posed.spellings.get(name, [name])}
    for parameter in parameters_of(call.first)[count:]:
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if named and parameter.default is parameter.empty and parameter.name not in words:
            raise InputError(
                f"your candidate needs {parameter.name!r}: add a tensor to shapes=, "
                "give both sides a value in options=, or wrap it in a lambda"
            )


def _with_parameters(call: Call, parameters: Mapping[str, Tensor]) -> nn.Module:
    """A copy, as `.to(device, dtype)` would leave it, which holds them through the backward too."""
    module, sample = call.first, next(iter(parameters.values()), None)
    stand_ins: dict[int, Any] = {
        id(own): parameters[name] for name, own in parameters_by_name(module).items()
    }
    theirs = dict(call.like.named_buffers()) if isinstance(call.like, nn.Module) else {}
    for name, own in module.named_buffers():
        twin = theirs.get(plain_name(name), own)
        source = twin if twin.shape == own.shape else own
        dtype = own.dtype
        if own.is_floating_point():
            dtype = getattr(torch, call.dtype) if sample is None else sample.dtype
        stand_ins[id(own)] = source.to(call.device, dtype, copy=True)
    try:
        return copy.deepcopy(module, stand_ins)  # type: ignore[no-any-return]
    except (TypeError, RuntimeError) as error:
        raise InputError(f"your module cannot be copied, as each example needs: {error}") from None


def _by_position(apply: Callable[..., Any], *tensors: Tensor, **keywords: Any) -> Any:
    """Only as many as were given, since the backward returns a gradient for each."""
    rest = [p for p in parameters_of(apply)[len(tensors) :] if p.kind < p.VAR_POSITIONAL]
    last = max((place for place, p in enumerate(rest) if p.name in keywords), default=-1)
    return apply(*tensors, *(keywords.get(p.name, p.default) for p in rest[: last + 1]))


def callable_of(call: Call, parameters: Mapping[str, Tensor]) -> tuple[Callable[..., Any], Any]:
    """It takes the inputs by position and the options by name. Also the module, if there is one."""
    if isinstance(call.first, nn.Module):
        module = _with_parameters(call, parameters)
        return lambda *xs, **options: module(*as_arguments(module, xs), **options), module
    return partial(_by_position, call.first) if function_class(call.first) else call.first, None
