"""A step: a bundle of one weights file, which names the step that it follows by its digest."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator

import numpy as np

from unweight.bundle.chunks import StoredChunk
from unweight.bundle.reader import Bundle
from unweight.checkpoint.header import Tensor as TensorEntry
from unweight.codec.layout import Bytes, padded
from unweight.codec.workers import ordered_map
from unweight.errors import UnweightError
from unweight.files.local import Folder
from unweight.files.names import as_local
from unweight.files.progress import transfer_bar
from unweight.files.remote import RemoteFile, as_remote
from unweight.files.storage import Storage

WEIGHTS_NAME = "model.safetensors"

# A remote step up to this share of its weights is fetched once, to be checked and then applied.
_MAX_KEPT_SHARE = 1 / 8


def folder_at(given: str | os.PathLike[str]) -> Storage:
    """The folder at a URL, or at a local path with its links resolved."""
    return as_remote(given) or Folder(as_local(given)).folder(".")


def safetensors_header(tensors: Iterable[tuple[TensorEntry, int]]) -> Bytes:
    """The length field and the header of a file of tensors with those sizes, in that order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for (name, dtype, shape), size in tensors:
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(padded(len(text), 8))
    return np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8)


class Step:
    """A bundle that a sender wrote."""

    def __init__(self, path: Storage) -> None:
        if not path.exists():
            raise UnweightError(f"{path}: does not exist")
        self.path = path
        self.bundle = Bundle(path)
        self.bundle.open_containers()
        manifest = self.bundle.manifest
        self.file, *others = manifest.files
        # The digest of its base, or None if it is whole.
        self.follows = manifest.base.digests.get(WEIGHTS_NAME) if manifest.base else None
        if others or self.file.sha256 or bool(manifest.base) != bool(self.follows):
            raise UnweightError(f"{path}: is a bundle that no WeightSender wrote")
        self.digest = str(self.file.xxh3)  # Of its weights, whatever they are stored against.

    def check(self) -> None:
        """Check every stored byte against its checksum, without decoding any."""
        bundle = self.bundle
        blobs = range(len(bundle.manifest.blobs))
        if bundle.bundle_bytes <= _MAX_KEPT_SHARE * bundle.source_bytes:
            for container in bundle.open_containers():
                if isinstance(container, RemoteFile):
                    container.keep(transfer_bar)
        bundle.expect(blobs, transfer_bar)
        chunks = (stored for blob in blobs for stored in bundle.chunks(blob, WEIGHTS_NAME))
        # Starting threads costs more than checking a delta.
        for _ in ordered_map(_check_chunk, chunks, 1 if self.follows else None):
            pass

    def previous(self) -> "Step":
        """The step that this one follows, which lies beside it."""
        base = self.bundle.manifest.base
        assert base
        path = self.path.folder(str(base.relative))
        if not path.exists():
            fault = "is missing"
        elif (step := Step(path)).digest != self.follows:
            fault = "holds other weights"
        else:
            return step
        raise UnweightError(
            f"{self.path}: needs the step before it, and {path} {fault}; send a whole one"
        )


def _check_chunk(stored: StoredChunk) -> None:
    with stored.named_errors():
        stored.chunk.check(stored.container.read(stored.offset, stored.chunk.stored_bytes))


def route(last: Step, held: str | None) -> Iterator[Step]:
    """The steps to apply, in order, to go from the weights whose digest is `held` to `last`.

    All have been checked when it returns. Each is opened again in its turn, as there may be
    thousands.
    """
    earlier: dict[Storage, None] = {}

    def check(step: Step) -> None:
        # With no weights to lose, a whole step is not worth fetching twice.
        if held or step.follows or not step.path.is_remote:
            step.check()

    check(step := last)
    if last.digest == held:
        return iter(())
    while step.follows not in (None, held):
        step = step.previous()
        if step.path in earlier:
            raise UnweightError(f"{step.path}: would be its own base; send a whole one")
        check(step)
        earlier[step.path] = None
    return itertools.chain(map(Step, reversed(earlier)), [last])
