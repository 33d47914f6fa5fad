"""Rotary and additive position codes, token mixing, linear attention, soft caps and pooling."""

import math

import torch
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half

CHUNK = 32
REACH = 24  # farther offsets share the bias of the farthest bucket
CAP = 30.0


def chunks(size, chunk=CHUNK):
    return [slice(start, min(start + chunk, size)) for start in range(0, size, chunk)]


def widen(*tensors):
    return [tensor.float() for tensor in tensors]


def narrow(dtype, *tensors):
    return tuple(None if tensor is None else tensor.to(dtype) for tensor in tensors)


# Rotary embeddings


def halves(x, strides):
    """Both halves of every head, found from a base pointer and the given strides."""
    size = (*x.shape[:-1], x.shape[-1] // 2)
    starts = (x.storage_offset(), x.storage_offset() + size[-1] * strides[-1])
    return [x.as_strided(size, strides, start) for start in starts]


def rotate_into(out, first, second, cos, sin):
    half = first.shape[-1]
    for tile in chunks(out.shape[1], 64):
        u, v, c, s = widen(first[:, tile], second[:, tile], cos[tile, None], sin[tile, None])
        out[:, tile, :, :half], out[:, tile, :, half:] = u * c - v * s, v * c + u * s
    return out


class Rotary(Function):
    @staticmethod
    def forward(ctx, x, cos, sin):
        ctx.save_for_backward(cos, sin)
        return rotate_into(x.new_empty(x.shape), *halves(x, x.stride()), cos, sin)

    @staticmethod
    def backward(ctx, dy):
        cos, sin = ctx.saved_tensors
        return rotate_into(dy.new_empty(dy.shape), *halves(dy, dy.stride()), cos, -sin), None, None


def rotary_op(candidate):
    def like(x, cos, sin):
        u, v = x.chunk(2, -1)
        cos, sin = cos[:, None], sin[:, None]
        return torch.cat([u * cos - v * sin, v * cos + u * sin], -1)

    return Op(
        candidate,
        like,
        "(b,t,h,2*f),constant(t,f),constant(t,f)",
        [{"b": 2, "t": 16, "h": 4, "f": 16}, {"b": 1, "t": 100, "h": 2, "f": 32}],
    )


@correct
def rotary_split_halves():
    return rotary_op(Rotary.apply)


@faulty
def rotary_backward_in_place():
    """Backward rotates a contiguous upstream gradient in place, spoiling it for other readers."""

    class Kernel(Rotary):
        @staticmethod
        def backward(ctx, dy):
            cos, sin = ctx.saved_tensors
            dy = dy.contiguous()
            return rotate_into(dy, *halves(dy, dy.stride()), cos, -sin), None, None

    return rotary_op(Kernel.apply)


@faulty
def rotary_backward_with_input_strides():
    """Backward walks the contiguous upstream gradient with the strides saved from the input."""

    class Kernel(Function):
        @staticmethod
        def forward(ctx, x, cos, sin):
            x = x.clone()  # closes gaps but keeps the order of the axes in memory
            ctx.save_for_backward(cos, sin)
            ctx.strides = x.stride()
            return rotate_into(x.new_empty(x.shape), *halves(x, ctx.strides), cos, sin)

        @staticmethod
        def backward(ctx, dy):
            cos, sin = ctx.saved_tensors
            first, second = halves(dy.contiguous(), ctx.strides)
            return rotate_into(dy.new_empty(dy.shape), first, second, cos, -sin), None, None

    return rotary_op(Kernel.apply)


class LearnedRotary(Function):
    """Neighbouring channels are one complex number, turned by the angle of its position."""

    @staticmethod
    def as_complex(x):
        return torch.complex(x[..., 0::2].float(), x[..., 1::2].float())

    @staticmethod
    def turns(angles, positions):
        theta = angles[positions].float()
        return torch.complex(theta.cos(), theta.sin())

    @staticmethod
    def forward(ctx, x, angles, positions):
        ctx.save_for_backward(x, angles, positions)
        turned = LearnedRotary.as_complex(x) * LearnedRotary.turns(angles, positions)
        out = x.new_empty(x.shape)
        out[..., 0::2], out[..., 1::2] = turned.real, turned.imag
        return out

    @staticmethod
    def token_gradients(x, angles, positions, dy):
        z = LearnedRotary.as_complex(x)
        dz = LearnedRotary.as_complex(dy) * LearnedRotary.turns(angles, positions).conj()
        dx = torch.view_as_real(dz).reshape(x.shape).to(x.dtype)
        return dx, (dz.imag * z.real - dz.real * z.imag).flatten(0, 1)

    @staticmethod
    def backward(ctx, dy):
        x, angles, positions = ctx.saved_tensors
        dx, dtheta = LearnedRotary.token_gradients(x, angles, positions, dy)
        dangles = dtheta.new_zeros(angles.shape).index_add_(0, positions.flatten(), dtheta)
        return dx, dangles.to(angles.dtype), None


def learned_rotary_op(candidate):
    def like(x, angles, positions):
        u, v, theta = x[..., 0::2], x[..., 1::2], angles[positions]
        cos, sin = theta.cos(), theta.sin()
        return torch.stack([u * cos - v * sin, v * cos + u * sin], -1).flatten(-2)

    return Op(
        candidate,
        like,
        "(b,t,2*f),(p,f),index[p](b,t)",
        [{"b": 1, "t": 8, "f": 16, "p": 512}, {"b": 2, "t": 32, "f": 32, "p": 128}],
    )


@correct
def rotary_interleaved_learned_angles():
    return learned_rotary_op(LearnedRotary.apply)


@faulty
def rotary_angle_gradient_not_atomic():
    """Tokens at the same position add to its angle gradient without atomics, so one wins."""

    class Kernel(LearnedRotary):
        @staticmethod
        def backward(ctx, dy):
            x, angles, positions = ctx.saved_tensors
            dx, dtheta = LearnedRotary.token_gradients(x, angles, positions, dy)
            dangles = dtheta.new_zeros(angles.shape)
            dangles[positions.flatten()] += dtheta
            return dx, dangles.to(angles.dtype), None

    return learned_rotary_op(Kernel.apply)


# Additive position biases


def distances(scores, dtype):
    """The last query sits on the last key, as when decoding with a cache."""
    t, s = scores.shape[-2:]
    queries = torch.arange(s - t, s, device=scores.device).to(dtype)
    keys = torch.arange(s, device=scores.device).to(dtype)
    return (queries[:, None] - keys).abs()


class Alibi(Function):
    @staticmethod
    def add_bias(ctx, scores, slopes, distance):
        ctx.save_for_backward(distance)
        return (scores.float() - slopes.float()[:, None, None] * distance).to(scores.dtype)

    @staticmethod
    def forward(ctx, scores, slopes):
        return Alibi.add_bias(ctx, scores, slopes, distances(scores, torch.float32))

    @staticmethod
    def backward(ctx, dy):
        (distance,) = ctx.saved_tensors
        if not ctx.needs_input_grad[1]:
            return dy, None
        dslopes = distance.new_zeros(len(dy))
        for tile in chunks(dy.shape[2], 128):
            dslopes -= (dy[..., tile].float() * distance[:, tile]).sum((1, 2))
        return dy, dslopes.to(dy.dtype)


def alibi_op(candidate):
    def like(scores, slopes):
        return scores - slopes[:, None, None] * distances(scores, torch.int64).to(scores.dtype)

    return Op(
        candidate,
        like,
        "(h,t,s),positive(h)",
        [{"h": 4, "t": 32, "s": 32}, {"h": 8, "t": 128, "s": 128}],
    )


@correct
def alibi_with_learned_slopes():
    return alibi_op(Alibi.apply)


@faulty
def alibi_aligned_top_left():
    """Queries are numbered from zero, which is wrong once there are more or fewer keys."""

    class Kernel(Alibi):
        @staticmethod
        def forward(ctx, scores, slopes):
            queries, keys = (torch.arange(n, device=scores.device) for n in scores.shape[1:])
            return Alibi.add_bias(ctx, scores, slopes, (queries[:, None] - keys).abs().float())

    return alibi_op(Kernel.apply)


@faulty_in_half
def alibi_positions_in_input_dtype():
    """Positions are cast to the input's dtype, which merges neighbours past 256 or 2048."""

    class Kernel(Alibi):
        @staticmethod
        def forward(ctx, scores, slopes):
            return Alibi.add_bias(ctx, scores, slopes, distances(scores, scores.dtype).float())

    return alibi_op(Kernel.apply)


def offsets(tile, scores):
    queries = torch.arange(tile.start, tile.stop, device=scores.device)
    return torch.arange(scores.shape[-1], device=scores.device) - queries[:, None]


class RelativeBias(Function):
    @staticmethod
    def forward(ctx, scores, table):
        out = scores.new_empty(scores.shape)
        for tile in chunks(scores.shape[2]):
            buckets = offsets(tile, scores).clamp(-REACH, REACH) + REACH
            out[:, :, tile] = scores[:, :, tile].float() + table[:, buckets].float()
        return out

    @staticmethod
    def backward(ctx, dy):
        dtable = dy.new_zeros(dy.shape[1], 2 * REACH + 1, dtype=torch.float32)
        for tile in chunks(dy.shape[2]):
            buckets = offsets(tile, dy).clamp(-REACH, REACH) + REACH
            g = dy[:, :, tile].float().sum(0)
            inner = (buckets > 0) & (buckets < 2 * REACH)
            dtable.index_add_(1, buckets[inner], g[:, inner])
            # The end buckets take most of the terms, so they get a tree sum, not a running one.
            dtable[:, 0] += torch.where(buckets == 0, g, 0).sum((1, 2))
            dtable[:, -1] += torch.where(buckets == 2 * REACH, g, 0).sum((1, 2))
        return dy, dtable.to(dy.dtype)


def relative_bias_op(candidate):
    def like(scores, table):
        offset = offsets(slice(0, scores.shape[2]), scores)
        return scores + table[:, offset.clamp(-REACH, REACH) + REACH]

    return Op(
        candidate,
        like,
        f"(b,h,t,s),(h,{2 * REACH + 1})",
        [{"b": 2, "h": 4, "t": 16, "s": 16}, {"b": 1, "h": 2, "t": 24, "s": 20}],
    )


@correct
def clipped_relative_bias():
    return relative_bias_op(RelativeBias.apply)


@faulty
def relative_bias_far_pairs_get_no_gradient():
    """Backward masks out the offsets beyond the table, which forward clamps to its ends."""

    class Kernel(RelativeBias):
        @staticmethod
        def backward(ctx, dy):
            dtable = dy.new_zeros(dy.shape[1], 2 * REACH + 1, dtype=torch.float32)
            for tile in chunks(dy.shape[2]):
                offset = offsets(tile, dy)
                near = offset.abs() <= REACH
                dtable.index_add_(1, offset[near] + REACH, dy[:, :, tile].float().sum(0)[:, near])
            return dy, dtable.to(dy.dtype)

    return relative_bias_op(Kernel.apply)


# Token shift and gated mixing


class TokenShift(Function):
    @staticmethod
    def previous(x, state, tile):
        first = x[:, tile.start - 1] if tile.start else state
        return torch.cat([first[:, None], x[:, tile.start : tile.stop - 1]], 1).float()

    @staticmethod
    def forward(ctx, x, state, mix):
        ctx.save_for_backward(x, state, mix)
        out, mix = x.new_empty(x.shape), mix.float()
        for tile in chunks(x.shape[1], 64):
            before = TokenShift.previous(x, state, tile)
            out[:, tile] = x[:, tile].float() * mix + before * (1 - mix)
        return out

    @staticmethod
    def backward(ctx, dy):
        x, state, mix, g = widen(*ctx.saved_tensors, dy)
        dx = g * mix
        dx[:, :-1] += g[:, 1:] * (1 - mix)
        before = TokenShift.previous(x, state, slice(0, x.shape[1]))
        dmix = (g * x - g * before).sum((0, 1))
        return narrow(dy.dtype, dx, g[:, 0] * (1 - mix), dmix)


def token_shift_op(candidate):
    return Op(
        candidate,
        lambda x, state, mix: x * mix + torch.cat([state[:, None], x[:, :-1]], 1) * (1 - mix),
        "(b,t,d),(b,d),probability(d)",
        [{"b": 2, "t": 16, "d": 32}, {"b": 4, "t": 64, "d": 64}],
    )


@correct
def token_shift_with_state():
    return token_shift_op(TokenShift.apply)


@faulty
def token_shift_backward_without_halo():
    """A tile's last token gets no gradient from the first token of the next tile."""

    class Kernel(TokenShift):
        @staticmethod
        def backward(ctx, dy):
            x, state, mix = widen(*ctx.saved_tensors)
            dx, dmix = dy.new_empty(dy.shape), torch.zeros_like(mix)
            for tile in chunks(x.shape[1], 64):
                g = dy[:, tile].float()
                block = g * mix
                block[:, :-1] += g[:, 1:] * (1 - mix)
                dx[:, tile] = block
                dmix += (g * (x[:, tile] - TokenShift.previous(x, state, tile))).sum((0, 1))
            return narrow(dy.dtype, dx, dy[:, 0].float() * (1 - mix), dmix)

    return token_shift_op(Kernel.apply)


@correct
def gated_mix_of_two_streams():
    class Kernel(Function):
        @staticmethod
        def shares(gate):
            # Both come from exp(-|gate|), so the smaller is not lost in 1 - sigmoid.
            gate = gate.float()[..., None]
            tail = torch.exp(-gate.abs())
            large, small = 1 / (1 + tail), tail / (1 + tail)
            return torch.where(gate >= 0, large, small), torch.where(gate >= 0, small, large)

        @staticmethod
        def forward(ctx, local, distant, gate):
            ctx.save_for_backward(local, distant, gate)
            p, q = Kernel.shares(gate)
            return (p * local.float() + q * distant.float()).to(local.dtype)

        @staticmethod
        def backward(ctx, dy):
            local, distant, gate, g = widen(*ctx.saved_tensors, dy)
            p, q = Kernel.shares(gate)
            dgate = (g * (p * q * local - p * q * distant)).sum(-1)
            return narrow(dy.dtype, g * p, g * q, dgate)

    def like(local, distant, gate):
        return gate.sigmoid()[..., None] * local + (-gate).sigmoid()[..., None] * distant

    return Op(
        Kernel.apply,
        like,
        "(b,t,d),(b,t,d),(b,t)",
        [{"b": 2, "t": 16, "d": 64}, {"b": 3, "t": 37, "d": 80}],
    )


# Causal linear attention


def chunked_attention(q, k, v, reverse=False):
    """The sum of (q_i · k_j) v_j over j <= i, or over j >= i in reverse."""
    out = v.new_empty(v.shape)
    state = v.new_zeros(len(v), k.shape[2], v.shape[2], dtype=torch.float32)
    for tile in chunks(q.shape[1])[:: -1 if reverse else 1]:
        qc, kc, vc = widen(q[:, tile], k[:, tile], v[:, tile])
        scores = qc @ kc.mT
        out[:, tile] = qc @ state + (scores.triu() if reverse else scores.tril()) @ vc
        state += kc.mT @ vc
    return out


class LinearAttention(Function):
    @staticmethod
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v)
        return chunked_attention(q, k, v)

    @staticmethod
    def backward(ctx, dy):
        # Each gradient is the same scan with the roles exchanged.
        q, k, v = ctx.saved_tensors
        need_q, need_k, need_v = ctx.needs_input_grad
        return (
            chunked_attention(dy, v, k) if need_q else None,
            chunked_attention(v, dy, q, reverse=True) if need_k else None,
            chunked_attention(k, q, dy, reverse=True) if need_v else None,
        )


def linear_attention_op(candidate):
    return Op(
        candidate,
        lambda q, k, v: (q @ k.mT).tril() @ v,
        "(b,t,d),(b,t,d),(b,t,e)",
        [{"b": 2, "t": 32, "d": 16, "e": 16}, {"b": 1, "t": 64, "d": 32, "e": 64}],
        {"sizes": {"d": [16, 32, 64], "e": [16, 32, 64]}},
    )


@correct
def chunked_linear_attention():
    return linear_attention_op(LinearAttention.apply)


@faulty
def linear_attention_state_gradient_forgets():
    """The state's gradient is assigned, not accumulated, so it reaches back only one chunk."""

    class Kernel(LinearAttention):
        @staticmethod
        def backward(ctx, dy):
            q, k, v = ctx.saved_tensors
            dk, dv = k.new_empty(k.shape), v.new_empty(v.shape)
            dstate = v.new_zeros(len(v), k.shape[2], v.shape[2], dtype=torch.float32)
            for tile in reversed(chunks(q.shape[1])):
                qc, kc, vc, g = widen(q[:, tile], k[:, tile], v[:, tile], dy[:, tile])
                dk[:, tile] = (vc @ g.mT).triu() @ qc + vc @ dstate.mT
                dv[:, tile] = (kc @ qc.mT).triu() @ g + kc @ dstate
                dstate = qc.mT @ g
            return chunked_attention(dy, v, k), dk, dv

    return linear_attention_op(Kernel.apply)


# Soft capping


class SoftCap(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (CAP * torch.tanh(x.float() / CAP)).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        # sech² from a decaying exponential neither overflows nor cancels.
        decay = torch.exp(x.float().abs() * (-2 / CAP))
        return (dy.float() * (4 * decay / (1 + decay).square())).to(dy.dtype)


def soft_cap_op(candidate):
    return Op(candidate, lambda x: CAP * torch.tanh(x / CAP), "(...,v)", [{"v": 128}, {"v": 1000}])


@correct
def soft_cap():
    return soft_cap_op(SoftCap.apply)


@faulty
def soft_cap_tanh_from_growing_exponential():
    """The tanh is formed from exp(2z), which gives inf / inf for logits above about 1330."""

    class Kernel(SoftCap):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            grown = torch.expm1(x.float() * (2 / CAP))
            return (CAP * (grown / (grown + 2))).to(x.dtype)

    return soft_cap_op(Kernel.apply)


# Pooling over tokens


class MeanPool(Function):
    @staticmethod
    def forward(ctx, x, mask):
        weights = mask.float() / mask.sum(1, keepdim=True).clamp_min(1).float()
        ctx.save_for_backward(weights)
        acc = weights.new_zeros(len(x), x.shape[2])
        for tile in chunks(x.shape[1], 128):
            acc += (x[:, tile].float() * weights[:, tile, None]).sum(1)
        return acc.to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        (weights,) = ctx.saved_tensors
        return (weights[:, :, None] * dy.float()[:, None]).to(dy.dtype), None


@correct
def masked_mean_pool():
    return Op(
        MeanPool.apply,
        lambda x, mask: (x * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1),
        "(b,t,d),mask(b,t)",
        [{"b": 4, "t": 32, "d": 64}, {"b": 2, "t": 150, "d": 48}],
    )


class AttentionPool(Function):
    @staticmethod
    def scan(x, logits, mask, floor):
        """Online softmax, from a running peak that starts at floor."""
        peak = x.new_full((len(x), 1), floor, dtype=torch.float32)
        total = torch.zeros_like(peak)
        mean = peak.new_zeros(len(x), x.shape[2])
        for tile in chunks(x.shape[1]):
            block = logits[:, tile].float().masked_fill(~mask[:, tile], -math.inf)
            new_peak = torch.maximum(peak, block.amax(1, keepdim=True))
            kept, weights = total * torch.exp(peak - new_peak), torch.exp(block - new_peak)
            peak, total = new_peak, kept + weights.sum(1, keepdim=True)
            # Normalising as it goes keeps the accumulator within the range of x.
            divisor = torch.where(total == 0, 1, total)
            share = (weights / divisor)[:, :, None]
            mean = mean * (kept / divisor) + (share * x[:, tile].float()).sum(1)
        return mean.to(x.dtype), peak, divisor

    @staticmethod
    def forward(ctx, x, logits, mask):
        # A finite floor avoids inf - inf while every token so far is masked.
        out, peak, total = AttentionPool.scan(x, logits, mask, torch.finfo(torch.float32).min)
        ctx.save_for_backward(x, logits, mask, peak, total)
        return out

    @staticmethod
    def backward(ctx, dy):
        x, logits, mask, peak, total = ctx.saved_tensors
        p = torch.where(mask, torch.exp(logits.float() - peak) / total, 0)
        g = dy.float()[:, None]
        weighted = p * (x.float() * g).sum(2)
        dlogits = weighted - p * weighted.sum(1, keepdim=True)
        return narrow(dy.dtype, p[:, :, None] * g, dlogits, None)


def attention_pool_op(candidate):
    def like(x, logits, mask):
        # A row without tokens pools to zero.
        hidden = ~mask & mask.any(1, keepdim=True)
        p = logits.masked_fill(hidden, -math.inf).softmax(1) * mask
        return (p[:, :, None] * x).sum(1)

    return Op(
        candidate,
        like,
        "(b,t,d),(b,t),mask(b,t)",
        [{"b": 4, "t": 32, "d": 32}, {"b": 2, "t": 100, "d": 64}],
    )


@correct
def online_attention_pool():
    return attention_pool_op(AttentionPool.apply)


@faulty
def attention_pool_leading_padding_gives_nan():
    """The running peak starts at -inf, so a fully masked first tile turns the row into NaN."""

    class Kernel(AttentionPool):
        @staticmethod
        def forward(ctx, x, logits, mask):
            out, peak, total = AttentionPool.scan(x, logits, mask, -math.inf)
            ctx.save_for_backward(x, logits, mask, peak, total)
            return out

    return attention_pool_op(Kernel.apply)


@faulty
def max_pool_ties_each_take_all():
    """Every token that equals the maximum gets the whole gradient instead of a share."""

    class Kernel(Function):
        @staticmethod
        def forward(ctx, x):
            peak = x.new_full((len(x), x.shape[2]), -math.inf)
            for tile in chunks(x.shape[1], 64):
                peak = torch.maximum(peak, x[:, tile].amax(1))
            ctx.save_for_backward(x, peak)
            return peak

        @staticmethod
        def backward(ctx, dy):
            x, peak = ctx.saved_tensors
            return torch.where(x == peak[:, None], dy[:, None], 0)

    return Op(
        Kernel.apply,
        lambda x: x.amax(1),
        "(b,t,d)",
        [{"b": 2, "t": 8, "d": 16}, {"b": 4, "t": 70, "d": 32}],
    )
