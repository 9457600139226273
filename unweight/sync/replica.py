"""A reader's copy of the weights. A step is applied in place, but for memory that is on loan."""

import os
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unweight.bundle.chunks import StoredChunk
from unweight.checkpoint.header import Tensor as TensorEntry
from unweight.codec.chunks import digest
from unweight.codec.layout import Bytes
from unweight.codec.workers import ordered_map, shared_pool
from unweight.errors import CorruptBundle, UnweightError
from unweight.files.digests import digest_of_chunks
from unweight.files.progress import transfer_bar
from unweight.files.storage import Storage
from unweight.sync.steps import Step, folder_at, route
from unweight.torch.loading.tensors import StoredTensor


class Version(NamedTuple):
    """What tells one state of a tensor from another."""

    entry: TensorEntry
    digests: tuple[str, ...]  # Of its chunks.


@dataclass
class _Blob:
    """The memory of a tensor, or of several that are equal."""

    data: Bytes
    digests: list[str] = field(default_factory=list)
    loan: "weakref.ref[Bytes] | None" = None  # The array under the tensor that a caller was given.

    @property
    def is_lent(self) -> bool:
        return self.loan is not None and self.loan() is not None


class Replica:
    """The weights of one step. `advance` replaces `versions`."""

    def __init__(self) -> None:
        self.versions: dict[str, Version] = {}
        self._blobs: dict[str, _Blob] = {}  # By the name of each tensor that is not empty.
        self._path: Storage | None = None
        self._digest: str | None = None  # None while the memory holds no one step.
        self._has_lent = False

    def view(self, name: str) -> Tensor:
        """A tensor to read until the next `advance`. Equal tensors share their memory."""
        blob = self._blobs.get(name)
        return self._as_tensor(name, blob.data if blob else None)

    def lend(self, name: str) -> Tensor:
        """A tensor that no step writes to while it lives, and that shares memory with no other."""
        if (blob := self._blobs.get(name)) is None:
            return self._as_tensor(name, None)
        if blob.is_lent:
            return self._as_tensor(name, blob.data.copy())
        array = blob.data.view()  # The tensor's storage holds it, and so each of its views does.
        blob.loan, self._has_lent = weakref.ref(array), True
        return self._as_tensor(name, array)

    def _as_tensor(self, name: str, data: Bytes | None) -> Tensor:
        form = StoredTensor(str(self._path), self.versions[name].entry, 0)
        return form() if data is None else torch.from_numpy(data).view(form.dtype).view(form.shape)

    def advance(self, path: str | os.PathLike[str]) -> None:
        """Go to the step at `path`. Damage and missing steps are found before anything is written.

        If it fails once it has written over a tensor, the next call starts from a whole step.
        """
        last = Step(folder_at(path))
        steps = route(last, self._digest)
        versions, held = self.versions, self._digest
        lent = {name: blob for name, blob in self._blobs.items() if blob.is_lent}
        self._digest = None
        try:
            self._follow(steps, last)
        except BaseException:
            blobs = {name: blob for name, blob in (self._blobs | lent).items() if name in versions}
            if held and all(versions[name].digests == _digests(blobs, name) for name in versions):
                self.versions, self._blobs, self._digest = versions, blobs, held
            raise
        self._path, self._digest = last.path, last.digest

    def _follow(self, steps: Iterable[Step], last: Step) -> None:
        """Apply the steps. If a caller may have spoiled their base, try again from a whole one."""
        try:
            for step in steps:
                self._apply(step)
            return
        except CorruptBundle:
            if not (self._has_lent and last.follows):
                raise
        try:
            steps = route(last, None)
        except UnweightError as error:
            raise UnweightError(
                f"{last.path}: cannot be applied, as a step is damaged or a tensor that was "
                "received has been written to; send a whole one"
            ) from error
        for step in steps:
            self._apply(step)

    def _apply(self, step: Step) -> None:
        bundle, file = step.bundle, step.file
        header = bundle.header(file)
        if len(header.segments) != len(file.blobs) or header.trailing_bytes:
            raise UnweightError(f"{step.path}: is a bundle that no WeightSender wrote")
        entries = defaultdict(list)
        for segment, number in zip(header.segments[1:], file.blobs[1:], strict=True):
            assert segment.tensor
            entries[number].append(segment.tensor)
        blobs, bases = self._take_memory(step, entries)

        bundle.expect(bases, transfer_bar)
        jobs = []
        for number, base in bases.items():
            blob, start = blobs[number], 0
            for stored in bundle.chunks(number, entries[number][0].name):
                span = slice(start, start := start + stored.chunk.source_bytes)
                jobs.append((blob, stored, base[span], blob.data[span]))
        with shared_pool(None) as (pool, _):
            found = ordered_map(lambda job: _decode(*job[1:]), jobs, None, len(jobs), pool)
            for (blob, *_), chunk_digest in zip(jobs, found, strict=True):
                blob.digests.append(chunk_digest)

        digests = [digest(stored.decode()) for stored in bundle.chunks(file.blobs[0], "the header")]
        digests += [found for number in file.blobs[1:] for found in blobs[number].digests]
        if digest_of_chunks(digests) != step.digest:
            raise CorruptBundle(f"{step.path}: is damaged, and does not give the weights sent")
        self.versions = {e.name: Version(e, _digests(self._blobs, e.name)) for e in header.tensors}

    def _take_memory(
        self, step: Step, entries: dict[int, list[TensorEntry]]
    ) -> tuple[dict[int, _Blob], dict[int, Bytes]]:
        """The memory of each blob of the step, and the base of each that must be decoded.

        A blob takes over its base's memory, or its first tensor's, if nothing else needs that.
        """
        records = {number: step.bundle.manifest.blobs[number].base for number in entries}
        donors = {n: (base or entries[n])[0].name for n, base in records.items()}
        old = {number: self._blobs.get(name) for number, name in donors.items()}
        uses = Counter(map(id, old.values()))
        self._blobs = {}  # This frees the memory of all other tensors.
        blobs, bases = {}, {}
        for number, name in donors.items():
            donor, size = old.pop(number), step.bundle.check_size(number, name)
            if donor is None or donor.data.size != size:
                if records[number]:
                    raise CorruptBundle(f"{step.path}: needs a {name} that the step before lacks")
                donor = None
            if donor and self._is_unchanged(step, number, entries[number], donor):
                blob = donor
            else:
                is_free = donor and not donor.is_lent and uses[id(donor)] == 1
                blob = _Blob(donor.data if donor and is_free else np.empty(size, np.uint8))
                bases[number] = (donor if donor and records[number] else blob).data
            blobs[number] = blob
            self._blobs.update((entry.name, blob) for entry in entries[number])
        return blobs, bases

    def _is_unchanged(
        self, step: Step, number: int, entries: list[TensorEntry], donor: _Blob
    ) -> bool:
        """Whether a blob is its base, and each of its tensors is what it was."""
        chunks, digests = step.bundle.manifest.blobs[number].chunks, tuple(donor.digests)
        return all(chunk.encoding == "same" for chunk in chunks) and all(
            self.versions.get(entry.name) == (entry, digests) for entry in entries
        )


def _digests(blobs: dict[str, _Blob], name: str) -> tuple[str, ...]:
    return tuple(blobs[name].digests) if name in blobs else ()


def _decode(stored: StoredChunk, base: Bytes, out: Bytes) -> str:
    """Decode a chunk against the last step's, which may lie in `out`, and return its digest."""
    stored._replace(read_base=stored.read_base and (lambda: base)).decode(out)
    return digest(out)
