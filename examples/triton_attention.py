"""Tiled attention in Triton, which never forms the whole matrix of scores, and its check.

Without a GPU, set TRITON_INTERPRET=1.
"""

import torch
import triton
import triton.language as tl

TILE = 32


@triton.jit
def rows_of(ptr, start, length, width, TILE: tl.constexpr, WIDTH: tl.constexpr):
    """The addresses of one tile of this program's sequence, and which of them exist."""
    row, column = start + tl.arange(0, TILE), tl.arange(0, WIDTH)
    at = ptr + (tl.program_id(1) * length + row[:, None]) * width + column[None, :]
    return at, (row < length)[:, None] & (column < width)[None, :]


@triton.jit
def load(ptr, start, length, width, TILE: tl.constexpr, WIDTH: tl.constexpr):
    at, inside = rows_of(ptr, start, length, width, TILE, WIDTH)
    return tl.load(at, inside, other=0.0)


@triton.jit
def dot(a, b):
    # On a GPU, float32 would otherwise be rounded to TF32.
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def scores_of(q, k, q_start, k_start, keys, scale, CAUSAL: tl.constexpr, TILE: tl.constexpr):
    query, key = q_start + tl.arange(0, TILE)[:, None], k_start + tl.arange(0, TILE)[None, :]
    seen = key < keys
    if CAUSAL:
        seen = seen & (key <= query)
    return tl.where(seen, dot(q, tl.trans(k)) * scale, -float("inf"))


@triton.jit
def forward_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, queries, keys, width, scale,
    CAUSAL: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    start = tl.program_id(0) * TILE
    q = load(q_ptr, start, queries, width, TILE, WIDTH)
    top, total = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, WIDTH], tl.float32)
    for k_start in range(0, keys, TILE):
        k = load(k_ptr, k_start, keys, width, TILE, WIDTH)
        scores = scores_of(q, k, start, k_start, keys, scale, CAUSAL, TILE)
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        mixed = mixed * fade[:, None] + dot(p, load(v_ptr, k_start, keys, width, TILE, WIDTH))
        top, total = new_top, total * fade + tl.sum(p, 1)
    at, inside = rows_of(out_ptr, start, queries, width, TILE, WIDTH)
    tl.store(at, mixed / total[:, None], inside)
    at, inside = rows_of(lse_ptr, start, queries, 1, TILE, 1)
    tl.store(at, (top + tl.log(total))[:, None], inside)


@triton.jit
def backward_kernel(
    q_ptr, k_ptr, v_ptr, g_ptr, lse_ptr, delta_ptr, dq_ptr, dk_ptr, dv_ptr,
    queries, keys, width, scale, CAUSAL: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """One tile of keys. Every such tile adds to dq, which is therefore in float32."""
    start = tl.program_id(0) * TILE
    k, v = (
        load(k_ptr, start, keys, width, TILE, WIDTH),
        load(v_ptr, start, keys, width, TILE, WIDTH),
    )
    dk, dv = tl.zeros([TILE, WIDTH], tl.float32), tl.zeros([TILE, WIDTH], tl.float32)
    for q_start in range(0, queries, TILE):
        q = load(q_ptr, q_start, queries, width, TILE, WIDTH)
        g = load(g_ptr, q_start, queries, width, TILE, WIDTH)
        scores = scores_of(q, k, q_start, start, keys, scale, CAUSAL, TILE)
        p = tl.exp(scores - load(lse_ptr, q_start, queries, 1, TILE, 1))
        ds = p * (dot(g, tl.trans(v)) - load(delta_ptr, q_start, queries, 1, TILE, 1)) * scale
        dk, dv = dk + dot(tl.trans(ds), q), dv + dot(tl.trans(p), g)
        at, inside = rows_of(dq_ptr, q_start, queries, width, TILE, WIDTH)
        tl.atomic_add(at, dot(ds, k), inside)
    at, inside = rows_of(dk_ptr, start, keys, width, TILE, WIDTH)
    tl.store(at, dk, inside)
    at, inside = rows_of(dv_ptr, start, keys, width, TILE, WIDTH)
    tl.store(at, dv, inside)


def sizes_of(q, k, causal):
    width = q.shape[2]
    padded = max(triton.next_power_of_2(width), 16)  # the least that tl.dot takes
    return q.shape[1], k.shape[1], width, width**-0.5, causal, TILE, padded


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value, is_causal=False):
        q, k, v = query.contiguous(), key.contiguous(), value.contiguous()
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        ctx.sizes = sizes_of(q, k, is_causal)
        forward_kernel[triton.cdiv(q.shape[1], TILE), len(q)](q, k, v, out, lse, *ctx.sizes)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx, g):
        q, k, v, out, lse = ctx.saved_tensors
        g = g.contiguous()
        delta = (g.float() * out).sum(-1)  # of each row, Σ p dp
        dq, dk, dv = (
            torch.zeros_like(q, dtype=torch.float32),
            torch.empty_like(k),
            torch.empty_like(v),
        )
        grid = triton.cdiv(k.shape[1], TILE), len(k)
        backward_kernel[grid](q, k, v, g, lse, delta, dq, dk, dv, *ctx.sizes)
        return dq.to(q.dtype), dk, dv, None


def check(**settings):
    from scratchnet_conformance import check_autograd

    return check_autograd(
        Attention.apply,
        like="scaled_dot_product_attention",
        shapes="(n,l,e),(n,s,e),(n,s,e)",
        sizes={"n": [1, 2], "e": [3, 16, 24]},
        **settings,
    )


if __name__ == "__main__":
    print(check(device="cuda" if torch.cuda.is_available() else "cpu"))
