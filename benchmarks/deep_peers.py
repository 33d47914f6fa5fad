"""The two usual ways to check a deep model, on the logits and gradients of the NumPy GPT."""

import copy

import numpy as np
import torch

from examples import gpt


def _torchs(model, ids, upstream, dtype):
    model = copy.deepcopy(model).to(dtype)
    (logits := model(torch.from_numpy(ids))).backward(torch.from_numpy(upstream).to(dtype))
    return {"logits": logits.detach()} | {k: p.grad for k, p in model.named_parameters()}


def _close(yours, torchs):
    try:
        torch.testing.assert_close(yours, torchs)
    except AssertionError:
        return False
    return True


def verdicts_of_peers(model, ids, heads, dtype="float32"):
    """Whether each passes the code. Float64 has no wider type to measure torch's own error by."""
    params = {name: p.detach().numpy().astype(dtype) for name, p in model.named_parameters()}
    logits, backward = gpt.gpt(ids, params, heads)
    # Of the size that a mean loss sends back, since assert_close has an absolute tolerance.
    upstream = (np.random.default_rng(0).standard_normal(logits.shape) / logits.size**0.5).astype(
        dtype
    )
    yours = {k: torch.from_numpy(a) for k, a in ({"logits": logits} | backward(upstream)).items()}
    own = _torchs(model, ids, upstream, getattr(torch, dtype))
    verdicts = {"assert_close": _close(yours, own)}
    if dtype == "float32":
        true = _torchs(model, ids, upstream, torch.float64)
        verdicts["twice torch's error"] = all(
            (yours[k] - true[k]).abs().max() <= 2 * (own[k] - true[k]).abs().max() for k in true
        )
    return verdicts
