"""The correct and faulty code that benchmarks/scaling.py checks."""

import contextlib
import time

import numpy as np

import scratchnet
from scratchnet import ops
from scratchnet.optimizers import Adam
from scratchnet_conformance import Mismatch, check_op, check_optimizer, check_training
from scratchnet_conformance.suite.wiring import as_loop


def make(params, lr, betas, eps, weight_decay):
    return Adam(params, lr, betas, eps, weight_decay).step


def faulty_make(params, lr, betas, eps):
    return Adam(params, lr, betas[::-1], eps).step


def odd(g, cache):
    """No explanation fits this, so all are tried."""
    dx, dw, db = ops.linear_backward(g, cache)
    return dx, dw + np.sin(dw), db


def follow(name, steps, right_steps=None):
    def loop(params, batches):
        correct = as_loop(scratchnet.prepare(name, dtype="float64"))
        for index, (loss, new, grads) in enumerate(correct(params, batches)):
            slip = 1.0 if index < (right_steps or steps) else 1.1
            yield loss, {key: value * slip for key, value in new.items()}, grads

    draw = {"steps": steps, "batch_size": 4, "rate": 1.0, "free run": True}
    check_training(loop, like=name, example=draw)


def timed(call):
    """After the imports, which the first small checks bring."""
    check_op(*ops.LINEAR, like="linear", profile="quick")
    check_optimizer(make, like="Adam", profile="quick")
    started = time.perf_counter()
    with contextlib.suppress(Mismatch):
        call()
    print(time.perf_counter() - started)
