"""Reads a bundle. Every byte that it decodes has passed its checksum."""

import bisect
import difflib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from unweight import system
from unweight.bundle.chunks import (
    BaseRange,
    BaseReader,
    ChunkCache,
    DecodedFile,
    StoredChunk,
    base_ranges,
)
from unweight.bundle.containers import HEADER_BYTES, check_container, check_size, damage
from unweight.bundle.manifest import (
    Blob,
    Manifest,
    StoredFile,
    TermEntry,
    check_manifest_unchanged,
    open_manifest,
)
from unweight.bundle.terms import Prediction, StoredTerm, TermCache
from unweight.checkpoint.header import Header, Segment, parse_header
from unweight.checkpoint.hub import Location
from unweight.codec.chunks import digest
from unweight.codec.layout import Bytes, Layout
from unweight.codec.workers import map_aside, ordered_map
from unweight.errors import CorruptBundle, UnweightError
from unweight.files.digests import Digests, digest_of_chunks, masked
from unweight.files.limits import MAX_HEADER_BYTES
from unweight.files.names import CONTAINER_NAME, MANIFEST_NAME
from unweight.files.progress import Progress, silent
from unweight.files.storage import File, Readable, Storage

_OPENING_THREADS = 16  # They only wait for replies.


class Placed(NamedTuple):
    """A segment of a weights file, and where in which blob it starts."""

    segment: Segment
    blob: int
    start: int


class Bundle:
    """The reader of the bundle in `storage`. It opens a container when that is first needed.

    A delta's chunks get their base bytes from `base`, which `delta.chain.open_bundle` provides.
    If `files` are given, only the source files with those paths are to be read. To `salvage`, a
    container of the wrong size or header is read too. A writer passes the `manifest` that it has
    yet to commit.
    """

    def __init__(
        self,
        storage: Storage,
        base: BaseReader | None = None,
        threads: int | None = None,
        *,
        files: Collection[str] = (),
        salvage: bool = False,
        manifest: Manifest | None = None,
    ) -> None:
        self.storage = storage
        self.base = base
        self.threads = threads
        self.salvage = salvage
        self.manifest = manifest or open_manifest(storage)
        self.manifest_path = storage.path_of(MANIFEST_NAME)
        self.files = _choose_files(storage, self.manifest, files)
        self.spare_buffers: list[Bytes] = []  # For whoever recodes its chunks.
        self.blob_sizes = [blob.source_bytes for blob in self.manifest.blobs]
        self._offsets: list[int] = []
        self._container_sizes: dict[int, int] = {}
        for blob in self.manifest.blobs:
            self._offsets.append(self._container_sizes.setdefault(blob.container, HEADER_BYTES))
            self._container_sizes[blob.container] += blob.stored_bytes
        self._opened: dict[int | str, File] = {}  # Containers by number, and loose files by name.
        self._cache = ChunkCache()
        self._terms = TermCache()

    @property
    def used_blobs(self) -> list[Blob]:
        """The blobs that make up `files`."""
        return [self.manifest.blobs[i] for i in sorted({i for f in self.files for i in f.blobs})]

    def part_names(self) -> list[str]:
        """The containers and the loose files that `files` need."""
        numbers = sorted({blob.container for blob in self.used_blobs})
        loose = [file.path for file in self.files if file.kind == "loose"]
        return [*map(CONTAINER_NAME.format, numbers), *loose]

    def open_containers(self) -> list[File]:
        """Open the containers that `files` need, which checks their sizes and headers."""
        numbers = sorted({blob.container for blob in self.used_blobs})
        threads = _OPENING_THREADS if self.storage.is_remote else 1
        return list(ordered_map(self._container, numbers, threads))

    def close(self) -> None:
        """Let go of its files and those of its base. Reading opens them again."""
        self._opened, self._cache = {}, ChunkCache()
        self._terms.clear()
        if self.base:
            self.base.close()

    def check_unchanged(self) -> None:
        """Raise if the bundle was replaced or removed, or a file that it has open has changed."""
        check_manifest_unchanged(self.storage, self.manifest.prefix)
        for file in list(self._opened.values()):
            file.check_unchanged()

    def check_base(self, progress: Progress = silent) -> None:
        """Check all that `files` need of a delta's base. Decoding checks it again, as it goes."""
        if ranges := [needed for blob in self.used_blobs for needed in base_ranges(blob) if needed]:
            advance = progress("Checking", sum(needed.size for needed in ranges))
            for data in ordered_map(self._read_base, ranges, self.threads):
                advance(data.size)

    def _read_base(self, needed: BaseRange) -> Bytes:
        assert self.base, "a delta is read with a BaseReader"
        return self.base.read(needed)

    @property
    def gated_files(self) -> list[StoredFile]:
        """The files that its reduction is measured on: the safetensors files, or with none, all."""
        files = self.manifest.files
        return [file for file in files if file.kind == "weights"] or files

    @property
    def source_bytes(self) -> int:
        return sum(file.size for file in self.gated_files)

    @property
    def bundle_bytes(self) -> int:
        return self.stored_bytes(self.gated_files)

    def stored_bytes(self, files: Collection[StoredFile]) -> int:
        """The size of the manifest, the containers' headers, and what holds those source files."""
        used = {i for file in files for i in file.blobs}
        overhead = self.manifest.size
        overhead += HEADER_BYTES * len(self._container_sizes)
        loose = sum(file.size for file in files if file.kind == "loose")
        return overhead + loose + sum(self.manifest.blobs[i].stored_bytes for i in used)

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
        raise CorruptBundle(f"does not fit {file.path}'s header", path=self.manifest_path)

    def place(self, file: StoredFile, header: Header) -> Iterator[Placed]:
        starts = list(itertools.accumulate((self.blob_sizes[i] for i in file.blobs), initial=0))
        for segment in header.segments:
            number = bisect.bisect(starts, segment.offset) - 1
            yield Placed(segment, file.blobs[number], segment.offset - starts[number])

    def stream(
        self, file: StoredFile, quick: bool = False, threads: int | None = None
    ) -> Iterator[Bytes]:
        """Yield a source file's bytes in order. Raises at the end if they fail one of its digests.

        `quick` leaves out SHA-256, if the file has the fast digest. `threads` overrides its own.
        """
        threads = threads or self.threads
        parts = self.stream_unhashed(file, threads)
        if file.sha256 is None:
            chunk_digests = []
            for part in parts:
                chunk_digests.append(digest(part))
                yield part
            is_intact = digest_of_chunks(chunk_digests) == file.xxh3
        else:
            found = Digests(with_sha256=not (quick and file.xxh3))
            yield from map_aside(found.add, parts, threads if found.sha256 else 1)
            has_sha256 = found.sha256 in (None, file.sha256)
            if self.manifest.format >= 4:
                xxh3 = masked(found.xxh3(), file.sha256)
            else:
                xxh3 = found.xxh3(file.sha256)
            is_intact = has_sha256 and file.xxh3 in (None, xxh3)
        if is_intact:
            return
        if file.kind == "loose":
            self.check_unchanged()  # A change would be the real cause.
            raise damage(self.storage.path_of(file.path), "was changed or damaged")
        raise damage(self.storage, f"{file.path} does not match its source's SHA-256 or XXH3")

    def stream_unhashed(
        self, file: StoredFile, threads: int | None = None, pool: Executor | None = None
    ) -> Iterator[Bytes]:
        if file.kind == "loose":
            loose = self.open(file)
            return (loose.read(s.start, s.stop - s.start) for s in Layout().cut(file.size))
        chunks = self._file_chunks(file)
        if sum(len(self.manifest.blobs[blob].chunks) for blob in file.blobs) > 1:
            self.expect(file.blobs)
        return ordered_map(StoredChunk.decode, chunks, threads or self.threads, pool=pool)

    def expect(self, blobs: Iterable[int], progress: Progress = silent) -> None:
        """Announce the blobs that will be read next, in order, so that they are fetched ahead."""
        stored = self.manifest.blobs
        ranges = (
            (self._container(stored[i].container), self._offsets[i], stored[i].stored_bytes)
            for i in blobs
        )
        self.storage.expect(ranges, progress)

    def open(self, file: StoredFile) -> Readable:
        """A source file, to read at any offset. Its chunks are checked, but not its digests."""
        if file.kind == "loose":
            return self._loose(file)
        return DecodedFile(list(self._file_chunks(file)), self._cache)

    def _file_chunks(self, file: StoredFile) -> Iterator[StoredChunk]:
        labels = [file.path] * len(file.blobs)
        if file.kind == "weights":
            placed = self.place(file, self.header(file))
            labels = [segment.label for segment, _, start in placed if start == 0]
        blobs = zip(file.blobs, labels, strict=True)
        return (stored for blob, label in blobs for stored in self.chunks(blob, label))

    def read_blob(self, blob: int, label: str) -> Bytes:
        out = np.empty(self.check_size(blob, label), np.uint8)
        jobs, start = [], 0
        for stored in self.chunks(blob, label):
            jobs.append((stored, out[start : start + stored.chunk.source_bytes]))
            start += stored.chunk.source_bytes
        list(ordered_map(lambda job: job[0].decode(job[1]), jobs, self.threads))
        return out

    def check_size(self, blob: int, label: str) -> int:
        if (size := self.blob_sizes[blob]) > MAX_HEADER_BYTES and size > system.memory_bytes():
            raise UnweightError(
                f"{self.storage}: {label} is {size:,} bytes, more than this machine has"
            )
        return size

    def chunks(self, blob: int, label: str) -> list[StoredChunk]:
        stored = self.manifest.blobs[blob]
        chunks, container, offset = [], self._container(stored.container), self._offsets[blob]
        terms: dict[TermEntry, StoredTerm] = {}
        placed = zip(stored.placed_chunks(), base_ranges(stored), strict=True)
        for (start, chunk, term), needed in placed:
            if term and term not in terms:
                terms[term] = StoredTerm(term, container, offset, label)
                offset += term.stored_bytes
            prediction = Prediction(terms[term], start, self._terms) if term else None
            read_base = functools.partial(self._read_base, needed) if needed else None
            chunks.append(StoredChunk(chunk, container, offset, label, read_base, prediction))
            offset += chunk.stored_bytes
        return chunks

    def _container(self, number: int) -> File:
        def check(container: File) -> None:
            if not self.salvage:
                check_container(container, self._container_sizes[number], self.manifest.format)

        if (container := self._opened.get(number)) is None:
            container = self._opened[number] = self._open_part(CONTAINER_NAME.format(number), check)
        return container

    def _loose(self, file: StoredFile) -> File:
        if (loose := self._opened.get(file.path)) is None:
            check = functools.partial(check_size, size=file.size)
            loose = self._opened[file.path] = self._open_part(file.path, check)
        return loose

    def _open_part(self, name: str, check: Callable[[File], None]) -> File:
        """A file of a bundle that has taken this one's place must not pass for a damaged one."""
        try:
            if (file := self.storage.open(name)) is None:
                raise damage(self.storage.path_of(name), "is missing")
            check(file)
        except CorruptBundle:
            check_manifest_unchanged(self.storage, self.manifest.prefix)
            raise
        if not self.storage.is_remote:  # There it costs two requests, and new names differ.
            check_manifest_unchanged(self.storage, self.manifest.prefix)
        return file


def _choose_files(folder: Storage, manifest: Manifest, paths: Collection[str]) -> list[StoredFile]:
    known, wanted = [file.path for file in manifest.files], set(paths)
    if unknown := wanted.difference(known):
        path = min(unknown)
        if why := manifest.omitted.get(path):
            raise UnweightError(f"{folder}: did not store {path} ({why})")
        near = "".join(f", but {name}" for name in difflib.get_close_matches(path, known, 1))
        raise UnweightError(f"{folder}: holds no {path}{near}; `unweight inspect` lists its files")
    return [file for file in manifest.files if not wanted or file.path in wanted]


def fetch_files(location: Location, paths: Collection[str]) -> None:
    """Download what those source files need of a bundle, of which only the manifest is here."""
    if location.hub:
        bundle = Bundle(location.storage, files=paths)
        names = bundle.part_names()
        location.fetch(set(names).difference(system.name_faults(names)))
