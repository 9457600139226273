"""Holds NumPy's BLAS to one thread while our own threads call it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_lock = threading.Lock()
_limit = ExitStack()
_holders = 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the process's, and ends with its last holder.

    The products are too small to share, and on busy cores BLAS's threads would spin for each other.
    """
    from threadpoolctl import threadpool_limits  # Only a new delta needs it.

    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(threadpool_limits(1, "blas"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()
