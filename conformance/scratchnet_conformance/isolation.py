"""The global state that a check needs, put back as found afterwards."""

import functools
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from threadpoolctl import ThreadpoolController


@functools.lru_cache(maxsize=1)
def _pools(modules_loaded: int) -> ThreadpoolController:
    """Finding the pools is slow, and only an import can bring a new one."""
    return ThreadpoolController()


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    # NumPy's pool and torch's take turns here, and spinning against each other is 20 times slower.
    one_thread = _pools(len(sys.modules)).limit(limits=1, user_api="blas")
    try:
        with one_thread, warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")  # extreme inputs overflow on purpose
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
