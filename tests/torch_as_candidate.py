"""torch's own kernels in the form of a candidate. They are correct, so they must always pass."""

import copy
import inspect
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from scratchnet_conformance.ops.rows import OPS


def candidate(function, keywords=(), device="cpu"):
    def tensor(value):
        return torch.tensor(value, device=device) if isinstance(value, np.ndarray) else value

    def forward(*arrays, **options):
        inputs = [tensor(array) for array in arrays]
        given = {name: tensor(value) for name, value in options.items()}
        learning = [x.requires_grad_() if learns(x, i) else None for i, x in enumerate(inputs)]
        outputs = flat(function(*inputs, **given))
        for name in options.keys() & {"running_mean", "running_var"}:
            options[name][...] = given[name].cpu()
        return outputs if outputs[1:] else outputs[0], (
            outputs,
            [x for x in learning if x is not None],
        )

    def learns(x, index):
        return x.is_floating_point() and not (index and "reduction" in keywords)

    def backward(upstream, cache):
        gs = [
            tensor(np.asarray(g)) for g in (upstream if isinstance(upstream, tuple) else [upstream])
        ]
        return torch.autograd.grad(*cache, gs, retain_graph=True, materialize_grads=True)

    return declaring(keywords, forward), backward


def declaring(keywords, function):
    kinds = inspect.Parameter
    names = [kinds(name, kinds.KEYWORD_ONLY, default=None) for name in keywords]
    function.__signature__ = inspect.Signature([kinds("arrays", kinds.VAR_POSITIONAL), *names])
    return function


def with_options(name):
    """A known op as a candidate for check_autograd."""
    return declaring(OPS[name].keywords, lambda *xs, **options: OPS[name].twin(*xs, **options))


def flat(outputs):
    if isinstance(outputs, tuple):
        return tuple(y for output in outputs for y in flat(output))
    return (outputs,) if outputs.is_floating_point() else ()


def of_row(name, device="cpu"):
    row = OPS[name]
    return candidate(row.twin, [*row.keywords], device)


def of_custom(like, device="cpu"):
    if not isinstance(like, nn.Module):
        return candidate(like, device=device)
    names = [name for name, _ in like.named_parameters()]

    def function(*tensors):
        count = len(tensors) - len(names)
        inputs = (tensors[0], tensors[1:3]) if isinstance(like, nn.LSTMCell) else tensors[:count]
        module = copy.deepcopy(like).to(device, tensors[-1].dtype)
        return torch.func.functional_call(module, dict(zip(names, tensors[count:])), inputs)

    return candidate(function, device=device)


ROWS = [name for name in OPS if name != "dropout"]  # its twin keeps every element
# Beyond the table: what the rules and torch's decompositions must cover.
CUSTOM = {
    "exp": (torch.exp, "(n,f)"),
    "log": (torch.log, "positive(n,f)"),
    "power": (lambda x: x**3 + x.abs() ** 1.5, "(n,f)"),
    "rsqrt": (torch.rsqrt, "positive(n,f)"),
    "trigonometry": (lambda x, y: torch.atan2(x.sin(), y.cos() + 2), "(n,f),(f)"),
    "quotient": (torch.div, "(n,f),positive(n,1)"),
    "clamp": (lambda x: x.clamp(-1, 1), "(n,f)"),
    "maximum": (torch.maximum, "(n,f),(n,f)"),
    "where": (lambda x: torch.where(x > 0, x, 0.1 * x), "(n,f)"),
    "max": (lambda x: x.max(1).values + x.min(), "(n,f)"),
    "sort": (lambda x: x.sort().values, "(n,f)"),
    "topk": (lambda x: x.topk(2).values, "(n,4)"),
    "product": (lambda x: x.prod(1), "(n,3)"),
    "cumulative": (lambda x: x.cumsum(1) + x.logsumexp(1, True), "(n,f)"),
    "moments": (lambda x: x.var(1) + x.std(1, unbiased=False), "(n,5)"),
    "norm": (lambda x: F.normalize(x) + x.norm(), "(n,4)"),
    "cosine": (F.cosine_similarity, "(n,4),(n,4)"),
    "einsum": (lambda a, b: torch.einsum("bij,bkj->bik", a, b), "(b,i,j),(b,k,j)"),
    "outer": (torch.outer, "(n),(f)"),
    "slices": (lambda x: torch.cat([x[:, ::2], x.flip(0)], 1).roll(1, 1), "(n,f)"),
    "gather": (lambda x, i: x.gather(1, i[:, None]), "(n,c),index[c](n)"),
    "pad": (lambda x: F.pad(x, (1, 1), "reflect") + F.pad(x, (0, 2)), "(n,4)"),
    "selu": (F.selu, "(n,f)"),
    "celu": (F.celu, "(n,f)"),
    "mish": (F.mish, "(n,f)"),
    "softsign": (F.softsign, "(n,f)"),
    "logsigmoid": (F.logsigmoid, "(n,f)"),
    "hardswish": (F.hardswish, "(n,f)"),
    "hardsigmoid": (F.hardsigmoid, "(n,f)"),
    "relu6": (F.relu6, "(n,f)"),
    "glu": (F.glu, "(n,6)"),
    "smooth_l1": (F.smooth_l1_loss, "(n,f),(n,f)"),
    "kl": (
        lambda a, b: F.kl_div(a.log_softmax(1), b, reduction="batchmean"),
        "(n,f),positive(n,f)",
    ),
    "soft targets": (F.cross_entropy, "(n,4),probability(n,4)"),
    "conv1d": (F.conv1d, "(n,c,7),(o,c,3)"),
    "transposed conv": (lambda x, w: F.conv_transpose2d(x, w, stride=2), "(n,c,3,3),(c,2,2,2)"),
    "max_pool1d": (lambda x: F.max_pool1d(x, 2), "(n,c,6)"),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, 2), "(n,c,5,4)"),
    "upsample": (lambda x: F.interpolate(x, scale_factor=2), "(n,2,3,3)"),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), "(n,2,3,3)"),
    "PReLU": (nn.PReLU(), "(n,f)"),
    "GroupNorm": (nn.GroupNorm(2, 4), "(n,4,5)"),
    "InstanceNorm": (nn.InstanceNorm1d(2, affine=True), "(n,2,5)"),
    "RMSNorm": (nn.RMSNorm(4, eps=1e-6), "(n,4)"),
    "BatchNorm2d": (nn.BatchNorm2d(2), "(n,2,3,3)"),
    "Embedding": (nn.Embedding(5, 3), "index[5](n,t)"),
    "RNN": (nn.RNN(3, 4), "(3,n,3)"),
    "GRUCell": (nn.GRUCell(3, 4), "(n,3),(n,4)"),
    "LSTMCell": (nn.LSTMCell(3, 4), "(n,3),(n,4),(n,4)"),
    "LSTM": (nn.LSTM(2, 3), "(2,n,2)"),
}

linalg, GRID = torch.linalg, "(n,2,3,4),(n,2,3,2)"


def _ctc(x, labels):
    lengths = [[size] * len(labels) for size in (len(x), labels.shape[1])]
    return F.ctc_loss(x.log_softmax(2), labels + 1, *lengths, reduction="none")


def _by_index(how):
    return lambda x, source, i: x.scatter_reduce(0, i, source, how)


def _spectral(x):
    u, s, vh = linalg.svd(x, full_matrices=False)
    return s, u @ vh  # whatever the signs of the vectors


# Most of these have no rule of their own, and are taken to be backward stable.
OPERATORS = {
    "solve": (linalg.solve, "well_conditioned(n,n),(n,k)"),
    "inverse": (linalg.inv, "well_conditioned(b,n,n)"),
    "inverse of anything": (linalg.inv, "(n,n)"),
    "cholesky": (linalg.cholesky, "positive_definite(n,n)"),
    "substitution": (partial(linalg.solve_triangular, upper=False), "lower(n,n),(n,k)"),
    "qr": (lambda x: linalg.qr(x).R.square(), "well_conditioned(n+1,n)"),
    "svd": (_spectral, "well_conditioned(m,n)"),
    "eigh": (lambda x: linalg.eigh(x).eigenvectors.square(), "symmetric(n,n)"),
    "determinant": (linalg.det, "(n,3,3)"),
    "log determinant": (lambda x: linalg.slogdet(x).logabsdet, "well_conditioned(n,n)"),
    "matrix exponential": (lambda x: linalg.matrix_exp(x.tanh()), "(3,3)"),
    "spectrum": (lambda x: torch.fft.rfft2(x).abs().square(), "(n,f)"),
    "complex product": (lambda a, b: torch.complex(a, b).prod(1).real, "(n,3),(n,3)"),
    "running maximum": (lambda x: x.cummax(1).values, "(n,f)"),
    "running logsumexp": (lambda x: x.logcumsumexp(1), "(n,f)"),
    "running product": (lambda x: x.cumprod(1), "(n,4)"),
    "median": (lambda x: x.median(1).values + x.kthvalue(1).values, "(n,f)"),
    "quantile": (lambda x: x.quantile(0.3, 1), "(n,f)"),
    "scatter maximum": (_by_index("amax"), "(m),(n),index[m](n)"),
    "scatter mean": (_by_index("mean"), "(m),(n),index[m](n)"),
    "bicubic": (lambda x: F.interpolate(x, (5, 4), mode="bicubic"), "(n,2,3,3)"),
    "trilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"), "(n,1,2,3,2)"),
    "grid": (lambda x, at: F.grid_sample(x, at / 3, align_corners=False), GRID),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2), "(n,2,4,2,4)"),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 2, 1), "(n,2,3,2,4)"),
    "distances": (torch.cdist, "(n,d),(m,d)"),
    "pairs": (F.pdist, "(n+1,d)"),
    "ctc": (_ctc, "(t+5,n,4),index[3](n,2)"),
    "bags": (partial(F.embedding_bag, mode="mean"), "index[v](n,k),(v,f)"),
    "bags' maxima": (partial(F.embedding_bag, mode="max"), "index[v](n,k),(v,f)"),
}
