"""Runs a command in a process of its own, so that no two thread pools ever run together."""

import os
import subprocess
import sys
import time

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
SCRATCHNET = (sys.executable, "-m", "scratchnet_conformance")


def measure(words, threads=None):
    """Seconds, peak megabytes and standard output."""
    env = os.environ | dict.fromkeys(THREAD_VARIABLES if threads else (), str(threads))
    started = time.perf_counter()
    with subprocess.Popen(
        list(map(str, words)), env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{words} failed:\n{output}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024, output
