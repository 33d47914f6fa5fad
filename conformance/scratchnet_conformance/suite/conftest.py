from pathlib import Path

import pytest

from scratchnet import InputError, load_mnist
from scratchnet.data.examples import Data

IMAGES = pytest.StashKey[Data]()
DTYPES = ["float64", "float32"]


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """A replay has neither torch nor Hypothesis, which the other modules import."""
    stored = config.getoption("scratchnet_replay") or config.getoption("scratchnet_record")
    return (stored and collection_path.name != "test_whole_checks.py") or None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "dtype" in metafunc.fixturenames:
        only = metafunc.config.getoption("scratchnet_dtype")
        metafunc.parametrize("dtype", [only] if only else DTYPES)


def pytest_collection_modifyitems(config: pytest.Config) -> None:
    if config.getoption("scratchnet_dtype") not in (None, *DTYPES):
        raise pytest.UsageError(f"the shipped suite runs in {' and '.join(DTYPES)} only")
    # Read now, so that a bad path stops the run before its first test.
    try:
        config.stash[IMAGES] = load_mnist(config.getoption("scratchnet_data"))
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.fixture(scope="session")
def images(pytestconfig: pytest.Config) -> Data:
    return pytestconfig.stash[IMAGES]
