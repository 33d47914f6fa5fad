"""The global state that a check needs, put back as found afterwards."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from scratchnet.plumbing.threads import one_thread


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        # NumPy's pool and torch's take turns, and spinning against each other is 20 times slower.
        with one_thread(), warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")  # extreme inputs overflow on purpose
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
