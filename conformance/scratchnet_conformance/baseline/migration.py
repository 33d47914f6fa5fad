"""Reads entries of format versions 1 and 2."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.example import Example
from ..core.expected import STAGES, Expectations, Expected, Key
from ..optimizers.candidate import named
from .records import RUN_BLOCKS, Record

_OP_FIELDS = "inputs options passed learns parameters updated integers classes drop_rate view"


def renamed(key: str) -> str:
    """The shipped suite's recorded tests were spread over three modules."""
    return re.sub(r"^(scratchnet_conformance\.suite\.)test_\w+::", r"\1test_whole_checks::", key)


def _expectations(answers: dict[str, Any]) -> Expectations:
    return {
        Key(a["stage"], name.removeprefix(STAGES[a["stage"]])): Expected(a["value"], a["bound"])
        for name, a in answers.items()
    }


def _of_version_1(old: dict[str, Any], accepted: list[str]) -> Record:
    case, steps = old["case"], list(map(_expectations, old.get("steps") or [old["answers"]]))
    if "draw" in old:
        keywords, choices = case["keywords"], old["draw"]
        parts = case["params"], keywords, case["batches"], choices, [*keywords], case["trained"]
        return Record(Example(*parts, classes=case["classes"]), accepted, steps)
    if "steps" in old:
        parts = named(case["params"]), case["hyper"], case["grads"], {}, case["passed"], ()
        return Record(Example(*parts, rates=case["rates"] or ()), accepted, steps)
    same = {name: case[name] for name in _OP_FIELDS.split()}
    example = Example(batches=[case["upstream"]], choices={"kind": case["regime"]}, **same)
    spans = _expectations(old["lenient"])
    for key in spans.keys() & {Key("backward", name) for name in old["tied"]}:
        ties = np.unique(example.inputs[key.name], return_inverse=True)[1].ravel()
        spans[key] = Expected(spans[key].value, spans[key].bound, ties)
    return Record(example, old["conventions"], steps, spans)


def upgraded(records: list[Any], index: dict[str, Any], accepted: list[str]) -> list[Record]:
    if (version := index.get("version", 1)) == 1:
        records = [_of_version_1(old, accepted) for old in records]
    if version < 3 and index["asked"]["check"] == "check_training":
        records = [replace(record, blocks=RUN_BLOCKS) for record in records]
    return records
