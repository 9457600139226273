"""Fetches the ranges of remote files before they are read, in few requests and bounded memory."""

import bisect
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from unweight.codec.layout import Bytes
from unweight.files.progress import Progress, silent

REQUEST_BYTES = 4 << 20
WINDOW_BYTES = 256 << 20  # What is fetched or on its way, and not yet read.
IN_FLIGHT_BYTES = 48 << 20
IN_FLIGHT_REQUESTS = 32

# Reads that were not announced, such as those of a delta's base, are followed once they form a run.
_MAX_RUNS = 32
_MAX_GUESSED_REQUESTS = 8
_KEPT_GUESSES = 2 * _MAX_GUESSED_REQUESTS


class Fetchable(Protocol):
    @property
    def size(self) -> int: ...

    def fetch(self, start: int, end: int) -> "Future[bytes]":
        """Start a request for exactly that range."""


@dataclass(eq=False)
class _Request:
    """An announced range. It is forgotten once as many bytes have been read as it has."""

    file: Fetchable
    start: int
    end: int
    reply: "Future[bytes] | None" = None
    read_bytes: int = 0

    @property
    def size(self) -> int:
        return self.end - self.start


_Piece = tuple["Future[bytes]", int, int]  # A reply, and a range in it.


class ReadAhead:
    """Serves the reads of one folder's files. Any thread may read any range, announced or not."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.RLock()  # A reply that has come already calls back at once.
        self._requests: dict[Fetchable, list[_Request]] = {}  # In the order of their offsets.
        self._waiting: deque[_Request] = deque()
        self._started: dict[_Request, None] = {}
        self._in_flight: set[_Request] = set()
        self._advance = silent("", 0)
        self._runs: OrderedDict[tuple[Fetchable, int], int] = OrderedDict()  # Sizes, by their ends.
        self._guesses: OrderedDict[tuple[Fetchable, int], Future[bytes]] = OrderedDict()

    def _locked(self) -> "threading.RLock":
        if self._process != os.getpid():  # The requests of a forked child's parent never end.
            self._reset()
        return self._lock

    def expect(
        self, ranges: Iterable[tuple[Fetchable, int, int]], progress: Progress = silent
    ) -> None:
        """Announce the ranges that will be read next, in order, in place of any earlier ones."""
        ranges = list(ranges)
        with self._locked():
            earlier, self._requests, self._waiting = list(self._started), {}, deque()
            for request in earlier:
                self._insert(request)
            needed = set()
            for file, offset, size in ranges:
                for found, start, end in list(self._cover(file, offset, offset + size)):
                    if found:
                        needed.add(found)
                    else:
                        self._enqueue(file, start, min(end, file.size))
            for request in set(earlier) - needed:
                self._forget(request)
            self._advance = progress("Fetching", sum(request.size for request in self._waiting))
            self._start_more()

    def read(self, file: Fetchable, offset: int, out: Bytes) -> None:
        pieces: list[_Piece] = []
        with self._locked():
            for request, start, end in list(self._cover(file, offset, offset + out.size)):
                pieces += (
                    self._take(request, start, end) if request else self._guess(file, start, end)
                )
            self._start_more()
        done = 0
        for reply, start, end in pieces:
            out[done : done + end - start] = np.frombuffer(reply.result(), np.uint8)[start:end]
            done += end - start

    def _cover(
        self, file: Fetchable, start: int, end: int
    ) -> Iterator[tuple[_Request | None, int, int]]:
        """Cut a range into the parts that announced requests hold, and the gaps between them."""
        requests = self._requests.get(file, [])
        index = bisect.bisect(requests, start, key=lambda request: request.end)
        while start < end:
            ahead = requests[index] if index < len(requests) else None
            if ahead and ahead.start <= start:
                yield ahead, start, (start := min(end, ahead.end))
                index += 1
            else:
                yield None, start, (start := min(end, ahead.start if ahead else end))

    def _enqueue(self, file: Fetchable, start: int, end: int) -> None:
        while start < end:
            last = self._waiting[-1] if self._waiting else None
            if not (last and last.file is file and last.end == start and last.size < REQUEST_BYTES):
                self._waiting.append(last := _Request(file, start, start))
                self._insert(last)
            start = last.end = min(end, last.start + REQUEST_BYTES)

    def _insert(self, request: _Request) -> None:
        requests = self._requests.setdefault(request.file, [])
        bisect.insort(requests, request, key=lambda other: other.start)

    def _forget(self, request: _Request) -> None:
        requests = self._requests[request.file]
        del requests[bisect.bisect_left(requests, request.start, key=lambda other: other.start)]
        del self._started[request]

    def _held_bytes(self) -> int:
        return sum(request.size for request in self._started)

    def _take(self, request: _Request, start: int, end: int) -> list[_Piece]:
        is_late = request.reply is None
        reply = request.reply or self._start(request)
        request.read_bytes += end - start
        if request.read_bytes >= request.size:
            self._forget(request)
        # A reader that skips what it announced must not fill the memory.
        while is_late and self._held_bytes() > 2 * WINDOW_BYTES and len(self._started) > 1:
            self._forget(next(iter(self._started)))
        return [(reply, start - request.start, end - request.start)]

    def _start(self, request: _Request) -> "Future[bytes]":
        reply = request.reply = request.file.fetch(request.start, request.end)
        self._started[request] = None
        self._in_flight.add(request)
        # Weakly, so that fetching ends with the last reader.
        reply.add_done_callback(partial(_on_reply, weakref.ref(self), weakref.ref(request)))
        return reply

    def _start_more(self) -> None:
        while self._waiting and len(self._in_flight) < IN_FLIGHT_REQUESTS:
            in_flight_bytes = sum(request.size for request in self._in_flight)
            if in_flight_bytes >= IN_FLIGHT_BYTES or self._held_bytes() >= WINDOW_BYTES:
                return
            if (request := self._waiting.popleft()).reply is None:
                self._start(request)

    def _arrived(self, request: _Request, has_failed: bool) -> None:
        with self._lock:
            self._in_flight.discard(request)
            if not has_failed:
                self._advance(request.size)
                self._start_more()

    def _guess(self, file: Fetchable, start: int, end: int) -> list[_Piece]:
        """Fetch a range that was not announced, and ahead of it up to half of the run so far."""
        near = (key for key in self._runs if key[0] is file and abs(key[1] - start) < REQUEST_BYTES)
        run = self._runs.pop(next(near, (file, start)), 0)
        self._runs[file, end] = run + end - start
        _trim(self._runs, _MAX_RUNS)
        ahead = min(run // (2 * REQUEST_BYTES), _MAX_GUESSED_REQUESTS)
        first, pieces = start - start % REQUEST_BYTES, []
        for block in range(first, min(end + ahead * REQUEST_BYTES, file.size), REQUEST_BYTES):
            low, high = max(start, block), min(end, block + REQUEST_BYTES)
            if ahead and (file, block) not in self._guesses:
                self._guesses[file, block] = file.fetch(
                    block, min(block + REQUEST_BYTES, file.size)
                )
            if low < high and (reply := self._guesses.get((file, block))):
                pieces.append((reply, low - block, high - block))
            elif low < high:
                pieces.append((file.fetch(low, high), 0, high - low))
        _trim(self._guesses, _KEPT_GUESSES)
        return pieces


def _trim(recent: "OrderedDict[tuple[Fetchable, int], Any]", count: int) -> None:
    while len(recent) > count:
        recent.popitem(last=False)


def _on_reply(
    owner: Callable[[], ReadAhead | None],
    request: Callable[[], _Request | None],
    reply: "Future[bytes]",
) -> None:
    if (read_ahead := owner()) and (arrived := request()):
        read_ahead._arrived(arrived, has_failed=reply.cancelled() or bool(reply.exception()))
