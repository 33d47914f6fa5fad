"""The kernels under examples/, right and with a fault put in."""

import importlib.util
import shutil
import subprocess
import sys
import types
from ctypes import CDLL, c_float

import numpy as np
import pytest

from scratchnet_conformance import check_op
from tests.conftest import ROOT, failure, python

INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def checked(name, folder, right="", wrong=""):
    source = (ROOT / "examples" / f"{name}.py").read_text()
    assert right in source
    (folder / "kernel.py").write_text(source.replace(right, wrong))
    program = "import kernel\ntry: print(kernel.check(profile='quick'))\n"
    program += "except AssertionError as mismatch: print(mismatch)"
    return python("-c", program, cwd=folder, env=INTERPRETED).out


@needs("triton")
@pytest.mark.parametrize("name", ["triton_rms_norm", "triton_attention"])
def test_triton_kernels_pass(name, tmp_path):
    assert checked(name, tmp_path).startswith("PASS")


@needs("triton")
@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("rstd, row < rows)\n", "rstd)\n", "writes past the end of a new tensor"),
        ("w_ptr + column, column < width, other=0.0", "w_ptr + column", "reads outside a tensor"),
        ("g.contiguous()", "g", "the upstream gradient's strides are ignored"),
    ],
)
def test_faults_in_a_triton_kernel(right, wrong, words, tmp_path):
    report = checked("triton_rms_norm", tmp_path, right, wrong)
    assert report.startswith("FAULT") and words in report


@needs("triton")
@pytest.mark.thorough
def test_an_online_softmax_that_is_not_rescaled(tmp_path):
    report = checked("triton_attention", tmp_path, "mixed * fade[:, None]", "mixed")
    assert report.startswith("FAULT") and "s = 33" in report


@needs("jax")
def test_jax():
    assert python(ROOT / "examples" / "jax_custom_vjp.py").out.startswith("PASS")


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_the_cupy_kernels_source_on_the_cpu(tmp_path, monkeypatch):
    """CuPy needs a GPU, where test_cuda.py runs the example. Here gcc compiles the same C."""

    def kernel(inputs, output, body, name):
        source = f"#include <math.h>\ntypedef float T;\nT {name}({inputs}) {{ {output}; {body};"
        (tmp_path / "k.c").write_text(f"{source} return {output.split()[1]}; }}")
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "k.c", "-o", name, "-lm"], cwd=tmp_path, check=True
        )
        function = CDLL(tmp_path / name)[name]
        function.restype, function.argtypes = c_float, [c_float] * len(inputs.split(","))
        return np.vectorize(function, [np.float32])

    cupy = types.SimpleNamespace(ElementwiseKernel=kernel, asarray=np.asarray)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    exec((ROOT / "examples" / "cupy_kernel.py").read_text(), example := {"__name__": "example"})
    forward, backward = example["forward"], example["backward"]
    given = {"like": "silu", "dtype": "float32", "profile": "quick"}
    assert check_op(forward, backward, **given).passed
    assert (
        failure(check_op, forward, lambda g, x: 2 * backward(g, x), **given).cause.kind == "factor"
    )
