"""Correct code at length: the collection's, and torch's own kernels in float32 and float64.

python -m benchmarks.false_alarms [--seed 1000] [--profile deep]
"""

import argparse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.collection.registry import Call, Entry, check, load
from tests.torch_as_candidate import CUSTOM, ROWS, of_custom, of_row


def torchs_own(name, dtype):
    like, shapes = CUSTOM.get(name, (name, None))
    pair = of_custom(like) if shapes else of_row(name)
    return Call("check_op", pair, {"like": like, "shapes": shapes, "dtype": dtype})


def entries():
    own = [
        Entry(f"torch {dtype}.{name}", "pass", partial(torchs_own, name, dtype), frozenset())
        for name in (*ROWS, *CUSTOM)
        for dtype in ("float32", "float64")
    ]
    return own + [entry for entry in load() if entry.verdict == "pass"]


def judge(entry, **settings):
    report = check(entry, **settings)
    if not report.passed:
        print(entry.name, report, flush=True)
    group = entry.name.partition(".")[0] if entry.name.startswith("torch ") else "collection"
    # A valid subgradient other than torch's lies at the very edge of its span.
    return (
        group,
        report.steps or report.examples,
        report.verdict,
        report.used * (not report.other_subgradient),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--profile", default="deep")
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(partial(judge, **vars(parser.parse_args())), entries()))
    for group in dict.fromkeys(result[0] for result in results):
        _, examples, verdicts, used = zip(*(result for result in results if result[0] == group))
        print(
            f"{group}: {sum(examples):,} examples,",
            dict(Counter(verdicts)),
            f"{max(used):.0%} used",
        )


if __name__ == "__main__":
    main()
