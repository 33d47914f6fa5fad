"""An RMS norm in Triton, and its check. Without a GPU, set TRITON_INTERPRET=1."""

import torch
import triton
import triton.language as tl

ROWS = 32  # that one program takes


@triton.jit
def forward_kernel(
    x_ptr, w_ptr, y_ptr, rstd_ptr, rows, width, eps, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    at = row[:, None] * width + column[None, :]
    inside = (row < rows)[:, None] & (column < width)[None, :]
    x = tl.load(x_ptr + at, inside, other=0.0).to(tl.float32)
    w = tl.load(w_ptr + column, column < width, other=0.0).to(tl.float32)
    rstd = 1 / tl.sqrt(tl.sum(x * x, 1) / width + eps)
    tl.store(rstd_ptr + row, rstd, row < rows)
    tl.store(y_ptr + at, x * rstd[:, None] * w[None, :], inside)


@triton.jit
def backward_kernel(
    g_ptr, x_ptr, w_ptr, rstd_ptr, dx_ptr, shares_ptr, rows, width,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    at = row[:, None] * width + column[None, :]
    inside = (row < rows)[:, None] & (column < width)[None, :]
    g = tl.load(g_ptr + at, inside, other=0.0).to(tl.float32)
    w = tl.load(w_ptr + column, column < width, other=0.0).to(tl.float32)
    rstd = tl.load(rstd_ptr + row, row < rows, other=0.0)[:, None]
    normed = tl.load(x_ptr + at, inside, other=0.0).to(tl.float32) * rstd
    scaled = g * w[None, :]
    along = tl.sum(scaled * normed, 1)[:, None] / width  # the part that only stretches the row
    tl.store(dx_ptr + at, (scaled - normed * along) * rstd, inside)
    share = tl.sum(g * normed, 0)
    tl.store(shares_ptr + tl.program_id(0) * width + column, share, column < width)


def tiling(rows, width):
    """Wide rows come fewer to a program."""
    padded = triton.next_power_of_2(width)
    height = max(min(ROWS, 4096 // padded), 1)
    return (triton.cdiv(rows, height),), {"ROWS": height, "WIDTH": padded}


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps=1e-6):
        x, weight = x.contiguous(), weight.contiguous()
        y, rstd = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
        grid, tile = tiling(*x.shape)
        forward_kernel[grid](x, weight, y, rstd, *x.shape, eps, **tile)
        ctx.save_for_backward(x, weight, rstd)
        return y

    @staticmethod
    def backward(ctx, g):
        x, weight, rstd = ctx.saved_tensors
        grid, tile = tiling(*x.shape)
        dx, shares = torch.empty_like(x), x.new_empty((*grid, len(weight)), dtype=torch.float32)
        backward_kernel[grid](g.contiguous(), x, weight, rstd, dx, shares, *x.shape, **tile)
        return dx, shares.sum(0).to(weight.dtype), None


def check(**settings):
    from scratchnet_conformance import check_autograd

    return check_autograd(RMSNorm.apply, like="rms_norm", options={"eps": 1e-6}, **settings)


if __name__ == "__main__":
    print(check(device="cuda" if torch.cuda.is_available() else "cpu"))
