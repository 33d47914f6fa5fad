"""Whole models, right and with a fault planted in one layer.

python -m benchmarks.deep [gpt] [models] [written]
"""

import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

from examples import gpt
from scratchnet_conformance import Mismatch, check_training
from tests.deep_models import MODELS, faulty_gpt, recipe, torchs_loop
from tests.whole_models import FAMILIES, family, holds

from .deep_peers import verdicts_of_peers

STAGES = ("backward", "forward")
PARTS = {"backward": ("mlp", "attn", "ln_1", "ln_2"), "forward": ("attn", "mlp", "ln_2")}
SIZES = {"float64": 1e-10, "float32": 1e-3}


def report_of(train, **keywords):
    try:
        return check_training(train, **keywords)
    except Mismatch as mismatch:
        return mismatch.report


def of_gpt(job):
    dtype, stage, block = job
    given = gpt.recipe(layers=12, width=64)
    layer = stage and f"h.{block}.{PARTS[stage][block % len(PARTS[stage])]}"
    with faulty_gpt(layer, stage, SIZES[dtype]) if stage else nullcontext():
        report = report_of(gpt.train, **given, dtype=dtype)
        peers = verdicts_of_peers(given["like"], given["batches"][0][0], gpt.HEADS, dtype)
    named = report.stage == stage and f"{report.layer}.".startswith(f"h.{block}.")
    if report.passed == bool(stage) or (stage and not named):
        print(layer, report, flush=True)
    counts = {"runs": 1, "failed": not report.passed, "block named": named}
    counts |= {f"failed by {peer}": not passed for peer, passed in peers.items()}
    return (dtype, stage or "correct"), counts, report.seconds


def of_model(job):
    name, dtype, fault = job
    given = recipe(name, size=2)
    # Only a residual branch can be zeroed. Elsewhere the layers' outputs locate a forward fault.
    outputs = bool(fault) and fault[1] == "forward" and name not in ("gpt", "llama")
    report = report_of(torchs_loop(given, fault, outputs), **given, dtype=dtype)
    holds = [fault and f"{fault[0]}.".startswith(f"{k}.") for k in report.layers]
    holds += [k.startswith(f"{fault[0]}.") for k in report.layers] if fault else []
    named = bool(fault) and report.stage == fault[1] and any(holds)
    if report.passed == bool(fault) or (fault and not named):
        print(name, fault, report, flush=True)
    counts = {"runs": 1, "failed": not report.passed, "located": named}
    return (name, "faulty" if fault else "correct"), counts, report.seconds


def of_written(job):
    name, dtype, bug = job
    fault = family(name).FAULTS.get(bug)
    report = report_of(**family(name).build(bug), dtype=dtype)
    named = (
        [report.stage == fault["pass"] and holds(k, fault) for k in report.layers] if bug else []
    )
    if report.passed == bool(bug) or (named and not any(named)):
        print(name, bug, report, flush=True)
    counts = {"runs": 1, "faults": report.verdict == "fault", "passes": report.passed}
    counts |= {"layer right": any(named[:1]), "among the others": any(named) and not named[0]}
    counts |= {"false": bool(named) and not any(named), "causes": bool(report.cause)}
    return ("written", "faulty" if bug else "correct"), counts, report.seconds


def main():
    blocks = [(None, 0), *((stage, block) for stage in STAGES for block in range(12))]
    work = {
        "gpt": (of_gpt, [(dtype, *block) for dtype in SIZES for block in blocks]),
        "models": (
            of_model,
            [
                (name, dtype, fault)
                for name, (*_, layers) in MODELS.items()
                for dtype, size in SIZES.items()
                for fault in (None, *((k, stage, 10 * size) for k in layers for stage in STAGES))
            ],
        ),
        "written": (
            of_written,
            [
                (k, dtype, bug)
                for k in FAMILIES
                for dtype in SIZES
                for bug in (None, *family(k).FAULTS)
            ],
        ),
    }
    for judge, jobs in map(work.__getitem__, sys.argv[1:] or work):
        totals, times = defaultdict(Counter), defaultdict(list)
        with ProcessPoolExecutor() as pool:
            for group, counts, seconds in pool.map(judge, jobs):
                totals[group].update({key: int(count) for key, count in counts.items()})
                times[group].append(seconds)
        for group, counts in totals.items():
            print(*group, dict(counts), f"at most {max(times[group]):.0f} s", flush=True)


if __name__ == "__main__":
    main()
