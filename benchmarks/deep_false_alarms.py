"""Correct deep models at length: torch's own kernels, the examples, and model-written NumPy.

python -m benchmarks.deep_false_alarms
"""

import zlib
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import torch

from examples import gpt, lstm_language_model
from scratchnet_conformance.oracle import probes
from tests.deep_models import recipe, torchs_loop
from tests.whole_models import FAMILIES, family

from .deep import report_of

STEPS = 20
TORCHS_RUNS = {"mlp": 315, "cnn": 234, "resnet": 162, "gpt": 108, "llama": 108, "lstm": 4, "gru": 4}
WRITTEN_RUNS, RECURRENT_RUNS = 27, 9
DTYPES = ("float32", "float32", "float64")


def _coarse(x):
    """Few different values, so that many maxima tie."""
    return np.round(x) if x.dtype.kind == "f" else x % 3 if x.dtype.kind == "i" else x


def _constant(x):
    return np.repeat(x[:1], len(x), axis=0)


INPUTS = {"plain": lambda x: x, "ties": _coarse, "constant": _constant}


def torchs(name, seed):
    # Only among millions of units does one often round to the other side of its kink.
    size = 5 if name == "resnet" and seed < 5 else 1 + (seed % 10 == 9)
    given = recipe(name, size, STEPS, seed)
    return given | {"train": torchs_loop(given)}


def written(name, seed):
    if name in FAMILIES:
        given = family(name).build()
    else:
        example = {"example gpt": gpt, "example lstm": lstm_language_model}[name]
        given = example.recipe() | {"train": example.train}
    torch.manual_seed(seed)
    for parameter in given["like"].parameters() if seed % 4 else ():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return given


def judge(job):
    build, name, seed = job
    given, dtype, kind = build(name, seed), DTYPES[seed % 3], [*INPUTS][seed // 3 % 3]
    change = INPUTS[kind]
    given["batches"] = [
        (tuple(map(change, x)) if isinstance(x, tuple) else change(x), y)
        for x, y in given["batches"]
    ]
    with mock.patch.object(probes, "probed", wraps=probes.probed) as probed:
        report = report_of(**given, dtype=dtype)
    if not report.passed:
        print(build.__name__, name, seed, kind, report, flush=True)
    counts = {"steps": report.steps, "probed": probed.call_count, report.verdict: 1}
    used = max((t.used for t in report.tensors if t.probed and t.stage != "update"), default=0)
    return (build.__name__, dtype), counts | {"turned": int(report.other_subgradient)}, used


def main():
    jobs = [(torchs, name, seed) for name, runs in TORCHS_RUNS.items() for seed in range(runs)]
    for name in (*FAMILIES, "example gpt", "example lstm"):
        runs = RECURRENT_RUNS if name.endswith(("lstm", "gru")) else WRITTEN_RUNS
        jobs += [(written, name, seed) for seed in range(runs)]
    jobs.sort(
        key=lambda job: zlib.crc32(repr(job[1:]).encode())
    )  # so that the workers end together
    totals, most = defaultdict(Counter), defaultdict(float)
    with ProcessPoolExecutor() as pool:
        for group, counts, used in pool.map(judge, jobs):
            totals[group].update(counts)
            most[group] = max(most[group], used)
    for group, counts in totals.items():
        print(*group, dict(counts), f"{most[group]:.0%} of the probes' bound used")


if __name__ == "__main__":
    main()
