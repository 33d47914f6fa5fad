"""Cross-entropy and other losses. A faulty kernel overrides one step of a sound one."""

import torch
import torch.nn.functional as F
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half
from tests.custom_ops.norms import blocks, layer_op, values

IGNORE = -100
VOCAB = [{"n": 8, "c": 32}, {"n": 32, "c": 250}]
LABELLED = "(n,c),label[c](n)"


def log_probabilities(x):
    shifted = x.float() - x.float().amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def one_hot(labels, cols):
    return (labels[:, None] == torch.arange(cols.start, cols.stop)).float()


def pick(x, labels):
    return x.gather(1, labels.clamp(min=0)[:, None])[:, 0]


def mean_cross_entropy(x, labels):
    return F.cross_entropy(x, labels, reduction="sum") / (labels != IGNORE).sum().clamp(min=1)


class ChunkedCrossEntropy(Function):
    """Splits the vocabulary into chunks of 512 and merges their statistics."""

    target = staticmethod(one_hot)

    @staticmethod
    def divisor(valid):
        return valid.sum().clamp(min=1)

    @classmethod
    def forward(cls, ctx, x, labels):
        tiles = [x[:, cols].float() for cols in blocks(x.shape[1], 512)]
        peaks = torch.stack([t.amax(1) for t in tiles], 1)
        sums = torch.stack([(t - peaks[:, i, None]).exp().sum(1) for i, t in enumerate(tiles)], 1)
        peak = peaks.amax(1, keepdim=True)
        total = (sums * (peaks - peak).exp()).sum(1, keepdim=True)
        ctx.save_for_backward(x, labels, peak, total)
        valid = labels != IGNORE
        losses = (peak[:, 0] - pick(x, labels)) + total[:, 0].log()
        return (losses[valid].sum() / valid.sum().clamp(min=1)).to(x.dtype)

    @classmethod
    def backward(cls, ctx, dloss):
        x, labels, peak, total = ctx.saved_tensors
        valid = labels != IGNORE
        scale = valid[:, None] * (dloss.float() / cls.divisor(valid))
        dx = x.new_empty(x.shape)
        for cols in blocks(x.shape[1], 512):
            dx[:, cols] = ((x[:, cols] - peak).exp() / total - cls.target(labels, cols)) * scale
        return dx, None


@faulty
def cross_entropy_chunked():
    """A chunk that is all -inf makes the loss NaN. It is right for finite logits."""
    return Op(ChunkedCrossEntropy.apply, mean_cross_entropy, LABELLED, VOCAB)


@faulty
def cross_entropy_counts_ignored_rows():
    """The gradient is divided by the number of rows, including the ignored ones."""

    class Kernel(ChunkedCrossEntropy):
        @staticmethod
        def divisor(valid):
            return len(valid)

    return Op(Kernel.apply, mean_cross_entropy, LABELLED, VOCAB)


@faulty
def cross_entropy_label_in_local_columns():
    """Backward compares labels with columns counted from the start of each chunk."""

    class Kernel(ChunkedCrossEntropy):
        @staticmethod
        def target(labels, cols):
            return one_hot(labels, slice(0, cols.stop - cols.start))

    return Op(Kernel.apply, mean_cross_entropy, LABELLED, VOCAB)


class SmoothedCrossEntropy(Function):
    """A loss for each row, with label smoothing. The gradient is made in the forward pass."""

    @staticmethod
    def floor(classes):
        return 0.1 / classes

    @classmethod
    def forward(cls, ctx, x, labels):
        logp, valid = log_probabilities(x), labels != IGNORE
        grad = logp.exp() - cls.floor(x.shape[1]) - 0.9 * one_hot(labels, slice(0, x.shape[1]))
        ctx.save_for_backward((grad * valid[:, None]).to(x.dtype))
        return torch.where(valid, -0.9 * pick(logp, labels) - 0.1 * logp.mean(1), 0).to(x.dtype)

    @classmethod
    def backward(cls, ctx, dloss):
        return ctx.saved_tensors[0] * dloss[:, None], None


def smoothed_like(x, labels):
    return F.cross_entropy(x, labels, reduction="none", label_smoothing=0.1)


@correct
def cross_entropy_smoothed():
    return Op(SmoothedCrossEntropy.apply, smoothed_like, LABELLED, VOCAB)


@faulty
def cross_entropy_smoothed_over_padding():
    """The gradient spreads the smoothing over the vocabulary rounded up to a multiple of 8."""

    class Kernel(SmoothedCrossEntropy):
        @staticmethod
        def floor(classes):
            return 0.1 / (classes + -classes % 8)

    return Op(Kernel.apply, smoothed_like, LABELLED, [{"n": 8, "c": 32}, {"n": 16, "c": 512}])


class FusedLinearCrossEntropy(Function):
    """Makes logits for 64 rows at a time, and both gradients along with the loss."""

    @staticmethod
    def weight_scale(dloss):
        return dloss

    @classmethod
    def forward(cls, ctx, h, labels, w):
        valid = labels != IGNORE
        count, loss = valid.sum().clamp(min=1), torch.zeros((), dtype=torch.float32)
        dh = torch.empty(h.shape, dtype=torch.float32)
        dw = torch.zeros(w.shape, dtype=torch.float32)
        for rows in blocks(len(h), 64):
            logp = log_probabilities(h[rows].float() @ w.float().T)
            loss -= (pick(logp, labels[rows]) * valid[rows]).sum()
            dlogits = (logp.exp() - one_hot(labels[rows], slice(0, len(w)))) * valid[rows, None]
            dh[rows] = dlogits @ w.float()
            dw.addmm_(dlogits.T, h[rows].float())
        ctx.save_for_backward(dh / count, dw / count)
        return (loss / count).to(h.dtype)

    @classmethod
    def backward(cls, ctx, dloss):
        dh, dw = ctx.saved_tensors
        return (dh * dloss).to(dloss.dtype), None, (dw * cls.weight_scale(dloss)).to(dloss.dtype)


def head_op(kernel, like):
    usual = [{"n": 16}, {"n": 128}]
    return layer_op(kernel, like, "(n,24),label[50](n)", usual, weight=values(50, 24))


def linear_like(h, labels, w):
    return mean_cross_entropy(F.linear(h, w), labels)


@correct
def fused_linear_cross_entropy_module():
    return head_op(FusedLinearCrossEntropy, linear_like)


@faulty
def fused_linear_cross_entropy_module_unscaled():
    """The weight gradient made in the forward pass is never scaled by the upstream gradient."""

    class Kernel(FusedLinearCrossEntropy):
        @staticmethod
        def weight_scale(dloss):
            return 1.0

    return head_op(Kernel, linear_like)


class SoftcappedHead(Function):
    """Caps logits at 30, recomputes them in backward, and multiplies in the input dtype."""

    @staticmethod
    def slope(t):
        return (1 - t) * (1 + t)

    @classmethod
    def forward(cls, ctx, h, labels, w):
        ctx.save_for_backward(h, labels, w)
        logp = log_probabilities(30 * torch.tanh((h @ w.T).float() / 30))
        return torch.where(labels != IGNORE, -pick(logp, labels), 0).to(h.dtype)

    @classmethod
    def backward(cls, ctx, dloss):
        h, labels, w = ctx.saved_tensors
        t = torch.tanh((h @ w.T).float() / 30)
        error = log_probabilities(30 * t).exp() - one_hot(labels, slice(0, len(w)))
        dlogits = (error * cls.slope(t) * (dloss * (labels != IGNORE))[:, None]).to(h.dtype)
        needs = ctx.needs_input_grad
        return dlogits @ w if needs[0] else None, None, dlogits.T @ h if needs[2] else None


def softcapped_like(h, labels, w):
    return F.cross_entropy(30 * torch.tanh(F.linear(h, w) / 30), labels, reduction="none")


@correct
def softcapped_head_module():
    return head_op(SoftcappedHead, softcapped_like)


@faulty
def softcapped_head_module_cap_not_differentiated():
    """Backward leaves out the derivative of the cap, which is near 1 for small logits."""

    class Kernel(SoftcappedHead):
        @staticmethod
        def slope(t):
            return 1.0

    return head_op(Kernel, softcapped_like)


class DistillationKL(Function):
    """KL(teacher || student) from logits at temperature 2, as a mean over rows."""

    @staticmethod
    def centre(gap, p):
        return gap - (p * gap).sum(1, keepdim=True)

    @classmethod
    def forward(cls, ctx, student, teacher):
        logq, logp = log_probabilities(student.float() / 2), log_probabilities(teacher.float() / 2)
        ctx.save_for_backward(logq, logp)
        return (4 * (logp.exp() * (logp - logq)).sum(1).mean()).to(student.dtype)

    @classmethod
    def backward(cls, ctx, dloss):
        logq, logp = ctx.saved_tensors
        p, scale = logp.exp(), 2 * dloss.float() / len(logp)
        dstudent = dteacher = None
        if ctx.needs_input_grad[0]:
            dstudent = (scale * (logq.exp() - p)).to(dloss.dtype)
        if ctx.needs_input_grad[1]:
            dteacher = (scale * p * cls.centre(logp - logq, p)).to(dloss.dtype)
        return dstudent, dteacher


def kl_like(student, teacher):
    logq, logp = (student / 2).log_softmax(1), (teacher / 2).log_softmax(1)
    return 4 * F.kl_div(logq, logp, reduction="batchmean", log_target=True)


@correct
def distillation_kl():
    return Op(DistillationKL.apply, kl_like, "(n,c),(n,c)", VOCAB)


@faulty
def distillation_kl_teacher_not_centred():
    """The teacher's gradient lacks the term that comes from its softmax denominator."""

    class Kernel(DistillationKL):
        @staticmethod
        def centre(gap, p):
            return gap

    return Op(Kernel.apply, kl_like, "(n,c),(n,c)", VOCAB)


class SoftTargetCrossEntropy(Function):
    """The rows of the target need not sum to one."""

    @staticmethod
    def recompute(x):
        return log_probabilities(x)

    @classmethod
    def forward(cls, ctx, x, target):
        ctx.save_for_backward(x, target)
        return -(log_probabilities(x) * target).sum(1).to(x.dtype)

    @classmethod
    def backward(cls, ctx, dloss):
        x, target = ctx.saved_tensors
        logp, g = cls.recompute(x), dloss.float()[:, None]
        dx = g * (logp.exp() * target.float().sum(1, keepdim=True) - target)
        return dx.to(x.dtype), (-g * logp).to(x.dtype)


def soft_target_op(kernel):
    def like(x, target):
        return -(target * x.log_softmax(1)).sum(1)

    return Op(kernel.apply, like, "(n,c),probability(n,c)", VOCAB)


@correct
def soft_target_cross_entropy():
    return soft_target_op(SoftTargetCrossEntropy)


@faulty_in_half
def soft_target_cross_entropy_lse_in_half():
    """Backward rounds the log-sum-exp to the input dtype, which large logits expose."""

    class Kernel(SoftTargetCrossEntropy):
        @staticmethod
        def recompute(x):
            peak = x.amax(1, keepdim=True)
            log_total = (x.float() - peak).exp().sum(1, keepdim=True).log()
            if x.dtype == torch.float32:
                return x - peak - log_total
            return x.float() - (peak + log_total).to(x.dtype)

    return soft_target_op(Kernel)


class BinaryCrossEntropy(Function):
    """Eager code in the input dtype, with one loss for each element."""

    @staticmethod
    def sigmoid(x):
        e = torch.exp(-x.abs())
        return torch.where(x >= 0, 1, e) / (1 + e)

    @classmethod
    def forward(cls, ctx, x, target):
        ctx.save_for_backward(x, target)
        return x * torch.where(x > 0, 1 - target, -target) + torch.log1p(torch.exp(-x.abs()))

    @classmethod
    def backward(cls, ctx, dloss):
        x, target = ctx.saved_tensors
        return dloss * (cls.sigmoid(x) - target), -dloss * x


def binary_op(kernel):
    def like(x, target):
        return -target * F.logsigmoid(x) - (1 - target) * F.logsigmoid(-x)

    return Op(kernel.apply, like, "(n,c),probability(n,c)", VOCAB)


@correct
def binary_cross_entropy_eager():
    return binary_op(BinaryCrossEntropy)


@faulty
def binary_cross_entropy_at_zero():
    """The two kinks are differentiated separately, so a logit of exactly 0 gets sigmoid 0."""

    class Kernel(BinaryCrossEntropy):
        @staticmethod
        def sigmoid(x):
            e = torch.exp(-x.abs())
            return (x > 0).to(x.dtype) - x.sign() * e / (1 + e)

    return binary_op(Kernel)
