"""The collection through our defaults on many seeds, and its ops through three peers.

python -m benchmarks.collection [--seeds 1] [--only REGEX] [--no-peers]
"""

import argparse
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from tests.collection.registry import ENTRIES, cause_is_true, check, load, pinned

PINNED = pinned()


def judge(job):
    name, seeds, with_peers = job
    entry, counts, seconds, passed = ENTRIES[name], Counter(), [], []
    is_op = entry.build().check == "check_op"
    for seed in range(seeds):
        report = check(entry, seed=seed)
        seconds.append(report.seconds)
        passed.append(report.passed)
        counts["runs", entry.verdict] += 1
        counts["ours", entry.verdict] += report.verdict == entry.verdict
        counts["examples"] += (report.steps or report.examples) * (entry.verdict == "pass")
        wrong_cause = report.cause and not cause_is_true(entry, report)
        counts["wrong cause" if wrong_cause else "right cause"] += bool(report.cause)
        unpinned = not seed and (report.cause and report.cause.kind) not in PINNED.get(name, [None])
        if wrong_cause or unpinned or report.verdict != entry.verdict:
            print(
                f"{name}, seed {seed}: {report.verdict}: {report.headline}; {report.cause}",
                flush=True,
            )
    if is_op and with_peers and entry.build().keywords["like"] != "dropout":
        from scratchnet_conformance.core.isolation import isolated

        from .peers import PEERS, objects

        counts["peer runs", entry.verdict] += 1
        counts["scratchnet, seed 0", entry.verdict] += not passed[0]
        with isolated(0):
            for title, peer in PEERS.items():
                counts[title, entry.verdict] += objects(peer, entry.build(), 0)
    return counts, seconds


def main():
    from .peers import PEERS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", default="")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    names = [entry.name for entry in load() if re.search(options.only, entry.name)]
    jobs = [(name, options.seeds, not options.no_peers) for name in names]
    with ProcessPoolExecutor(initializer=load) as pool:
        results = list(pool.map(judge, jobs))
    total = sum((counts for counts, _ in results), Counter())
    for verdict in ("fault", "pass", "convention"):
        print(f"{verdict}: {total['ours', verdict]} of {total['runs', verdict]} runs")
    print(f"causes: {total['right cause']} right, {total['wrong cause']} wrong")
    print(f"examples and steps of correct code: {total['examples']:,}")
    seconds = np.percentile(np.concatenate([times for _, times in results]), (50, 95, 100))
    print("seconds a check: median {:.2f}, 95th percentile {:.1f}, most {:.1f}".format(*seconds))
    for title in () if options.no_peers else ("scratchnet, seed 0", *PEERS):
        cells = (
            f"{total[title, v]} of {total['peer runs', v]}" for v in ("fault", "pass", "convention")
        )
        print("|", " | ".join([title, *cells]), "|")


if __name__ == "__main__":
    main()
