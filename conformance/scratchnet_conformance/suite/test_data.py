"""Our reader and our batches, against the tensors that torchvision and a DataLoader give."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest

from scratchnet.data.examples import Data
from scratchnet.data.mnist import SAMPLE, idx_files
from scratchnet.recipe import Recipe

from .wiring import needs_torch, stage

PARTS = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
BATCH = 96  # leaves a short last batch in the sample and in the test sets


@pytest.fixture
def root(images: Data, pytestconfig: pytest.Config, tmp_path: Path) -> Path:
    """The data's own IDX bytes where torchvision looks. Other forms are first written as IDX."""
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    originals = idx_files(Path(pytestconfig.getoption("scratchnet_data") or SAMPLE))
    assert images.test is not None
    arrays = [
        a for part in (images.train, images.test) for a in (part.x.reshape(-1, 28, 28), part.y)
    ]
    for index, (name, array) in enumerate(zip(PARTS, arrays)):
        header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
        content = (
            originals[index].read_bytes() if originals else header + array.astype("u1").tobytes()
        )
        plain = content if content.startswith(b"\0") else gzip.decompress(content)
        (raw / f"{name}-ubyte").write_bytes(plain)
    return tmp_path


@stage(name="data")
@needs_torch
def test_reader_and_batches(images: Data, root: Path) -> None:
    from torch.utils.data import DataLoader

    from scratchnet_reference.networks import mnist_dataset

    assert images.test is not None
    x, y = next(iter(DataLoader(mnist_dataset(root, train=False), len(images.test))))
    np.testing.assert_array_equal(images.test.inputs(slice(None), "float32"), x, strict=True)
    np.testing.assert_array_equal(images.test.y, y, strict=True)

    size = BATCH + (len(images.train) % BATCH == 0)
    recipe = Recipe(loss="cross-entropy", dtype="float32", epochs=1, batch_size=size)
    order = np.random.default_rng(0).permutation(len(images.train)).tolist()
    theirs = DataLoader(mnist_dataset(root, train=True), size, sampler=order)
    for ours, batch in zip(images.batches(recipe, np.random.default_rng(0)), theirs, strict=True):
        for mine, torchs in zip(ours, batch):
            np.testing.assert_array_equal(mine, torchs, strict=True)
