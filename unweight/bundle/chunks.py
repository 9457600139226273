"""Chunks as they lie in containers, and a source file read straight from them."""

import bisect
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np

from unweight import _native
from unweight.bundle.containers import damage, size_error
from unweight.bundle.manifest import BaseTensor, Blob, TermEntry
from unweight.bundle.terms import Prediction
from unweight.codec.casts import WIDTHS
from unweight.codec.chunks import Chunk
from unweight.codec.layout import Bytes
from unweight.files.storage import File

# Small tensors share a chunk, and a delta asks for them one by one, at each link of a chain.
_CACHED_BYTES = 8 << 20


class BaseRange(NamedTuple):
    """The bytes of a base that one chunk is against: a range of `tensors`, once they are joined."""

    tensors: tuple[BaseTensor, ...]
    start: int
    size: int
    digest: str


class BaseReader(Protocol):
    """Gives a delta's chunks their base bytes. It is all that a `Bundle` knows of its base."""

    def read(self, needed: BaseRange) -> Bytes:
        """Return bytes that have matched the digest, or raise. Any thread may call it."""

    def close(self) -> None:
        """Let go of any open file."""


def base_ranges(blob: Blob) -> Iterator[BaseRange | None]:
    """What each chunk of a blob needs of the base."""
    for start, chunk, term in blob.placed_chunks():
        place = base_place(blob.base, start, chunk.source_bytes, term)
        yield BaseRange(*place, chunk.base_digest) if chunk.base_digest else None


def base_place(
    tensors: tuple[BaseTensor, ...], start: int, size: int, term: TermEntry | None
) -> tuple[tuple[BaseTensor, ...], int, int]:
    """Where the base bytes are for a range of a blob. A term can ask for them with no cast."""
    if not (term and term.base_type):
        return tensors, start, size
    source, target = WIDTHS[term.base_type], WIDTHS[term.matrix.dtype]
    return (tensors[0].uncast,), start // target * source, size // target * source


class StoredChunk(NamedTuple):
    """A chunk, where it lies, and what to call it in an error."""

    chunk: Chunk
    container: File
    offset: int
    label: str
    read_base: Callable[[], Bytes] | None = None
    prediction: Prediction | None = None

    def decode(self, out: Bytes | None = None, buffer: Bytes | None = None) -> Bytes:
        if self.offset + self.chunk.stored_bytes > self.container.size:
            raise size_error(self.container, f"is cut short before the end of {self.label}")
        base = self.read_base() if self.read_base else None
        if self.prediction and base is not None:
            base = self.prediction.of(base)
        stored = self.container.read(self.offset, self.chunk.stored_bytes, buffer)
        out = np.empty(self.chunk.source_bytes, np.uint8) if out is None else out
        with self.named_errors():
            self.chunk.decode(stored, out, base)
        return out

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        try:
            yield
        except _native.FormatError as error:
            self.container.check_unchanged()  # A change would be the real cause.
            raise damage(self.container.path, f"a chunk of {self.label} {error}") from None


class ChunkCache:
    """The chunks that were last decoded for only a part of their bytes."""

    def __init__(self) -> None:
        # Two chunks that are alike still differ if their terms do.
        self._chunks: dict[tuple[Chunk, Prediction | None], Bytes] = {}
        self._size = 0
        self._lock = threading.Lock()

    def get(self, stored: StoredChunk) -> Bytes | None:
        return self._chunks.get((stored.chunk, stored.prediction))

    def decode(self, stored: StoredChunk) -> Bytes:
        if (data := self.get(stored)) is None:
            data, key = stored.decode(), (stored.chunk, stored.prediction)
            with self._lock:
                self._size += data.size * (self._chunks.setdefault(key, data) is data)
                while self._size > _CACHED_BYTES:
                    self._size -= self._chunks.pop(next(iter(self._chunks))).size
        return data


class DecodedFile:
    """A stored file that can be read at any offset, from any thread."""

    def __init__(self, chunks: list[StoredChunk], cache: ChunkCache) -> None:
        self._chunks, self._cache = chunks, cache
        self._starts = list(itertools.accumulate((c.chunk.source_bytes for c in chunks), initial=0))

    def read(self, offset: int, size: int) -> Bytes:
        end = offset + size
        first, last = bisect.bisect(self._starts, offset) - 1, bisect.bisect_left(self._starts, end)
        if self._starts[first : first + 2] == [offset, end]:
            if (cached := self._cache.get(self._chunks[first])) is not None:
                return cached.copy()
            # No memory is taken before the base is read, so a long chain holds two chunks at once.
            return self._chunks[first].decode()
        out = np.empty(size, np.uint8)
        for i in range(first, last):
            start, stop = self._starts[i : i + 2]
            target = out[max(start - offset, 0) : stop - offset]
            if target.size == stop - start:
                self._chunks[i].decode(target)
            else:
                whole = self._cache.decode(self._chunks[i])
                target[:] = whole[max(offset - start, 0) : end - start]
        return out
