"""How kernels are usually tested, on their authors' few shapes and on our inputs.

Our inputs come with their strides and with the inputs that require no gradient. Poison and
pending calls are the checker's own tests, and are left out.
"""

from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from unittest import mock

import numpy as np
import torch

from scratchnet import InputError
from scratchnet_conformance.autograd.candidate import CLEAN_AROUND, CLEAN_NEW, Candidate
from scratchnet_conformance.autograd.check import AutogradCheck
from scratchnet_conformance.core.arrays import cast, to_torch
from scratchnet_conformance.core.isolation import isolated
from scratchnet_conformance.core.precision import FLOAT64
from scratchnet_conformance.engine.search import sample as drawn
from scratchnet_conformance.engine.survey import completed
from scratchnet_conformance.ops.examples import roomy
from scratchnet_conformance.run.calls import make_call
from tests.custom_ops import arguments

CPU = torch.device("cpu")
gradchecks = import_module("torch.autograd.gradcheck")


def results(call, example):
    step, breakage = Candidate(call, (), example).step()
    if breakage and breakage.kind in ("exception", "contract"):
        raise breakage
    return step.results


def close(check, example, yours, exact, **tolerances):
    for key, value in exact.items():
        pair = (to_torch(np.asarray(a), CPU, check.call.dtype) for a in (yours[key], value))
        torch.testing.assert_close(*pair, equal_nan=True, **tolerances)


def twice_eagers_error(check, example, yours, exact):
    eager = results(replace(check.call, functions={"candidate": check.call.like}), example)
    for key, value in exact.items():
        allowed = 2 * np.abs(eager[key] - value).max() + 1e-5
        assert np.abs(yours[key] - value).max() <= allowed or not np.isfinite(allowed)


def gradcheck(check, example, *_):
    """In float64, which it needs, and along one random direction. It moves no parameter."""
    wide = {name: cast(array, "float64") for name, array in example.inputs.items()}
    candidate = Candidate(replace(check.call, precision=FLOAT64), (), replace(example, inputs=wide))
    names = [name for name in wide if name not in candidate.parameters]
    inputs = [to_torch(wide[name], CPU).requires_grad_(name in example.learns) for name in names]
    if any(x.requires_grad for x in inputs):
        # To word a failure it would go through the whole Jacobian.
        with mock.patch.object(gradchecks, "_run_slow_mode_and_get_error"):
            gradchecks.gradcheck(candidate.function, inputs, fast_mode=True)


PEERS = {
    "`gradcheck`": gradcheck,
    "`assert_close`": close,
    "`assert_close` at 1e-2": lambda *given: close(*given, rtol=1e-2, atol=1e-2),
    "Twice eager's error": twice_eagers_error,
}


def failing(check, choices):
    failed = set()
    for chosen in choices:
        with suppress(InputError):  # torch takes no such example
            example = check.example(chosen)
            example = replace(example, manner=(CLEAN_AROUND, CLEAN_NEW), meanwhile=())
            exact = replace(check.op, precision=FLOAT64).plain(example)
            if not all((np.abs(a) < check.precision.largest).all() for a in exact.values()):
                continue
            try:
                yours = results(check.call, example)
            except Exception:
                return {*PEERS}
            for name in PEERS.keys() - failed:
                try:
                    PEERS[name](check, example, yours, exact)
                except Exception:
                    failed.add(name)
        if failed == PEERS.keys():
            break
    return failed


def objections(sample, dtype):
    call = make_call("check_autograd", ["candidate"], **arguments(sample, dtype))
    with isolated(0):
        check = AutogradCheck.of(call, CPU)
        sizes = ({f"size {k}": n for k, n in usual.items()} for usual in sample.build().usual)
        usual = failing(check, completed(check, [roomy(check.posed) | s for s in sizes]))
        plan = check.plan()
        explicit = completed(check, [*check.corners, *plan.corners])
        ours = failing(check, [*explicit, *drawn(plan.space, 0, check.count)])
    sets = {"usual shapes": usual, "our inputs": ours}
    return {f"{name}, {given}": name in sets[given] for given in sets for name in PEERS}
