"""The CUDA path. `make test-cuda` runs these on a machine with a GPU."""

import importlib
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from scratchnet import InputError, ops, prepare
from scratchnet_conformance import check_autograd, check_op, check_training
from scratchnet_conformance.suite.wiring import as_loop
from tests.collection.registry import cause_is_true, check, load
from tests.conftest import ROOT, command, failure, python
from tests.torch_as_candidate import CUSTOM, ROWS, of_custom, of_row, with_options

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
WIDE = {"shapes": "(n,i),(o,i),(o)", "sizes": dict.fromkeys("nio", 64), "dtype": "float32"}


def test_the_twins_tensors_are_on_the_gpu():
    seen = set()

    def like(x):
        seen.add((x.device.type, x.dtype))
        return x.tanh()

    check_op(ops.tanh, ops.tanh_backward, like=like, shapes="(n)", device="cuda", dtype="float32")
    assert seen == {("cuda", torch.float64), ("cuda", torch.float32)}

    def loss(output, target):
        devices.append(output.device.type)
        return F.mse_loss(output, target)

    devices, x = [], np.eye(2)
    report = check_training(
        as_loop(prepare("and")),
        like=nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()),
        loss=loss,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.5),
        batches=[(x, x[:, :1])] * 3,
        device="cuda",
    )
    assert set(devices) == {"cuda"} and torch.cuda.get_device_name() in report.device


def test_the_collection_gets_its_verdicts_as_on_the_cpu(entry):
    report = check(entry, device="cuda")
    assert report.verdict == entry.verdict and not report.torch_side_off, report
    assert not report.cause or cause_is_true(entry, report), report


def pytest_generate_tests(metafunc):
    if "entry" in metafunc.fixturenames:
        entries = load() if torch.cuda.is_available() else load()[:1]
        metafunc.parametrize("entry", entries, ids=lambda entry: entry.name)


@pytest.mark.parametrize("name", [*ROWS, *CUSTOM])
def test_cuda_tensors_from_torchs_own_kernels_pass(name):
    like, shapes = CUSTOM.get(name, (name, None))
    pair = of_custom(like, "cuda") if shapes else of_row(name, "cuda")
    report = check_op(
        *pair, like=like, shapes=shapes, dtype="float32", device="cuda", profile="quick"
    )
    assert not report.torch_side_off


@pytest.mark.parametrize("switch", ["allow_tf32", "fp32_precision"])
def test_the_callers_tf32_is_ignored_and_restored(switch):
    value = {"allow_tf32": True, "fp32_precision": "tf32"}[switch]
    program = f"""
import torch
from scratchnet import ops
from scratchnet_conformance import check_op
torch.backends.cuda.matmul.{switch} = {value!r}
report = check_op(*ops.LINEAR, like="linear", device="cuda", **{WIDE!r})
print(report.torch_side_off, torch.backends.cuda.matmul.{switch})
print(torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.enabled)
"""
    assert python("-c", program).out.split() == ["False", str(value), "False", "True"]


def test_tf32_inside_the_torch_side_is_blamed_on_it():
    def like(x, weight, bias):
        torch.set_float32_matmul_precision("high")
        return F.linear(x, weight, bias)

    report = check_op(*ops.LINEAR, like=like, device="cuda", **WIDE)
    assert report.torch_side_off and "the torch side is off" in str(report)
    assert torch.get_float32_matmul_precision() == "highest"


def test_two_runs_with_one_seed_agree():
    loop = as_loop(prepare("mnist", dtype="float32"))
    one, two = (check_training(loop, like="mnist", dtype="float32", device="cuda") for _ in "12")
    assert (one.tensors, one.curves) == (two.tensors, two.curves)


def test_a_baseline_from_the_gpu_replays_on_a_cpu(tmp_path):
    assert command("record", tmp_path, "--device", "cuda").status == 0
    facts = command("replay", tmp_path, "--json", env={"CUDA_VISIBLE_DEVICES": ""}).json
    assert facts["passed"] and "cuda" in facts["device"]


def test_a_cupy_kernel():
    pytest.importorskip("cupy")
    from examples import cupy_kernel

    assert "PASS" in python(ROOT / "examples" / "cupy_kernel.py").out
    report = failure(
        check_op, cupy_kernel.forward, lambda g, x: 2 * cupy_kernel.backward(g, x), like="silu"
    )
    assert report.cause.kind == "factor"


def test_a_missing_gpu_is_a_clear_error():
    result = command("verify", "--device", "cuda:9")
    assert result.status == 2 and "this machine has cuda:0" in result.err


def test_running_out_of_memory_is_a_clear_error():
    with pytest.raises(InputError, match="ran out of memory"):
        check_op(*ops.LINEAR, like=lambda x: x.repeat(10**11), shapes="(2)", device="cuda")
    starved = "import torch; torch.cuda.set_per_process_memory_fraction(1e-6)"
    result = command("verify", "--device", "cuda", before=starved)
    assert result.status == 2 and "ran out of memory" in result.err


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_deep_verify_on_the_full_mnist(mnist_folder, dtype):
    words = ("--device", "cuda", "--data", mnist_folder, "--dtype", dtype, "--json")
    facts = command("verify", "mnist", "--profile", "deep", *words).json
    assert facts["passed"] and not facts["torch_side_off"]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_compare_on_the_full_mnist(mnist_folder, dtype):
    words = ("--device", "cuda", "--data", mnist_folder, "--dtype", dtype, "--json")
    facts = command("compare", "mnist", *words).json
    assert facts["passed"] and facts["torch"]["accuracy"] >= 0.981, facts["explanation"]


def test_a_diagnosis_leaves_the_gpu_usable():
    from scratchnet.losses import mse

    report = failure(check_op, mse, lambda g, c: np.sin(c.error), like="mse_loss", device="cuda")
    assert report.verdict == "fault" and torch.ones(1, device="cuda").item() == 1


DTYPES = ["float32", "float16", "bfloat16"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["triton_rms_norm", "triton_attention"])
def test_the_triton_examples(name, dtype):
    assert importlib.import_module(f"examples.{name}").check(device="cuda", dtype=dtype).passed


def test_tf32_in_a_dot_is_named(tmp_path):
    source = (ROOT / "examples" / "triton_attention.py").read_text()
    (tmp_path / "kernel.py").write_text(source.replace('"ieee"', '"tf32"'))
    assert "accept=['tf32']" in python(tmp_path / "kernel.py").err


def test_a_stray_write_of_a_triton_kernel(tmp_path):
    source = (ROOT / "examples" / "triton_rms_norm.py").read_text()
    (tmp_path / "kernel.py").write_text(source.replace("rstd, row < rows)\n", "rstd)\n"))
    assert "writes past the end" in python(tmp_path / "kernel.py").err


def test_a_lost_device_names_the_example():
    program = """
import torch
from scratchnet_conformance import check_autograd
def kernel(x):
    return x.tanh()[torch.arange(len(x), device=x.device) + (len(x) == 33)]
check_autograd(kernel, like=torch.tanh, shapes="(n)", device="cuda")
"""
    assert "The device is lost" in (text := python("-c", program).err) and "(33,)" in text


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["linear", "matmul", "layer_norm", "softmax", "embedding"])
def test_cublas_and_torchs_own_kernels_pass(name, dtype):
    assert check_autograd(with_options(name), name, dtype=dtype, device="cuda").passed


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["conv2d", "batch_norm"])
def test_cudnn_passes(name, dtype):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert check_autograd(with_options(name), name, dtype=dtype, device="cuda").passed


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_cudnns_lstm_passes(dtype):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        lstms = nn.LSTM(8, 16), nn.LSTM(8, 16)
        assert check_autograd(*lstms, shapes="(4,n,8)", dtype=dtype, device="cuda").passed


def test_cudnns_default_tf32_is_named():
    like = partial(F.conv2d, padding=1)
    call = {"shapes": "(n,32,8,8),(32,32,3,3)", "device": "cuda"}
    assert failure(check_autograd, like, like, **call).accept == ["tf32"]
    assert check_autograd(like, like, accept="tf32", seed=1, **call).passed


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [*product(["FLASH", "CUDNN", "EFFICIENT"], DTYPES[1:]), ("EFFICIENT", "float32")],
)
def test_fused_attention_passes(backend, dtype):
    def attention(query, key, value, is_causal=False):
        with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):  # or it raises
            inputs = (x.clone(memory_format=torch.contiguous_format) for x in (query, key, value))
            return F.scaled_dot_product_attention(*inputs, is_causal=is_causal)

    shapes = "(n,2,l+1,64),(n,2,l+1,64),(n,2,l+1,64)"
    like = "scaled_dot_product_attention"
    assert check_autograd(attention, like, shapes=shapes, dtype=dtype, device="cuda").passed
