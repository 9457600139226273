"""Writes a bundle: its containers and loose files, and last its manifest."""

from collections.abc import Hashable, Iterable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from unweight.bundle import containers
from unweight.bundle.containers import HEADER_BYTES, container_header
from unweight.bundle.manifest import NEWEST_FORMAT, BaseTensor, Blob, Manifest, TermEntry
from unweight.codec.chunks import Chunk
from unweight.codec.layout import Bytes
from unweight.files.names import CONTAINER_NAME, MANIFEST_NAME, container_number
from unweight.files.storage import Output, Storage


class Encoded(NamedTuple):
    """A chunk and its bytes. Chunks of one `identity` decode to the same."""

    chunk: Chunk
    stored: Bytes
    identity: Hashable
    term: tuple[TermEntry, Bytes] | None = None  # The low-rank term that it uses, and its bytes.


class BundleWriter:
    """Fills `storage` with a bundle in the newest format. Identical blobs are stored once.

    Add the blobs and the loose files, `close` it, and then `commit` a manifest of its `blobs`.
    """

    def __init__(self, storage: Storage, to_be_mapped: bool = False) -> None:
        self.storage = storage
        self.blobs: list[Blob] = []
        self._to_be_mapped = to_be_mapped
        self._known: dict[tuple[Hashable, ...], int] = {}
        self._first_chunks: set[Hashable] = set()  # Of each known blob.
        # In a bucket, the containers of an earlier bundle stay until this one is whole.
        self._number = max(map(container_number, storage.names()), default=0)
        self._container: Output | None = None

    def add_blob(
        self, encoded: Iterable[Encoded], source_bytes: int, base: tuple[BaseTensor, ...] = ()
    ) -> int:
        """Store one blob and return its index. A blob never spans two containers."""
        container = self._container_for(source_bytes)
        start, identities = container.size, []
        chunks: list[Chunk] = []
        terms: list[TermEntry] = []
        for chunk, stored, identity, term in encoded:
            if not chunks:
                container.may_truncate(identity in self._first_chunks)
                self._first_chunks.add(identity)
            if term and term[0] not in terms[-1:]:
                terms.append(term[0])
                container.write(term[1])
            container.write(stored)
            chunks.append(chunk)
            identities.append(identity)
        key = tuple(identities)
        # Were two checksums to collide, reading the bundle back would show it.
        if key in self._known:
            container.truncate(start)
        else:
            self._known[key] = len(self.blobs)
            uses_base = any(chunk.base_digest for chunk in chunks)
            base = base if uses_base else ()
            self.blobs.append(Blob(self._number, tuple(chunks), base, tuple(terms)))
        return self._known[key]

    def add_loose(self, name: str, parts: Iterable[Bytes]) -> None:
        with closing(self.storage.create(name)) as file:
            for part in parts:
                file.write(part)

    def close(self) -> None:
        """End the last container. One that holds no blob is removed."""
        if container := self._container:
            self._container = None
            container.close()
            if not self.blobs or self.blobs[-1].container != self._number:
                self.storage.remove(CONTAINER_NAME.format(self._number))

    def commit(self, manifest: Manifest) -> None:
        self.add_loose(MANIFEST_NAME, [np.frombuffer(manifest.to_bytes(), np.uint8)])

    def _container_for(self, source_bytes: int) -> Output:
        size = self._container.size if self._container else 0
        if size > HEADER_BYTES and size + source_bytes > containers.MAX_CONTAINER_BYTES:
            self.close()
        if self._container is None:
            self._number += 1
            name = CONTAINER_NAME.format(self._number)
            self._container = self.storage.create(name, self._to_be_mapped)
            self._container.write(np.frombuffer(container_header(NEWEST_FORMAT), np.uint8))
        return self._container
