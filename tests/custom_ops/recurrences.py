"""Scans along time and the pointwise parts of recurrent cells."""

import torch
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half

CHUNK = 64
DISCOUNT = 0.97
WINDOW = 6


def _chunks(length, size=CHUNK):
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _delayed(x):
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)


def _running_sum(x, flaw):
    out = x.new_empty(x.shape)
    carry = torch.zeros(x.shape[0], 1, dtype=torch.float32)
    for span in _chunks(x.shape[1], 8):
        sums = x[:, span].float().cumsum(1) + carry
        out[:, span] = sums
        carry = (out[:, span] if flaw else sums)[:, -1:].float()
    return out


class _RunningSum(Function):
    @staticmethod
    def forward(ctx, x, flaw):
        ctx.flaw = flaw
        return _running_sum(x, flaw)

    @staticmethod
    def backward(ctx, grad):
        return _running_sum(grad.flip(1), ctx.flaw).flip(1), None


def _cumsum(flaw=None):
    return Op(
        lambda x: _RunningSum.apply(x, flaw),
        lambda x: x.cumsum(1),
        "(b,l)",
        [{"b": 4, "l": 32}, {"b": 2, "l": 200}],
    )


@correct
def carried_running_sum():
    return _cumsum()


@faulty_in_half
def carried_running_sum_rereads_output():
    """The carry is read back from the rounded output every eight steps, so long sums stall."""
    return _cumsum("carry")


class _Returns(Function):
    """Each chunk is one product with a triangle of discounts, cut where an episode ends."""

    @staticmethod
    def weights(done):
        episode = done.cumsum(1) - done.long()
        at = torch.arange(done.shape[1])
        powers = (DISCOUNT ** (at - at[:, None]).float()).triu()
        inner = powers * (episode[:, :, None] == episode[:, None])
        onward = DISCOUNT ** (len(at) - at).float() * (episode == done.sum(1, keepdim=True))
        return inner, onward

    @staticmethod
    def forward(ctx, rewards, done, flaw):
        out = rewards.new_empty(rewards.shape)
        carry = torch.zeros(rewards.shape[0], 1, dtype=torch.float32)
        for span in reversed(_chunks(rewards.shape[1])):
            inner, onward = _Returns.weights(done[:, span])
            sums = (inner @ rewards[:, span, None].float())[..., 0] + onward * carry
            out[:, span], carry = sums, sums[:, :1]
        ctx.save_for_backward(done)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, grad):
        (done,) = ctx.saved_tensors
        out = grad.new_empty(grad.shape)
        carry = torch.zeros(grad.shape[0], dtype=torch.float32)
        for span in _chunks(grad.shape[1]):
            ends = done[:, span].clone()
            if ctx.flaw:
                ends[:, -1] = False
            inner, onward = _Returns.weights(ends)
            g = grad[:, span].to(torch.float32, copy=True)
            g[:, 0] += carry
            out[:, span] = (g[:, None] @ inner)[:, 0]
            carry = (g * onward).sum(1)
        return out, None, None


def _returns(flaw=None):
    def like(rewards, done):
        ahead, steps = torch.zeros_like(rewards[:, 0]), []
        for reward, end in zip(rewards.unbind(1)[::-1], done.unbind(1)[::-1]):
            ahead = reward + DISCOUNT * ahead.masked_fill(end, 0)
            steps.append(ahead)
        return torch.stack(steps[::-1], 1)

    return Op(
        lambda rewards, done: _Returns.apply(rewards, done, flaw),
        like,
        "(b,l),mask(b,l)",
        [{"b": 4, "l": 20}, {"b": 8, "l": 64}],
    )


@correct
def episode_returns():
    return _returns()


@faulty
def episode_returns_leak_at_chunk_edge():
    """The backward ignores an episode that ends on the last step of a chunk."""
    return _returns("edge")


def _doubling_scan(x, decay):
    x, step = x.clone(), 1
    while step < x.shape[1]:
        x[:, step:] += decay**step * x[:, :-step]
        step *= 2
    return x


def _dividing_scan(x, decay):
    out, carry = torch.empty_like(x), 0
    for span in _chunks(x.shape[1], 32):
        powers = decay ** torch.arange(span.stop - span.start)[:, None]
        out[:, span] = powers * ((x[:, span] / powers).cumsum(1) + decay * carry)
        carry = out[:, span][:, -1:]
    return out


class _MovingAverage(Function):
    @staticmethod
    def forward(ctx, x, decay, scan):
        ctx.save_for_backward(x, decay)
        ctx.scan = scan
        return scan((1 - decay.float()) * x.float(), decay.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, decay = (t.float() for t in ctx.saved_tensors)
        adjoint = ctx.scan(grad.float().flip(1), decay).flip(1)
        dx = ddecay = None
        if ctx.needs_input_grad[0]:
            dx = ((1 - decay) * adjoint).to(grad.dtype)
        if ctx.needs_input_grad[1]:
            before = _delayed(ctx.scan((1 - decay) * x, decay))
            ddecay = (adjoint * (before - x)).sum((0, 1)).to(grad.dtype)
        return dx, ddecay, None


def _moving_average(scan):
    def like(x, decay):
        state, steps = torch.zeros_like(x[:, 0]), []
        for step in x.unbind(1):
            state = decay * state + (1 - decay) * step
            steps.append(state)
        return torch.stack(steps, 1)

    return Op(
        lambda x, decay: _MovingAverage.apply(x, decay, scan),
        like,
        "(b,l,d),probability(d)",
        [{"b": 2, "l": 8, "d": 16}, {"b": 3, "l": 16, "d": 8}],
    )


@correct
def learned_moving_average():
    return _moving_average(_doubling_scan)


@faulty
def learned_moving_average_divides_by_decay():
    """Each chunk divides by powers of the decay, which underflow when the decay is small."""
    return _moving_average(_dividing_scan)


class _DeltaRule(Function):
    """Saves one state for each chunk and replays the chunk in the backward."""

    @staticmethod
    def step(state, k, v, beta):
        error = v - (k[:, None] @ state)[:, 0]
        return state + k[:, :, None] * (beta[:, None] * error)[:, None], error

    @staticmethod
    def forward(ctx, q, k, v, beta, flaw):
        # Keys no longer than one keep the recurrence stable.
        keys = k.float().tanh() * k.shape[-1] ** -0.5
        state = keys.new_zeros(k.shape[0], k.shape[-1], v.shape[-1])
        out, starts = v.new_empty(v.shape), []
        for t in range(k.shape[1]):
            if t % 16 == 0:
                starts.append(state)
            state, _ = _DeltaRule.step(state, keys[:, t], v[:, t].float(), beta[:, t].float())
            out[:, t] = (q[:, t, None].float() @ state)[:, 0]
        ctx.save_for_backward(q, k, v, beta, torch.stack(starts))
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, grad):
        q, k, v, beta, starts = (t.float() for t in ctx.saved_tensors)
        scale, g = k.shape[-1] ** -0.5, grad.float()
        keys = k.tanh() * scale
        dq, dk, dv, dbeta = (t.new_empty(t.shape) for t in (q, k, v, beta))
        dstate = torch.zeros_like(starts[0])
        for span, start in reversed(list(zip(_chunks(k.shape[1], 16), starts))):
            states, errors = [start], []
            for t in range(span.start, span.stop):
                state, error = _DeltaRule.step(states[-1], keys[:, t], v[:, t], beta[:, t])
                states.append(state)
                errors.append(error)
            for i, t in reversed(list(enumerate(range(span.start, span.stop)))):
                dq[:, t] = (states[i + 1] * g[:, t, None]).sum(-1)
                dstate = dstate + q[:, t, :, None] * g[:, t, None]
                dwrite = (keys[:, t, None] @ dstate)[:, 0]
                dbeta[:, t] = (dwrite * errors[i]).sum(-1)
                dv[:, t] = beta[:, t, None] * dwrite
                write = beta[:, t, None] * errors[i]
                read = states[1] if ctx.flaw and i == 0 and t else states[i]
                dk[:, t] = (dstate * write[:, None] - read * dv[:, t, None]).sum(-1)
                dstate = dstate - keys[:, t, :, None] * dv[:, t, None]
        dk = dk * scale * k.cosh() ** -2
        return *(t.to(grad.dtype) for t in (dq, dk, dv, dbeta)), None


def _delta_rule(flaw=None):
    def like(q, k, v, beta):
        k = k.tanh() * k.shape[-1] ** -0.5
        state, steps = q.new_zeros(k.shape[0], k.shape[-1], v.shape[-1]), []
        for query, key, value, rate in zip(*(t.unbind(1) for t in (q, k, v, beta))):
            error = value - torch.einsum("bd,bde->be", key, state)
            state = state + torch.einsum("bd,be->bde", key, rate[:, None] * error)
            steps.append(torch.einsum("bd,bde->be", query, state))
        return torch.stack(steps, 1)

    return Op(
        lambda q, k, v, beta: _DeltaRule.apply(q, k, v, beta, flaw),
        like,
        "(b,l,d),(b,l,d),(b,l,e),probability(b,l)",
        [{"b": 2, "l": 16, "d": 8, "e": 8}, {"b": 1, "l": 40, "d": 16, "e": 8}],
        keywords={"sizes": {"d": [8, 16, 32], "e": [8, 16, 32]}},
    )


@correct
def replayed_delta_rule():
    return _delta_rule()


@faulty
def replayed_delta_rule_late_state():
    """At the first step of each later chunk, the key gradient reads the state after the write."""
    return _delta_rule("state")


class _TokenShift(Function):
    """Mixes each token with the one before, on rows flattened across the batch."""

    @staticmethod
    def forward(ctx, x, mix, flaw):
        ctx.save_for_backward(x, mix)
        ctx.flaw = flaw
        wide, share = x.float(), mix.float()
        return ((1 - share) * wide + share * _delayed(wide)).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, mix = (t.float() for t in ctx.saved_tensors)
        rows = grad.float().flatten(0, 1)
        following = rows.roll(-1, 0)
        period = len(rows) if ctx.flaw else x.shape[1]
        following[period - 1 :: period] = 0
        dx = ((1 - mix) * rows + mix * following).reshape(x.shape)
        dmix = (rows * (_delayed(x) - x).flatten(0, 1)).sum(0)
        return dx.to(grad.dtype), dmix.to(grad.dtype), None


def _token_shift(flaw=None):
    return Op(
        lambda x, mix: _TokenShift.apply(x, mix, flaw),
        lambda x, mix: x + mix * (_delayed(x) - x),
        "(b,l,d),probability(d)",
        [{"b": 1, "l": 32, "d": 16}, {"b": 1, "l": 100, "d": 64}],
    )


@correct
def mixed_token_shift():
    return _token_shift()


@faulty
def mixed_token_shift_crosses_sequences():
    """The last token of a sequence receives gradient from the first token of the next one."""
    return _token_shift("boundary")


class _LstmPointwise(Function):
    """Returns the hidden state and the cell side by side."""

    @staticmethod
    def forward(ctx, gates, cell, flaw):
        width = cell.shape[1]
        active = gates.float().sigmoid()
        active[:, 2 * width : 3 * width] = gates[:, 2 * width : 3 * width].float().tanh()
        i, f, g, o = active.chunk(4, 1)
        new = f * cell.float() + i * g
        ctx.save_for_backward(cell, new)
        ctx.active, ctx.flaw = active, flaw
        return torch.cat([o * new.tanh(), new], 1).to(cell.dtype)

    @staticmethod
    def backward(ctx, grad):
        cell, new = ctx.saved_tensors
        i, f, g, o = ctx.active.chunk(4, 1)
        dh, dnew = grad.float().chunk(2, 1)
        squashed = new.tanh()
        dnew = dnew + dh * o * (1 - squashed) * (1 + squashed)
        dcell = (dnew * f).to(grad.dtype)
        pieces = [
            i * (1 - i) * g * dnew,
            f * (1 - f) * cell.float() * dnew,
            (1 - g) * (1 + g) * i * dnew,
            o * (1 - o) * squashed * dh,
        ]
        dgates = ctx.active if ctx.flaw else torch.empty_like(ctx.active)
        dgates.copy_(torch.cat(pieces, 1))
        return dgates.to(grad.dtype, copy=True), dcell, None


def _lstm(flaw=None):
    def like(gates, cell):
        i, f, g, o = gates.chunk(4, 1)
        new = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return torch.cat([o.sigmoid() * new.tanh(), new], 1)

    return Op(
        lambda gates, cell: _LstmPointwise.apply(gates, cell, flaw),
        like,
        "(b,4*d),(b,d)",
        [{"b": 4, "d": 16}, {"b": 16, "d": 50}],
    )


@correct
def lstm_pointwise():
    return _lstm()


@faulty
def lstm_pointwise_reuses_workspace():
    """The gate gradients overwrite the saved activations, which spoils a second backward."""
    return _lstm("workspace")


class _GruPointwise(Function):
    @staticmethod
    def gates(from_input, from_hidden):
        xr, xz, xn = from_input.float().chunk(3, 1)
        hr, hz, hn = from_hidden.float().chunk(3, 1)
        r, z = (xr + hr).sigmoid(), xz + hz
        return r, z.sigmoid(), (-z).sigmoid(), (xn + r * hn).tanh(), hn

    @staticmethod
    def forward(ctx, from_input, from_hidden, hidden, flaw):
        _, keep, write, new, _ = _GruPointwise.gates(from_input, from_hidden)
        ctx.save_for_backward(from_input, from_hidden, hidden)
        ctx.flaw = flaw
        return (write * new + keep * hidden.float()).to(hidden.dtype)

    @staticmethod
    def backward(ctx, grad):
        from_input, from_hidden, hidden = ctx.saved_tensors
        if ctx.flaw and 0 not in hidden.stride():
            hidden = hidden.as_strided(hidden.shape, (hidden.shape[1], 1))
        r, keep, write, new, hn = _GruPointwise.gates(from_input, from_hidden)
        g = grad.float()
        dn = g * write * (1 - new * new)
        dz = keep * write * (hidden.float() - new) * g
        dr = r * (1 - r) * hn * dn
        grads = torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1), g * keep
        return *(t.to(grad.dtype) for t in grads), None


def _gru(flaw=None):
    def like(from_input, from_hidden, hidden):
        xr, xz, xn = from_input.chunk(3, 1)
        hr, hz, hn = from_hidden.chunk(3, 1)
        z = (xz + hz).sigmoid()
        return (1 - z) * (xn + (xr + hr).sigmoid() * hn).tanh() + z * hidden

    return Op(
        lambda *tensors: _GruPointwise.apply(*tensors, flaw),
        like,
        "(b,3*d),(b,3*d),(b,d)",
        [{"b": 4, "d": 16}, {"b": 16, "d": 50}],
    )


@correct
def gru_pointwise():
    return _gru()


@faulty
def gru_pointwise_assumes_packed_state():
    """The backward reads a sliced or transposed hidden state as if its rows were packed."""
    return _gru("strides")


class _WindowMean(Function):
    """The mean of the last few steps, or of as many as there have been."""

    @staticmethod
    def forward(ctx, x):
        counts, wide = torch.arange(1, x.shape[1] + 1).clamp_max(WINDOW), x.float()
        acc = wide / counts
        for lag in range(1, min(WINDOW, x.shape[1])):
            acc[:, lag:] += wide[:, :-lag] / counts[lag:]
        return acc.to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        share = grad.float() / (torch.arange(grad.shape[1]) % 256 + 1).clamp_max(WINDOW)
        windows = torch.nn.functional.pad(share, (0, WINDOW - 1)).unfold(1, WINDOW, 1)
        return windows.sum(-1).to(grad.dtype)


@faulty
def trailing_window_mean_restarts_count():
    """The backward counts the window from the start of each block of 256 steps."""

    def like(x):
        sums = torch.nn.functional.pad(x, (WINDOW - 1, 0)).unfold(1, WINDOW, 1).sum(-1)
        return sums / torch.arange(1, x.shape[1] + 1).clamp_max(WINDOW)

    return Op(_WindowMean.apply, like, "(b,l)", [{"b": 4, "l": 30}, {"b": 2, "l": 128}])
