"""The lesson commands: their output, their files and their refusals."""

import errno
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from matplotlib.image import imread

import scratchnet
from scratchnet.plumbing.storage import encode
from scratchnet_reference import TWINS
from tests.conftest import ROOT, command


def test_json_is_one_object_with_the_promised_keys(cli):
    result = cli("train", "mnist", "--epochs", 1, "--hidden", "12,8", "--json")
    facts = result.json
    assert (facts["parameters"], facts["train_size"], facts["test_size"]) == (9614, 5000, 1000)
    assert facts["loss"] > 0 and facts["train_seconds"] > 0
    assert 0.1 < facts["test_accuracy"] < 1 and 0.1 < facts["train_accuracy"] < 1
    assert "sample" in facts["data"] and "train mnist" in result.err


def test_a_diverged_run_is_still_json(cli):
    assert cli("train", "valley", "--lr", "1e200", "--json").json["loss"] is None


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train xorr", "Did you mean 'xor'?"),
        ("train xor --lr nan", "not nan"),
        ("train xor --hidden 0", "hidden width"),
        ("train xor --hidden 2,x", "whole numbers"),
        ("train xor --hidden 99999,99999", "the limit is"),
        ("train xor --epochs 999999999999", "the limit is"),
        ("train xor --seed -1", "seed"),
        ("train xor --rule perceptron", "no hidden layer"),
        ("train xor --loss cross-entropy", "class labels"),
        ("train xor --optimizer adam --momentum 0.9", "belong to sgd"),
        ("train xor --noise 0.1", "'noise'"),
        ("train and --table 012", "four digits"),
        ("train neuron --weights 1,2", "3-1"),
        ("train ball --noise -1", "noise"),
        ("train mnist --data nowhere", "nowhere: no such file"),
        ("train mnist --load nothing", "nothing: no such checkpoint"),
        ("train mnist --save .", "is a folder"),
        ("trace xor --example 4", "from 0 to 3"),
        ("gradcheck and --rule perceptron", "not a gradient"),
        ("sweep and --rates 1,nan", "not nan"),
        ("sweep xor --seeds 0", "from 1 to"),
        ("verify xorr", "unknown milestone"),
        ("verify --profile slow", "unknown profile"),
        ("compare xor --device tpu", "tpu"),
        ("train [bold]\x1b[31m", "[bold]\\x1b[31m"),
    ],
)
def test_bad_usage_exits_2_with_the_cause(cli, words, cause):
    result = cli(*words.split())
    assert result.status == 2 and cause in result.err


@pytest.mark.parametrize("words", [["--help"], ["train", "and"]])
def test_light_commands_load_neither_torch_nor_matplotlib(words):
    blocked = "import sys; sys.modules.update(torch=None, matplotlib=None, hypothesis=None)"
    assert command(*words, before=blocked).status == 0


def test_full_mnist_trains_in_under_500_mb(mnist_folder):
    peak = (
        "import atexit, sys; atexit.register(lambda: print(next(line for line in "
        "open('/proc/self/status') if 'VmHWM' in line).split()[1], file=sys.stderr))"
    )
    if not os.path.exists("/proc/self/status"):
        pytest.skip("needs Linux to read the peak memory")
    words = ("--data", mnist_folder, "--epochs", 1, "--dtype", "float64")
    assert int(command("train", "mnist", *words, before=peak).err.split()[-1]) < 500_000


@pytest.mark.parametrize(
    ("words", "kinds"),
    [
        ("train valley", {"loss", "path"}),
        ("train valley --lr 1e30", {"loss", "path"}),
        ("train xor-neuron", {"loss", "accuracy", "boundary"}),
        ("train ball --epochs 5", {"loss", "accuracy", "confusion", "predictions", "weights"}),
        ("sweep and --rates 0.01,30", {"sweep"}),
    ],
)
def test_plots(cli, tmp_path, words, kinds):
    assert cli(*words.split(), "--plots", tmp_path).status == 0
    assert {path.stem.rpartition("-")[2] for path in tmp_path.iterdir()} == kinds
    assert all(imread(path).std() > 0.02 for path in tmp_path.iterdir())


def test_checkpoints_cross_to_torch_and_back(cli, tmp_path):
    ours, theirs = tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"
    trained = cli("train", "mnist", "--epochs", 1, "--save", ours, "--json").json
    model = TWINS["mnist"]().model
    model.load_state_dict(safetensors.torch.load_file(ours))
    safetensors.torch.save_file(model.state_dict(), theirs)
    run = scratchnet.prepare("mnist", load=theirs)
    logits = model(torch.from_numpy(run.data.test.inputs(slice(None), "float32")))
    np.testing.assert_array_equal(logits.argmax(1), run.classes(run.outputs(run.data.test)))
    again = cli("train", "mnist", "--epochs", 0, "--load", theirs, "--json").json
    assert again["test_accuracy"] == trained["test_accuracy"]


def test_a_version_1_checkpoint_opens(cli):
    path = ROOT / "tests" / "stored" / "xor-v1.safetensors"
    assert cli("train", "xor", "--load", path, "--epochs", 0, "--json").json["loss"] < 5e-5


def test_unusable_checkpoints_are_refused(cli, tmp_path):
    path = tmp_path / "xor.safetensors"
    cli("train", "xor", "--epochs", 1, "--save", path)
    whole = path.read_bytes()
    for content, words, cause in (
        (whole, ["--hidden", 3], "the network needs"),
        (whole, ["--activation", "tanh"], "trained with sigmoid"),
        (whole[:-3], [], "cut off"),
        (encode({}, "checkpoint", 99), [], "version 99"),
        (b"\x80\x02}q\x00.", [], "pickles are never opened"),
    ):
        path.write_bytes(content)
        result = cli("train", "xor", "--load", path, *words)
        assert result.status == 2 and cause in result.err and path.name in result.err


@pytest.mark.parametrize("mishap", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_checkpoint(cli, tmp_path, monkeypatch, mishap):
    (path := tmp_path / "old").write_bytes(b"old")

    def fail(_):
        raise mishap

    monkeypatch.setattr(os, "fsync", fail)
    assert cli("train", "and", "--save", path).status in (2, 130)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("old", b"old")]


def test_diverged_weights_do_not_replace_a_checkpoint(cli, tmp_path):
    (path := tmp_path / "old").write_bytes(b"old")
    assert cli("train", "valley", "--lr", "1e200", "--save", path).status == 2
    assert path.read_bytes() == b"old"
