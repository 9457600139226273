"""Chunks as they lie in containers, and a source file read straight from them."""

import bisect
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unweight import _native, system
from unweight.bundle.manifest import REDOWNLOAD
from unweight.checkpoint.header import LFS_CAUSE, LFS_SIGNATURE
from unweight.codec.chunks import Chunk
from unweight.codec.layout import Bytes
from unweight.errors import CorruptBundle, UnweightError
from unweight.files.local import InputFile

CURE = f"{REDOWNLOAD}, or rescue its intact files with `unweight decompress --salvage`"

# Small tensors share a chunk, and a delta asks for them one by one, at each link of a chain.
_CACHED_BYTES = 8 << 20


class StoredChunk(NamedTuple):
    """A chunk, where it lies, and what to call it in an error."""

    chunk: Chunk
    container: InputFile
    offset: int
    label: str
    read_base: Callable[[], Bytes] | None = None  # What a delta is against, once it is checked.

    def decode(self, out: Bytes | None = None, buffer: Bytes | None = None) -> Bytes:
        if self.offset + self.chunk.stored_bytes > self.container.size:
            cause = _explain_size(self.container, f"is cut short before the end of {self.label}")
            raise CorruptBundle(f"{self.container.path}: {cause}")
        base = self.read_base() if self.read_base else None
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
            raise CorruptBundle(
                f"{self.container.path}: a chunk of {self.label} {error}; {CURE}"
            ) from None


def part_path(folder: Path, name: str) -> Path:
    """Where a loose file lies, provided that this system takes its name for one in `folder`."""
    for fault in system.name_faults([name]).values():
        raise UnweightError(f"{folder}: cannot read {name}, as {fault}; use Linux or WSL")
    return folder / name


def open_part(path: Path) -> InputFile:
    """A container or a loose file of a bundle."""
    if not path.exists():
        raise CorruptBundle(f"{path}: is missing; {CURE}")
    return InputFile(path)


def check_size(file: InputFile, size: int) -> InputFile:
    if file.size != size:
        fault = "cut short" if file.size < size else "too long"
        cause = f"is {fault} by {abs(size - file.size):,} of {size:,} bytes"
        raise CorruptBundle(f"{file.path}: {_explain_size(file, cause)}")
    return file


def _explain_size(file: InputFile, otherwise: str) -> str:
    is_pointer = file.read(0, min(file.size, 64)).tobytes().startswith(LFS_SIGNATURE)
    return LFS_CAUSE if is_pointer else f"{otherwise}; {CURE}"


class ChunkCache:
    """The chunks that were last decoded for only a part of their bytes."""

    def __init__(self) -> None:
        self._chunks: dict[Chunk, Bytes] = {}
        self._size = 0
        self._lock = threading.Lock()

    def decode(self, piece: StoredChunk) -> Bytes:
        if (data := self._chunks.get(piece.chunk)) is None:
            data = piece.decode()
            with self._lock:
                self._size += data.size * (self._chunks.setdefault(piece.chunk, data) is data)
                while self._size > _CACHED_BYTES:
                    self._size -= self._chunks.pop(next(iter(self._chunks))).size
        return data


class DecodedFile:
    """A stored file that can be read at any offset, from any thread."""

    def __init__(self, pieces: list[StoredChunk], cache: ChunkCache) -> None:
        self._pieces, self._cache = pieces, cache
        self._starts = list(itertools.accumulate((p.chunk.source_bytes for p in pieces), initial=0))

    def read(self, offset: int, size: int) -> Bytes:
        out, end = np.empty(size, np.uint8), offset + size
        for i in range(
            bisect.bisect(self._starts, offset) - 1, bisect.bisect_left(self._starts, end)
        ):
            start, stop = self._starts[i : i + 2]
            target = out[max(start - offset, 0) : stop - offset]
            if target.size == stop - start:
                self._pieces[i].decode(target)
            else:
                target[:] = self._cache.decode(self._pieces[i])[
                    max(offset - start, 0) : end - start
                ]
        return out
