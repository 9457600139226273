"""A bundle as the `Model` that it was made from, read with no dense copy."""

from dataclasses import dataclass
from pathlib import Path

from unweight.bundle.manifest import StoredFile
from unweight.bundle.reader import Bundle
from unweight.checkpoint.hub import Location
from unweight.checkpoint.model import Model, SourceFile, with_twins
from unweight.files.names import MANIFEST_NAME
from unweight.files.storage import Readable


@dataclass(frozen=True)
class BundledFile(SourceFile):
    """A source file that lies in a bundle."""

    bundle: Bundle
    stored: StoredFile

    def open(self) -> Readable:
        return self.bundle.open(self.stored)

    def check_unchanged(self) -> None:
        """Do nothing. Each chunk has passed its checksum, which a change would have failed."""


@dataclass(frozen=True)
class BundledModel(Model):
    """The files that a bundle was opened for."""

    bundle: Bundle

    @classmethod
    def of(cls, bundle: Bundle, location: Location) -> "BundledModel":
        files: list[SourceFile] = []
        for file in bundle.files:
            header = bundle.header(file) if file.kind == "weights" else None
            facts = file.path, location.path / file.path, file.size, (), header, file.executable
            files.append(BundledFile(*facts, bundle, file))
        blobs = {file.path: file.blobs or file.path for file in bundle.files}
        files = with_twins(files, lambda file: blobs[file.name])
        return cls(location, files, bundle.manifest.omitted, bundle)

    @property
    def hub(self) -> dict[str, str] | None:
        return self.bundle.manifest.hub

    @property
    def paths(self) -> list[Path]:
        return [self.location.path / MANIFEST_NAME]

    def close(self) -> None:
        self.bundle.close()

    def check_unchanged(self) -> None:
        self.bundle.check_unchanged()
