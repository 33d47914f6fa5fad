"""Fused training objectives: cross-entropies, ranking, regression and auxiliary losses."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half

IGNORE = -100
LOWEST = torch.finfo(torch.float32).min


def _tiles(size, block):
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


def _softplus(x):
    return x.clamp_min(0) + (-x.abs()).exp().log1p()


def _row_statistics(logits, block, floor=LOWEST):
    """Row maxima and the log of the shifted sums, kept apart so that offsets cost no digits."""
    top = torch.full((len(logits), 1), floor, dtype=torch.float32)
    total = torch.zeros_like(top)
    for tile in _tiles(logits.shape[1], block):
        part = logits[:, tile].float()
        raised = torch.maximum(top, part.amax(1, keepdim=True))
        total = total * (top - raised).exp() + (part - raised).exp().sum(1, keepdim=True)
        top = raised
    return top, total.log()


class ZLossCrossEntropy(Function):
    """Per-token cross-entropy plus Z times the squared log-partition."""

    Z = 1e-3

    @staticmethod
    def forward(ctx, logits, labels, flaw):
        top, spread = _row_statistics(logits, 1024, 0.0 if flaw == "floor" else LOWEST)
        kept = (labels != IGNORE)[:, None]
        picked = logits.gather(1, labels.clamp_min(0)[:, None]).float()
        loss = top - picked + spread + ZLossCrossEntropy.Z * (top + spread).square()
        ctx.save_for_backward(logits, labels, top, spread)
        ctx.flaw = flaw
        return torch.where(kept, loss, 0)[:, 0].to(logits.dtype)

    @staticmethod
    def backward(ctx, grad):
        logits, labels, top, spread = ctx.saved_tensors
        g = torch.where(labels != IGNORE, grad.float(), 0)[:, None]
        gain = g * (1 + 2 * ZLossCrossEntropy.Z * (top + spread))
        out = torch.empty(logits.shape, dtype=logits.dtype)
        for tile in _tiles(logits.shape[1], 1024):
            columns = torch.arange(tile.start, tile.stop)
            hit = columns == labels[:, None]
            if ctx.flaw == "block start" and tile.start:
                hit &= columns > tile.start
            out[:, tile] = gain * (logits[:, tile].float() - top - spread).exp() - g * hit
        return out, None, None


def _z_loss(flaw=None):
    def like(logits, labels):
        z = torch.where(labels != IGNORE, logits.logsumexp(1), 0)
        return F.cross_entropy(logits, labels, reduction="none") + ZLossCrossEntropy.Z * z * z

    return Op(
        lambda logits, labels: ZLossCrossEntropy.apply(logits, labels, flaw),
        like,
        "(n,v),label[v](n)",
        [{"n": 16, "v": 100}, {"n": 8, "v": 2000}],
    )


@correct
def token_loss_with_squared_partition():
    return _z_loss()


@faulty
def token_loss_maximum_starts_at_zero():
    """The running maximum starts at zero, so a row of very negative logits underflows."""
    return _z_loss("floor")


@faulty
def token_loss_misses_label_at_block_start():
    """A label on the first column of a later vocabulary block gets no one-hot gradient."""
    return _z_loss("block start")


class CappedHeadLoss(Function):
    """Projection, tanh cap and mean cross-entropy, with the gradients made in the forward."""

    CAP, CHUNK = 30.0, 96

    @staticmethod
    def forward(ctx, hidden, weight, labels, flaw):
        cap, w = CappedHeadLoss.CAP, weight.float()
        kept = labels != IGNORE
        count = kept.sum().clamp_min(1)
        chunks = _tiles(len(hidden), CappedHeadLoss.CHUNK)
        loss = torch.zeros((), dtype=torch.float32)
        dhidden = torch.empty(hidden.shape, dtype=torch.float32)
        dweight = torch.zeros(weight.shape, dtype=torch.float32)
        for tile in chunks:
            h, target = hidden[tile].float(), labels[tile].clamp_min(0)[:, None]
            if flaw == "chunk means":
                count = kept[tile].sum().clamp_min(1) * len(chunks)
            share = kept[tile, None].float() / count
            raw = h @ w.T / cap
            logp = (cap * raw.tanh()).log_softmax(1)
            loss -= (logp.gather(1, target) * share).sum()
            d = logp.exp().scatter_add_(1, target, -torch.ones_like(share))
            d *= share / raw.cosh().square()
            dhidden[tile] = d @ w
            dweight.addmm_(d.T, h)
        ctx.grads, ctx.flaw = (dhidden, dweight), flaw
        return loss.to(hidden.dtype)

    @staticmethod
    def backward(ctx, grad):
        scale = torch.Tensor.mul_ if ctx.flaw == "in place" else torch.mul
        grads = (scale(each, grad.float()).to(grad.dtype, copy=True) for each in ctx.grads)
        return *grads, None, None


def _capped_head(flaw=None):
    def like(hidden, weight, labels):
        logits = CappedHeadLoss.CAP * (hidden @ weight.T / CappedHeadLoss.CAP).tanh()
        losses = F.cross_entropy(logits, labels, reduction="none")
        return (losses / (labels != IGNORE).sum().clamp_min(1)).sum()

    return Op(
        lambda hidden, weight, labels: CappedHeadLoss.apply(hidden, weight, labels, flaw),
        like,
        "(n,d),(v,d),label[v](n)",
        [{"n": 16, "d": 32, "v": 100}, {"n": 64, "d": 16, "v": 257}],
    )


@correct
def capped_head_loss_with_early_gradients():
    return _capped_head()


@faulty
def capped_head_loss_averages_chunk_means():
    """The loss is the mean of the chunks' means, which overweights a chunk with few tokens."""
    return _capped_head("chunk means")


@faulty
def capped_head_loss_rescales_stored_gradients():
    """The stored gradients are scaled in place, so a second backward scales them twice."""
    return _capped_head("in place")


class SoftLabelLoss(Function):
    """Per-row cross-entropy at temperature 2 against weights that need not sum to one."""

    @staticmethod
    def forward(ctx, logits, target):
        top, spread = _row_statistics(logits.float() / 2, 384)
        loss = torch.zeros(len(logits), dtype=torch.float32)
        for tile in _tiles(logits.shape[1], 384):
            surprise = top - logits[:, tile].float() / 2 + spread
            loss += (target[:, tile].float() * surprise).sum(1)
        ctx.save_for_backward(logits, target, top, spread)
        return loss.to(logits.dtype)

    @staticmethod
    def backward(ctx, grad):
        logits, target, top, spread = ctx.saved_tensors
        g, t = grad.float()[:, None], target.float()
        logp = logits.float() / 2 - top - spread
        dlogits = dtarget = None
        if ctx.needs_input_grad[0]:
            dlogits = (g / 2 * (logp.exp() * t.sum(1, keepdim=True) - t)).to(logits.dtype)
        if ctx.needs_input_grad[1]:
            dtarget = (-g * logp).to(target.dtype)
        return dlogits, dtarget


@correct
def tempered_loss_with_unnormalised_targets():
    return Op(
        SoftLabelLoss.apply,
        lambda logits, target: -(target * (logits / 2).log_softmax(1)).sum(1),
        "(n,v),probability(n,v)",
        [{"n": 8, "v": 50}, {"n": 16, "v": 512}],
    )


class SigmoidFocal(Function):
    """Elementwise focal loss with gamma 2 and alpha 1/4."""

    @staticmethod
    def forward(ctx, logits, positive, flaw):
        ctx.save_for_backward(logits, positive)
        ctx.flaw = flaw
        wrong = torch.where(positive, -logits, logits).float()
        loss = (-2 * _softplus(-wrong)).exp() * _softplus(wrong)
        return torch.where(positive, 0.25 * loss, 0.75 * loss).to(logits.dtype)

    @staticmethod
    def backward(ctx, grad):
        logits, positive = ctx.saved_tensors
        wrong = torch.where(positive, -logits, logits).float()
        miss, hit = wrong.sigmoid(), (-wrong).sigmoid()
        surprise = -(1 - miss).log() if ctx.flaw == "saturation" else _softplus(wrong)
        slope = miss.square() * (miss + 2 * hit * surprise) * grad.float()
        return torch.where(positive, -0.25 * slope, 0.75 * slope).to(logits.dtype), None, None


def _focal(flaw=None):
    def like(logits, positive):
        right = torch.where(positive, logits, -logits)
        loss = -(-right).sigmoid().square() * F.logsigmoid(right)
        return torch.where(positive, 0.25 * loss, 0.75 * loss)

    return Op(
        lambda logits, positive: SigmoidFocal.apply(logits, positive, flaw),
        like,
        "(n,c),mask(n,c)",
        [{"n": 32, "c": 80}, {"n": 5, "c": 3}],
    )


@correct
def sigmoid_focal_in_log_space():
    return _focal()


@faulty
def sigmoid_focal_takes_log_of_saturated_probability():
    """The backward takes log(1 - p), which is infinite for a wrong logit beyond about 17."""
    return _focal("saturation")


class PairwiseRanking(Function):
    """Mean logistic loss over each list's pairs of unequal relevance, in tiles of items."""

    @staticmethod
    def forward(ctx, scores, relevance, flaw):
        s = scores.float()
        total, pairs = torch.zeros(len(s), dtype=torch.float32), 0
        for tile in _tiles(s.shape[1], 128):
            above = relevance[:, tile, None] > relevance[:, None]
            total += torch.where(above, _softplus(s[:, None] - s[:, tile, None]), 0).sum((1, 2))
            pairs = pairs + above.sum((1, 2))
        pairs = pairs.clamp_min(1)
        ctx.save_for_backward(scores, relevance, pairs)
        ctx.flaw = flaw
        return (total / pairs).to(scores.dtype)

    @staticmethod
    def backward(ctx, grad):
        scores, relevance, pairs = ctx.saved_tensors
        s = scores.float()
        out = torch.empty(s.shape, dtype=scores.dtype)
        for tile in _tiles(s.shape[1], 128):
            above = relevance[:, tile, None] > relevance[:, None]
            below = relevance[:, tile, None] < relevance[:, None]
            if ctx.flaw == "ties":
                below = ~above
                below.diagonal(tile.start, 1, 2).fill_(False)
            gap = s[:, tile, None] - s[:, None]
            pull = (gap.sigmoid() * below - (-gap).sigmoid() * above).sum(2)
            out[:, tile] = pull * (grad.float() / pairs)[:, None]
        return out, None, None


def _pairwise(flaw=None):
    def like(scores, relevance):
        above = relevance[:, :, None] > relevance[:, None]
        losses = torch.where(above, -F.logsigmoid(scores[:, :, None] - scores[:, None]), 0)
        return losses.sum((1, 2)) / above.sum((1, 2)).clamp_min(1)

    return Op(
        lambda scores, relevance: PairwiseRanking.apply(scores, relevance, flaw),
        like,
        "(b,l),constant(b,l)",
        [{"b": 4, "l": 10}, {"b": 2, "l": 24}],
    )


@correct
def pairwise_ranking_in_tiles():
    return _pairwise()


@faulty
def pairwise_ranking_pushes_tied_items():
    """The backward treats an item as the loser against every other item of equal relevance."""
    return _pairwise("ties")


class PreferenceLoss(Function):
    """Logistic loss on the margin between the summed token scores of two masked answers."""

    @staticmethod
    def forward(ctx, chosen, rejected, keep, flaw):
        if flaw == "rounded sums":
            sums = [torch.where(keep, each, 0).sum(1) for each in (chosen, rejected)]
            margin = sums[0].float() - sums[1].float()
        else:
            margin = torch.zeros(len(keep), dtype=torch.float32)
            for tile in _tiles(keep.shape[1], 200):
                gap = chosen[:, tile].float() - rejected[:, tile].float()
                margin += torch.where(keep[:, tile], gap, 0).sum(1)
        ctx.save_for_backward(margin, keep)
        return _softplus(-0.5 * margin).to(chosen.dtype)

    @staticmethod
    def backward(ctx, grad):
        margin, keep = ctx.saved_tensors
        slope = (0.5 * grad.float() * (-0.5 * margin).sigmoid()).to(grad.dtype)
        drejected = torch.where(keep, slope[:, None], 0)
        return -drejected, drejected, None, None


def _preference(flaw=None):
    def like(chosen, rejected, keep):
        return -F.logsigmoid(0.5 * torch.where(keep, chosen - rejected, 0).sum(1))

    return Op(
        lambda chosen, rejected, keep: PreferenceLoss.apply(chosen, rejected, keep, flaw),
        like,
        "(b,l),(b,l),mask(b,l)",
        [{"b": 4, "l": 16}, {"b": 8, "l": 64}],
    )


@correct
def preference_loss_over_masked_tokens():
    return _preference()


@faulty_in_half
def preference_loss_rounds_sums_before_margin():
    """Each answer's sum is rounded to the input dtype before the two large sums are subtracted."""
    return _preference("rounded sums")


class MaskedHuber(Function):
    """Mean Huber loss over the valid entries, which is zero when there are none."""

    @staticmethod
    def forward(ctx, prediction, target, valid, flaw):
        error = torch.where(valid, prediction.float() - target.float(), 0)
        clipped = error.clamp(-1.5, 1.5)
        count = valid.sum() if flaw == "empty" else valid.sum().clamp_min(1)
        terms = (clipped * (error - 0.5 * clipped)).flatten() / count
        partial = [terms[tile].sum() for tile in _tiles(len(terms), 4096)]
        # The clipped error is bounded, so the input dtype can hold it.
        ctx.save_for_backward(clipped.to(prediction.dtype), count)
        return torch.stack(partial).sum().to(prediction.dtype)

    @staticmethod
    def backward(ctx, grad):
        clipped, count = ctx.saved_tensors
        d = (clipped.float() * (grad.float() / count)).to(clipped.dtype)
        return d, -d if ctx.needs_input_grad[1] else None, None, None


def _huber(flaw=None):
    def like(prediction, target, valid):
        error = torch.where(valid, prediction - target, 0)
        losses = F.huber_loss(error, torch.zeros_like(error), reduction="none", delta=1.5)
        return losses.sum() / valid.sum().clamp_min(1)

    return Op(
        lambda prediction, target, valid: MaskedHuber.apply(prediction, target, valid, flaw),
        like,
        "(n,f),(n,f),mask(n,f)",
        [{"n": 32, "f": 4}, {"n": 20, "f": 300}],
    )


@correct
def masked_huber_from_clipped_error():
    return _huber()


@faulty
def masked_huber_divides_by_empty_count():
    """A batch without a valid entry is divided by a count of zero."""
    return _huber("empty")


class GaussianLikelihood(Function):
    """Per-row negative log-likelihood under a normal law whose scale has a floor."""

    FLOOR = 2.0**-6

    @staticmethod
    def forward(ctx, mean, target, scale, flaw):
        ctx.flaw = flaw
        ctx.save_for_backward(mean, target, scale)
        total = torch.zeros(len(mean), dtype=torch.float32)
        for tile in _tiles(mean.shape[1], 256):
            sigma = scale[tile].float() + GaussianLikelihood.FLOOR
            z = (mean[:, tile].float() - target[:, tile].float()) * sigma.reciprocal()
            total += (0.5 * z * z + sigma.log()).sum(1)
        return (total / mean.shape[1]).to(mean.dtype)

    @staticmethod
    def backward(ctx, grad):
        mean, target, scale = ctx.saved_tensors
        floor = 0.0 if ctx.flaw == "floor" else GaussianLikelihood.FLOOR
        inverse = (scale.float() + floor).reciprocal()
        z = (mean.float() - target.float()) * inverse
        g = grad.float()[:, None] / mean.shape[1]
        dmean = (g * z * inverse).to(mean.dtype)
        dscale = (g * (1 - z) * (1 + z)).sum(0) * inverse
        return dmean, -dmean, dscale.to(scale.dtype), None


def _gaussian(flaw=None):
    def like(mean, target, scale):
        sigma = scale + GaussianLikelihood.FLOOR
        return (0.5 * ((mean - target) / sigma).square() + sigma.log()).mean(1)

    return Op(
        lambda mean, target, scale: GaussianLikelihood.apply(mean, target, scale, flaw),
        like,
        "(n,f),(n,f),positive(f)",
        [{"n": 16, "f": 6}, {"n": 40, "f": 300}],
    )


@correct
def gaussian_likelihood_with_shared_scale():
    return _gaussian()


@faulty
def gaussian_likelihood_backward_omits_floor():
    """The backward recomputes the scale without its floor, which matters for small scales."""
    return _gaussian("floor")


class RouterBalance(Function):
    """Expert count times the dot product of each expert's load and its mean probability."""

    @staticmethod
    def forward(ctx, logits, routed, flaw):
        tokens, experts = logits.shape
        load = torch.zeros(experts, dtype=torch.uint8 if flaw == "counter" else torch.int32)
        mass = torch.zeros(experts, dtype=torch.float32)
        for tile in _tiles(tokens, 128):
            load += torch.bincount(routed[tile], minlength=experts).to(load.dtype)
            mass += logits[tile].float().softmax(1).sum(0)
        price = load.float() * (experts / tokens / tokens)
        ctx.save_for_backward(logits, price)
        return (price * mass).sum().to(logits.dtype)

    @staticmethod
    def backward(ctx, grad):
        logits, price = ctx.saved_tensors
        p = logits.float().softmax(1)
        # A common price has no gradient, and taking it out avoids cancellation.
        price = price - price.min()
        d = p * (price - (p * price).sum(1, keepdim=True)) * grad.float()
        return d.to(logits.dtype), None, None


def _balance(flaw=None):
    def like(logits, routed):
        experts = logits.shape[1]
        chosen = torch.zeros_like(logits).scatter(1, routed[:, None], 1.0)
        return experts * (chosen.mean(0) * logits.softmax(1).mean(0)).sum()

    return Op(
        lambda logits, routed: RouterBalance.apply(logits, routed, flaw),
        like,
        "(n,e),index[e](n)",
        [{"n": 64, "e": 8}, {"n": 256, "e": 16}],
    )


@correct
def router_balance_from_histogram():
    return _balance()


@faulty
def router_balance_counter_wraps():
    """Tokens are counted in one byte per expert, which wraps at 256."""
    return _balance("counter")


class SigmoidContrastive(Function):
    """Per-row sigmoid loss over all pairs of two batches, whose matching pairs are positive."""

    BLOCK = 160

    @staticmethod
    def wrongness(left, right, bias, rows):
        logits = left[rows].float() @ right.float().T / math.sqrt(left.shape[1]) + bias.float()
        sign = torch.ones_like(logits)
        sign.diagonal(rows.start).fill_(-1)
        return logits * sign, sign

    @staticmethod
    def forward(ctx, left, right, bias, flaw):
        ctx.flaw = flaw
        ctx.save_for_backward(left, right, bias)
        out = torch.empty(len(left), dtype=left.dtype)
        for rows in _tiles(len(left), SigmoidContrastive.BLOCK):
            out[rows] = _softplus(SigmoidContrastive.wrongness(left, right, bias, rows)[0]).mean(1)
        return out

    @staticmethod
    def backward(ctx, grad):
        left, right, bias = ctx.saved_tensors
        if ctx.flaw == "stride" and grad.stride(0):
            grad = grad.as_strided(grad.shape, (1,))
        dleft = torch.empty(left.shape, dtype=left.dtype)
        dright = torch.zeros(right.shape, dtype=torch.float32)
        dbias = torch.zeros(1, dtype=torch.float32)
        scale = left.shape[1] ** -0.5
        for rows in _tiles(len(left), SigmoidContrastive.BLOCK):
            wrong, sign = SigmoidContrastive.wrongness(left, right, bias, rows)
            d = wrong.sigmoid() * sign * (grad[rows, None].float() / len(right))
            dleft[rows] = d @ right.float() * scale
            dright.addmm_(d.T, left[rows].float(), alpha=scale)
            dbias += d.sum()
        return dleft, dright.to(right.dtype), dbias.to(bias.dtype), None


def _contrastive(flaw=None):
    def like(left, right, bias):
        logits = left @ right.T / math.sqrt(left.shape[1]) + bias
        matching = torch.eye(len(left), dtype=torch.bool)
        return -F.logsigmoid(torch.where(matching, logits, -logits)).mean(1)

    return Op(
        lambda left, right, bias: SigmoidContrastive.apply(left, right, bias, flaw),
        like,
        "(n,d),(n,d),(1)",
        [{"n": 16, "d": 32}, {"n": 200, "d": 64}],
    )


@correct
def sigmoid_contrastive_in_row_blocks():
    return _contrastive()


@faulty
def sigmoid_contrastive_assumes_dense_upstream():
    """The upstream gradient is read with unit stride unless it is expanded."""
    return _contrastive("stride")
