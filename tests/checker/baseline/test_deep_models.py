"""A deep model's recorded bounds are the probes', and allow for the weights' drift."""

import pytest

from examples import gpt
from scratchnet_conformance.baseline.recording import record_of
from scratchnet_conformance.baseline.replay import replay
from scratchnet_conformance.core.isolation import isolated
from scratchnet_conformance.run.calls import make_call
from scratchnet_conformance.run.live import live
from tests.deep_models import faulty_gpt


def test_replay_passes_and_catches_a_slight_fault():
    given = gpt.recipe(3, 16, steps=3) | {"clip": None}
    call = make_call("check_training", ["train"], train=gpt.train, **given)
    with isolated(0), pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpt, "LIMIT", float("inf"))
        with live(call) as check:
            records = [record_of(check, example) for example in check.recordable()]
        assert (report := replay(call, records, call.blank_report())).passed, report
        with faulty_gpt("h.1.mlp", "backward", 1e-9):
            assert replay(call, records, call.blank_report()).verdict == "fault"
