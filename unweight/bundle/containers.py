"""Containers: safetensors files whose one tensor of bytes holds the chunks."""

import struct
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from unweight.bundle.manifest import BaseTensor, Blob
from unweight.codec.chunks import Chunk
from unweight.codec.layout import Bytes
from unweight.files.local import write_through
from unweight.files.names import CONTAINER_NAME

HEADER_BYTES = 128
MAX_CONTAINER_BYTES = 5 * 10**9
_HUGE_PAGE_BYTES = 2 << 20


def container_header(data_bytes: int) -> bytes:
    """It depends on the size alone, so a reader checks it by writing it again."""
    text = b'{"unweight":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}'
    padded = (text % (data_bytes, data_bytes)).ljust(HEADER_BYTES - 8)
    return struct.pack("<Q", len(padded)) + padded


class Encoded(NamedTuple):
    """A chunk and its bytes. Chunks of one `identity` decode to the same."""

    chunk: Chunk
    stored: Bytes
    identity: Hashable


class ContainerWriter:
    """Appends blobs to numbered containers, and stores identical blobs once.

    If they are `to_be_mapped`, they are written in whole huge pages, at the cost of a copy.
    """

    def __init__(self, folder: Path, to_be_mapped: bool) -> None:
        self._to_be_mapped = to_be_mapped
        self.blobs: list[Blob] = []
        self._folder = folder
        self._known: dict[tuple[Hashable, ...], int] = {}
        self._number = 0
        self._file = self._start_next()

    def add(
        self, encoded: Iterable[Encoded], source_bytes: int, base: tuple[BaseTensor, ...]
    ) -> int:
        """Store one blob and return its index. A blob never spans two containers."""
        start = self._file.tell()
        if start > HEADER_BYTES and start + source_bytes > MAX_CONTAINER_BYTES:
            self.close()
            self._file, start = self._start_next(), HEADER_BYTES
        chunks, identities = [], []
        for chunk, stored, identity in encoded:
            if self._to_be_mapped:
                self._append(stored)
            else:
                write_through(self._file, stored)
            chunks.append(chunk)
            identities.append(identity)
        key = tuple(identities)
        # Were two checksums to collide, reading the bundle back would show it.
        if key in self._known:
            self._file.truncate(self._file.seek(start))
        else:
            self._known[key] = len(self.blobs)
            uses_base = any(chunk.base_digest for chunk in chunks)
            self.blobs.append(Blob(self._number, tuple(chunks), base if uses_base else ()))
        return self._known[key]

    def close(self) -> None:
        if self._file.closed:
            return
        with self._file as file:
            data_bytes = file.tell() - HEADER_BYTES
            file.seek(0)
            file.write(container_header(data_bytes))
        if not self.blobs or self.blobs[-1].container != self._number:
            Path(file.name).unlink()

    def _append(self, data: Bytes) -> None:
        """Write whole huge pages, which Linux then caches and maps as such. Decode is faster so."""
        while data.size >= (free := _HUGE_PAGE_BYTES - self._file.tell() % _HUGE_PAGE_BYTES):
            write_through(self._file, data[:free])
            self._file.flush()
            data = data[free:]
        write_through(self._file, data)

    def _start_next(self) -> BinaryIO:
        self._number += 1
        path = self._folder / CONTAINER_NAME.format(self._number)
        file = path.open("xb", _HUGE_PAGE_BYTES if self._to_be_mapped else -1)
        file.seek(HEADER_BYTES)
        return file
