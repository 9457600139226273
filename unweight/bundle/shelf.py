"""The bundles that lie in one folder, known by their manifests alone."""

import os
import posixpath
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from unweight.bundle.link import Link, forget_frames
from unweight.bundle.manifest import BaseRecord, open_manifest
from unweight.checkpoint.hub import Location
from unweight.errors import UnweightError
from unweight.files.names import is_bundle, model_name


@dataclass(eq=False)
class Entry:
    """What is kept of a bundle's manifest, which can be large. If that is unreadable, `fault`."""

    path: Path
    fault: UnweightError | None = None
    base: BaseRecord | None = None
    hub: dict[str, str] | None = None
    sha256: dict[str, str | None] = field(default_factory=dict)
    blob_sizes: Counter[int] = field(default_factory=Counter)
    sketch: dict[str, str] = field(default_factory=dict)
    source_bytes: int = 0

    @classmethod
    def read(cls, path: Path) -> "Entry":
        try:
            manifest = open_manifest(path)
        except UnweightError as error:
            return cls(path, forget_frames(error))
        return cls(
            path,
            base=manifest.base,
            hub=manifest.hub,
            sha256={file.path: file.sha256 for file in manifest.files},
            blob_sizes=Counter(blob.source_bytes for blob in manifest.blobs),
            sketch=manifest.sketch or {},
            source_bytes=sum(file.size for file in manifest.files),
        )

    @property
    def name(self) -> str:
        return self.path.name

    def locate(self) -> Location:
        if self.fault:
            raise self.fault
        return Location(self.path, self.name)

    def is_named_by(self, record: BaseRecord) -> bool:
        """Whether it was made from the recorded commit, or is called as the base was."""
        if record.hub and record.hub == self.hub:
            return True
        return model_name(posixpath.basename(record.name)) == model_name(self.name)

    def may_serve(self, link: Link) -> bool:
        """False if its manifest rules it out."""
        if self.path == link.path:
            return False
        if self.fault or has_digests(self.sha256, link.record):
            return True
        if self.base == link.record and (link.record.hub or link.record.sha256):
            return False  # It needs the very base that is being sought.
        return self.blob_sizes.keys() >= link.blob_sizes


def has_digests(sha256: dict[str, str | None], record: BaseRecord) -> bool:
    """Whether files with those digests are the very ones that a delta was made against."""
    return record.sha256 is not None and record.sha256.items() <= sha256.items()


class Shelf:
    """The bundles in `folder`. It is listed when that is first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.realpath(folder))

    @cached_property
    def entries(self) -> dict[str, Entry]:
        try:
            names = sorted(os.listdir(self.folder))
        except OSError:
            return {}
        paths = (self.folder / name for name in names if not name.startswith("."))
        return {path.name: Entry.read(path) for path in paths if is_bundle(path)}

    def without(self, names: set[str]) -> "Shelf":
        shelf = Shelf(self.folder)
        shelf.entries = {name: e for name, e in self.entries.items() if name not in names}
        return shelf
