"""Torch's own float16 and bfloat16 kernels as candidates.

python -m benchmarks.half_false_alarms [--seeds 3] [--profile ci] [--only REGEX]
"""

import argparse
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

from scratchnet_conformance import Mismatch, check_autograd
from scratchnet_conformance.ops.rows import OPS
from tests.torch_as_candidate import CUSTOM, ROWS, with_options


def judge(job, profile):
    name, dtype, seed = job
    like, shapes = CUSTOM.get(name, (name, None))
    if getattr(like, "__name__", "") in OPS:
        like = partial(like)  # as any other callable, with no options
    candidate = like if shapes else with_options(name)
    try:
        report = check_autograd(
            candidate, like, shapes=shapes, dtype=dtype, seed=seed, profile=profile
        )
    except Mismatch as mismatch:
        print(name, seed, report := mismatch.report, flush=True)
    if report.torch_side_off:
        print(name, dtype, seed, *report.notes, flush=True)
    return dtype, report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--profile", default="ci")
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    names = [name for name in dict.fromkeys((*ROWS, *CUSTOM)) if re.search(options.only, name)]
    jobs = product(names, ("float16", "bfloat16"), range(100, 100 + options.seeds))
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(partial(judge, profile=options.profile), jobs))
    for dtype in ("float16", "bfloat16"):
        reports = [report for own, report in results if own == dtype]
        examples, seconds = (sum(vars(r)[k] for r in reports) for k in ("examples", "seconds"))
        verdicts = dict(Counter(report.verdict for report in reports))
        lossy = sum(report.torch_side_off for report in reports)
        print(f"{dtype}: {examples:,} examples, {verdicts}, {lossy} lossy, {seconds:.0f} s")


if __name__ == "__main__":
    main()
