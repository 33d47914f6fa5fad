"""Plain code stays plain. Code that declares a feature, or handles it in part, is held to it."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from scratchnet import InputError, ops
from scratchnet_conformance import Mismatch, check_op, layer
from tests.conftest import failure

ATTENTION = "scaled_dot_product_attention"


def test_a_two_axis_layer_passes_with_its_limit_in_the_headline():
    def backward(g, cache):
        return g @ cache[1], g.T @ cache[0], g.sum(0)

    report = check_op(lambda x, w, b: (x @ w.T + b, (x, w)), backward, like="linear")
    assert report.headline.endswith("not for other numbers of axes")


def layer_norm(total):
    def forward(x, weight, bias):
        std = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        unit = (x - x.mean(-1, keepdims=True)) / std
        return unit * weight + bias, (unit, std, weight)

    def backward(g, cache):
        unit, std, weight = cache
        h = g * weight
        dx = h - h.mean(-1, keepdims=True) - unit * (h * unit).mean(-1, keepdims=True)
        return dx / std, (g * unit).reshape(-1, len(weight)).sum(0), total(g)

    return forward, backward


@pytest.mark.parametrize(
    "total", [lambda g: g.sum(0), lambda g: g.reshape(-1, g.shape[-1])[: len(g)].sum(0)]
)
def test_a_backward_that_assumes_two_axes_in_part(total):
    report = failure(check_op, *layer_norm(total), like="layer_norm")
    assert report.verdict == "fault" and "3 axes" in report.fails_on
    assert failure(exec, report.snippet, dict(zip(("forward", "backward"), layer_norm(total))))


def product(ones):
    def unbroadcast(g, shape):
        g = g.sum(tuple(range(g.ndim - len(shape))))
        return g.sum(tuple(i for i, n in enumerate(shape) if n == 1 and ones), keepdims=True)

    def backward(g, cache):
        a, b = cache
        return unbroadcast(g * b, a.shape), unbroadcast(g * a, b.shape)

    return lambda a, b: (a * b, (a, b)), backward


@pytest.mark.parametrize("shapes", ["(n,f),(n,f)", "(n,f),(f)"])
def test_broadcasting_that_forgets_axes_of_length_one(shapes):
    assert failure(check_op, *product(False), like=torch.mul, shapes=shapes).verdict == "fault"
    assert "broadcasting" in check_op(*product(True), like=torch.mul, shapes=shapes).covered


def test_no_broadcasting_at_all_is_a_limit():
    pair = product(True)[0], lambda g, c: (g * c[1], g * c[0])
    assert check_op(*pair, like=torch.mul, shapes="(n,f),(n,f)").limits == ["broadcasting"]


def test_online_softmax_that_starts_on_minus_infinity():
    def forward(x):
        top, total = np.full(len(x), -np.inf), 0.0
        for column in x.T:
            old, top = top, np.maximum(top, column)
            total = total * np.exp(old - top) + np.exp(column - top)
        y = np.exp(x - top[:, None]) / total[:, None]
        return y, ops.OutputCache(y)

    report = failure(check_op, forward, ops.softmax_backward, like="softmax")
    assert np.isnan(report.element.yours) and report.cause.kind == "mask"
    names = {"forward": forward}
    assert np.isnan(failure(exec, report.snippet, names).element.yours)


def attention(q, k, v, attn_mask=None):
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    p = ops.softmax(scores if attn_mask is None else np.where(attn_mask, scores, -np.inf))[0]
    return p @ v, (q, k, v, p)


def attention_backward(g, cache):
    q, k, v, p = cache
    d = ops.softmax_backward(g @ v.mT, ops.OutputCache(p)) / np.sqrt(q.shape[-1])
    return d @ k, d.mT @ q, p.mT @ g


def test_a_row_with_every_key_masked():
    report = failure(check_op, attention, attention_backward, like=ATTENTION)
    assert report.verdict == "fault" and report.element.torch == 0
    assert "no_empty_rows" in report.cause.text
    assert check_op(attention, attention_backward, like=ATTENTION, accept="no_empty_rows")


def cross_entropy(count, masks_gradient):
    def forward(logits, target, ignore_index=-100):
        kept = target != ignore_index
        hot, log_p = target[:, None] == np.arange(logits.shape[1]), ops.log_softmax(logits)[0]
        slope = (np.exp(log_p) - hot) * (kept[:, None] if masks_gradient else 1)
        return -log_p[hot & kept[:, None]].sum() / count(kept), slope / count(kept)

    return forward, np.multiply


@pytest.mark.parametrize(("count", "masks"), [(len, True), (np.sum, False)])
def test_ignored_labels(count, masks):
    forward, backward = cross_entropy(count, masks)
    report = failure(
        check_op, forward, backward, like="cross_entropy", options={"ignore_index": -100}
    )
    assert report.verdict == "fault" and "-100" in report.example["target"]
    assert not masks or "the targets that count" in report.cause.text


def test_a_loss_that_masks_minus_100_unasked_is_held_to_it():
    forward, backward = cross_entropy(np.sum, False)
    assert failure(check_op, lambda x, t: forward(x, t), backward, like="cross_entropy")


def pool(order):
    def forward(x, padding=0):
        ph, pw = (padding, padding) if isinstance(padding, int) else padding[::order]
        wide = np.pad(x, ((0, 0), (0, 0), (ph, ph), (pw, pw)))
        n, c, h, w = wide.shape
        y = wide[..., : h // 2 * 2, : w // 2 * 2].reshape(n, c, h // 2, 2, w // 2, 2).mean((3, 5))
        return y, (x.shape, ph, pw)

    def backward(g, cache):
        (*_, h, w), ph, pw = cache
        wide = np.pad(g.repeat(2, 2).repeat(2, 3) / 4, ((0, 0), (0, 0), (0, 1), (0, 1)))
        return wide[..., ph : ph + h, pw : pw + w]

    return forward, backward


def test_height_and_width_swapped():
    assert "padding as a pair" in check_op(*pool(1), like="avg_pool2d", profile="quick").covered
    assert failure(check_op, *pool(-1), like="avg_pool2d").cause.kind == "swapped"


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, axis=-1: (torch.tensor(x).softmax(axis).numpy(),) * 2,
        lambda x, **options: (torch.tensor(x).softmax(options.get("dim", -1)).numpy(),) * 2,
    ],
    ids=["axis", "kwargs"],
)
def test_options_under_other_names_are_varied(forward):
    def backward(g, y):
        return ops.softmax_backward(g, ops.OutputCache(y))

    report = failure(check_op, forward, backward, like="softmax")
    assert report.cause.kind == "ignored-option"
    assert failure(exec, report.snippet, {"forward": forward, "backward": backward}).element


def test_keywords_that_are_swallowed_are_named_as_left_alone():
    report = check_op(lambda x, **_: ops.softmax(x), ops.softmax_backward, like="softmax")
    assert "options left alone: dim" in report.covered


def test_an_ignored_approximation():
    def forward(x, approximate="none"):
        y = F.gelu(t := torch.tensor(x, requires_grad=True), approximate="tanh")
        return y, torch.autograd.grad(y.sum(), t)[0].numpy()

    assert "ignores approximate" in failure(check_op, forward, np.multiply, like="gelu").cause.text


class Dropout:
    def __init__(self, keeps=False):
        self.rng, self.keeps, self.mask = np.random.default_rng(0), keeps, None

    def forward(self, x):
        if self.mask is None or not self.keeps:
            self.mask = 2.0 * (self.rng.random(x.shape) < 0.5)
        return x * self.mask

    def backward(self, g):
        return g * self.mask


def test_a_dropout_layer_that_keeps_its_first_mask():
    assert check_op(*layer(lambda: Dropout()), like="dropout")
    keeping = layer(lambda: Dropout(keeps=True))
    assert failure(check_op, *keeping, like="dropout").accept == ["fixed_mask"]
    assert check_op(*keeping, like="dropout", accept="fixed_mask")


def test_dropout_at_zeros():
    def forward(x):
        y = Dropout().forward(x)
        return y, np.divide(y, x, out=np.ones_like(x), where=x != 0)

    example = {"x": [[0.0, 1.0, 0.0, 0.0]], "upstream": [[1.0] * 4]}
    assert check_op(*layer(lambda: Dropout()), like="dropout", example=example)
    worst = failure(check_op, forward, np.multiply, like="dropout", example=example).element
    assert (worst.yours, worst.torch) == (1, 2)
    assert failure(check_op, forward, np.multiply, like="dropout").verdict == "fault"


def seen(like, shapes):
    arrays = []

    def forward(*inputs):
        arrays.append(inputs)
        return inputs[0], None

    check_op(forward, lambda g, _: g, like=like, shapes=shapes, profile="quick")
    return arrays


def test_what_a_signature_can_ask_for():
    arrays = seen(lambda x, *_: x * 1, "(...,2*f+1),constant+positive(f),mask(n,f),label[f](n)")
    assert {x.ndim for x, *_ in arrays} == {1, 2, 3, 4}
    assert all(x.shape[-1] == 2 * len(c) + 1 and (c > 0).all() for x, c, *_ in arrays)
    assert any(not mask.any(-1).all() for *_, mask, _ in arrays if mask.dtype == bool)
    assert any((labels == -100).any() for *_, labels in arrays)


@pytest.mark.parametrize("shapes", ["mask+positive(n)", "(...,...)", "(n-9)", "label(n)"])
def test_a_signature_that_makes_no_sense(shapes):
    with pytest.raises(InputError):
        seen(torch.clone, shapes)


@pytest.mark.parametrize("shapes", ["(n,c,h,w),(o,c,3,3),(o)", "(b,c,s,s),(f,c,k,k),(f)"])
def test_images_fit_the_kernel_under_any_signature(shapes):
    def forward(x, weight, bias):
        windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2:], axis=(2, 3))
        output = np.einsum("nchwpq,ocpq->nohw", windows, weight) + bias[:, None, None]
        return output, (x, weight, windows)

    def backward(g, cache):
        x, weight, windows = cache
        dx, (h, w) = np.zeros_like(x), g.shape[2:]
        for p, q in np.ndindex(weight.shape[2:]):
            dx[:, :, p : p + h, q : q + w] += np.einsum("nohw,oc->nchw", g, weight[:, :, p, q])
        return dx, np.einsum("nohw,nchwpq->ocpq", g, windows), g.sum((0, 2, 3))

    assert check_op(forward, backward, like="conv2d", shapes=shapes, profile="quick").passed


@pytest.mark.parametrize("kept, verdict", [(0.5, "pass"), (0.6, "fault")])
def test_dropout_of_images(kept, verdict):
    rng = np.random.default_rng(0)

    def forward(x):
        mask = 2.0 * (rng.random(x.shape) < kept)
        return x * mask, mask

    try:
        report = check_op(forward, np.multiply, like="dropout", shapes="(n,c,h,w)")
    except Mismatch as mismatch:
        report = mismatch.report
    assert report.verdict == verdict
