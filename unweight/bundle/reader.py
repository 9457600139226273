"""Reads a bundle. Every byte that it decodes has passed its checksum."""

import bisect
import hashlib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unweight import _native
from unweight.bundle.checkpoint import is_bundle
from unweight.bundle.containers import HEADER_BYTES, container_header
from unweight.bundle.files import InputFile
from unweight.bundle.header import LFS_CAUSE, LFS_SIGNATURE, Header, Segment, parse_header
from unweight.bundle.limits import MAX_HEADER_BYTES, memory_bytes
from unweight.bundle.manifest import REDOWNLOAD, StoredFile, read_manifest
from unweight.bundle.roles import CONTAINER_NAME, MANIFEST_NAME
from unweight.codec.chunks import Chunk
from unweight.codec.layout import Bytes, Layout
from unweight.codec.workers import map_aside, ordered_map
from unweight.errors import CorruptBundle, UnweightError


class Piece(NamedTuple):
    """A chunk, where it lies, and what to call it in an error."""

    chunk: Chunk
    container: InputFile
    offset: int
    label: str

    def decode(self, out: Bytes | None = None, buffer: Bytes | None = None) -> Bytes:
        stored = self.container.read(self.offset, self.chunk.stored_bytes, buffer)
        out = np.empty(self.chunk.source_bytes, np.uint8) if out is None else out
        with self.named_errors():
            self.chunk.decode(stored, out)
        return out

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        try:
            yield
        except _native.FormatError as error:
            raise CorruptBundle(
                f"{self.container.path}: a chunk of {self.label} {error}; {REDOWNLOAD}"
            ) from None


class Placed(NamedTuple):
    """A segment of a weights file, and where in which blob it starts."""

    segment: Segment
    blob: int
    start: int


class Bundle:
    """Opening checks the manifest, and the size and header of each container."""

    def __init__(self, folder: Path, threads: int | None = None) -> None:
        if not folder.is_dir():
            raise UnweightError(f"{folder}: is a file, and a bundle is a folder")
        if not (folder / MANIFEST_NAME).exists():
            if is_bundle(folder):
                raise CorruptBundle(f"{folder / MANIFEST_NAME}: is missing; {REDOWNLOAD}")
            raise UnweightError(
                f"{folder}: is not a bundle, as it has no {MANIFEST_NAME}; "
                "`unweight compress` makes one"
            )
        self.folder = folder
        self.threads = threads
        self.manifest = read_manifest(folder / MANIFEST_NAME)
        self.spare_buffers: list[Bytes] = []  # For whoever recodes its chunks.
        self._offsets: list[int] = []
        self.blob_sizes = [blob.source_bytes for blob in self.manifest.blobs]
        sizes: dict[int, int] = {}
        for blob in self.manifest.blobs:
            self._offsets.append(sizes.setdefault(blob.container, HEADER_BYTES))
            sizes[blob.container] += blob.stored_bytes
        self._containers = {n: self._open_container(n, size) for n, size in sizes.items()}

    @property
    def source_bytes(self) -> int:
        """The size of the source's weight files."""
        return sum(file.size for file in self.manifest.files if file.kind == "weights")

    @property
    def bundle_bytes(self) -> int:
        """The size of the manifest and the containers, less the side files inside them."""
        files, blobs = self.manifest.files, self.manifest.blobs
        used = {i for file in files if file.kind == "weights" for i in file.blobs}
        overhead = (self.folder / MANIFEST_NAME).stat().st_size
        overhead += HEADER_BYTES * len(self._containers)
        return overhead + sum(blobs[i].stored_bytes for i in used)

    def header(self, file: StoredFile) -> Header:
        """The header of a weights file. None of its segments spans two blobs."""
        ends = list(itertools.accumulate(self.blob_sizes[i] for i in file.blobs))
        if ends[0] <= 8 + MAX_HEADER_BYTES:
            data = self.read_blob(file.blobs[0], f"the header of {file.path}").tobytes()
            try:
                header = parse_header(data, file.size)
                if set(ends) <= {segment.offset + segment.size for segment in header.segments}:
                    return header
            except ValueError:
                pass
        raise CorruptBundle(f"{self.folder / MANIFEST_NAME}: does not fit {file.path}'s header")

    def place(self, file: StoredFile, header: Header) -> Iterator[Placed]:
        starts = list(itertools.accumulate((self.blob_sizes[i] for i in file.blobs), initial=0))
        for segment in header.segments:
            number = bisect.bisect(starts, segment.offset) - 1
            yield Placed(segment, file.blobs[number], segment.offset - starts[number])

    def stream(self, file: StoredFile) -> Iterator[Bytes]:
        """A source file's bytes in order. Raises at the end if their SHA-256 is wrong."""
        digest = hashlib.sha256()

        def hashed(part: Bytes) -> Bytes:
            digest.update(part.data)
            return part

        yield from map_aside(hashed, self.stream_unhashed(file), self.threads)
        if digest.hexdigest() != file.sha256:
            culprit = f"{self.folder}: {file.path} does not decode to its source's SHA-256"
            if file.kind == "loose":
                culprit = f"{self.folder / file.path}: was changed or damaged"
            raise CorruptBundle(f"{culprit}; {REDOWNLOAD}")

    def stream_unhashed(self, file: StoredFile) -> Iterator[Bytes]:
        if file.kind == "loose":
            loose = self._open_sized(file.path, file.size)
            return (loose.read(s.start, s.stop - s.start) for s in Layout().cut(file.size))
        labels = [file.path] * len(file.blobs)
        if file.kind == "weights":
            placed = self.place(file, self.header(file))
            labels = [segment.label for segment, _, start in placed if start == 0]
        blobs = zip(file.blobs, labels, strict=True)
        pieces = (piece for blob, label in blobs for piece in self.pieces(blob, label))
        return ordered_map(Piece.decode, pieces, self.threads)

    def read_blob(self, blob: int, label: str) -> Bytes:
        out = np.empty(self.check_size(blob, label), np.uint8)
        jobs, start = [], 0
        for piece in self.pieces(blob, label):
            jobs.append((piece, out[start : start + piece.chunk.source_bytes]))
            start += piece.chunk.source_bytes
        list(ordered_map(lambda job: job[0].decode(job[1]), jobs, self.threads))
        return out

    def check_size(self, blob: int, label: str) -> int:
        if (size := self.blob_sizes[blob]) > memory_bytes():
            raise UnweightError(
                f"{self.folder}: {label} is {size:,} bytes, more than this machine has"
            )
        return size

    def pieces(self, blob: int, label: str) -> list[Piece]:
        number, chunks = self.manifest.blobs[blob]
        pieces, offset = [], self._offsets[blob]
        for chunk in chunks:
            pieces.append(Piece(chunk, self._containers[number], offset, label))
            offset += chunk.stored_bytes
        return pieces

    def _open_container(self, number: int, size: int) -> InputFile:
        container = self._open_sized(CONTAINER_NAME.format(number), size)
        if container.read(0, HEADER_BYTES).tobytes() != container_header(size - HEADER_BYTES):
            raise CorruptBundle(f"{container.path}: has a damaged header; {REDOWNLOAD}")
        return container

    def _open_sized(self, name: str, size: int) -> InputFile:
        path = self.folder / name
        if not path.exists():
            raise CorruptBundle(f"{path}: is missing; {REDOWNLOAD}")
        file = InputFile(path)
        if file.size != size:
            if file.read(0, min(file.size, 64)).tobytes().startswith(LFS_SIGNATURE):
                raise CorruptBundle(f"{path}: {LFS_CAUSE}")
            fault = "cut short" if file.size < size else "too long"
            raise CorruptBundle(
                f"{path}: is {fault} by {abs(size - file.size):,} of {size:,} bytes; {REDOWNLOAD}"
            )
        return file
