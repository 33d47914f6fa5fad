"""Checks a GPU kernel written in CUDA C. Its results stay CuPy arrays; the check fetches them."""

import cupy

silu = cupy.ElementwiseKernel("T x", "T y", "y = x / (1 + exp(-x))", "silu")
silu_backward = cupy.ElementwiseKernel(
    "T g, T x", "T dx", "T s = 1 / (1 + exp(-x)); dx = g * s * (1 + x * (1 - s))", "silu_backward"
)


def forward(x):
    x = cupy.asarray(x)
    return silu(x), x


def backward(upstream, x):
    return silu_backward(cupy.asarray(upstream), x)


if __name__ == "__main__":
    from scratchnet_conformance import check_op

    print(check_op(forward, backward, like="silu", dtype="float32", device="cuda"))
