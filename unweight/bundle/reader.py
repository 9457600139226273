"""Reads a bundle. Every byte that it decodes has passed its checksum."""

import bisect
import difflib
import functools
import itertools
import logging
import os
from collections.abc import Collection, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unweight import system
from unweight.bundle.base import Base
from unweight.bundle.chunks import (
    CURE,
    ChunkCache,
    DecodedFile,
    StoredChunk,
    check_size,
    open_part,
    part_path,
)
from unweight.bundle.containers import HEADER_BYTES, container_header
from unweight.bundle.link import Candidate, Link, Span, spans_of
from unweight.bundle.manifest import Manifest, StoredFile, open_manifest
from unweight.bundle.search import Rules, Search
from unweight.bundle.shelf import Shelf
from unweight.checkpoint.folder import open_files, open_model
from unweight.checkpoint.header import Header, Segment, parse_header
from unweight.checkpoint.hub import Location
from unweight.checkpoint.model import Model, SourceFile
from unweight.codec.chunks import digest
from unweight.codec.layout import Bytes, Layout
from unweight.codec.workers import map_aside, ordered_map
from unweight.errors import CorruptBundle, UnweightError
from unweight.files.digests import Digests, digest_of_chunks
from unweight.files.limits import MAX_HEADER_BYTES
from unweight.files.local import InputFile, Readable
from unweight.files.names import CONTAINER_NAME, MANIFEST_NAME, is_bundle
from unweight.files.progress import Progress, silent

logger = logging.getLogger(__name__)


class Placed(NamedTuple):
    """A segment of a weights file, and where in which blob it starts."""

    segment: Segment
    blob: int
    start: int


class Bundle:
    """Opening checks the manifest, and the size and header of each container.

    `base` is where to look first for a delta's base, or the rules of that search, or the base
    itself. `hub_options` are for fetching it. Only the `files` with those paths are to be read, if
    they are given. To `salvage`, opening checks the manifest alone. One that `is_candidate` is
    opened by the search for another's base, which finds its chain too.
    """

    def __init__(
        self,
        folder: Path,
        threads: int | None = None,
        base: str | os.PathLike[str] | Rules | Base | None = None,
        *,
        hub_options: dict[str, Any] | None = None,
        files: Collection[str] = (),
        salvage: bool = False,
        is_candidate: bool = False,
    ) -> None:
        self.folder = folder
        self.threads = threads
        self.salvage = salvage
        self.manifest = open_manifest(folder)
        self.files = _choose_files(folder, self.manifest, files)
        self.spare_buffers: list[Bytes] = []  # For whoever recodes its chunks.
        self.blob_sizes = [blob.source_bytes for blob in self.manifest.blobs]
        self._offsets: list[int] = []
        self._container_sizes: dict[int, int] = {}
        for blob in self.manifest.blobs:
            self._offsets.append(self._container_sizes.setdefault(blob.container, HEADER_BYTES))
            self._container_sizes[blob.container] += blob.stored_bytes
        self._containers: dict[int, InputFile] = {}
        self._cache = ChunkCache()
        used = [self.manifest.blobs[i] for i in sorted({i for f in self.files for i in f.blobs})]
        for blob in [] if salvage or is_candidate else used:
            self._container(blob.container)

        record = self.manifest.base
        self.link = Link(folder, record, used) if record else None
        self.search = None
        if isinstance(base, Base):
            if self.link:
                self.link.target = Candidate(base, None)
        elif not is_candidate:
            rules = base if isinstance(base, Rules) else Rules(base)
            if self.link:
                self.search = Search(self.link, open_candidate, rules, hub_options or {})
            elif rules.given is not None and not rules.given_may_be_unused:
                logger.warning(f"{folder}: needs no base, so {os.fspath(rules.given)} is not used")

    def close(self) -> None:
        """Let go of its files and those of its chain. Reading opens them again."""
        self._containers, self._cache = {}, ChunkCache()
        if self.search:
            self.search.close()

    def bases(self) -> list[Candidate]:
        """Each base in its chain, from the nearest down, and then any other that was read."""
        links = self.search.chain() if self.search else []
        found = dict.fromkeys(link.target for link in links if link.target)
        for link in links:  # It grows.
            others = [source for source in link.sources if source not in found]
            found.update(dict.fromkeys(others))
            links += [other.link for other in others if other.link]
        return list(found)

    @property
    def is_served(self) -> bool:
        """Whether a base has been found that passes, and is not merely the nearest there is."""
        return self.search is not None and self.search.is_served(self.search.chain()[0])

    def check_base(self, progress: Progress = silent) -> None:
        """Check all that `files` need of a delta's base. Decoding checks it again, as it goes."""
        if self.link and (spans := self.link.spans):
            advance = progress("Checking", sum(span.size for span in spans))
            for data in ordered_map(self._read_base, spans, self.threads):
                advance(data.size)

    def _read_base(self, span: Span) -> Bytes:
        reader = self.search or self.link
        assert reader, "only a delta has spans"
        return reader.read(span)

    @property
    def gated_files(self) -> list[StoredFile]:
        """Those that its reduction is measured on: the safetensors files, or with none, all."""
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
        overhead = (self.folder / MANIFEST_NAME).stat().st_size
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
        raise CorruptBundle(f"{self.folder / MANIFEST_NAME}: does not fit {file.path}'s header")

    def place(self, file: StoredFile, header: Header) -> Iterator[Placed]:
        starts = list(itertools.accumulate((self.blob_sizes[i] for i in file.blobs), initial=0))
        for segment in header.segments:
            number = bisect.bisect(starts, segment.offset) - 1
            yield Placed(segment, file.blobs[number], segment.offset - starts[number])

    def stream(
        self, file: StoredFile, quick: bool = False, threads: int | None = None
    ) -> Iterator[Bytes]:
        """A source file's bytes in order. Raises at the end if they fail one of its digests.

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
            is_intact = has_sha256 and file.xxh3 in (None, found.xxh3(file.sha256))
        if not is_intact:
            culprit = f"{self.folder}: {file.path} does not match its source's SHA-256 or XXH3"
            if file.kind == "loose":
                culprit = f"{self.folder / file.path}: was changed or damaged"
            raise CorruptBundle(f"{culprit}; {CURE}")

    def stream_unhashed(
        self, file: StoredFile, threads: int | None = None, pool: Executor | None = None
    ) -> Iterator[Bytes]:
        if file.kind == "loose":
            loose = self.open(file)
            return (loose.read(s.start, s.stop - s.start) for s in Layout().cut(file.size))
        return ordered_map(
            StoredChunk.decode, self._file_pieces(file), threads or self.threads, pool=pool
        )

    def open(self, file: StoredFile) -> Readable:
        """A source file, to read at any offset. Its chunks are checked, but not its digests."""
        if file.kind == "loose":
            return check_size(open_part(part_path(self.folder, file.path)), file.size)
        return DecodedFile(list(self._file_pieces(file)), self._cache)

    def _file_pieces(self, file: StoredFile) -> Iterator[StoredChunk]:
        labels = [file.path] * len(file.blobs)
        if file.kind == "weights":
            placed = self.place(file, self.header(file))
            labels = [segment.label for segment, _, start in placed if start == 0]
        blobs = zip(file.blobs, labels, strict=True)
        return (piece for blob, label in blobs for piece in self.pieces(blob, label))

    def read_blob(self, blob: int, label: str) -> Bytes:
        out = np.empty(self.check_size(blob, label), np.uint8)
        jobs, start = [], 0
        for piece in self.pieces(blob, label):
            jobs.append((piece, out[start : start + piece.chunk.source_bytes]))
            start += piece.chunk.source_bytes
        list(ordered_map(lambda job: job[0].decode(job[1]), jobs, self.threads))
        return out

    def check_size(self, blob: int, label: str) -> int:
        if (size := self.blob_sizes[blob]) > system.memory_bytes():
            raise UnweightError(
                f"{self.folder}: {label} is {size:,} bytes, more than this machine has"
            )
        return size

    def pieces(self, blob: int, label: str) -> list[StoredChunk]:
        stored = self.manifest.blobs[blob]
        pieces, container, offset = [], self._container(stored.container), self._offsets[blob]
        for chunk, span in zip(stored.chunks, spans_of(stored), strict=True):
            read_base = functools.partial(self._read_base, span) if span else None
            pieces.append(StoredChunk(chunk, container, offset, label, read_base))
            offset += chunk.stored_bytes
        return pieces

    def _container(self, number: int) -> InputFile:
        if (container := self._containers.get(number)) is None:
            container = open_part(self.folder / CONTAINER_NAME.format(number))
            if not self.salvage:
                size = check_size(container, self._container_sizes[number]).size
                if container.read(0, HEADER_BYTES).data != container_header(size - HEADER_BYTES):
                    raise CorruptBundle(f"{container.path}: has a damaged header; {CURE}")
            self._containers[number] = container
        return container


def _choose_files(folder: Path, manifest: Manifest, paths: Collection[str]) -> list[StoredFile]:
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
    if not location.hub:
        return
    manifest = open_manifest(location.path)
    files = _choose_files(location.path, manifest, paths)
    containers = {manifest.blobs[i].container for file in files for i in file.blobs}
    loose = [file.path for file in files if file.kind == "loose"]
    for name in loose:
        part_path(location.path, name)
    location.fetch([*loose, *map(CONTAINER_NAME.format, containers)])


@dataclass(frozen=True)
class BundledFile(SourceFile):
    """A source file that lies in a bundle."""

    bundle: Bundle
    stored: StoredFile

    def open(self) -> Readable:
        return self.bundle.open(self.stored)

    def check_unchanged(self) -> None:
        """Each chunk has passed its checksum, which a change would have failed."""


@dataclass(frozen=True)
class BundledModel(Model):
    """The model that a bundle was made from, read with no dense copy."""

    bundle: Bundle
    parts: list[SourceFile]  # The bundle's own files, as they were when it was opened.

    @classmethod
    def of(cls, bundle: Bundle, location: Location) -> "BundledModel":
        """As a source, whose files must not change while it is read."""
        loose = (part_path(bundle.folder, f.path) for f in bundle.files if f.kind == "loose")
        opened = map(open_part, (bundle.folder / MANIFEST_NAME, *loose))
        parts = [
            SourceFile(part.path.name, part.path, part.size, part.fingerprint, None)
            for part in itertools.chain(opened, bundle._containers.values())
        ]
        return cls(location, _source_files(bundle), bundle.manifest.omitted, bundle, parts)

    @property
    def hub(self) -> dict[str, str] | None:
        return self.bundle.manifest.hub

    @property
    def paths(self) -> list[Path]:
        return [self.bundle.folder / MANIFEST_NAME]

    @functools.cached_property
    def sha256(self) -> dict[str, str | None]:
        return {file.path: file.sha256 for file in self.bundle.files}

    def close(self) -> None:
        self.bundle.close()

    def check_unchanged(self) -> None:
        for part in self.parts:
            part.check_unchanged()


def _source_files(bundle: Bundle) -> list[SourceFile]:
    headers = (bundle.header(file) if file.kind == "weights" else None for file in bundle.files)
    return [
        BundledFile(file.path, bundle.folder / file.path, file.size, (), header, bundle, file)
        for file, header in zip(bundle.files, headers, strict=True)
    ]


def open_candidate(
    location: Location, wanted: Collection[str] = (), rules: Rules | None = None
) -> Candidate:
    """A model or a bundle as a base. Only the files `wanted` need be there, if it has them all.

    With `rules`, a bundle finds its own chain. Without, that is left to the caller's search.
    """
    if not is_bundle(location.path):
        try:
            return Candidate(Base(open_model(location)), None)
        except UnweightError:
            if wanted and not system.name_faults(wanted):
                with suppress(UnweightError):
                    return Candidate(Base(open_files(location, wanted)), None)
            raise
    files: Collection[str] = ()
    if location.hub:
        stored = open_manifest(location.path).files
        has_all = bool(wanted) and {file.path for file in stored}.issuperset(wanted)
        files = wanted if has_all else {file.path for file in stored if file.blobs}
        fetch_files(location, files)
    # The delta above spreads its chunks over the threads.
    bundle = Bundle(location.path, 1, rules, files=files, is_candidate=rules is None)
    model = BundledModel(location, _source_files(bundle), {}, bundle, [])
    return Candidate(Base(model), bundle.link)


def open_base(location: Location, store: Shelf | None = None) -> Base:
    """A model or a bundle as the base of a new delta, with all of the chain below it."""
    base = open_candidate(location, (), Rules(is_strict=True, store=store)).base
    if isinstance(base.model, BundledModel) and base.model.bundle.search:
        base.model.bundle.search.run()
    return base


def chain_of(model: Model) -> list[Base]:
    """The bases that `model` is read through."""
    if isinstance(model, BundledModel):
        return [found.base for found in model.bundle.bases()]
    return []
