"""Each command and public call at its usual size and at ten times that.

python -m benchmarks.scaling
"""

import sys
import tempfile
from pathlib import Path

from .timing import SCRATCHNET, measure

PROGRAM = "from benchmarks.scaling_calls import *; timed(lambda: {})"
CALLS = {
    "check_op, examples": ("check_op(*ops.LINEAR, like='linear', profile={})", "'ci'", "'deep'"),
    "check_op, width": ("check_op(*ops.LINEAR, like='linear', sizes=dict(i={0}, o={0}))", 50, 500),
    "failing check_op, width": (
        "check_op(ops.linear, odd, like='linear', sizes=dict(i={0}, o={0}))",
        50,
        500,
    ),
    "check_optimizer, examples": (
        "check_optimizer(make, like='Adam', profile={})",
        "'ci'",
        "'deep'",
    ),
    "failing check_optimizer": (
        "check_optimizer(faulty_make, like='Adam', profile={})",
        "'ci'",
        "'deep'",
    ),
    "check_training mnist, steps": ("follow('mnist', {})", 100, 1000),
    "failing check_training, step": ("follow('xor', {0} + 20, {0})", 100, 1000),
}
COMMANDS = {
    "train mnist, width": ("train mnist --hidden {}", 128, 1280),
    "train xor, steps": ("train xor --epochs {}", 10_000, 100_000),
    "train with plots, epochs": ("train mnist --epochs {} --plots {folder}", 15, 150),
    "trace, width": ("trace mnist --hidden {}", 128, 1280),
    "gradcheck, width": ("gradcheck mnist --hidden {}", 128, 1280),
    "sweep, seeds": ("sweep xor --seeds {}", 100, 1000),
    "compare, steps": ("compare xor --epochs {}", 1000, 10_000),
    "CSV, rows": ("train mnist --epochs 0 --data {folder}/{}_train.csv", 6000, 60_000),
}
MANY_CHECKS = """
import pytest
from scratchnet import ops
from scratchnet_conformance import check_op
@pytest.mark.parametrize("i", range({}))
def test_one(i):
    check_op(ops.tanh, ops.tanh_backward, like="tanh", example=dict(x=[[i / 1000]]))
"""


def write_inputs(folder):
    row = ",".join(["0"] * 600 + ["173"] * 184)
    for rows in (6000, 60_000):
        for part, count in (("train", rows), ("test", rows // 6)):
            with (folder / f"{rows}_{part}.csv").open("w") as file:
                file.writelines(f"{index % 10},{row}\n" for index in range(count))
    for count in (100, 1000):
        (folder / f"test_{count}.py").write_text(MANY_CHECKS.format(count))


def jobs(folder):
    for title, (call, *sizes) in CALLS.items():
        programs = [PROGRAM.format(call.format(size)) for size in sizes]
        yield title, sizes, [(sys.executable, "-c", program) for program in programs]
    for title, (words, *sizes) in COMMANDS.items():
        yield title, sizes, [(*SCRATCHNET, *words.format(s, folder=folder).split()) for s in sizes]
    report = sys.executable, "-m", "pytest", f"--scratchnet-report={folder}/report.html"
    sizes = 100, 1000
    yield "pytest with a report, checks", sizes, [(*report, folder / f"test_{s}.py") for s in sizes]


def main():
    print("| What grows | Usual | Ten times |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder))
        for title, sizes, commands in jobs(Path(folder)):
            if "".join(sys.argv[1:]) not in title:
                continue
            cells = []
            for size, words in zip(sizes, commands):
                seconds, megabytes, output = measure(words)
                seconds = float(output) if title in CALLS else seconds
                cells.append(f"{str(size).strip(chr(39))}: {seconds:.1f} s, {megabytes:.0f} MB")
            print("|", " | ".join([title, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
