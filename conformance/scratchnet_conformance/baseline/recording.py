"""Chooses the examples that a baseline stores, and asks torch about them."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..core.candidate import Step
from ..core.example import Example
from ..core.expected import Expectations, Expected, Key, agrees
from ..core.report import Undecidable
from ..engine.attempt import Reference
from ..engine.sharpness import loose_among, tightened
from ..explain.live import LiveCheck
from .noise import seeded, unfolded
from .records import RUN_BLOCKS, Record, digested, weight_of

FURTHER_BLOCKS = 24
# In bytes, for the examples beyond a check's basic ones: for each, and for them all.
MOST_EACH, MOST_IN_ALL = 50_000, 400_000


def _same(one: Expected, other: Expected) -> bool:
    both = agrees(one.value + one.bound / 2, other) and agrees(other.value + other.bound / 2, one)
    return both and not np.isnan(one.value).any()


def _answers(reference: Reference, example: Example) -> list[Expectations]:
    return [reference.expected(Step(None)) or {} for _ in example.batches]


def _stored(expected: Expectations, blocks: int) -> Expectations:
    """A bound needs few digits, so it is rounded up to float32 wherever it fits that."""

    def narrowed(e: Expected) -> Expected:
        bound = e.bound.astype(np.float32)
        bound = np.where(bound < e.bound, np.nextafter(bound, np.inf), bound)
        return (
            replace(e, bound=bound.astype(float))
            if (np.isinf(bound) <= np.isinf(e.bound)).all()
            else e
        )

    return {key: narrowed(digested(e, blocks)) for key, e in expected.items()}


def record_of(check: LiveCheck, example: Example, blocks: int = 0) -> Record:
    """Torch answers without the candidate, so recording cannot bless a fault."""
    blocks = blocks or RUN_BLOCKS * (check.call.name == "check_training")
    reference = check.reference(unfolded(example))
    answered, spans = _answers(reference, example), reference.at_kinks(Step(None))
    if spans and reference.probes and loose_among(spans, check.precision.sharp):
        probed = reference.probes(Step(None), answered[0]).expected
        answered[0] = {key: tightened(e, probed[key]) for key, e in answered[0].items()}
        spans = {key: tightened(e, probed[key]) for key, e in spans.items()}
    spans = {key: e for key, e in spans.items() if not _same(e, answered[0][key])}
    shapes = {k: e.value.shape for k, e in answered[0].items() if 0 < 2 * blocks < e.value.size}
    steps, names = [_stored(step, blocks) for step in answered], [v.name for v in check.variants]
    return Record(example, names, steps, _stored(spans, blocks), blocks, shapes)


def _further(check: LiveCheck, example: Example) -> Record | None:
    if free := check.unconstrained(example):
        example = seeded(example, free, check.call.dtype)
    if weight_of(example) > MOST_EACH:
        return None
    # A live check would run one of torch's own kernels again in float32, and a replay cannot.
    if check.precision.half and check.attempt(unfolded(example)).torch_side_off:
        return None
    with suppress(Undecidable):
        return record_of(check, example, FURTHER_BLOCKS * (example.drop_rate is None))
    return None


def records_of(check: LiveCheck) -> list[Record]:
    records, room = [record_of(check, example) for example in check.recordable()], MOST_IN_ALL
    if check.literal or min(weight_of(record.example) for record in records) > MOST_EACH:
        return records
    for example in check.further():
        if (record := _further(check, example)) and (weight := weight_of(record)) <= MOST_EACH:
            if (room := room - weight) < 0:
                break
            records.append(record)
    return records


def first_moved(check: LiveCheck, records: list[Record]) -> Key | None:
    """A tensor for which torch no longer gives the recorded answer."""
    for record in records:
        example = unfolded(record.example)
        for then, now in zip(record.steps, _answers(check.reference(example), example)):
            for key in (*then, *now):
                known = key in then and key in now
                if not (known and agrees(digested(now[key], record.blocks).value, then[key])):
                    return key
    return None
