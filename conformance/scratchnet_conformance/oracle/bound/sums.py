"""What operators that add up many terms add to the error, whatever the order of the terms."""

from typing import Any

import torch
from torch import Tensor

from .rules import replacing_reals
from .stability import backward_stable
from .tracker import Bound, is_real, name_of, rule


def terms_of_sum(name: str, result: Tensor, args: Any) -> int:
    largest = max(arg.numel() for arg in args if isinstance(arg, Tensor))
    if name in ("sum", "mean"):
        return largest // max(result.numel(), 1)
    if name == "embedding_dense_backward":
        return int(args[1].numel())
    if name == "cumsum":
        return int(result.shape[args[1]]) if result.dim() else 1
    if "pool2d" in name and "adaptive" not in name:
        kernel = args[2 if "backward" in name else 1]
        return int(kernel[0] * kernel[-1])
    return largest + 1


@rule(
    *("sum", "mean", "cumsum", "trace", "index_add", "index_put", "_index_put_impl", "scatter_add"),
    *("embedding_dense_backward", "col2im", "unfold_backward", "avg_pool2d", "avg_pool2d_backward"),
    *("_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward", "max_pool2d_with_indices_backward"),
    *("adaptive_max_pool2d_backward", "upsample_nearest1d_backward", "upsample_nearest2d_backward"),
    *("reflection_pad1d_backward", "reflection_pad2d_backward", "masked_scatter"),
    *("upsample_bilinear2d_backward", "upsample_linear1d_backward"),
    *("replication_pad1d_backward", "replication_pad2d_backward"),
)
def accumulate(bound: Bound, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Sums of n terms with weights of 0 or more, added in any order."""
    result = op(*args, **kwargs)
    if not is_real(args[0]):  # a count of flags, some of which may be in doubt
        doubt = bound.error(args[0])
        counted = isinstance(doubt, Tensor) and name_of(op) == "sum"
        return bound.track(result, op(doubt, *args[1:])) if counted else result
    growth = bound.growth(terms_of_sum(name_of(op), result, args))
    spread = replacing_reals(args, lambda x: torch.add(bound.error(x), x.abs(), alpha=growth))
    if "alpha" in kwargs:
        kwargs["alpha"] = abs(kwargs["alpha"])
    return bound.track(result, op(*spread, **kwargs).abs_().add_(bound.underflow))


@rule("prod", "cumprod")
def product_of_many(bound: Bound, op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = op(x, *args, **kwargs)
    if not is_real(x):
        return result
    largest = op(torch.add(bound.error(x), x.abs(), alpha=1 + bound.rounding), *args, **kwargs)
    return bound.rounded(result, largest.sub_(result.abs()).abs_())


@rule("logcumsumexp", "_logcumsumexp")
def running_logsumexp(bound: Bound, op: Any, x: Tensor, dim: int) -> Tensor:
    """It rises with each input, and is convex. Each step rounds at the size of its result."""
    result: Tensor = op(x, dim)
    steps = bound.growth(x.shape[dim] if x.dim() else 1) * (1 + result.abs())
    return bound.rounded(result, (op(x + bound.error(x), dim) - result).abs_().add_(steps))


@rule("scatter")
def scatter(
    bound: Bound, op: Any, x: Tensor, dim: int, index: Tensor, source: Any, **kw: Any
) -> Any:
    if kw:
        return backward_stable(bound, op, x, dim, index, source, **kw)
    result = op(x, dim, index, source)
    if is_real(result):
        error = op(bound.error(x), dim, index, bound.error(source))
        tied = bound.error(index)
        if isinstance(tied, Tensor):  # the index came from a tied maximum: any place may be meant
            error += (tied * (abs(source) + bound.error(source))).sum(dim, keepdim=True)
        bound.track(result, error)
    return result


def _product_error(bound: Bound, product: Any, a: Tensor, b: Tensor, terms: int) -> Tensor:
    """|a| err(b) + err(a) (|b| + err(b)) + (n + 4) eps |a| |b|"""
    growth, size_a, size_b = bound.growth(terms) + 2 * bound.precision.product_eps, a.abs(), b.abs()
    # An input's error is a fixed share of its size, so one product does for both terms.
    share, stretch = growth + bound.rounding, 1 + bound.rounding
    if bound.is_input(a) and bound.is_input(b):
        error = product(size_a, size_b).mul_(share + bound.rounding * stretch)
    elif bound.is_input(a):
        error = product(size_a, size_b.mul_(share).add_(bound.error(b), alpha=stretch))
    elif bound.is_input(b):
        error = product(size_a.mul_(share).add_(bound.error(a), alpha=stretch), size_b)
    else:
        error_b = bound.error(b)
        error = product(size_a, torch.add(error_b, size_b, alpha=growth))
        error += product(bound.error(a), size_b.add_(error_b))
    return torch.add(error, bound.underflow, out=error)


def _bias_error(bound: Bound, bias: Tensor, terms: int) -> Tensor:
    return torch.add(bound.error(bias), bias.abs(), alpha=bound.growth(terms))


@rule("mm", "bmm", "mv", "dot")
def matrix_product(bound: Bound, op: Any, a: Tensor, b: Tensor) -> Tensor:
    return bound.track(op(a, b), _product_error(bound, op, a, b, a.shape[-1]))


@rule("addmm", "baddbmm", "addmv")
def affine(bound: Bound, op: Any, bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Tensor:
    terms = a.shape[-1] + 1
    error = _product_error(bound, torch.matmul, a, b, terms)
    if scales:
        error.mul_(abs(scales.get("alpha", 1)))
    error.add_(_bias_error(bound, bias, terms), alpha=abs(scales.get("beta", 1)))
    return bound.track(op(bias, a, b, **scales), error)


def _convolved(bound: Bound, product: Any, a: Tensor, b: Tensor, terms: int) -> Tensor:
    # Convolving through an FFT or Winograd's method spreads rounding over the whole image.
    spread = a.norm() * b.norm() * bound.arithmetic
    return _product_error(bound, product, a, b, terms).add_(spread)


@rule("convolution")
def convolution(bound: Bound, op: Any, x: Tensor, weight: Tensor, bias: Any, *form: Any) -> Tensor:
    transposed = form[3]
    terms = weight.numel() // weight.shape[1 if transposed else 0] + 1
    error = _convolved(bound, lambda a, b: op(a, b, None, *form), x, weight, terms)
    if bias is not None:
        error += _bias_error(bound, bias, terms).reshape(-1, *[1] * (x.dim() - 2))
    return bound.track(op(x, weight, bias, *form), error)


@rule("convolution_backward")
def convolution_backward(bound: Bound, op: Any, g: Tensor, x: Tensor, w: Tensor, *form: Any) -> Any:
    grad_x, grad_w, grad_bias = result = op(g, x, w, *form)

    def to_input(a: Tensor, b: Tensor) -> Any:
        return op(a, x, b, *form[:-1], (True, False, False))[0]

    def to_weight(a: Tensor, b: Tensor) -> Any:
        return op(a, b, w, *form[:-1], (False, True, False))[1]

    places = g.numel() // g.shape[1]
    if grad_x is not None:
        bound.track(grad_x, _convolved(bound, to_input, g, w, w[0, 0].numel() * g.shape[1]))
    if grad_w is not None:
        bound.track(grad_w, _convolved(bound, to_weight, g, x, places))
    if grad_bias is not None:
        bound.track(grad_bias, _bias_error(bound, g, places).sum([0, *range(2, g.dim())]))
    return result


@rule("_softmax", "_safe_softmax", "_log_softmax")
def softmax(bound: Bound, op: Any, x: Tensor, dim: int, *args: Any) -> Tensor:
    """Treated whole, because the shift by the maximum cancels whatever error it has."""
    result: Tensor = op(x, dim, *args)
    shifted = (x - x.amax(dim, keepdim=True)).abs_().nan_to_num_(0.0, 0.0)
    moved = torch.add(bound.error(x), shifted, alpha=bound.rounding)
    logarithmic = name_of(op) == "_log_softmax"
    log_p = result if logarithmic else result.log()
    in_total = (log_p + moved).logsumexp(dim, keepdim=True).clamp_(min=0)
    in_log = moved.add_(in_total).add_(bound.growth(x.size(dim)) + 2 * bound.rounding)
    if logarithmic:
        return bound.rounded(result, in_log)
    # A masked place gets nothing, however little is known of the others.
    return bound.rounded(result, in_log.expm1_().mul_(result).masked_fill_(x.isneginf(), 0.0))
