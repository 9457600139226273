"""A reader's copy of the weights, which each step is applied to in place."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unweight.bundle.digests import digest_of_chunks
from unweight.bundle.header import Tensor as TensorEntry
from unweight.bundle.pieces import Piece
from unweight.codec.chunks import digest
from unweight.codec.layout import Bytes
from unweight.codec.workers import ordered_map, shared_pool
from unweight.errors import CorruptBundle, UnweightError
from unweight.sync.steps import Step, route
from unweight.torch.loading.tensors import StoredTensor


class Version(NamedTuple):
    """What tells one state of a tensor from another."""

    entry: TensorEntry
    digests: tuple[str, ...]  # Of its chunks.


class _Blob(NamedTuple):
    """The memory of a tensor, or of several that are equal."""

    data: Bytes
    digests: list[str]


class Replica:
    """The weights of one step. `advance` replaces `versions`, and writes to the tensors."""

    def __init__(self) -> None:
        self.versions: dict[str, Version] = {}
        self._blobs: dict[str, _Blob] = {}  # By the name of each tensor that is not empty.
        self._path: Path | None = None
        self._digest: str | None = None  # None while the memory holds no one step.

    def tensor(self, name: str) -> Tensor:
        form = StoredTensor(str(self._path), self.versions[name].entry, 0)
        if name not in self._blobs:
            return form()
        return torch.from_numpy(self._blobs[name].data).view(form.dtype).view(form.shape)

    def advance(self, path: str | os.PathLike[str]) -> None:
        """Go to the step at `path`. Damage and missing steps are found before anything is written.

        A step that passes its checksums and still decodes wrongly is undone from the folder.
        """
        before = self._path
        try:
            self._go_to(Path(os.path.realpath(path)))
        except UnweightError:
            if before and not self._digest:
                with suppress(UnweightError):  # Then the next call starts from a whole step.
                    self._go_to(before)
            raise

    def _go_to(self, path: Path) -> None:
        last = Step(path)
        steps = route(last, self._digest)
        self._digest = None
        for step in steps:
            self._apply(step)
        self._path, self._digest = path, last.digest

    def _apply(self, step: Step) -> None:
        bundle, file = step.bundle, step.file
        header = bundle.header(file)
        if len(header.segments) != len(file.blobs) or header.trailing_bytes:
            raise UnweightError(f"{step.path}: is a bundle that no WeightSender wrote")
        names = defaultdict(list)
        for segment, number in zip(header.segments[1:], file.blobs[1:], strict=True):
            names[number].append(segment.label)
        blobs = self._take_memory(step, names)

        jobs = []
        for number, blob in blobs.items():
            pieces, start = bundle.pieces(number, names[number][0]), 0
            if all(piece.chunk.encoding == "same" for piece in pieces):
                continue
            blob.digests.clear()
            for piece in pieces:
                jobs.append((blob, piece, blob.data[start : start + piece.chunk.source_bytes]))
                start += piece.chunk.source_bytes
        with shared_pool(None) as (pool, _):
            found = ordered_map(lambda job: _decode(*job[1:]), jobs, None, len(jobs), pool)
            for (blob, *_), chunk_digest in zip(jobs, found, strict=True):
                blob.digests.append(chunk_digest)

        digests = [digest(piece.decode()) for piece in bundle.pieces(file.blobs[0], "the header")]
        digests += [found for number in file.blobs[1:] for found in blobs[number].digests]
        if digest_of_chunks(digests) != step.digest:
            raise CorruptBundle(
                f"{step.path}: does not give the weights that were sent: it is damaged, or a "
                "tensor of the receiver's was written to"
            )
        held = {name: tuple(blob.digests) for name, blob in self._blobs.items()}
        self.versions = {e.name: Version(e, held.get(e.name, ())) for e in header.tensors}

    def _take_memory(self, step: Step, names: dict[int, list[str]]) -> dict[int, _Blob]:
        """Give each blob of the step its base's memory, or else what its first tensor had."""
        bases = {number: step.bundle.manifest.blobs[number].base for number in names}
        donors = {n: base[0].name if base else names[n][0] for n, base in bases.items()}
        old = {number: self._blobs.get(name) for number, name in donors.items()}
        self._blobs = {}  # This frees the memory of all other tensors.
        blobs, taken = {}, set()
        for number, name in donors.items():
            blob, size = old.pop(number), step.bundle.check_size(number, name)
            if blob is None or blob.data.size != size:
                if bases[number]:
                    raise CorruptBundle(f"{step.path}: needs a {name} that the step before lacks")
                blob = _Blob(np.empty(size, np.uint8), [])
            elif id(blob) in taken:  # Tensors that were equal have parted.
                blob = _Blob(blob.data.copy(), blob.digests.copy())
            taken.add(id(blob))
            blobs[number] = blob
            self._blobs.update(dict.fromkeys(names[number], blob))
        return blobs


def _decode(piece: Piece, data: Bytes) -> str:
    """Turn a chunk of the last step into this step's, and return its digest."""
    if piece.chunk.encoding != "same":
        piece._replace(read_base=piece.read_base and (lambda: data)).decode(data)
    return digest(data)
