"""Distillation, contrastive, preference and policy losses, written as kernels are."""

import torch
import torch.nn.functional as F
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half

LOWEST = torch.finfo(torch.float32).min


def _tiles(size, tile):
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def _softmax_statistics(blocks, rows, rescale=True):
    """Each row's maximum and log of the shifted sum, apart so that neither absorbs the other."""
    # A finite start keeps a block of nothing but -inf from giving NaN.
    top = torch.full((rows, 1), LOWEST, dtype=torch.float32)
    total = torch.zeros_like(top)
    for block in blocks:
        new = torch.maximum(top, block.amax(1, keepdim=True))
        if rescale:
            total = total * torch.exp(top - new)
        total = total + torch.exp(block - new).sum(1, keepdim=True)
        top = new
    return top, total.log()


class _TemperedKl(Function):
    T = 2.0
    TILE = 512

    @staticmethod
    def log_probabilities(logits, top, log_total):
        return logits.float() / _TemperedKl.T - top - log_total

    @staticmethod
    def forward(ctx, student, teacher, flaw):
        rows, tiles = len(student), _tiles(student.shape[1], _TemperedKl.TILE)
        statistics = []
        for logits in (student, teacher):
            blocks = (logits[:, t].float() / _TemperedKl.T for t in tiles)
            statistics += _softmax_statistics(blocks, rows, rescale=flaw != "rescale")
        loss = torch.zeros(rows, dtype=torch.float32)
        for t in tiles:
            log_q = _TemperedKl.log_probabilities(student[:, t], *statistics[:2])
            log_p = _TemperedKl.log_probabilities(teacher[:, t], *statistics[2:])
            loss += torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum(1)
        ctx.save_for_backward(student, teacher, *statistics)
        return (loss * _TemperedKl.T**2).to(student.dtype)

    @staticmethod
    def backward(ctx, dloss):
        student, teacher, *statistics = ctx.saved_tensors
        dstudent = student.new_empty(student.shape)
        for t in _tiles(student.shape[1], _TemperedKl.TILE):
            q = _TemperedKl.log_probabilities(student[:, t], *statistics[:2]).exp()
            p = _TemperedKl.log_probabilities(teacher[:, t], *statistics[2:]).exp()
            dstudent[:, t] = (q - p) * _TemperedKl.T * dloss.float()[:, None]
        return dstudent, None, None


def _tempered_kl(flaw=None):
    def like(student, teacher):
        log_q = F.log_softmax(student / _TemperedKl.T, -1)
        log_p = F.log_softmax(teacher / _TemperedKl.T, -1)
        gap = torch.where(log_p.isneginf(), 0, log_p - log_q)
        return (log_p.exp() * gap).sum(-1) * _TemperedKl.T**2

    usual = [{"n": 8, "v": 128}, {"n": 20, "v": 500}]
    return Op(lambda s, t: _TemperedKl.apply(s, t, flaw), like, "(n,v),constant(n,v)", usual)


@correct
def tempered_kl_in_vocabulary_tiles():
    return _tempered_kl()


@faulty
def tempered_kl_forgets_to_rescale():
    """The running sum is not rescaled when a later tile of 512 logits raises the maximum."""
    return _tempered_kl("rescale")


class _TotalVariation(Function):
    @staticmethod
    def forward(ctx, p, q, flaw):
        signs = torch.empty(p.shape, dtype=torch.int8)
        total = torch.zeros((), dtype=p.dtype if flaw == "half" else torch.float32)
        for t in _tiles(len(p), 1 if flaw == "half" else 64):
            gap = p[t].float() - q[t].float()
            signs[t] = gap.sign()
            total += 0.5 * gap.abs().sum()
        # One byte an entry is all that the backward needs.
        ctx.save_for_backward(signs)
        return (total / len(p)).to(p.dtype)

    @staticmethod
    def backward(ctx, dloss):
        (signs,) = ctx.saved_tensors
        dp = (signs * (dloss.float() * 0.5 / len(signs))).to(dloss.dtype)
        return dp, -dp if ctx.needs_input_grad[1] else None, None


def _total_variation(flaw=None):
    return Op(
        lambda p, q: _TotalVariation.apply(p, q, flaw),
        lambda p, q: 0.5 * (p - q).abs().sum(-1).mean(),
        "probability(n,v),probability(n,v)",
        [{"n": 4, "v": 64}, {"n": 12, "v": 200}],
    )


@correct
def total_variation_from_saved_signs():
    return _total_variation()


@faulty_in_half
def total_variation_adds_rows_in_half():
    """Each row adds its distance to a total in the input dtype, which stalls on many rows."""
    return _total_variation("half")


class _CosineDistance(Function):
    EPS = 1e-6

    @staticmethod
    def unit(x):
        # Dividing by the largest entry first keeps the squares in range.
        x = x.float()
        scale = x.abs().amax(-1, keepdim=True).clamp_min(_CosineDistance.EPS**0.5)
        x = x / scale
        root = (x.square().sum(-1, keepdim=True) + _CosineDistance.EPS / scale / scale).sqrt()
        return x / root, 1 / root / scale

    @staticmethod
    def forward(ctx, a, b, flaw):
        cosine = (_CosineDistance.unit(a)[0] * _CosineDistance.unit(b)[0]).sum(-1)
        ctx.save_for_backward(a, b, cosine)
        ctx.flaw = flaw
        return (1 - cosine).to(a.dtype)

    @staticmethod
    def backward(ctx, dloss):
        a, b, cosine = ctx.saved_tensors
        (u, inverse_a), (w, inverse_b) = _CosineDistance.unit(a), _CosineDistance.unit(b)
        if ctx.flaw == "norm":
            inverse_b = inverse_a
        g, cosine = dloss.float()[:, None], cosine[:, None]
        da, db = (cosine * u - w) * inverse_a * g, (cosine * w - u) * inverse_b * g
        return da.to(a.dtype), db.to(b.dtype), None


def _cosine_distance(flaw=None):
    def unit(x):
        return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _CosineDistance.EPS)

    return Op(
        lambda a, b: _CosineDistance.apply(a, b, flaw),
        lambda a, b: 1 - (unit(a) * unit(b)).sum(-1),
        "(n,d),(n,d)",
        [{"n": 8, "d": 768}, {"n": 16, "d": 1024}],
    )


@correct
def cosine_distance_of_features():
    return _cosine_distance()


@faulty
def cosine_distance_uses_one_norm_twice():
    """The second input's gradient is divided by the first input's norm."""
    return _cosine_distance("norm")


class _InfoNce(Function):
    SCALE = 0.25
    TILE = 128

    @staticmethod
    def scores(queries, keys):
        return queries.float() @ keys.float().T * _InfoNce.SCALE

    @staticmethod
    def forward(ctx, queries, keys, flaw):
        n = len(queries)
        matched = torch.empty(n, dtype=torch.float32)

        def blocks():
            for t in _tiles(n, _InfoNce.TILE):
                block = _InfoNce.scores(queries, keys[t])
                matched[t] = block[t].diagonal()
                yield block

        top, log_total = _softmax_statistics(blocks(), n)
        ctx.save_for_backward(queries, keys, top, log_total)
        ctx.flaw = flaw
        return ((top - matched[:, None] + log_total) / n).sum().to(queries.dtype)

    @staticmethod
    def backward(ctx, dloss):
        queries, keys, top, log_total = ctx.saved_tensors
        n = len(queries)
        factor = dloss.float() * _InfoNce.SCALE / n
        dq, dk = torch.zeros(queries.shape, dtype=torch.float32), keys.new_empty(keys.shape)
        for t in _tiles(n, _InfoNce.TILE):
            ds = torch.exp(_InfoNce.scores(queries, keys[t]) - top - log_total)
            (ds if ctx.flaw == "diagonal" else ds[t]).diagonal().sub_(1)
            dq += ds @ keys[t].float()
            dk[t] = ds.T @ queries.float() * factor
        return (dq * factor).to(queries.dtype), dk, None


def _info_nce(flaw=None):
    def like(queries, keys):
        return -F.log_softmax(queries @ keys.T * _InfoNce.SCALE, -1).diagonal().mean()

    usual = [{"n": 16, "d": 32}, {"n": 128, "d": 64}]
    return Op(lambda q, k: _InfoNce.apply(q, k, flaw), like, "(n,d),(n,d)", usual)


@correct
def info_nce_in_key_tiles():
    return _info_nce()


@faulty
def info_nce_misplaces_later_positives():
    """The backward omits the tile's offset when marking positives, so it fails past 128 pairs."""
    return _info_nce("diagonal")


class _MaskedHuber(Function):
    DELTA = 1.5

    @staticmethod
    def forward(ctx, prediction, target, keep, flaw):
        gap = torch.where(keep[:, None], prediction.float() - target.float(), 0)
        slope = gap.clamp(-_MaskedHuber.DELTA, _MaskedHuber.DELTA)
        count = keep.sum() * gap.shape[1]
        if flaw != "empty":
            count = count.clamp_min(1)
        # The slope is bounded, so it always fits the input dtype.
        ctx.save_for_backward(slope.to(prediction.dtype), count)
        # One expression serves both the quadratic and the linear branch.
        terms = slope * ((gap - 0.5 * slope) / count.clamp_min(1))
        return terms.sum().to(prediction.dtype)

    @staticmethod
    def backward(ctx, dloss):
        slope, count = ctx.saved_tensors
        grad = (slope.float() * (dloss.float() / count)).to(slope.dtype)
        return grad, -grad, None, None


def _masked_huber(flaw=None):
    def like(prediction, target, keep):
        terms = F.huber_loss(prediction, target, reduction="none", delta=_MaskedHuber.DELTA)
        count = (keep.sum() * prediction.shape[1]).clamp_min(1)
        return torch.where(keep[:, None], terms, 0).sum() / count

    return Op(
        lambda prediction, target, keep: _MaskedHuber.apply(prediction, target, keep, flaw),
        like,
        "(n,d),(n,d),mask(n)",
        [{"n": 32, "d": 16}, {"n": 100, "d": 4}],
    )


@correct
def masked_huber_without_branches():
    return _masked_huber()


@faulty
def masked_huber_divides_by_empty_count():
    """Only the forward clamps the count, so the gradient is NaN when every row is masked."""
    return _masked_huber("empty")


class _Preference(Function):
    """DPO from the log-probabilities of tokens, with the chosen answers in the first half."""

    BETA = 0.1

    @staticmethod
    def forward(ctx, policy, reference, keep, flaw):
        reward = torch.zeros(len(policy), dtype=torch.float32)
        for t in _tiles(policy.shape[1], 256):
            ratio = policy[:, t].float() - reference[:, t].float()
            reward += torch.where(keep[:, t], _Preference.BETA * ratio, 0).sum(1)
        chosen, rejected = reward.chunk(2)
        margin = chosen - rejected
        ctx.save_for_backward(margin, keep)
        if flaw == "log":
            return -torch.log(margin.sigmoid() + 1e-8).to(policy.dtype)
        return ((-margin).relu() + torch.log1p(torch.exp(-margin.abs()))).to(policy.dtype)

    @staticmethod
    def backward(ctx, dloss):
        margin, keep = ctx.saved_tensors
        g = dloss.float() * _Preference.BETA * torch.sigmoid(-margin)
        return torch.where(keep, torch.cat([-g, g])[:, None], 0).to(dloss.dtype), None, None, None


def _preference(flaw=None):
    def like(policy, reference, keep):
        chosen, rejected = torch.where(keep, policy - reference, 0).sum(1).chunk(2)
        return -F.logsigmoid(_Preference.BETA * (chosen - rejected))

    return Op(
        lambda policy, reference, keep: _Preference.apply(policy, reference, keep, flaw),
        like,
        "(2*b,l),constant(2*b,l),mask(2*b,l)",
        [{"b": 2, "l": 32}, {"b": 4, "l": 300}],
    )


@correct
def preference_loss_on_token_ratios():
    return _preference()


@faulty
def preference_loss_saturates():
    """The loss is -log(sigmoid + 1e-8), which stops growing once the margin falls below -18."""
    return _preference("log")


class _PolicyHead(Function):
    """-advantage * log p(token), without ever holding all the logits."""

    TILE = 256

    @staticmethod
    def forward(ctx, hidden, weight, tokens, advantage, flaw):
        h = hidden.float()
        picked = torch.zeros(len(h), 1, dtype=torch.float32)

        def blocks():
            for t in _tiles(len(weight), _PolicyHead.TILE):
                block = h @ weight[t].float().T
                hit = tokens[:, None] == torch.arange(t.start, t.stop)
                picked.add_(torch.where(hit, block, 0).sum(1, keepdim=True))
                yield block

        top, log_total = _softmax_statistics(blocks(), len(h))
        ctx.save_for_backward(hidden, weight, tokens, advantage, top, log_total)
        ctx.flaw = flaw
        loss = (top - picked + log_total)[:, 0] * advantage.float()
        return torch.where(tokens >= 0, loss, 0).to(hidden.dtype)

    @staticmethod
    def backward(ctx, dloss):
        hidden, weight, tokens, advantage, top, log_total = ctx.saved_tensors
        h = hidden.float()
        g = torch.where(tokens >= 0, dloss.float() * advantage.float(), 0)[:, None]
        dh = torch.zeros(h.shape, dtype=torch.float32)
        dw = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        for t in _tiles(len(weight), _PolicyHead.TILE):
            w = weight[t].float()
            hit = tokens[:, None] == torch.arange(t.start, t.stop)
            if ctx.flaw == "edge" and t.start:
                hit[:, 0] = False
            dlogits = (torch.exp(h @ w.T - top - log_total) - hit.float()) * g
            dh += dlogits @ w
            if dw is not None:
                dw[t] = dlogits.T @ h
        return dh.to(hidden.dtype), dw, None, None, None


def _policy_head(flaw=None):
    def like(hidden, weight, tokens, advantage):
        return F.cross_entropy(hidden @ weight.T, tokens, reduction="none") * advantage

    return Op(
        lambda h, w, tokens, advantage: _PolicyHead.apply(h, w, tokens, advantage, flaw),
        like,
        "(n,d),(v,d),label[v](n),constant(n)",
        [{"n": 16, "d": 16, "v": 100}, {"n": 32, "d": 32, "v": 600}],
    )


@correct
def policy_gradient_head_in_chunks():
    return _policy_head()


@faulty
def policy_gradient_head_misses_chunk_starts():
    """The backward misses a token that is the first entry of any chunk of 256 but the first."""
    return _policy_head("edge")


class _ClippedSurrogate(Function):
    @staticmethod
    def forward(ctx, new, old, advantage):
        ratio, a = torch.exp(new.float() - old.float()), advantage.float()[:, None]
        ctx.save_for_backward(ratio, a)
        return -torch.minimum(ratio * a, ratio.clamp(0.8, 1.28) * a).mean(1).to(new.dtype)

    @staticmethod
    def backward(ctx, dloss):
        ratio, a = ctx.saved_tensors
        live = torch.where(a > 0, ratio < 1.2, ratio > 0.8)
        grad = torch.where(live, -ratio * a, 0) * dloss.float()[:, None] / ratio.shape[1]
        return grad.to(dloss.dtype), None, None


@faulty
def clipped_surrogate_with_symmetric_backward():
    """The forward clips the ratio above at 1.28, but the backward cuts the gradient at 1.2."""

    def like(new, old, advantage):
        ratio, a = torch.exp(new - old), advantage[:, None]
        return -torch.minimum(ratio * a, ratio.clamp(0.8, 1.28) * a).mean(1)

    usual = [{"b": 2, "l": 8}, {"b": 4, "l": 64}]
    return Op(_ClippedSurrogate.apply, like, "(b,l),constant(b,l),constant(b)", usual)
