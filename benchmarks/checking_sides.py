"""The contenders of the checking benchmarks. Each returns timed work, which returns its units."""

from functools import partial

import numpy as np

import scratchnet
from scratchnet.ops import LINEAR

from .training_sides import peer, torch_twin

EXAMPLES = 200
LOCKSTEP_STEPS = 100


def check_linear(data):
    from scratchnet_conformance import check_op

    sizes = dict.fromkeys("nio", range(1, 65))
    return lambda: check_op(*LINEAR, like="linear", sizes=sizes).examples


def hypothesis_linear(data):
    """The test that one would write by hand."""
    import hypothesis
    import torch
    from hypothesis import strategies as st
    from hypothesis.extra.numpy import arrays

    @hypothesis.settings(max_examples=EXAMPLES, deadline=None, database=None, derandomize=True)
    @hypothesis.given(st.data())
    def test(data):
        n, i, o = (data.draw(st.integers(1, 64)) for _ in range(3))
        *inputs, upstream = (
            data.draw(arrays(np.float64, shape, elements=st.floats(-10, 10)))
            for shape in ((n, i), (o, i), (o,), (n, o))
        )
        tensors = [torch.tensor(array, requires_grad=True) for array in inputs]
        expected = torch.nn.functional.linear(*tensors)
        expected.backward(torch.tensor(upstream))
        output, cache = LINEAR.forward(*inputs)
        torch.testing.assert_close(torch.tensor(output), expected)
        for gradient, tensor in zip(LINEAR.backward(upstream, cache), tensors):
            torch.testing.assert_close(torch.tensor(gradient), tensor.grad)

    return lambda: test() or EXAMPLES


def _small_network(data):
    run = scratchnet.prepare("mnist-small", data=data, dtype="float64")
    return run, torch_twin(run), next(run.batches())


def all_gradients(data):
    """One batch through the public call, set-up included."""
    from scratchnet_conformance import check_op
    from scratchnet_conformance.suite.wiring import as_op

    run, twin, (x, _) = _small_network(data)
    example = {"x": x} | {name: array.copy() for name, array in run.network.parameters.items()}
    return lambda: check_op(*as_op(run.network), like=twin.model, example=example).examples


def torch_gradcheck(data, fast=False):
    import torch

    _, twin, batch = _small_network(data)
    x, y = map(torch.from_numpy, batch)
    names, values = zip(*twin.model.named_parameters())

    def loss(*parameters):
        return twin.loss(torch.func.functional_call(twin.model, dict(zip(names, parameters)), x), y)

    return lambda: torch.autograd.gradcheck(loss, values, fast_mode=fast)


def lockstep(data):
    """The candidate's step, torch's under the bound, and the comparison; no free run."""
    from scratchnet_conformance import check_training
    from scratchnet_conformance.suite.wiring import as_loop

    loop = as_loop(scratchnet.prepare("mnist", data=data, dtype="float64"))
    run = {"steps": LOCKSTEP_STEPS, "batch_size": 64, "rate": 1.0}
    return lambda: check_training(loop, like="mnist", options={"data": data}, example=run).steps


def plain_float64_steps(data):
    work = peer(scratchnet.prepare("mnist", data=data, dtype="float64"), LOCKSTEP_STEPS)
    return lambda: work() or LOCKSTEP_STEPS


SEEDS, SWEEP_STEPS = 100, 10_000


def sweep(data):
    return lambda: len(scratchnet.sweep("xor", seeds=SEEDS)) * SWEEP_STEPS


def torch_loop(data):
    """A loop over seeds costs the same for each, so a part of it is timed."""
    work = peer(scratchnet.prepare("xor"), SWEEP_STEPS // 2)
    return lambda: work() or SWEEP_STEPS // 2


def torch_vmap(data):
    import torch

    runs = [scratchnet.prepare("xor", seed=seed) for seed in range(SEEDS)]
    twins = [torch_twin(run) for run in runs]
    x, y = map(torch.from_numpy, next(runs[0].batches()))
    stacked = torch.func.stack_module_state([twin.model for twin in twins])[0]

    def loss(parameters):
        return twins[0].loss(torch.func.functional_call(twins[0].model, parameters, x), y)

    gradients, steps = torch.func.vmap(torch.func.grad(loss)), SWEEP_STEPS // 10

    @torch.no_grad()
    def work():
        for _ in range(steps):
            for name, gradient in gradients(stacked).items():
                stacked[name] -= runs[0].recipe.lr * gradient
        return SEEDS * steps

    return work


WORK = {
    "sweep of 100 XOR seeds": {
        "scratchnet": sweep,
        "torch loop": torch_loop,
        "torch.func.vmap": torch_vmap,
    },
    "check_op on linear": {"scratchnet": check_linear, "Hypothesis arrays": hypothesis_linear},
    "all gradients of mnist-small": {
        "scratchnet": all_gradients,
        "gradcheck": torch_gradcheck,
        "gradcheck, fast mode": partial(torch_gradcheck, fast=True),
    },
    "lockstep on mnist": {"scratchnet": lockstep, "plain torch": plain_float64_steps},
}
