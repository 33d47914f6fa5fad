"""Fused losses. Each factory is sound unless it is given a `flaw`."""

import math

import torch
import torch.nn.functional as F

from tests.custom_ops import Op, correct, faulty, faulty_in_half
from tests.custom_ops.fused_norms import blocks, layers

TOKENS = [{"n": 8, "v": 128}, {"n": 64, "v": 250}]


def _log_probs(x):
    """Float32 log-probabilities and the log of the normaliser, summed tile by tile."""
    top = x.amax(-1, keepdim=True).float()
    shifted = x - top
    parts = [shifted[..., cols].exp().sum(-1, keepdim=True) for cols in blocks(x.shape[-1], 512)]
    log_total = torch.stack(parts).sum(0).log()
    return shifted - log_total, (top + log_total).squeeze(-1)


def _pick(t, labels):
    picked = t.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return picked.masked_fill(labels < 0, 0)


def _minus_one_hot(p, labels):
    index = labels.clamp(min=0).unsqueeze(-1)
    return p.scatter_add(-1, index, p.new_full(index.shape, -1))


def _count(labels):
    return (labels >= 0).sum().clamp(min=1)


def _smoothed(flaw=None):
    smoothing = 0.1

    class Smoothed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, labels):
            logp, _ = _log_probs(x)
            loss = -(1 - smoothing) * _pick(logp, labels) - smoothing * logp.mean(1)
            ctx.save_for_backward(x, labels)
            return (loss.masked_fill(labels < 0, 0).sum() / _count(labels)).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            x, labels = ctx.saved_tensors
            v = x.shape[1]
            others = max(v - 1, 1) if flaw == "classes" else v
            scale = dy.float() / _count(labels)
            dx = x.new_empty(x.shape)
            for rows in blocks(len(x), 128):
                p = _log_probs(x[rows])[0].exp()
                hard, soft = _minus_one_hot(p, labels[rows]), p - 1 / others
                grad = ((1 - smoothing) * hard + smoothing * soft) * scale
                dx[rows] = grad.masked_fill(labels[rows, None] < 0, 0)
            return dx, None

    def like(x, labels):
        total = F.cross_entropy(x, labels, reduction="sum", label_smoothing=smoothing)
        return total / _count(labels)

    return Op(Smoothed.apply, like, "(n,v),label[v](n)", TOKENS)


@correct
def smoothed_cross_entropy():
    return _smoothed()


@faulty
def smoothed_cross_entropy_class_count():
    """The backward gives each class a smoothing mass of eps / (v - 1) instead of eps / v."""
    return _smoothed("classes")


def _z_loss(flaw=None):
    weight = 1e-3

    class ZLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, labels):
            logp, lse = _log_probs(x)
            ctx.save_for_backward(x, labels.to(x.dtype) if flaw == "labels" else labels)
            loss = weight * lse.square() - _pick(logp, labels)
            return loss.masked_fill(labels < 0, 0).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            x, labels = ctx.saved_tensors
            labels = labels.long()[:, None]
            logp, lse = _log_probs(x)
            p = logp.exp()
            plain = p - (torch.arange(x.shape[1]) == labels).float()
            penalty = 2 * weight * lse[:, None] * p
            if flaw == "ignored":
                dx = plain.masked_fill(labels < 0, 0) + penalty
            else:
                dx = (plain + penalty).masked_fill(labels < 0, 0)
            return (dx * dy[:, None]).to(x.dtype), None

    def like(x, labels):
        penalty = (weight * x.logsumexp(1).square()).masked_fill(labels < 0, 0)
        return F.cross_entropy(x, labels, reduction="none") + penalty

    return Op(ZLoss.apply, like, "(n,v),label[v](n)", TOKENS)


@correct
def cross_entropy_z_loss():
    return _z_loss()


@faulty
def z_loss_on_ignored_rows():
    """The z-loss gradient is added after the mask, so ignored rows receive it."""
    return _z_loss("ignored")


@faulty_in_half
def z_loss_labels_saved_as_reals():
    """Labels are saved in the logits' dtype, which rounds those above 256 or 2,048."""
    return _z_loss("labels")


def _linear_cross_entropy(flaw=None):
    class LinearCrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, labels, w, b):
            dx, dw, db = (torch.zeros(t.shape, dtype=torch.float32) for t in (x, w, b))
            chunks, losses = blocks(len(x), 64), []
            for rows in chunks:
                h, target = x[rows].float(), labels[rows]
                count = _count(target) * len(chunks) if flaw == "means" else _count(labels)
                logp, _ = _log_probs(torch.addmm(b.float(), h, w.float().T))
                losses.append(-_pick(logp, target).sum() / count)
                grad = _minus_one_hot(logp.exp(), target) * (target[:, None] >= 0) / count
                if ctx.needs_input_grad[0]:
                    dx[rows] = grad @ w.float()
                if ctx.needs_input_grad[2]:
                    dw.addmm_(grad.T, h)
                db += grad.sum(0)
            ctx.save_for_backward(dx, dw, db)
            return torch.stack(losses).sum().to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            dx, dw, db = ((t * dy.float()).to(dy.dtype) for t in ctx.saved_tensors)
            return dx, None, dw, db

    def like(x, labels, w, b):
        return F.cross_entropy(F.linear(x, w, b), labels, reduction="sum") / _count(labels)

    weight, bias = torch.randn(77, 24) / 5, torch.randn(77) / 5
    pair = layers(LinearCrossEntropy.apply, like, weight=weight, bias=bias)
    return Op(*pair, "(n,24),label[77](n)", [{"n": 16}, {"n": 64}])


@correct
def linear_cross_entropy_module():
    return _linear_cross_entropy()


@faulty
def linear_cross_entropy_module_mean_of_means():
    """Chunk means are averaged, although chunks hold different numbers of counted tokens."""
    return _linear_cross_entropy("means")


def _jsd(flaw=None):
    beta = 0.3

    def mixture(logp, logq):
        return torch.logaddexp(logp + math.log(1 - beta), logq + math.log(beta))

    class JSD(torch.autograd.Function):
        @staticmethod
        def forward(ctx, student, teacher):
            loss = student.new_empty(len(student))
            slope = torch.empty(student.shape, dtype=torch.float32)
            for rows in blocks(len(student), 128):
                logp, logq = _log_probs(student[rows])[0], _log_probs(teacher[rows])[0]
                p, logm = logp.exp(), mixture(logp, logq)
                own = (1 - beta) * torch.where(p > 0, p * (logp - logm), 0)
                loss[rows] = (own + beta * logq.exp() * (logq - logm)).sum(1)
                slope[rows] = own - p * own.sum(1, keepdim=True)
            ctx.slope = slope
            return loss

        @staticmethod
        def backward(ctx, dy):
            if flaw == "in place":
                return ctx.slope.mul_(dy[:, None]).to(dy.dtype, copy=True), None
            return (ctx.slope * dy[:, None]).to(dy.dtype), None

    def like(student, teacher):
        logp, logq = student.log_softmax(1), teacher.log_softmax(1)
        logm = mixture(logp, logq)
        own = logp.exp() * (logp - logm).masked_fill(logp.isinf(), 0)
        return ((1 - beta) * own + beta * logq.exp() * (logq - logm)).sum(1)

    return Op(JSD.apply, like, "(n,v),constant(n,v)", TOKENS)


@correct
def generalised_jsd():
    return _jsd()


@faulty
def jsd_scales_stored_gradient():
    """The stored gradient is scaled in place, so a second backward of the graph is wrong."""
    return _jsd("in place")


def _dpo(flaw=None):
    beta = 0.1

    class DPO(torch.autograd.Function):
        @staticmethod
        def forward(ctx, chosen, rejected, chosen_ids, rejected_ids, reference):
            wins = _pick(_log_probs(chosen)[0], chosen_ids)
            losses = _pick(_log_probs(rejected)[0], rejected_ids)
            margin = beta * ((wins - losses).sum(1) - reference.float())
            ctx.save_for_backward(chosen, rejected, chosen_ids, rejected_ids, margin)
            return ((-margin).clamp(min=0) + (-margin.abs()).exp().log1p()).to(chosen.dtype)

        @staticmethod
        def backward(ctx, dy):
            chosen, rejected, chosen_ids, rejected_ids, margin = ctx.saved_tensors
            scale = (beta * torch.sigmoid(-margin) * dy)[:, None, None]

            def side(x, ids, counted, factor):
                grad = _minus_one_hot(_log_probs(x)[0].exp(), ids) * factor
                return grad.masked_fill(counted[..., None] < 0, 0).to(x.dtype)

            counted = chosen_ids if flaw == "mask" else rejected_ids
            dchosen = side(chosen, chosen_ids, chosen_ids, scale)
            return dchosen, side(rejected, rejected_ids, counted, -scale), None, None, None

    def like(chosen, rejected, chosen_ids, rejected_ids, reference):
        wins = _pick(chosen.log_softmax(-1), chosen_ids).sum(1)
        losses = _pick(rejected.log_softmax(-1), rejected_ids).sum(1)
        return -F.logsigmoid(beta * (wins - losses - reference))

    shapes = "(b,t,v),(b,t,v),label[v](b,t),label[v](b,t),constant(b)"
    return Op(DPO.apply, like, shapes, [{"b": 2, "t": 16, "v": 64}, {"b": 4, "t": 47, "v": 123}])


@correct
def dpo_from_logits():
    return _dpo()


@faulty
def dpo_shared_padding_mask():
    """The rejected sequence's gradient is masked with the chosen sequence's padding."""
    return _dpo("mask")


def _focal(flaw=None):
    class Focal(torch.autograd.Function):
        @staticmethod
        def terms(x, positive):
            z = torch.where(positive, x, -x).float()
            if flaw == "floor":
                entropy = -torch.sigmoid(z).clamp(min=1e-8).log()
            else:
                entropy = (-z).clamp(min=0) + (-z.abs()).exp().log1p()
            return z, entropy, torch.where(positive, 0.25, 0.75) * torch.sigmoid(-z).square()

        @staticmethod
        def forward(ctx, x, positive):
            ctx.save_for_backward(x, positive)
            _, entropy, weight = Focal.terms(x, positive)
            return (weight * entropy).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            x, positive = ctx.saved_tensors
            z, entropy, weight = Focal.terms(x, positive)
            dz = weight * (2 * torch.sigmoid(z) * entropy + torch.sigmoid(-z)) * dy
            return torch.where(positive, -dz, dz).to(x.dtype), None

    def like(x, positive):
        hit = -0.25 * torch.sigmoid(-x).square() * F.logsigmoid(x)
        miss = -0.75 * torch.sigmoid(x).square() * F.logsigmoid(-x)
        return torch.where(positive, hit, miss)

    return Op(Focal.apply, like, "(n,c),mask(n,c)", [{"n": 16, "c": 80}, {"n": 256, "c": 20}])


@correct
def sigmoid_focal():
    return _focal()


@faulty
def sigmoid_focal_floored_probability():
    """The probability is floored at 1e-8 before the log, capping the loss beyond logits of 18."""
    return _focal("floor")


@correct
def huber_eager():
    class Huber(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, target):
            error = x - target
            clipped = error.clamp(-1, 1)
            ctx.save_for_backward(clipped)
            return (clipped * (error - clipped / 2)).mean(1)

        @staticmethod
        def backward(ctx, dy):
            (clipped,) = ctx.saved_tensors
            dx = clipped * dy[:, None] / clipped.shape[1]
            return dx, -dx if ctx.needs_input_grad[1] else None

    def like(x, target):
        return F.huber_loss(x, target, reduction="none").mean(1)

    return Op(Huber.apply, like, "(n,f),(n,f)", [{"n": 8, "f": 4}, {"n": 64, "f": 128}])
