"""What Hypothesis adds to the explicit examples, and whether steering it with target() helps.

python -m benchmarks.search [--seeds 3]
"""

import argparse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import hypothesis
from hypothesis import Phase

from scratchnet_conformance.core.isolation import isolated
from scratchnet_conformance.engine import search
from scratchnet_conformance.run.calls import make_call
from scratchnet_conformance.run.live import live
from tests.collection.registry import ENTRIES, load


def finds(check, steered):
    """Whether the drawn examples alone find the fault."""
    found, seeded = [], search.seeded

    def fails(choices):
        attempt = check.tried(choices)
        if steered:
            hypothesis.target(min(max((t.used for t in attempt.tensors.values()), default=0), 1))
        found.append(attempt.failed)
        return attempt.failed

    def with_target(seed, count, **settings):
        return seeded(seed, count, **settings | {"phases": [Phase.generate, Phase.target]})

    with mock.patch.object(search, "seeded", with_target if steered else seeded):
        search.search(check.plan().space, fails, check.call.seed, check.count, [])
    return any(found)


def judge(job):
    name, seed = job
    sample = ENTRIES[name].build()
    functions = dict(zip(("forward", "backward"), sample.args))
    call = make_call("check_op", functions, seed=seed, **functions, **sample.keywords)
    with isolated(seed), live(call) as check:
        return Counter(runs=1, drawn=finds(check, False), steered=finds(check, True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    faults = [e.name for e in load() if e.verdict == "fault" and e.build().check == "check_op"]
    jobs = [(name, seed) for name in faults for seed in range(parser.parse_args().seeds)]
    with ProcessPoolExecutor(initializer=load) as pool:
        print(dict(sum(pool.map(judge, jobs), Counter())))


if __name__ == "__main__":
    main()
