"""What a GPU is timed on. Each part ends with an error if a verdict is wrong.

python -m benchmarks.devices [verify] [product] [gpt2]
"""

import json
import sys
import time

import numpy as np
import torch

from examples.gpt import GPT
from scratchnet_conformance import check_autograd

from .timing import SCRATCHNET, measure


def verify():
    """The goal is at most twice the CPU's time."""
    seconds = {}
    for device in ("cuda", "cpu"):
        seconds[device], _, output = measure((*SCRATCHNET, "verify", "--device", device, "--json"))
        facts = json.loads(output)
        print(f"{facts['device']}, torch {facts['versions']['torch']}: {seconds[device]:.0f} s")
    print(f"ratio {seconds['cuda'] / seconds['cpu']:.1f}")


def timed(*args, **keywords):
    started = time.perf_counter()
    torch.cuda.reset_peak_memory_stats()
    print(check_autograd(*args, **keywords, device="cuda").headline)
    peak = torch.cuda.max_memory_allocated() / 1e9
    print(f"{time.perf_counter() - started:.1f} s, {peak:.1f} GB on the GPU", flush=True)


def product():
    a, b = np.random.default_rng(0).standard_normal((2, 4096, 4096))
    for dtype in ("float32", "bfloat16"):
        timed(torch.matmul, "matmul", example={"a": a, "b": b}, dtype=dtype)


def gpt2():
    """GPT-2 small's size with random weights and torch's fused kernels. The goal is 20 s."""
    torch.manual_seed(0)
    model = GPT(vocabulary=50257, context=1024, width=768, layers=12, heads=12)
    ids = np.random.default_rng(0).integers(0, 50257, (1, 64))
    timed(model, model, shapes="index[50257](n,t)", example={"ids": ids})


if __name__ == "__main__":
    for part in (verify, product, gpt2):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
