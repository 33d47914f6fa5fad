"""One small fused op, with a switch for each way in which a kernel goes wrong."""

import torch

SHAPES = "(n,f),(f)"


def scaled_tanh(x, weight):
    return x.tanh() * weight


def raw(tensor, count):
    """What a pointer to it sees."""
    return tensor.as_strided((count,), (1,))


def fused(fault=""):
    shared = {}

    class ScaledTanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            if fault == "asserts contiguity":
                assert x.is_contiguous() and weight.is_contiguous()
            if fault == "refuses long rows" and x.shape[1] > 1024:
                raise ValueError("too long for one block")
            rows = raw(x, x.numel()).view(x.shape) if fault == "ignores strides" else x
            squashed = rows.float().tanh()
            y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
            end = x.shape[1] // 32 * 32 if fault == "leaves the tail" and x.shape[1] > 32 else None
            y[:, :end] = (squashed * weight)[:, :end]
            if fault == "reads past the end":
                y += 0 * raw(weight, len(weight) * weight.stride(0) + 1)[-1]
            if fault == "writes past its output":
                raw(y, y.numel() + 1)[-1] = 0
            if fault == "writes past an input":
                raw(weight, len(weight) * weight.stride(0) + 1)[-1] = 0
            if fault == "overwrites its input":
                x.data.copy_(squashed)
            ctx.squashed = shared["squashed"] = squashed
            ctx.save_for_backward(weight)
            return y.double() if fault == "returns float64" else y

        @staticmethod
        def backward(ctx, g):
            (weight,), needs = ctx.saved_tensors, ctx.needs_input_grad
            squashed = shared["squashed"] if fault == "shares its state" else ctx.squashed
            if fault == "ignores an expanded upstream" and 0 in g.stride():
                g = raw(g, g.numel()).view(g.shape)
            if fault == "asserts a contiguous upstream":
                assert g.is_contiguous()
            terms = g.float() * squashed
            grad_x, grad_weight = g.float() * weight * (1 - squashed**2), terms.sum(0)
            if fault == "sums in half":
                grad_weight = sum(block.sum(0).to(g.dtype) for block in terms.split(32))
            if fault == "loses the last row" and len(terms) > 1024:
                grad_weight = terms[:-1].sum(0)
            if fault == "overwrites the upstream":
                g.contiguous().data[:] = 0
            if fault == "spoils what it saved":
                squashed.data.mul_(0.5)
            if fault == "needs both" and not needs[0]:
                return None, None
            grad_x = grad_x * fault if isinstance(fault, float) else grad_x
            return grad_x.to(g.dtype), grad_weight.to(g.dtype)

    return ScaledTanh.apply
