import pytest

from scratchnet.data.examples import Data
from scratchnet.data.mnist import load_mnist
from scratchnet.errors import InputError
from scratchnet_conformance.settings import DTYPES


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "dtype" in metafunc.fixturenames:
        only = metafunc.config.getoption("scratchnet_dtype")
        metafunc.parametrize("dtype", [only] if only else DTYPES)


IMAGES = pytest.StashKey[Data]()


def pytest_collection_modifyitems(config: pytest.Config) -> None:
    # Read now, so that a bad path stops the run before its first test.
    try:
        config.stash[IMAGES] = load_mnist(config.getoption("scratchnet_data"))
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.fixture
def images(pytestconfig: pytest.Config) -> Data:
    return pytestconfig.stash[IMAGES]
