"""Our data and our batches, against the tensors that the twins' data sets and a DataLoader give."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest

from scratchnet import prepare
from scratchnet.data.examples import Data
from scratchnet.data.mnist import SAMPLE, idx_files
from scratchnet.milestones import MILESTONES
from scratchnet.runs.options import takes_images

from .wiring import data_of, needs_torch, stage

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

    from scratchnet_reference.data import digit_rows

    assert images.test is not None
    x, y = next(iter(DataLoader(digit_rows(root, train=False), len(images.test))))
    np.testing.assert_array_equal(images.test.inputs(slice(None), "float32"), x, strict=True)
    np.testing.assert_array_equal(images.test.y, y, strict=True)

    size = BATCH + (len(images.train) % BATCH == 0)
    batches = images.batches(size, 1, np.random.default_rng(0), "float32", labels=True)
    order = np.random.default_rng(0).permutation(len(images.train)).tolist()
    theirs = DataLoader(digit_rows(root), size, sampler=order)
    for ours, batch in zip(batches, theirs, strict=True):
        for mine, torchs in zip(ours, batch):
            np.testing.assert_array_equal(mine, torchs, strict=True)


@stage(name="data")
@needs_torch
def test_each_twin_has_its_milestones_data(images: Data, root: Path) -> None:
    from torch.utils.data import DataLoader

    from scratchnet_reference import TWINS

    for name in MILESTONES:
        ours = prepare(name, dtype="float32", **data_of(name, images)).batch(slice(400))
        source = TWINS[name]().data
        assert source is not None
        theirs = DataLoader(source(root) if takes_images(name) else source(), 400)
        for mine, torchs in zip(ours, next(iter(theirs))):
            np.testing.assert_array_equal(mine, torchs, err_msg=name, strict=True)
