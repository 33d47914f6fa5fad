"""Three common ways to check a gradient, given the same torch twin and shapes as check_op."""

import copy

import hypothesis
import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from scratchnet_conformance.device import to_torch
from scratchnet_conformance.ops import cases
from scratchnet_conformance.ops.exam import Exam
from scratchnet_conformance.request import make_request
from scratchnet_conformance.search import sweep

CPU = torch.device("cpu")


def exam_of(call, seed):
    given = dict(call.keywords)
    like, dtype = given.pop("like"), given.pop("dtype", None)
    functions = dict(zip(("forward", "backward"), call.args))
    return Exam(
        make_request("check_op", functions, like, given, dtype, None, None, seed, None), CPU
    )


def ordinary_case(exam, **sizes):
    """Normal inputs of sizes 3 and 4, the default options, and a random upstream gradient."""
    chosen = cases.roomy(exam.problem, False) | cases.roomy(exam.problem) | sizes
    case = exam.case(next(sweep(exam.space, 1, exam.request.seed, regime="ordinary", **chosen)))
    exam.oracle.plain(case)
    return case


def run(exam, case):
    yours = {}
    cache, _ = exam.candidate.forward(case, yours)
    return yours | exam.candidate._backward(case, cache, {})


def assert_close(exam, case, **tolerances):
    yours, dtype = run(exam, case), getattr(torch, exam.request.dtype)
    for name, value in exam.oracle.plain(case).items():
        pair = (torch.tensor(np.array(array)).to(dtype) for array in (yours[name], value))
        torch.testing.assert_close(*pair, **tolerances)


def fixed_input(exam):
    assert_close(exam, ordinary_case(exam), rtol=1e-3, atol=1e-5)


def hypothesis_arrays(exam):
    sizes = {
        key: st.sampled_from(values) for key, values in exam.space.items() if key[:4] == "size"
    }

    @hypothesis.seed(exam.request.seed)
    @hypothesis.settings(deadline=None, database=None, phases=[hypothesis.Phase.generate])
    @hypothesis.given(st.fixed_dictionaries(sizes), st.data())
    def test(chosen, data):
        case, width = ordinary_case(exam, **chosen), np.finfo(exam.request.dtype).bits
        for item in exam.problem.inputs:
            ends = {"real": (-100, 100), "root": (-20, 20), "probability": (0, 1)}.get(item.kind)
            if ends and item.name not in exam.problem.weights:
                old, elements = case.inputs[item.name], st.floats(*ends, width=width)
                case.inputs[item.name] = data.draw(arrays(old.dtype, old.shape, elements=elements))
        assert_close(exam, case)

    test()


def gradcheck(exam):
    """In float64, which it needs. It sees only the user's forward and backward."""
    case = ordinary_case(exam)
    case.inputs = {k: v.astype(float) if v.dtype.kind == "f" else v for k, v in case.inputs.items()}
    names = [name for name in exam.oracle.plain(case) if name.startswith("output")]

    class Wrapped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.case, yours = copy.copy(case), {}
            ctx.case.inputs = case.inputs | {
                k: t.detach().numpy() for k, t in zip(case.learns, tensors)
            }
            ctx.cache, _ = exam.candidate.forward(ctx.case, yours)
            return tuple(torch.tensor(yours[name], dtype=torch.float64) for name in names)

        @staticmethod
        def backward(ctx, *upstream):
            ctx.case.upstream = [g.numpy() for g in upstream]
            return tuple(
                map(torch.tensor, exam.candidate._backward(ctx.case, ctx.cache, {}).values())
            )

    tensors = [to_torch(case.inputs[name], CPU).requires_grad_() for name in case.learns]
    torch.autograd.gradcheck(Wrapped.apply, tensors)


PEERS = {
    "torch.autograd.gradcheck": gradcheck,
    "Hypothesis arrays, assert_close": hypothesis_arrays,
    "one fixed input, rtol 1e-3": fixed_input,
}


def objects(peer, call, seed):
    """Whether the peer fails this code."""
    exam = exam_of(call, seed)
    try:
        peer(exam)
    except Exception:
        return True
    return False
