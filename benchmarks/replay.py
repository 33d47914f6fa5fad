"""How much of the collection a baseline tells apart, with no failing example stored for it.

python -m benchmarks.replay [--only REGEX] [--verdict fault]
"""

import argparse
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np

from scratchnet_conformance import checks
from scratchnet_conformance.baseline import store
from scratchnet_conformance.baseline.recording import records_of
from scratchnet_conformance.baseline.replay import replay
from scratchnet_conformance.core.isolation import isolated
from scratchnet_conformance.run.live import live
from tests.collection.registry import ENTRIES, check, load


def replayed(call):
    """The report of a replay, and the bytes of the entry."""
    with isolated(call.seed):
        with live(call) as checked:
            entry = store.entry_of(records_of(checked), call.blank_report(), {})
        records = store.records_in(entry, store.index_of(entry), [])
        return replay(call, records, call.blank_report()), sum(a.nbytes for a in entry.values())


def judge(name):
    entry = ENTRIES[name]
    with mock.patch.object(checks, "_passed", replayed):
        try:
            report, size = check(entry)
        except Exception as error:
            print(name, entry.verdict, "was not recorded:", repr(error)[:200], flush=True)
            return entry.verdict, "not recorded", 0
    if report.verdict != ("pass" if entry.verdict == "pass" else "fault"):
        print(name, entry.verdict, "replays as", report.verdict, report.headline, flush=True)
    return entry.verdict, report.verdict, size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    parser.add_argument("--verdict", default="fault|pass")
    options = parser.parse_args()
    chosen = (entry for entry in load() if re.match(options.verdict, entry.verdict))
    names = [entry.name for entry in chosen if re.search(options.only, entry.name)]
    with ProcessPoolExecutor(initializer=load) as pool:
        results = list(pool.map(judge, names))
    for (label, verdict), count in sorted(Counter(result[:2] for result in results).items()):
        print(f"labelled {label}, replays as {verdict}: {count}")
    sizes = np.percentile([result[2] for result in results], (50, 95, 100)) / 1000
    print("KB an entry: median {:.0f}, 95th percentile {:.0f}, most {:.0f}".format(*sizes))


if __name__ == "__main__":
    main()
