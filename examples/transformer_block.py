"""A transformer encoder block in NumPy, checked against torch.nn.TransformerEncoderLayer.

    h = layer_norm(x + linear(attention(linear(x))))
    y = layer_norm(h + linear(relu(linear(h))))

x is (batch, time, width). Each part returns its output and a cache, and has a backward that turns
the gradient of its output into those of its arguments. The block's backward calls them in reverse.

Run it with `python examples/transformer_block.py`. Then change a line and run it again.
"""

import numpy as np

HEADS = 2
EPS = 1e-5


def linear(x, weight, bias):
    return x @ weight.T + bias, (x, weight)


def linear_backward(dy, cache):
    x, weight = cache
    # Every position of every sequence uses the same parameters, so sum over both axes.
    return dy @ weight, np.einsum("nto,nti->oi", dy, x), dy.sum(axis=(0, 1))


def layer_norm(x, weight, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    std = np.sqrt((centred**2).mean(axis=-1, keepdims=True) + EPS)
    normed = centred / std
    return normed * weight + bias, (normed, std, weight)


def layer_norm_backward(dy, cache):
    normed, std, weight = cache
    dnormed = dy * weight
    # An input moves its own output, and also the mean and the variance of its row.
    through_mean = dnormed.mean(axis=-1, keepdims=True)
    through_variance = normed * (dnormed * normed).mean(axis=-1, keepdims=True)
    dx = (dnormed - through_mean - through_variance) / std
    return dx, (dy * normed).sum(axis=(0, 1)), dy.sum(axis=(0, 1))


def split_heads(x):
    """(batch, time, width) to (batch, heads, time, width / heads)."""
    batch, time, width = x.shape
    return x.reshape(batch, time, HEADS, width // HEADS).swapaxes(1, 2)


def merge_heads(x):
    """The inverse of `split_heads`, and so also its backward."""
    batch, heads, time, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, time, heads * size)


def attention(qkv):
    """Self-attention, given the queries, keys and values side by side on the last axis."""
    q, k, v = (split_heads(part) for part in np.split(qkv, 3, axis=-1))
    scale = q.shape[-1] ** -0.5
    scores = q @ k.mT * scale
    e = np.exp(scores - scores.max(axis=-1, keepdims=True))  # The shift prevents overflow.
    p = e / e.sum(axis=-1, keepdims=True)
    return merge_heads(p @ v), (q, k, v, p, scale)


def attention_backward(dy, cache):
    q, k, v, p, scale = cache
    dy = split_heads(dy)
    dp, dv = dy @ v.mT, p.mT @ dy
    # Raising one score lowers every other probability in its row: hence the subtracted sum.
    dscores = p * (dp - (dp * p).sum(axis=-1, keepdims=True))
    dq, dk = dscores @ k * scale, dscores.mT @ q * scale
    return np.concatenate([merge_heads(part) for part in (dq, dk, dv)], axis=-1)


def forward(x, w_qkv, b_qkv, w_out, b_out, w_up, b_up, w_down, b_down, gain1, bias1, gain2, bias2):
    """Take the input, then the parameters in the order of `named_parameters()`."""
    cache = {}
    qkv, cache["qkv"] = linear(x, w_qkv, b_qkv)
    mixed, cache["attention"] = attention(qkv)
    attended, cache["out"] = linear(mixed, w_out, b_out)
    h, cache["norm1"] = layer_norm(x + attended, gain1, bias1)

    wide, cache["up"] = linear(h, w_up, b_up)
    cache["active"] = wide > 0
    fed, cache["down"] = linear(np.maximum(wide, 0), w_down, b_down)
    y, cache["norm2"] = layer_norm(h + fed, gain2, bias2)
    return y, cache


def backward(dy, cache):
    """Return a gradient for each argument of `forward`."""
    dsum2, *dnorm2 = layer_norm_backward(dy, cache["norm2"])
    drelu, *ddown = linear_backward(dsum2, cache["down"])
    dh, *dup = linear_backward(drelu * cache["active"], cache["up"])
    dh = dh + dsum2  # A residual connection is a second path, and the paths' gradients add.

    dsum1, *dnorm1 = layer_norm_backward(dh, cache["norm1"])
    dmixed, *dout = linear_backward(dsum1, cache["out"])
    dx, *dqkv = linear_backward(attention_backward(dmixed, cache["attention"]), cache["qkv"])
    dx = dx + dsum1
    return dx, *dqkv, *dout, *dup, *ddown, *dnorm1, *dnorm2


if __name__ == "__main__":
    import torch

    from scratchnet_conformance import check_op

    torch.manual_seed(0)
    module = torch.nn.TransformerEncoderLayer(
        d_model=8, nhead=HEADS, dim_feedforward=12, dropout=0.0, batch_first=True
    )
    print(check_op(forward, backward, like=module, shapes="(n,t,8)"))
