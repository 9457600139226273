"""Spreads chunks over threads. The native codec, hashing and file reads all release the GIL."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from unweight.cores import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

# More threads than this outrun any disk, and each holds a few chunks in memory.
MAX_DEFAULT_THREADS = 16


def thread_count(threads: int | None) -> int:
    if threads is None:
        return min(usable_cores(), MAX_DEFAULT_THREADS)
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    return threads


def ordered_map(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int | None,
    max_ahead: int = 0,
    pool: Executor | None = None,
) -> Iterator[Result]:
    """Like `map`, but on threads, and by default only a few items ahead of the consumer.

    The threads are its own, unless `pool` is a `shared_pool` of that many.
    """
    count = thread_count(threads)
    max_ahead = max_ahead or 2 * count
    if pool:
        return _submit(work, items, pool, max_ahead)
    return map(work, items) if count == 1 else _on_own_pool(work, items, count, max_ahead)


def map_aside(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int | None
) -> Iterator[Result]:
    """For work that takes its items one by one, as hashing does: it gets one thread to itself."""
    return map(work, items) if thread_count(threads) == 1 else _on_own_pool(work, items, 1, 4)


@contextmanager
def shared_pool(threads: int | None) -> Iterator[tuple[Executor, threading.Event]]:
    """Threads for long tasks and short ones together, and an event that tells the long to stop."""
    pool, stop = ThreadPoolExecutor(thread_count(threads)), threading.Event()
    try:
        yield pool, stop
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _on_own_pool(
    work: Callable[[Item], Result], items: Iterable[Item], count: int, max_ahead: int
) -> Iterator[Result]:
    rest = iter(items)
    first_two = list(itertools.islice(rest, 2))
    items = itertools.chain(first_two, rest)
    if len(first_two) < 2:  # Most tensors that are not matrices are one chunk.
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(count)
    try:
        yield from _submit(work, items, pool, max_ahead)
    finally:
        # An abandoned generator gets here inside the garbage collector, on any thread and under
        # any lock, where joining the workers can deadlock.
        pool.shutdown(wait=False, cancel_futures=True)


def _submit(
    work: Callable[[Item], Result], items: Iterable[Item], pool: Executor, max_ahead: int
) -> Iterator[Result]:
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > max_ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
