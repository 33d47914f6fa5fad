"""Keeping NumPy's BLAS to one thread for a while."""

import functools
import sys
from contextlib import AbstractContextManager
from typing import Any

from threadpoolctl import ThreadpoolController


@functools.lru_cache(maxsize=1)
def _pools(modules_loaded: int) -> ThreadpoolController:
    """Finding the pools is slow, and only an import can bring a new one."""
    return ThreadpoolController()


def one_thread() -> AbstractContextManager[Any]:
    limit: AbstractContextManager[Any] = _pools(len(sys.modules)).limit(limits=1, user_api="blas")
    return limit
