"""What a catalog knows of one model or bundle: no more than a summary of its manifest."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from unweight.bundle.chunks import BaseRange, base_ranges
from unweight.bundle.manifest import (
    BaseRecord,
    Blob,
    Manifest,
    check_manifest_unchanged,
    open_manifest,
)
from unweight.checkpoint.header import SMALL_TENSOR_BYTES
from unweight.checkpoint.hub import Location
from unweight.delta import places
from unweight.errors import UnweightError
from unweight.files.names import holds_bundle
from unweight.files.storage import Storage

Item = TypeVar("Item")


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of the items, evenly spaced."""
    count = min(count, len(items))
    return [items[len(items) * (2 * i + 1) // (2 * count)] for i in range(count)]


@dataclass(eq=False)
class Entry:
    """A plain model or a bundle, which may be a delta or a base."""

    location: Location  # Where it is read, and what messages call it.
    place: Storage  # Where it is, with links resolved. For a staged bundle, where it will be.
    is_bundle: bool = True
    fault: UnweightError | None = None  # Why it cannot be opened, if it cannot.

    # What it holds.
    prefix: bytes = b""  # Of its manifest.
    names: frozenset[str] = frozenset()
    digests: frozenset[str] = frozenset()
    blob_sizes: frozenset[int] = frozenset()
    sketch: dict[str, str] = field(default_factory=dict)
    source_bytes: int = 0
    is_step: bool = False
    # The digests that it has given for each sampled range, or None if that could not be read.
    sampled: dict[Hashable, frozenset[str] | None] = field(default_factory=dict)

    # What it needs of a base, if it is a delta.
    record: BaseRecord | None = None
    base_digests: frozenset[str] = frozenset()
    base_files: frozenset[str] = frozenset()
    base_blob_sizes: frozenset[int] = frozenset()
    sample: tuple[BaseRange, ...] = ()  # A few ranges that tell bases apart.

    @classmethod
    def read(cls, location: Location, place: Storage | None = None) -> "Entry":
        storage = location.storage
        entry = cls(location, place or storage.folder("."), holds_bundle(storage.names()))
        if entry.is_bundle:
            try:
                entry.summarize(open_manifest(storage))
            except UnweightError as error:
                entry.fault = error.without_frames()
        return entry

    def summarize(self, manifest: Manifest, used: Sequence[Blob] = ()) -> None:
        """Fill it in from its manifest. If only some blobs are `used`, it needs less of a base."""
        self.prefix, self.sketch = manifest.prefix, manifest.sketch or {}
        self.names = frozenset(file.path for file in manifest.files)
        self.digests = frozenset(d for file in manifest.files for d in manifest.digests_of(file))
        self.blob_sizes = frozenset(blob.source_bytes for blob in manifest.blobs)
        self.source_bytes = sum(file.size for file in manifest.files)
        self.is_step = any(file.sha256 is None for file in manifest.files)
        if not manifest.base:
            return
        blobs = [blob for blob in used if blob.base] or [b for b in manifest.blobs if b.base]
        tensors = [tensor for blob in blobs for tensor in blob.base if tensor.file]
        self.record, self.base_digests = manifest.base, frozenset(manifest.base.digests.values())
        self.base_files = frozenset(str(tensor.file) for tensor in tensors)
        sizes = (tensor.base_bytes for tensor in tensors if tensor.offset is None)
        self.base_blob_sizes = frozenset(size for size in sizes if size >= SMALL_TENSOR_BYTES)
        ranges = [
            (needed, chunk.encoding != "same")
            for blob in blobs
            for chunk, needed in zip(blob.chunks, base_ranges(blob), strict=True)
            if needed
        ]
        # Relatives share the tensors that are not trained, so those that changed say more.
        picked = spread([pair for pair in ranges if pair[1]], 3) + spread(ranges, 2)
        self.sample = tuple(dict.fromkeys(needed for needed, _ in picked))

    def __str__(self) -> str:
        return self.location.hub["repo"] if self.location.hub else str(self.location.storage)

    @property
    def name(self) -> str:
        return self.place.name

    @cached_property
    def recorded_places(self) -> list[Storage]:
        """Where a delta's record leads: its relative path first, and then any absolute one."""
        paths = filter(None, (self.record.relative, self.record.path) if self.record else ())
        return [place for path in paths for place in places.follow(self.place, path)]

    @property
    def recorded_place(self) -> Storage | None:
        """Where a delta's base would be if it had not moved, or had moved with the delta."""
        return self.recorded_places[0] if self.recorded_places else None

    @property
    def base_name(self) -> str:
        """What to call a delta's base when it is not found."""
        assert self.record, "only a delta has a base"
        hub, path = self.record.hub, self.record.path
        return hub["repo"] if hub else str(path or self.recorded_place or self.record.relative)

    def has_digests_for(self, delta: "Entry") -> bool:
        """Whether it holds the very files that `delta` was made against."""
        return bool(delta.base_digests) and delta.base_digests <= self.digests

    def may_serve(self, delta: "Entry") -> bool:
        """Whether it could be the base of `delta`, for all that the manifests say."""
        if self.fault or self.place == delta.place:
            return False
        has_sizes = not self.is_bundle or self.blob_sizes >= delta.base_blob_sizes
        return has_sizes or self.has_digests_for(delta)

    def check_unchanged(self) -> None:
        """Raise `InputChanged` if the bundle has been replaced or removed since it was read."""
        check_manifest_unchanged(self.location.storage, self.prefix)
