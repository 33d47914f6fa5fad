"""Commands stop before the work where they would lose a file, ignore an option or pass a limit."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import scratchnet
from scratchnet.plots import plot_run
from scratchnet_reference import TWINS
from tests.conftest import ROOT


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train and --save train.csv", "not a checkpoint"),
        ("train and --save new/../train.csv", "not a checkpoint"),
        ("train and --save new --plots new/more", "a folder that holds the loss plot"),
        ("train xor --load own --save ./own", "both the checkpoint to load and the one to save"),
        ("train and --plots new --save new/and-loss.png", "both the one to save and the loss plot"),
        ("train and --plots .", "and-boundary.png: this is not a plot"),
        ("sweep and --plots .", "and-sweep.png: this is not a plot"),
        ("train and --activation relu", "no effect"),
        ("train xor --hidden none --activation relu", "no effect"),
        ("train xor --epochs 0 --lr 2", "--lr has no effect"),
        ("train neuron --load own --bias 1", "no effect"),
        ("trace xor --epochs 5", "--epochs has no effect"),
        ("trace mnist --batch-size 5", "--batch-size has no effect"),
        ("trace xor --momentum 0.5", "--momentum has no effect"),
        ("gradcheck xor --lr 2", "--lr has no effect"),
        ("gradcheck xor --dtype float32", "--dtype has no effect"),
        ("train neuron --seed 1", "--seed has no effect"),
        ("compare valley --batch-size 2", "--batch-size has no effect"),
        ("train mnist --kernel 3", "is for mnist-conv"),
        ("train mnist-conv --hidden none", "how many filters"),
        ("train mnist-conv --hidden 4,4,4", "nothing is left of the image after 3"),
        ("train mnist-conv --activation softmax", "does not go between filters"),
        ("train mnist-conv --hidden 200,4 --batch-size 5000", "the limit is 1,"),
        ("verify xor --data .", "--data has no effect"),
        ("sweep xor --seeds 20000 --hidden 3000", "the limit is 100,000,000"),
    ],
)
def test_status_2_and_no_file_touched(cli, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("scratchnet.lesson.Lesson.train", pytest.fail)
    scratchnet.save_checkpoint("own", scratchnet.prepare("xor").network)
    for name in ("train.csv", "and-boundary.png", "and-sweep.png"):
        (tmp_path / name).write_text("mine")
    before, result = {path: path.read_bytes() for path in tmp_path.iterdir()}, cli(*words.split())
    assert (result.status, result.out) == (2, "") and cause in result.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_output_replaces_its_own_kind_or_an_empty_file(tmp_path):
    run, path = scratchnet.train("and", epochs=2), tmp_path / "and.safetensors"
    shutil.copy(ROOT / "tests" / "stored" / "xor-v1.safetensors", path)
    scratchnet.save_checkpoint(path, run.network)
    path.write_bytes(b"")
    for _ in range(2):
        scratchnet.save_checkpoint(path, run.network)
        assert plot_run(run, tmp_path)
    safetensors.torch.save_file({"theirs": torch.ones(1)}, path)
    with pytest.raises(scratchnet.InputError, match="not a checkpoint of scratchnet's"):
        scratchnet.save_checkpoint(path, run.network)


def test_a_loop_of_links(cli, tmp_path):
    (loop := tmp_path / "loop").symlink_to(loop)
    assert [cli("train", "and", f"--{k}", loop).status for k in ("load", "save", "plots")] == [
        2
    ] * 3


def test_widths_give_the_activation_its_effect():
    assert scratchnet.sweep("and", widths=[2], activation="tanh", epochs=2)[0].hidden == (2,)


def test_checkpoints_in_narrow_types(tmp_path):
    state, path = TWINS["xor"]().model.bfloat16().state_dict(), tmp_path / "narrow"
    safetensors.torch.save_file(state, path)
    loaded = scratchnet.prepare("xor", load=path).network.parameters
    np.testing.assert_equal(loaded, {name: p.double().numpy() for name, p in state.items()})
    safetensors.torch.save_file({k: p.to(torch.float8_e5m2) for k, p in state.items()}, path)
    with pytest.raises(scratchnet.InputError, match="type F8_E5M2; save it in float32"):
        scratchnet.prepare("xor", load=path)
