"""Three common ways to check a gradient, given the same torch twin and shapes as check_op."""

from dataclasses import replace

import hypothesis
import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from scratchnet_conformance.core.arrays import to_torch
from scratchnet_conformance.engine.survey import completed
from scratchnet_conformance.ops.candidate import Candidate, output_keys
from scratchnet_conformance.ops.check import OpCheck
from scratchnet_conformance.ops.examples import roomy
from scratchnet_conformance.run.calls import make_call

CPU = torch.device("cpu")


def check_of(call, seed):
    functions = dict(zip(("forward", "backward"), call.args))
    return OpCheck.of(
        make_call("check_op", functions, seed=seed, **functions, **call.keywords), CPU
    )


def ordinary(check, **sizes):
    """Normal inputs of sizes 3 and 4, the default options, and a random upstream gradient."""
    return check.example(*completed(check, [roomy(check.posed) | sizes]))


def assert_close(check, example, **tolerances):
    candidate, dtype = Candidate(check.call, (), example), getattr(torch, check.call.dtype)
    gradients = candidate.backward(candidate.forward())
    yours = candidate.results | gradients
    for key, value in check.op.plain(example).items():
        pair = (torch.tensor(np.array(array)).to(dtype) for array in (yours[key], value))
        torch.testing.assert_close(*pair, **tolerances)


def fixed_input(check):
    assert_close(check, ordinary(check), rtol=1e-3, atol=1e-5)


def hypothesis_arrays(check):
    sizes = {k: st.sampled_from(values) for k, values in check.space.items() if k[:4] == "size"}

    @hypothesis.seed(check.call.seed)
    @hypothesis.settings(deadline=None, database=None, phases=[hypothesis.Phase.generate])
    @hypothesis.given(st.fixed_dictionaries(sizes), st.data())
    def test(chosen, data):
        example, width = ordinary(check, **chosen), np.finfo(check.call.dtype).bits
        for item in check.row.inputs:
            ends = {"real": (-100, 100), "root": (-20, 20), "probability": (0, 1)}.get(item.kind)
            if ends and item.name not in check.posed.weights:
                old, elements = example.inputs[item.name], st.floats(*ends, width=width)
                example.inputs[item.name] = data.draw(
                    arrays(old.dtype, old.shape, elements=elements)
                )
        assert_close(check, example)

    test()


def gradcheck(check):
    """In float64, which it needs. It sees only the user's forward and backward."""
    example = ordinary(check)
    inputs = {k: v.astype(float) if v.dtype.kind == "f" else v for k, v in example.inputs.items()}

    class Wrapped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            moved = {k: t.detach().numpy() for k, t in zip(example.learns, tensors)}
            ctx.candidate = Candidate(check.call, (), replace(example, inputs=inputs | moved))
            ctx.cache, keys = ctx.candidate.forward(), output_keys(len(example.upstream))
            return tuple(torch.tensor(ctx.candidate.results[k], dtype=torch.float64) for k in keys)

        @staticmethod
        def backward(ctx, *upstream):
            batches = [[g.numpy() for g in upstream]]
            ctx.candidate.example = replace(ctx.candidate.example, batches=batches)
            return tuple(map(torch.tensor, ctx.candidate.backward(ctx.cache).values()))

    tensors = [to_torch(inputs[name], CPU).requires_grad_() for name in example.learns]
    torch.autograd.gradcheck(Wrapped.apply, tensors)


PEERS = {
    "torch.autograd.gradcheck": gradcheck,
    "Hypothesis arrays, assert_close": hypothesis_arrays,
    "one fixed input, rtol 1e-3": fixed_input,
}


def objects(peer, call, seed):
    """Whether the peer fails this code."""
    check = check_of(call, seed)
    try:
        peer(check)
    except Exception:
        return True
    return False
