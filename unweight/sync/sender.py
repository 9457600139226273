"""Writes each training step as a bundle, straight from memory."""

import itertools
import os
import re
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from unweight._native import MAX_CHUNK_SOURCE_BYTES
from unweight.bundle.manifest import BaseRecord, BaseTensor, Manifest, StoredFile
from unweight.bundle.presets import PURPOSES
from unweight.bundle.reader import Bundle
from unweight.bundle.upload import staged_upload
from unweight.bundle.writer import BundleWriter, Encoded
from unweight.checkpoint.header import Tensor as TensorEntry
from unweight.checkpoint.header import parse_header
from unweight.codec import ans
from unweight.codec.chunks import Chunk, checksum, digest, encode_chunk, encode_difference
from unweight.codec.layout import Bytes, Layout
from unweight.codec.workers import ordered_map, shared_pool, thread_count
from unweight.errors import UnweightError
from unweight.files.digests import digest_of_chunks
from unweight.files.limits import MAX_HEADER_BYTES, MAX_MANIFEST_BYTES
from unweight.files.local import Folder
from unweight.files.names import MANIFEST_NAME
from unweight.files.output import staged_folder
from unweight.files.remote import RemoteFolder
from unweight.files.storage import Storage
from unweight.sync.steps import WEIGHTS_NAME, Step, folder_at, safetensors_header
from unweight.sync.tensors import as_integers, describe, host_bytes

Pairs = Iterable[tuple[str, Tensor]]

# A delta's chunk has about 700 bytes of tables and entries, and at 1 MiB they would be a sixth.
CHUNK_BYTES = MAX_CHUNK_SOURCE_BYTES
# Past this much of new names, the last step's copy is dropped, since they may be its renaming.
MAX_NEW_BYTES = 128 << 20

_CLEAR_DELTA_SHARE = 0.5  # A delta under this share of its source is taken without a rival.
_BORROWED_AHEAD = 6  # So that small tensors do not leave threads idle behind a large one.
_PURPOSE = "archive"
_STEP_NAME = "step-{:06}"
_STEP_PATTERN = re.compile(r"step-(\d{1,18})")


class _Kept(NamedTuple):
    """The sender's copy of one chunk."""

    data: Bytes
    digest: str


@dataclass(eq=False)
class _Copy:
    """The sender's copy of one tensor."""

    entry: TensorEntry
    size: int
    width: int
    chunks: deque[_Kept] = field(default_factory=deque)
    blob: int | None = None  # An empty tensor has none.


class _Sent(NamedTuple):
    """A step that was written. The next one empties `copies` as it goes."""

    path: Storage
    digest: str
    copies: dict[str, _Copy]
    chain: list[str]  # The names of the steps from the last whole one to this.
    manifest: Manifest  # As it read back, so that its text need not be parsed again.
    text: bytes

    def can_be_followed(self) -> bool:
        """Whether a new receiver could still reach it, and so a delta against it."""
        try:
            if not set(self.path.folder("..").names()).issuperset(self.chain):
                return False
            Bundle(self.path, manifest=self.manifest).open_containers()
            return _manifest_text(self.path) == self.text
        except (OSError, UnweightError):
            return False


def _manifest_text(step: Storage) -> bytes:
    file = step.open(MANIFEST_NAME)
    return file.read(0, min(file.size, MAX_MANIFEST_BYTES)).tobytes() if file else b""


class _Job(NamedTuple):
    """A chunk to encode, and the last step's copy of it."""

    copy: _Copy
    layout: Layout
    data: Bytes
    is_borrowed: bool  # Whether `data` is the caller's memory.
    base: _Kept | None
    may_update: bool  # Whether no other chunk shares the base's memory.


class _CallersError(Exception):
    """Carries an OSError of the caller's iterable, which would be taken for one of the folder."""


def _carrying_errors(pairs: Pairs) -> Pairs:
    try:
        yield from pairs
    except OSError as error:
        raise _CallersError(error) from None


class WeightSender:
    """Writes a model's weights into a folder or a bucket after each training step, as a delta.

    It keeps one copy of the weights on the host. Each step is an ordinary bundle.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = folder_at(folder)
        if isinstance(self._folder, RemoteFolder):
            self._folder.check_writable()
        self._last: _Sent | None = None

    def send(self, tensors: Mapping[str, Tensor] | Pairs, whole: bool = False) -> Path | str:
        """Write the next step, and return its bundle's path, or its URL as a string.

        It is a delta against the last, unless it is the first, the last failed, a step that it
        would need is gone, or `whole` is set. Each tensor has been copied by the time that the next
        is asked for.
        """
        last, self._last = self._last, None
        path = self._next_path(last)
        if whole or (last and not last.can_be_followed()):
            last = None
        pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
        # Asking a plain dict for the next tensor cannot change the last.
        may_borrow = type(tensors) in (dict, OrderedDict)
        try:
            with _staged(path) as staging:
                sent = _StepWriter(path, last, may_borrow).write(staging, _carrying_errors(pairs))
        except _CallersError as carrier:
            raise carrier.args[0] from carrier.args[0].__cause__
        self._last = sent
        return path.path if isinstance(path, Folder) else str(path)

    def _next_path(self, last: _Sent | None) -> Storage:
        """The first free path after the last step's, or at a start after any in the folder."""
        names = [last.path.name] if last else self._folder.names()
        found = filter(None, map(_STEP_PATTERN.fullmatch, names))
        number = max((int(match[1]) for match in found), default=0)
        free = (_STEP_NAME.format(n) for n in itertools.count(number + 1))
        return self._folder.folder(next(name for name in free if not self._has(name)))

    def _has(self, name: str) -> bool:
        if isinstance(self._folder, Folder):
            return os.path.lexists(self._folder.path / name)
        return self._folder.folder(name).exists()


@contextmanager
def _staged(step: Storage) -> Iterator[Storage]:
    """Yield where to write a step, which appears whole if the block succeeds."""
    if isinstance(step, RemoteFolder):
        with staged_upload(step, (), force=False) as draft:
            yield draft
    else:
        with staged_folder(Path(str(step)), (), (), force=False) as folder:
            yield Folder(folder)


class _StepWriter:
    """Writes one step. Each new chunk takes the place of its base, so there is only one copy."""

    def __init__(self, path: Storage, last: _Sent | None, may_borrow: bool) -> None:
        self._path, self._home, self._last = path, path.folder(".."), last
        self._may_borrow = may_borrow
        self._copies: dict[str, _Copy] = {}
        # Equal chunks, such as those of tied tensors, share their memory.
        self._by_digest: weakref.WeakValueDictionary[str, Bytes] = weakref.WeakValueDictionary()

    def write(self, folder: Storage, pairs: Pairs) -> _Sent:
        with closing(BundleWriter(folder)) as writer, shared_pool(None) as (pool, _):
            # A job that is not borrowed holds a chunk beside its base while it waits.
            ahead = thread_count(None) + (_BORROWED_AHEAD if self._may_borrow else 1)
            results = ordered_map(_encode_job, self._jobs(pairs), None, ahead, pool)
            for copy, group in itertools.groupby(results, key=lambda result: result[0]):
                base = BaseTensor(WEIGHTS_NAME, copy.entry.name, copy.size)
                copy.blob = writer.add_blob(
                    itertools.starmap(self._keep, group), copy.size, (base,)
                )
            file = self._add_header(writer)
        record = None
        if (last := self._last) and any(blob.base for blob in writer.blobs):
            record = BaseRecord(f"../{last.path.name}", None, {WEIGHTS_NAME: last.digest})
        writer.commit(Manifest(_PURPOSE, [file], writer.blobs, record))
        try:
            manifest = Step(folder).bundle.manifest
        except UnweightError as error:
            raise self._unreadable(f"its manifest {error.cause}") from None
        chain = [*last.chain, self._path.name] if last and record else [self._path.name]
        return _Sent(
            self._path, str(file.xxh3), self._copies, chain, manifest, _manifest_text(folder)
        )

    def _unreadable(self, cause: str) -> UnweightError:
        """The error for a step that is beyond a reader's limits."""
        return UnweightError(f"no receiver could read this step: {cause}", path=self._home)

    def _jobs(self, pairs: Pairs) -> Iterator[_Job]:
        home, bases, new_bytes = str(self._home), self._last.copies if self._last else {}, 0
        uses = Counter(chunk.digest for copy in bases.values() for chunk in copy.chunks)
        for name, tensor in pairs:
            entry = describe(name, tensor, home)
            if name in self._copies:
                raise UnweightError(f"{home}: cannot send {name!r} twice in one step")
            integers, layout = as_integers(tensor), Layout.of(entry.dtype, entry.shape)
            copy = self._copies[name] = _Copy(entry, integers.nbytes, integers.itemsize)
            if name not in bases and (new_bytes := new_bytes + copy.size) > MAX_NEW_BYTES:
                bases.clear()
            if (old := bases.pop(name, None)) and old.entry != entry:
                old = None
            for span in layout.cut(copy.size, CHUNK_BYTES):
                base = old.chunks.popleft() if old else None
                data, is_borrowed = host_bytes(integers, span), integers.is_cpu
                if is_borrowed and not self._may_borrow:
                    data, is_borrowed = data.copy(), False
                may_update = base is not None and uses[base.digest] == 1
                yield _Job(copy, layout.at(span.start), data, is_borrowed, base, may_update)
        if not self._copies:
            raise UnweightError(f"{home}: was given no tensors to send")

    def _keep(self, copy: _Copy, data: Bytes, encoded: Encoded) -> Encoded:
        found = str(encoded.identity)
        copy.chunks.append(_Kept(self._by_digest.setdefault(found, data), found))
        return encoded

    def _add_header(self, writer: BundleWriter) -> StoredFile:
        """Store the header of the file that the tensors make, and return that file's entry."""
        # The widest types come first, so that each tensor is aligned in the file.
        copies = sorted(self._copies.values(), key=lambda copy: (-copy.width, copy.entry.name))
        header = safetensors_header((copy.entry, copy.size) for copy in copies)
        size = header.size + sum(copy.size for copy in copies)
        if header.size > 8 + MAX_HEADER_BYTES:
            raise self._unreadable(f"its header is over {MAX_HEADER_BYTES:,} bytes, the limit")
        try:
            parse_header(header.tobytes(), size)
        except ValueError as error:
            raise self._unreadable(str(error)) from None
        parts = [_encode(header[span], Layout(), None) for span in Layout().cut(header.size)]
        blobs = [writer.add_blob(parts, header.size, ())]
        blobs += [copy.blob for copy in copies if copy.blob is not None]
        digests = [str(part.identity) for part in parts]
        digests += [chunk.digest for copy in copies for chunk in copy.chunks]
        return StoredFile(
            WEIGHTS_NAME, "weights", size, None, tuple(blobs), digest_of_chunks(digests)
        )


def _encode_job(job: _Job) -> tuple[_Copy, Bytes, Encoded]:
    """The job's tensor, the bytes to keep, and the chunk. A sparse one is applied to its base."""
    data, base = job.data, job.base
    if base and job.may_update:
        stored = ans.encode_sparse(data, job.layout, base.data, update=True)
        if stored is not None:
            encoding, found = (
                ("sparse", digest(base.data)) if stored.size else ("same", base.digest)
            )
            chunk = Chunk(encoding, data.size, stored.size, checksum(stored), base.digest)
            return job.copy, base.data, Encoded(chunk, stored, found)
    data = data.copy() if job.is_borrowed else data
    return job.copy, data, _encode(data, job.layout, base)


def _encode(data: Bytes, layout: Layout, base: _Kept | None) -> Encoded:
    """A chunk, whose identity is its digest. Unlike `encode_against`, it does not hash the base."""
    found, choices = digest(data), []
    if base:
        encoding, stored = encode_difference(data, layout, base.data)
        chunk = Chunk(encoding, data.size, stored.size, checksum(stored), base.digest)
        choices.append((chunk, stored))
    if not choices or stored.size > _CLEAR_DELTA_SHARE * data.size:
        choices.append(encode_chunk(data, layout, PURPOSES[_PURPOSE]))
    return Encoded(*min(choices, key=lambda choice: choice[0].stored_bytes), found)
