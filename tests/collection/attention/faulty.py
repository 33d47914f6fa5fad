"""Attention and transformer blocks: faulty samples."""

from examples import transformer_block

from ..parts import softmax, softmax_backward
from ..registry import faulty, op
from .parts import (
    ATTENTION,
    allowed_pairs,
    attention,
    attention_backward,
    attention_forward,
    transformer_like,
    transposed,
)


@faulty("size-factor", "factor", "ignored-option")
def attention_backward_unscaled():
    """Backward leaves the scale out of the query and key gradients."""
    return op(
        attention_forward, lambda g, cache: attention_backward(g, (*cache[:4], 1.0)), like=ATTENTION
    )


@faulty("transpose", "exception")
def attention_key_gradient_not_transposed():
    """The key gradient uses the score gradient as it stands."""

    def backward(g, cache):
        q, k, v, weights, scale = cache
        d_scores = scale * softmax_backward(g @ transposed(v), weights)
        return d_scores @ k, d_scores @ q, transposed(weights) @ g

    return op(attention_forward, backward, like=ATTENTION)


@faulty("misused-option", "mask")
def attention_mask_inverted():
    """True in the mask hides a key, where torch lets it through."""

    def forward(q, k, v, attn_mask=None):
        return attention_forward(q, k, v, None if attn_mask is None else ~attn_mask)

    return op(forward, attention_backward, like=ATTENTION)


@faulty("misused-option", "mask", "other")
def attention_mask_penalty_too_small():
    """Future keys lose 1e4 from their score, which large scores overcome."""

    def forward(q, k, v, is_causal=False):
        scale = q.shape[-1] ** -0.5
        penalty = 1e4 * ~allowed_pairs(q, k, None, is_causal)
        weights = softmax(scale * (q @ transposed(k)) - penalty)
        return weights @ v, (q, k, v, weights, scale)

    return op(forward, attention_backward, like=ATTENTION)


@faulty("factor", "size-factor")
def transformer_backward_forgets_the_scale():
    """The scores are divided by the root of the head size on the way forward only."""

    def backward(g, cache):
        unscaled = (*cache["attention"][:-1], 1.0)
        return transformer_block.backward(g, cache | {"attention": unscaled})

    return transformer_like(backward)


@faulty("mask")
def transformer_backward_forgets_the_relu():
    """The gradient passes through inactive units of the feed-forward part."""
    return transformer_like(lambda g, c: transformer_block.backward(g, c | {"active": True}))


@faulty("factor", "size-factor")
def attention_backward_scaled_by_model_width():
    """Backward divides by the root of the model's width, not the head's."""
    return attention(6**-0.5)
