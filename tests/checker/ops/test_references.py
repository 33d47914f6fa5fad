"""Right code passes, whatever the torch side does on its way."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from scratchnet_conformance import check_op, elementwise
from tests.conftest import failure
from tests.torch_as_candidate import of_custom


def rope(x, angle):
    turned = torch.view_as_complex(x.contiguous().unflatten(-1, (-1, 2))) * torch.polar(
        torch.ones_like(angle), angle
    )
    return torch.view_as_real(turned).flatten(-2)


def fft_convolution(x, k):
    size = 2 * x.shape[-1]
    return torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(k, size), size)[
        ..., : size // 2
    ]


REFERENCES = {
    "rope": (rope, "(n,2*f),(f)"),
    "fft convolution": (fft_convolution, "(n,f),(f)"),
    "fft": (lambda x: torch.view_as_real(torch.fft.fft(x)), "(n,f)"),
    "power spectrum": (
        lambda x: (z := torch.fft.fft2(x, norm="ortho")).mul(z.conj()).real,
        "(n,f)",
    ),
    "rms_norm's own eps": (lambda x: F.rms_norm(x, x.shape[-1:]), "(n,f)"),
    "RMSNorm": (nn.RMSNorm(4), "(n,4)"),
    "the dtype's limits": (lambda x: x / (x.abs() + torch.finfo(x.dtype).eps), "(n,f)"),
    "a padding value": (lambda x: F.pad(x, (1, 1), value=0.1), "(n,f)"),
    "a filled value": (lambda x: torch.cat([x, x.new_empty(x.shape).fill_(0.1)]), "(n,f)"),
    "pow_": (lambda x: (x * 1).pow_(2), "(n,f)"),
    "cumprod": (lambda x: x.cumprod(-1), "(n,3)"),
}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", REFERENCES)
def test_torchs_own_passes_and_a_small_error_does_not(name, dtype):
    like, shapes = REFERENCES[name]
    forward, backward = of_custom(like)
    keywords = {"like": like, "shapes": shapes, "dtype": dtype, "profile": "quick"}
    assert check_op(forward, backward, **keywords)
    scaled = lambda g, cache: [1.001 * d for d in backward(g, cache)]  # noqa: E731
    assert failure(check_op, forward, scaled, **keywords).verdict == "fault"


def test_a_direct_convolution_against_one_by_fft():
    def forward(x, k):
        lags = np.subtract.outer(*[np.arange(len(k))] * 2)
        matrix = np.where(lags >= 0, k[lags], 0)
        return x @ matrix.T, (x, matrix)

    def backward(g, cache):
        x, matrix = cache
        return g @ matrix, np.array([np.trace(g.T @ x, -lag) for lag in range(len(matrix))])

    assert check_op(forward, backward, like=fft_convolution, shapes="(n,f),(f)", profile="quick")


def test_a_reference_that_edits_its_input():
    assert check_op(
        *elementwise(np.square, lambda x: 2 * x), like=lambda x: x.pow_(2), shapes="(n)"
    )
