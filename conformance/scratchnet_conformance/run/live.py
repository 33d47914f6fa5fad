"""Runs a call against the torch that is installed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scratchnet.plumbing.errors import require, require_known

from ..autograd import check as autograd
from ..core.call import Call
from ..core.report import Report
from ..core.variant import OF_ANY_CHECK, compatible
from ..engine.internals import apart_from_the_callers_test
from ..explain.examination import examine
from ..explain.live import LiveCheck
from ..ops import check as ops
from ..optimizers import variants as optimizers
from ..optimizers.check import OptimizerCheck
from ..oracle.device import hardware, resolve, seeded
from ..training import variants as training
from ..training.check import TrainingCheck

KINDS: dict[str, Any] = {
    "check_op": ops.OpCheck,
    "check_autograd": autograd.AutogradCheck,
    "check_optimizer": OptimizerCheck,
    "check_training": TrainingCheck,
}
CONVENTIONS = {
    convention.name: convention
    for convention in (
        *ops.CONVENTIONS,
        *autograd.CONVENTIONS,
        *optimizers.CONVENTIONS,
        *training.CONVENTIONS,
        *OF_ANY_CHECK,
    )
}


@contextmanager
def live(call: Call) -> Iterator[LiveCheck]:
    for name, number in call.accept.items():
        require_known(name, CONVENTIONS, "convention")
        if CONVENTIONS[name].span:
            require(number is not None, f"the convention {name!r} needs a number: '{name}=0.001'")
        else:
            require(number is None, f"the convention {name!r} takes no number")
    named = map(CONVENTIONS.__getitem__, call.accept)
    require(compatible(named), f"these conventions exclude each other: {list(call.accept)}")
    with seeded(device := resolve(call.device), call.seed % 2**63), apart_from_the_callers_test():
        yield KINDS[call.name].of(call, device).as_called()


def check_live(call: Call, report: Report) -> None:
    with live(call) as check:
        report.device, report.data = hardware(check.device), check.data
        examine(check, report)
