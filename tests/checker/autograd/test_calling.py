"""What a candidate may be, what it is given, and the mistakes that a call may hold."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from scratchnet import InputError
from scratchnet_conformance import check_autograd
from tests.conftest import failure


class Leaky(torch.autograd.Function):
    @classmethod
    def forward(cls, x, unused="kept", negative_slope=0.01):
        assert unused == "kept"
        return torch.where(x > 0, x, x * negative_slope)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.slope = torch.where(inputs[0] > 0, 1, inputs[2])

    @staticmethod
    def backward(ctx, g):
        return g * ctx.slope, None, None


def test_a_functions_options_are_varied_by_position():
    report = check_autograd(Leaky.apply, like="leaky_relu", profile="quick")
    assert "options varied: negative_slope" in report.covered


def test_lambdas_are_named_by_their_arguments():
    report = check_autograd(
        lambda *tensors: torch.mul(*tensors), lambda gate, up: gate * up, shapes="(n),(n)"
    )
    assert report.subject == "f(gate, up)" and report.tensors[1].name == "grad gate"


def test_the_candidate_runs_under_the_users_settings():
    seen = set()

    def candidate(x):
        seen.add((torch.get_float32_matmul_precision(), torch.backends.cuda.flash_sdp_enabled()))
        seen.add((x.dtype, x.storage_offset() > 0))
        return x.tanh()

    torch.set_float32_matmul_precision("high")
    try:
        check_autograd(candidate, like="tanh", dtype=torch.float16, profile="quick")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {("high", True), (torch.float16, True)}


def test_a_compiled_function_runs_as_compiled():
    def backend(graph, inputs):
        return lambda *args: (2 * graph(*args)[0],)

    compiled = torch.compile(lambda x: x.tanh(), backend=backend, dynamic=True)
    report = failure(check_autograd, compiled, like="tanh", example={"x": [[0.5, 1.0]]})
    assert report.headline == "output is wrong"


def test_dropout_repeats_by_seed_and_leaves_the_random_state():
    def dropout(x, p=0.5):
        return F.dropout(x, p)

    state = torch.get_rng_state()
    reports = [check_autograd(dropout, like="dropout", profile="quick") for _ in range(2)]
    assert reports[0].used == reports[1].used and torch.equal(state, torch.get_rng_state())


class Slipping(nn.Module):
    """A GELU, with its output or its gradient scaled."""

    def __init__(self, forward=1.0, backward=1.0):
        super().__init__()
        self.scales = forward, backward

    def forward(self, x):
        wide = x.float().clone()
        if wide.requires_grad:
            wide.register_hook(lambda g: g * self.scales[1])
        return (F.gelu(wide) * self.scales[0]).to(x.dtype)


ROWS = torch.linspace(-2, 2, 18).reshape(3, 6).tolist()


def mlp(middle=None):
    torch.manual_seed(0)
    inner = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), middle or nn.GELU())
    return nn.Sequential(nn.Linear(6, 8), nn.GELU(), inner, nn.Linear(8, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_two_modules_pass_in_the_candidates_own_dtype(dtype):
    module = mlp(Slipping()).to(dtype)
    before = copy.deepcopy(module.state_dict())
    assert check_autograd(module, like=mlp(), profile="quick").dtype == str(dtype)[6:]
    assert all(torch.equal(before[k], v) and v.grad is None for k, v in module.named_parameters())


@pytest.mark.parametrize(
    ("stage", "dtype", "size"),
    [
        ("forward", "float32", 1.1),
        ("backward", "float32", 1.1),
        pytest.param("forward", "bfloat16", 1.012, marks=pytest.mark.thorough),
        pytest.param("backward", "bfloat16", 1.012, marks=pytest.mark.thorough),
    ],
)
def test_hooks_name_the_first_layer_that_differs(stage, dtype, size):
    given = {"like": mlp(), "dtype": dtype} | ({} if size < 1.1 else {"example": {"input": ROWS}})
    report = failure(check_autograd, mlp(Slipping(**{stage: size})), **given)
    assert (report.layers, report.stage) == (["2.2"], stage), report


def test_frozen_parameters_and_a_recomputed_forward():
    class Checkpointed(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    module = Checkpointed(3, 2)
    module.bias.requires_grad_(False)
    report = check_autograd(module, like=nn.Linear(3, 2), profile="quick")
    assert [tensor.name for tensor in report.tensors] == ["output", "grad x", "grad weight"]


@pytest.mark.parametrize(
    ("candidate", "like", "words"),
    [
        (nn.Linear(3, 2, bias=False), nn.Linear(3, 2), "only like= has bias"),
        (nn.Linear(3, 4), nn.Linear(3, 2), r"weight has shape \(4, 3\) in your module"),
        (nn.Linear(3, 2), "linear", "like= must be a module too"),
        (nn.Linear, nn.Linear(3, 2), "an instance, not the class Linear"),
        (lambda x, block: x, "relu", "needs 'block'"),
    ],
)
def test_a_mistake_in_the_call(candidate, like, words):
    with pytest.raises(InputError, match=words):
        check_autograd(candidate, like=like)


def test_torchs_own_loss_of_digits_is_not_blamed_on_the_caller():
    def candidate(indices, weight):
        return F.embedding(indices, weight)

    def by_hand(indices, weight):
        return torch.stack([weight[index] for index in indices.tolist()])

    given = {"like": "embedding", "dtype": "bfloat16", "sizes": {"v": 2, "f": 2}}
    report = check_autograd(candidate, **given)
    assert report.torch_side_off and "embedding_dense_backward" in report.notes[0]
    assert failure(check_autograd, by_hand, **given).verdict == "fault"
