"""The custom torch ops in three dtypes, through check_autograd or through the usual checks.

python -m benchmarks.custom_ops [--only REGEX] [--seed 0] [--peers] [--causes]
"""

import argparse
import re
import statistics
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

from tests.custom_ops import DTYPES, SAMPLES, check, load

from .kernel_peers import objections


def judge(job, options):
    sample, dtype = SAMPLES[job[0]], job[1]
    if options.peers:
        return objections(sample, dtype), 0.0
    faulty = dtype in sample.faulty_in
    try:
        report = check(sample, dtype, seed=options.seed)
    except Exception as error:  # counts against the checker, whatever the label
        print(sample.name, dtype, "raised", repr(error), flush=True)
        return {"scratchnet": not faulty, "of which with a cause": False}, 0.0
    if report.verdict != ("fault" if faulty else "pass"):
        print(f"{sample.name}, labelled {'faulty' if faulty else 'correct'}: {report}", flush=True)
    elif faulty and options.causes:
        cause = report.cause and report.cause.text
        print(sample.name, dtype, sample.build.__doc__, report.headline, cause, sep=" | ")
    caught = report.verdict in ("fault", "convention") if faulty else not report.passed
    return {"scratchnet": caught, "of which with a cause": bool(report.cause)}, report.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--causes", action="store_true")
    options = parser.parse_args()
    jobs = product((sample.name for sample in load()), DTYPES)
    jobs = [job for job in jobs if re.search(options.only, " ".join(job))]
    with ProcessPoolExecutor(initializer=load) as pool:
        results = list(pool.map(partial(judge, options=options), jobs))
    columns, failed = [*product(DTYPES, (True, False))], Counter()
    for (name, dtype), (verdicts, _) in zip(jobs, results):
        for title, objects in {"samples": True, **verdicts}.items():
            failed[title, dtype, dtype in SAMPLES[name].faulty_in] += objects
    print("Failed, of the faulty and of the correct, in", ", ".join(DTYPES))
    for title in ("samples", *results[0][0]):
        print("|", title, *(f"| {failed[title, *column]}" for column in columns), "|")
    for dtype in () if options.peers else DTYPES:
        times = [seconds for job, (_, seconds) in zip(jobs, results) if job[1] == dtype] or [0]
        print(f"{dtype}: median {statistics.median(times):.1f} s, most {max(times):.0f} s")


if __name__ == "__main__":
    main()
