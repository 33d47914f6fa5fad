"""Every differentiable operator of torch's own database, with its autograd as the candidate.

Each should pass in float64 and in float32, and fail once its gradients are scaled by 1 + 1e-6.
Operators that draw random numbers, or whose gradient is zero on every sample, are left out.

python -m benchmarks.operators [--only REGEX] [--samples 4] [--seed 0] [--verbose]
"""

import argparse
import re
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as trees

from scratchnet import InputError
from scratchnet_conformance import Mismatch, check_op
from scratchnet_conformance.oracle.bound.tracker import Watcher
from tests.torch_as_candidate import candidate

OPERATORS = {
    ".".join(filter(None, (op.name, op.variant_test_name))): op
    for op in op_db
    if op.supports_autograd
    and {torch.float32, torch.float64} <= op.supported_backward_dtypes("cpu")
}
LARGEST = 50_000  # elements in a sample
FACTOR = 1 + 1e-6


class Randomness(Watcher):
    seen = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        state, result = torch.get_rng_state(), func(*args, **(kwargs or {}))
        self.seen |= not torch.equal(state, torch.get_rng_state())
        return result


def as_function(op, sample):
    """The sample's real tensors, and the operator as a function of those that learn."""
    leaves, form = trees.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    real = [isinstance(leaf, torch.Tensor) and leaf.is_floating_point() for leaf in leaves]
    places = [place for place, leaf in enumerate(leaves) if real[place] and leaf.requires_grad]

    def like(*tensors):
        given = [x.detach().to(tensors[0].dtype) if r else x for x, r in zip(leaves, real)]
        given = [tensors[0].dtype if x is torch.float64 else x for x in given]
        for place, tensor in zip(places, tensors):
            given[place] = tensor
        args, keywords = trees.tree_unflatten(given, form)
        result = sample.output_process_fn_grad(op.gradcheck_wrapper(op.op, *args, **keywords))
        outputs = [y for y in trees.tree_leaves(result) if getattr(y, "requires_grad", False)]
        return tuple(torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in outputs)

    return like, [leaves[place].detach().clone().requires_grad_() for place in places]


def usable(like, inputs):
    """Whether it has a finite gradient that is not zero, and whether it draws random numbers."""
    if not (inputs and all(0 < x.numel() <= LARGEST and x.layout == torch.strided for x in inputs)):
        return False, False
    with Randomness() as randomness:
        outputs = like(*inputs)
    if not outputs or not all(y.numel() and y.layout == torch.strided for y in outputs):
        return False, False
    upstream = [torch.randn_like(y) for y in outputs]
    gradients = torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True)
    flat = torch.cat([g.to_dense().flatten() for g in gradients])
    return bool(flat.isfinite().all() and flat.abs().max() > 1e-9), randomness.seen


def samples_of(op, count, seed):
    torch.manual_seed(seed)
    found = [*op.sample_inputs("cpu", torch.float64, requires_grad=True, set_seed=False)]
    chosen = []
    for place in np.random.default_rng(seed).permutation(len(found)):
        with suppress(RuntimeError):  # a view that reaches outside its own elements
            good, random = usable(*(pair := as_function(op, found[place])))
            chosen += [pair] * (good and not random)
        if len(chosen) == count:
            break
    return chosen


def report_on(like, inputs, dtype, factor):
    forward, backward = candidate(like)
    example = {f"x{place}": x.detach().numpy() for place, x in enumerate(inputs, 1)}
    shapes = ",".join(f"({','.join(map(str, x.shape))})" for x in inputs)

    def scaled(*given):
        return tuple(g.to_dense() * factor for g in backward(*given))

    try:
        report = check_op(forward, scaled, like, shapes=shapes, example=example, dtype=dtype)
    except Mismatch as mismatch:
        report = mismatch.report
    except InputError as error:
        return "undecided", str(error)
    return report.verdict, str(report)


def judge(name, options):
    warnings.simplefilter("ignore")
    if not (samples := samples_of(OPERATORS[name], options.samples, options.seed)):
        return "left out"
    outcome = "right"
    for dtype, factor in (("float64", 1), ("float32", 1), ("float64", FACTOR)):
        texts = dict(report_on(*sample, dtype, factor) for sample in samples)
        verdict = next(v for v in ("fault", "convention", "pass", "undecided") if v in texts)
        wanted = "pass" if factor == 1 else "fault"
        if verdict != wanted:
            outcome = "undecided" if verdict == "undecided" and outcome != "wrong" else "wrong"
        if options.verbose and (verdict != wanted or "undecided" in texts):
            text = texts[verdict if verdict != wanted else "undecided"]
            lines = [line[:200] for line in text.splitlines() if re.match(r"\S|.*: yours", line)]
            print(name, factor, verdict, *lines[:2], sep=" | ", flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true")
    options, outcomes = parser.parse_args(), defaultdict(list)
    names = [name for name in OPERATORS if re.search(options.only, name)]
    with ProcessPoolExecutor() as pool:
        for name, outcome in zip(names, pool.map(partial(judge, options=options), names)):
            outcomes[outcome].append(name)
    for outcome, found in sorted(outcomes.items()):
        print(f"{outcome}: {len(found)}", *found * (outcome != "right"))


if __name__ == "__main__":
    main()
