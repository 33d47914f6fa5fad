"""Us and each peer in turn on the same work: median ratios and peak memory.

python -m benchmarks.speed --data MNIST_FOLDER [--only TEXT] [--rounds 3]
"""

import argparse
import gzip
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from .timing import SCRATCHNET, measure

THREADS = sorted({1, min(os.cpu_count(), 4)})


def one_side(work, side, data):
    """Runs in the child: prints seconds per unit, after a pass that warms up and compiles."""
    import scratchnet

    from . import checking_sides, training_sides

    images = scratchnet.load_mnist(data)
    if work in training_sides.WORK:
        run, steps = training_sides.prepared(work, images)
        function = training_sides.SIDES[side](run, steps)
    else:
        function, steps = checking_sides.WORK[work][side](images), None
    function()
    started, units = time.perf_counter(), 0
    while time.perf_counter() - started < 0.3:
        done = function()
        units += steps or done
    print((time.perf_counter() - started) / units)


def torchvision_root(data, folder):
    from scratchnet.data.mnist import idx_files
    from scratchnet_conformance.suite.test_data import PARTS

    (raw := folder / "MNIST" / "raw").mkdir(parents=True)
    for name, file in zip(PARTS, idx_files(data)):
        content = file.read_bytes()
        (raw / f"{name}-ubyte").write_bytes(content if not content[0] else gzip.decompress(content))
    return folder


def contests(data, folder):
    """By work, the command of each side, and whether it prints its own time."""
    from . import checking_sides, training_sides

    sides = dict.fromkeys(training_sides.WORK, training_sides.SIDES) | checking_sides.WORK
    child = sys.executable, "-m", "benchmarks.speed", "--data", data, "--child"
    for work, names in sides.items():
        yield work, {side: (*child, work, side) for side in names}, True
    script = sys.executable, "-m", "benchmarks.torch_script", torchvision_root(data, folder)
    whole = {
        "scratchnet": (*SCRATCHNET, "train", "mnist", "--data", data),
        "torch script, DataLoader": script,
        "torch script, in memory": (*script, "in-memory"),
    }
    yield "whole command to 98.1%", whole, False
    replay = (*SCRATCHNET, "replay", "tests/stored/baseline-v1")
    yield "replay", {"scratchnet": replay, "verify": (*SCRATCHNET, "verify")}, False


def spelt(seconds):
    unit, size = next(
        (u, s) for u, s in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= s or s < 1e-5
    )
    return f"{seconds / size:.3g} {unit}"


def contest(work, commands, self_timed, rounds):
    def once(side, threads):
        seconds, megabytes, output = measure(commands[side], threads)
        return float(output) if self_timed else seconds, megabytes, threads

    first = {side: min(once(side, threads) for threads in THREADS) for side in commands}
    later = [{side: once(side, first[side][2]) for side in commands} for _ in range(rounds - 1)]
    turns = [first, *later]
    for side in commands:
        seconds, megabytes = (median(turn[side][part] for turn in turns) for part in (0, 1))
        ratio = median(turn[side][0] / turn["scratchnet"][0] for turn in turns)
        cells = work, side, first[side][2], spelt(seconds), f"{ratio:.3g}x", f"{megabytes:.0f} MB"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", default="")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return one_side(*options.child, options.data)
    print("| work | side | threads | time | over ours | peak memory |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for work, commands, self_timed in contests(options.data, Path(folder)):
            if options.only in work:
                contest(work, commands, self_timed, options.rounds)


if __name__ == "__main__":
    main()
