"""Every form in which people have MNIST, whole and broken."""

import functools
import gzip
import hashlib
import http.server
import pickle
import shutil
import socket
import struct
import threading

import numpy as np
import pytest

from scratchnet import InputError, load_mnist
from scratchnet.data.mnist import SAMPLE

RNG = np.random.default_rng(0)
X = {
    "train": RNG.integers(0, 256, (12, 28, 28), "u1"),
    "test": RNG.integers(0, 256, (5, 28, 28), "u1"),
}
Y = {"train": np.arange(12, dtype="u1") % 10, "test": np.array([3, 0, 9, 1, 1], "u1")}
HEADER = ["label", *(f"pixel{i}" for i in range(784))]


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, name="{}-{}-idx{}-ubyte", pack=bytes):
    for part, prefix in (("train", "train"), ("test", "t10k")):
        for kind, array in (("images", X[part]), ("labels", Y[part])):
            path = folder / name.format(prefix, kind, array.ndim)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pack(idx(array)))


def write_keras(folder, names=("x_{}", "y_{}"), x=np.asarray, y=np.asarray, **changes):
    arrays = {names[0].format(part): x(X[part]) for part in X}
    arrays |= {names[1].format(part): y(Y[part]) for part in Y}
    np.savez_compressed(folder / "mnist.npz", **arrays | changes)


def write_csv(
    folder, separator=",", end="\n", top=(), row=list, encoding="utf-8", names=("mnist_{}.csv",) * 2
):
    for part, name in zip(X, names):
        rows = [row([str(y), *map(str, x.ravel())]) for x, y in zip(X[part], Y[part])]
        text = "".join(separator.join(cells) + end for cells in [*top, *rows])
        (folder / name.format(part)).write_bytes(text.encode(encoding))


def label_last(cells):
    return [*cells[1:], cells[0]]


def pixels(spelt):
    return lambda cells: [cells[0], *(spelt(int(cell)) for cell in cells[1:])]


def write_colab(folder):
    write_csv(folder, names=("mnist_train_small.csv", "mnist_test.csv"))
    for part in X:
        (folder / f"towns_{part}.csv").write_text("longitude,latitude\n-114.3,34.2\n")


P = functools.partial
NUMBERED = list(map(str, range(785)))
FORMS = {
    "idx": write_idx,
    "idx with dots": P(write_idx, name="{}-{}.idx{}-ubyte"),
    "gzipped": P(write_idx, name="{}-{}-idx{}-ubyte.gz", pack=gzip.compress),
    "gzipped under a plain name": P(write_idx, pack=gzip.compress),
    "plain under a gzip name": P(write_idx, name="{}-{}-idx{}-ubyte.gz"),
    "torchvision": P(write_idx, name="MNIST/raw/{}-{}-idx{}-ubyte"),
    "torchvision's Fashion": P(write_idx, name="FashionMNIST/raw/{}-{}-idx{}-ubyte"),
    "kaggle": P(write_idx, name="{0}-{1}-idx{2}-ubyte/{0}-{1}-idx{2}-ubyte"),
    "keras": write_keras,
    "csv": write_csv,
    "header": P(write_csv, top=[HEADER]),
    "numbered header": P(write_csv, top=[NUMBERED]),
    "title and empty rows": P(
        write_csv, top=[["Digits, 2020"], [], [""] * 785, HEADER], end="\n\n"
    ),
    "windows": P(write_csv, end="\r\n", encoding="utf-8-sig"),
    "semicolons": P(write_csv, separator=";", row=lambda cells: [f"{c},0" for c in cells]),
    "tabs": P(write_csv, separator="\t", top=[HEADER]),
    "blanks": P(write_csv, separator=" "),
    "quotes": P(write_csv, row=lambda cells: [f'"{c}"' for c in cells]),
    "savetxt": P(write_csv, row=lambda cells: [f"{int(c):.18e}" for c in cells]),
    "trailing separator": P(write_csv, end=",\n"),
    "pandas index": P(write_csv, top=[["", *HEADER]], row=lambda cells: ["7", *cells]),
    "columns reversed": P(write_csv, top=[HEADER[::-1]], row=lambda cells: cells[::-1]),
    "a column of notes": P(write_csv, top=[[*HEADER, "note"]], row=lambda cells: [*cells, "fine"]),
    "label last": P(write_csv, top=[[*HEADER[1:], "class"]], row=label_last),
    "label last, numbered": P(write_csv, top=[NUMBERED], row=label_last),
    "label last, as R saves it": P(
        write_csv,
        top=[['""', *(f'"V{n + 1}"' for n in range(785))]],
        row=lambda cells: ['"1"', *label_last(cells)],
    ),
    "label last, no header": P(write_csv, row=label_last),
    "fractions": P(write_csv, row=pixels(lambda p: repr(p / 255))),
    "three decimals": P(write_csv, row=pixels(lambda p: f"{p / 255:.3f}".lstrip("0"))),
    "fractions of 256": P(write_csv, row=pixels(lambda p: repr(p / 256))),
    "the part first": P(write_csv, names=("{}_mnist.csv",) * 2),
    "counts in the names": P(write_csv, names=("mnist_train_100.csv", "mnist-t10k_10.csv")),
    "two frames joined": P(write_csv, top=[["0", *NUMBERED[:-1]]]),
    "R's row names": P(write_csv, top=[HEADER], row=lambda cells: ['"1"', *cells]),
    "colab": write_colab,
    "capitals": P(write_keras, names=("X_{}", "Y_{}")),
    "images and labels": P(write_keras, names=("{}_images", "{}_labels")),
    "channels first": P(write_keras, x=lambda x: x[:, None]),
    "one-hot": P(write_keras, y=lambda y: np.eye(10, dtype="f4")[y]),
    "scaled": P(write_keras, x=lambda x: (x / 255).astype("f2")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_arrays(tmp_path, form):
    FORMS[form](tmp_path)
    for path in (tmp_path, min(path for path in tmp_path.rglob("*") if path.is_file())):
        if form == "kaggle" and path != tmp_path:
            continue
        data = load_mnist(path)
        for examples, part in ((data.train, "train"), (data.test, "test")):
            np.testing.assert_array_equal(examples.x, X[part].reshape(-1, 784), strict=True)
            np.testing.assert_array_equal(examples.y, Y[part])
        assert data.name.startswith("images from")  # a look-alike is not called MNIST


@pytest.mark.parametrize("unlabelled", [False, True])
def test_a_training_file_alone_gets_a_stated_split(tmp_path, unlabelled):
    write_csv(tmp_path, top=[HEADER[1:]], row=lambda c: c[1:], names=["test.csv"] * unlabelled)
    write_csv(tmp_path, top=[HEADER], names=["train.csv"])
    (tmp_path / "sample_submission.csv").write_text("ImageId,Label\n1,0\n")
    data = load_mnist(tmp_path)
    assert (data.train.y.tolist(), data.test.y.tolist()) == (np.delete(Y["train"], 6).tolist(), [6])
    assert (
        "every 7th held out" in data.name and ("test.csv has no labels" in data.name) == unlabelled
    )


def test_another_data_sets_test_file_is_no_partner(tmp_path):
    write_csv(tmp_path, names=("mnist_train.csv", "fashion_mnist_test.csv"))
    assert "no test file has a like name" in load_mnist(tmp_path / "mnist_train.csv").name


def test_real_digits_sorted_by_a_label_that_comes_last(tmp_path, monkeypatch):
    monkeypatch.setattr("scratchnet.data.table.CHUNK", 5)  # the first holds only zeros
    digits = load_mnist().test
    rows = np.argsort(digits.y, kind="stable")[::10]
    for part in X:
        table = np.column_stack([digits.x[rows], digits.y[rows]])
        np.savetxt(tmp_path / f"{part}.csv", table, "%d", ",", header=",".join(NUMBERED))
    found = load_mnist(tmp_path).train
    assert (found.x == digits.x[rows]).all() and (found.y == digits.y[rows]).all()


def test_mnist_is_recognised_by_its_content(mnist):
    assert mnist.name == "MNIST (60,000 + 10,000 images)"
    np.testing.assert_array_equal(load_mnist().train.x, mnist.train.x[:5000])


IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (IMAGES, b"", "empty"),
        (IMAGES, idx(X["train"])[:-1], "cut off"),
        (IMAGES, idx(X["train"])[:9], "cut off"),
        (IMAGES, gzip.compress(idx(X["train"]))[:-5], "cut off"),
        (IMAGES, idx(X["train"]) + b"\0", "more than"),
        (IMAGES, b"<!DOCTYPE html><title>404</title>", "web page"),
        (IMAGES, pickle.dumps(X), "pickle"),
        (IMAGES, b"\0\0\x08\x03" + struct.pack(">3I", 4_000_000_000, 28, 28), "4,000,000,000"),
        (IMAGES, idx(np.zeros((12, 32, 32), "u1")), "not 28 x 28"),
        (IMAGES, idx(Y["train"]), "expected 28 x 28"),
        (LABELS, idx(Y["train"][:-1]), "for the 12 images"),
        (LABELS, idx(Y["train"] + 1), "from 0 to 9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_idx(cli, tmp_path, name, content, cause):
    write_idx(tmp_path)
    (tmp_path / name).write_bytes(content)
    result = cli("train", "mnist", "--data", tmp_path)
    assert (result.status, result.out) == (2, "")
    assert name in result.err and cause in result.err


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (P(write_csv, row=lambda cells: cells[1:], top=[HEADER[1:]]), "no labels"),
        (P(write_csv, row=lambda c: [c[0].replace("3", "10"), *c[1:]]), "line 4 has the label 10"),
        (P(write_csv, row=lambda cells: [*cells[:-1], "0.5"]), "the pixel 0.5"),
        (P(write_csv, row=lambda cells: ["#N/A", *cells[1:]]), "line 1 has '#N/A'"),
        (
            P(write_csv, row=lambda cells: cells[: 400 if cells[0] == "9" else None]),
            "line 10 has 400",
        ),
        (P(write_csv, row=lambda cells: cells[:301]), "first row has 301 values"),
        (P(write_csv, top=[HEADER], row=lambda cells: ["0", *cells[1:]]), "every label is 0"),
        (P(write_csv, encoding="utf-16"), "UTF-8"),
        (P(write_keras, x_test=np.array([{}])), "not a plain array"),
        (P(write_keras, x_test=X["test"] / 127.5 - 1), "image 1 has the pixel"),
        (P(write_keras, x=lambda x: x > 127), "no pixel is above 1, so their scale is unclear"),
        (P(write_keras, y=lambda y: np.full((len(y), 10), 0.1)), "not one-hot"),
        (P(write_keras, names=("a_{}", "y_{}")), "no x_train: it has a_train"),
        (P(write_csv, row=pixels(lambda p: str(p // 128))), "no pixel is above 1"),
        (P(write_csv, row=pixels(lambda p: str(p // 16))), "no pixel is above 15"),
        (P(write_csv, row=pixels(lambda p: f"{p / 255:.1f}")), "three decimals or more"),
        (P(write_csv, row=lambda cells: [*cells[:-1], cells[0]]), "both of its first and last"),
        (P(write_csv, row=lambda cells: ["0", *cells[:-2], "0"]), "neither of its first and last"),
        (P(write_csv, names=("digits_test.csv",)), "no training file"),
        (lambda folder: (folder / "mnist.npz").write_bytes(b"PK\3\4"), "cut off"),
        (lambda folder: (folder / "mnist.pkl.gz").write_bytes(b"\x80"), "pickle"),
        (
            lambda folder: (folder / IMAGES).write_bytes(idx(X["train"])),
            "train-labels file is missing",
        ),
        (lambda folder: None, "no IDX files"),
    ],
)
def test_other_broken_data(tmp_path, write, cause):
    write(tmp_path)
    with pytest.raises(InputError, match=cause) as caught:
        load_mnist(tmp_path)
    assert str(tmp_path) in str(caught.value)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves the sample on loopback, with torchvision told to expect its sums."""
    from torchvision.datasets import MNIST

    served = shutil.copytree(SAMPLE, tmp_path / "served")
    sums = [(n, hashlib.md5((served / n).read_bytes()).hexdigest()) for n, _ in MNIST.resources]
    monkeypatch.setattr(MNIST, "resources", sums)
    monkeypatch.setattr(MNIST, "mirrors", [])
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), P(Quiet, directory=served)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", served
        server.shutdown()


def test_download_mends_what_is_broken_and_keeps_what_is_whole(cli, tmp_path, mirror):
    url, served = mirror
    raw = tmp_path / "data" / "MNIST" / "raw"
    assert cli("download", tmp_path / "data", "--mirror", url).status == 0
    (raw / f"{IMAGES}.gz").write_bytes(b"\x1f\x8b")
    (raw / LABELS).write_bytes(b"")
    (served / f"{LABELS}.gz").unlink()
    assert cli("download", tmp_path / "data", "--mirror", url).status == 0
    assert load_mnist(tmp_path / "data").name.startswith("MNIST sample")


def test_download_refuses_an_error_page(cli, tmp_path, mirror):
    url, served = mirror
    (served / f"{IMAGES}.gz").write_text("<html>")
    result = cli("download", tmp_path / "data", "--mirror", url)
    assert result.status == 2 and IMAGES in result.err
    assert not list((tmp_path / "data").rglob("*.gz"))


def test_download_gives_up_on_a_mirror_that_stalls(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("scratchnet.data.download.PATIENCE", 0.1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        result = cli("download", tmp_path, "--mirror", url)
    assert result.status == 2 and "timed out" in result.err
