"""A plain model at a URL, which can be the base of a delta."""

import posixpath
from collections.abc import Collection
from dataclasses import dataclass

from unweight.checkpoint.folder import NoWeights, index_shards
from unweight.checkpoint.header import read_header
from unweight.checkpoint.hub import Location
from unweight.checkpoint.model import Model, SourceFile
from unweight.errors import UnweightError
from unweight.files.limits import MAX_FILES, MAX_HEADER_BYTES
from unweight.files.names import MANIFEST_NAME, is_named_as_tensors, is_weights
from unweight.files.remote import RemoteFile, RemoteFolder
from unweight.files.storage import Readable


@dataclass(frozen=True)
class _RemoteSourceFile(SourceFile):
    file: RemoteFile

    def open(self) -> Readable:
        return self.file

    def check_unchanged(self) -> None:
        self.file.check_unchanged()


def open_remote_model(location: Location, wanted: Collection[str] = ()) -> Model:
    """The tensor files at a URL, or only the `wanted` ones if it has them all."""
    folder = location.remote
    assert folder, "open_model opens a local one"
    found = {name: folder.open(name) for name in sorted(wanted)}
    if not found or not all(found.values()):
        found = {name: folder.open(name) for name in _tensor_files(folder)}
    files: list[SourceFile] = []
    for name, file in found.items():
        if file is None:
            raise UnweightError("is missing", path=folder.path_of(name), hint="upload it again")
        header = read_header(file) if is_weights(name) else None
        path = location.path / name
        files.append(_RemoteSourceFile(name, path, file.size, (), header, False, file))
    return Model(location, files, {})


def _tensor_files(folder: RemoteFolder) -> list[str]:
    names = folder.all_names()
    manifests = [name for name in names if posixpath.basename(name) == MANIFEST_NAME]
    bundles = tuple(name.removesuffix(MANIFEST_NAME) for name in manifests)
    if folder.url.is_web and names and names[0].endswith(".index.json"):
        names = _shards(folder, names[0])
    names = [
        n for n in names if (is_weights(n) or is_named_as_tensors(n)) and not n.startswith(bundles)
    ]
    if not names:
        raise NoWeights("is no bundle, and no folder of a model", path=folder)
    if len(names) > MAX_FILES:
        raise UnweightError(f"holds more than {MAX_FILES:,} files, the limit", path=folder)
    return names


def _shards(folder: RemoteFolder, index: str) -> list[str]:
    file = folder.open(index)
    try:
        text = file.read(0, min(file.size, MAX_HEADER_BYTES)).tobytes() if file else b""
        return sorted(index_shards(text))
    except ValueError as error:
        raise UnweightError(str(error), path=folder.path_of(index)) from None
