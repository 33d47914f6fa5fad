"""The mathematics of torch's fused operators. Others go through torch's own decompositions.

These are the exact functions, without torch's thresholds and floors, and without comparisons,
so that exact code passes and a smooth point is never taken for a kink.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .tracker import FORMULAS, Bound, rule

formula = partial(rule, table=FORMULAS)
NONE, MEAN = 0, 1  # torch's codes for a loss's reduction


def _softplus(z: Tensor) -> Tensor:
    return z.clamp(min=0) + (-z.abs()).exp().log1p()


def _reduced(losses: Tensor, reduction: int, weight: Tensor | None = None) -> Tensor:
    losses = losses if weight is None else losses * weight
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _spread(g: Tensor, slope: Tensor, reduction: int, weight: Tensor | None = None) -> Tensor:
    slope = slope if weight is None else slope * weight
    return slope * (g / slope.numel() if reduction == MEAN else g)


def _huber(difference: Tensor, delta: float) -> Tensor:
    inner = difference.abs().clamp(max=delta)
    return inner * (difference.abs() - inner / 2)


def _gelu_gate(x: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    """The factor that multiplies x, and its derivative."""
    if approximate == "none":
        return (1 + (x / math.sqrt(2)).erf()) / 2, (x * x / -2).exp() / math.sqrt(2 * math.pi)
    scale = math.sqrt(2 / math.pi)
    tanh = (scale * (x + 0.044715 * x * x * x)).tanh()
    return (1 + tanh) / 2, (1 - tanh * tanh) * (1 + 3 * 0.044715 * x * x) * (scale / 2)


FORMULAS.update(
    sigmoid_backward=lambda g, y: g * y * (1 - y),
    tanh_backward=lambda g, y: g * (1 - y * y),
    softplus=lambda x, beta=1, threshold=20: _softplus(x * beta) / beta,
    softplus_backward=lambda g, x, beta, threshold: g * (x * beta).sigmoid(),
    log_sigmoid_forward=lambda x: (-_softplus(-x), None),
    log_sigmoid_backward=lambda g, x, buffer: g * (-x).sigmoid(),
    silu=lambda x: x * x.sigmoid(),
    silu_backward=lambda g, x: g * (s := x.sigmoid()) * (1 + x * (1 - s)),
    gelu=lambda x, approximate="none": x * _gelu_gate(x, approximate)[0],
    _softmax_backward_data=lambda g, y, dim, dtype: y * (g - (g * y).sum(dim, keepdim=True)),
    _log_softmax_backward_data=lambda g, y, dim, dtype: g - y.exp() * g.sum(dim, keepdim=True),
    mse_loss=lambda y, t, reduction=MEAN: _reduced((d := y - t) * d, reduction),
    mse_loss_backward=lambda g, y, t, reduction: _spread(g, 2 * (y - t), reduction),
    huber_loss=lambda y, t, reduction=MEAN, delta=1.0: _reduced(_huber(y - t, delta), reduction),
    huber_loss_backward=lambda g, y, t, how, delta: _spread(g, (y - t).clamp(-delta, delta), how),
    binary_cross_entropy=lambda p, t, weight=None, reduction=MEAN: _reduced(
        -(t * p.log() + (1 - t) * (-p).log1p()), reduction, weight
    ),
    binary_cross_entropy_backward=lambda g, p, t, weight=None, reduction=MEAN: _spread(
        g, (1 - t) / (1 - p) - t / p, reduction, weight
    ),
    addcmul=lambda x, a, b, value=1: x + value * a * b,
    addcdiv=lambda x, a, b, value=1: x + value * a / b,
    lerp=lambda start, end, weight: start * (1 - weight) + end * weight,
    masked_fill=lambda x, mask, value: torch.where(mask, value, x),
)


@formula("gelu_backward")
def gelu_backward(g: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    gate, slope = _gelu_gate(x, approximate)
    return g * (gate + x * slope)


@formula("binary_cross_entropy_with_logits")
def bce_with_logits(
    z: Tensor, t: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = MEAN
) -> Tensor:
    positive = 1 if pos_weight is None else 1 + (pos_weight - 1) * t
    return _reduced((1 - t) * z + positive * _softplus(-z), reduction, weight)


@formula("logsumexp")
def logsumexp(x: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    top = x.amax(dims, keepdim=True)
    total = top + (x - top).exp().sum(dims, keepdim=True).log()
    return total if keepdim else total.squeeze(dims)


@formula("var_mean")
def var_mean(
    x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Any:
    if isinstance(dim, bool):  # the overload without axes
        dim, unbiased = None, dim
    centred = x - x.mean(dim, keepdim=True)
    total = (centred * centred).sum(dim, keepdim=keepdim)
    count = x.numel() // total.numel() - (unbiased if correction is None else correction)
    return total / count, x.mean(dim, keepdim=keepdim)


FORMULAS.update(
    var=lambda *args, **kwargs: var_mean(*args, **kwargs)[0],
    std=lambda *args, **kwargs: var_mean(*args, **kwargs)[0].sqrt(),
)


@formula("linalg_vector_norm")
def norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dim or [], keepdim)
    total = x.abs().pow(order).sum(dim, keepdim=keepdim)
    return total.sqrt() if order == 2 else total.pow(1 / order)


def _scaled(normalised: Tensor, weight: Any, bias: Any) -> Tensor:
    normalised = normalised if weight is None else normalised * weight
    return normalised if bias is None else normalised + bias


@formula("native_layer_norm")
def layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    variance, mean = var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    inverse = 1 / (variance + eps).sqrt()
    return _scaled((x - mean) * inverse, weight, bias), mean, inverse


def batch_norm_formula(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """Its results, and then the new running statistics."""
    *running, training, momentum, eps = rest
    axes, column = [0, *range(2, x.dim())], (-1, *[1] * (x.dim() - 2))
    count = x.numel() // x.shape[1]
    updated = []
    variance, mean = var_mean(x, axes, correction=0) if training else running[::-1]
    inverse = 1 / (variance + eps).sqrt()
    affine = [None if part is None else part.reshape(column) for part in (weight, bias)]
    output = _scaled((x - mean.reshape(column)) * inverse.reshape(column), *affine)
    if training and running[0] is not None:
        latest = mean, variance * (count / (count - 1))
        updated = [old + momentum * new - momentum * old for old, new in zip(running, latest)]
    return (output, mean, inverse), updated


@rule("native_batch_norm")
def batch_norm(bound: Bound, op: Any, *args: Any) -> Any:
    """A rule of its own, because it updates the running statistics in passing."""
    derived, updated = bound.through(batch_norm_formula, *args)
    result = op(*args)
    for statistic, new in zip(args[3:5], updated):
        bound.error(statistic).copy_(bound.error(new))
    return bound.reconcile(result, derived)


# On a GPU the recurrent cells are single kernels that pass their gates on in a workspace.


@formula("_thnn_fused_lstm_cell")
def lstm_cell(from_x: Tensor, from_h: Tensor, cell: Tensor, *biases: Any) -> Any:
    total = sum((bias for bias in biases if bias is not None), from_x + from_h)
    enter, keep, proposal, leave = total.chunk(4, 1)
    gates = enter.sigmoid(), keep.sigmoid(), proposal.tanh(), leave.sigmoid()
    cell = gates[1] * cell + gates[0] * gates[2]
    return gates[3] * cell.tanh(), cell, torch.cat(gates, 1)


@formula("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(g_h: Any, g_c: Any, old: Tensor, new: Tensor, gates: Tensor, _: bool) -> Any:
    enter, keep, proposal, leave = gates.chunk(4, 1)
    g_h, g_c = (torch.zeros_like(new) if g is None else g for g in (g_h, g_c))
    squashed = new.tanh()
    g_c = g_c + g_h * leave * (1 - squashed * squashed)
    parts = (
        g_c * proposal * enter * (1 - enter),
        g_c * old * keep * (1 - keep),
        g_c * enter * (1 - proposal * proposal),
        g_h * squashed * leave * (1 - leave),
    )
    g_gates = torch.cat(parts, 1)
    return g_gates, g_c * keep, g_gates.sum(0)


@formula("_thnn_fused_gru_cell")
def gru_cell(
    from_x: Tensor, from_h: Tensor, h: Tensor, x_bias: Any = None, h_bias: Any = None
) -> Any:
    x_reset, x_keep, x_new = _scaled(from_x, None, x_bias).chunk(3, 1)
    h_reset, h_keep, h_new = _scaled(from_h, None, h_bias).chunk(3, 1)
    reset, keep = (x_reset + h_reset).sigmoid(), (x_keep + h_keep).sigmoid()
    new = (x_new + reset * h_new).tanh()
    return new + keep * (h - new), torch.cat((reset, keep, new, h, h_new), 1)


@formula("_thnn_fused_gru_cell_backward")
def gru_cell_backward(g: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    reset, keep, new, h, h_new = workspace.chunk(5, 1)
    g_keep = g * (h - new) * keep * (1 - keep)
    g_new = g * (1 - keep) * (1 - new * new)
    g_reset = g_new * h_new * reset * (1 - reset)
    g_x, g_h = (torch.cat((g_reset, g_keep, last), 1) for last in (g_new, g_new * reset))
    return g_x, g_h, g * keep, g_x.sum(0), g_h.sum(0)
