"""The manifest: which chunks make up each source file. docs/format.md specifies it."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from unweight._native import MAX_CHUNK_SOURCE_BYTES
from unweight.codec.casts import WIDTHS
from unweight.codec.chunks import BASE_ENCODINGS, FORMAT_ENCODINGS, Chunk, checksum
from unweight.codec.layout import CHUNK_ALIGNMENT
from unweight.errors import CorruptBundle, UnweightError
from unweight.files.limits import MAX_FILES, MAX_FOLDER_DEPTH, MAX_MANIFEST_BYTES, parse_json
from unweight.files.local import InputFile
from unweight.files.names import MANIFEST_NAME, is_bundle, is_bundle_part

NEWEST_FORMAT = max(FORMAT_ENCODINGS)
REDOWNLOAD = "download or compress the bundle again"

_PREFIX = b'{"checksum":"%016x",'
_PREFIX_BYTES = len(_PREFIX % 0)
_PATH = r"[^\0\ud800-\udc7f\udd00-\udfff]+"
_XXH3 = "[0-9a-f]{32}"
_SHA256 = "[0-9a-f]{64}"


class BaseRecord(NamedTuple):
    """Where a delta's base was: on the Hub, or at a path, both absolute and from the bundle."""

    path: str | None
    relative: str | None
    hub: dict[str, str] | None
    sha256: dict[str, str] | None = None  # Of each file that was used, if the base was a bundle.

    @property
    def name(self) -> str:
        return self.hub["repo"] if self.hub else str(self.path)


class BaseTensor(NamedTuple):
    """A tensor of the base. With no file, it is so many zeros, where the base had no match."""

    file: str | None
    name: str
    size: int
    cast: tuple[str, str] | None = None  # Its type in the base, and the type that `size` is of.
    offset: int | None = None  # Where it lies in a file that is not safetensors. It has no name.

    @property
    def base_bytes(self) -> int:
        """Its size in the base."""
        source, target = map(WIDTHS.__getitem__, self.cast) if self.cast else (1, 1)
        return self.size // target * source


class Blob(NamedTuple):
    """The chunks of one tensor or other segment. They lie end to end in one container."""

    container: int
    chunks: tuple[Chunk, ...]
    base: tuple[BaseTensor, ...] = ()  # Joined, they are what its deltas are against.

    @property
    def source_bytes(self) -> int:
        return sum(chunk.source_bytes for chunk in self.chunks)

    @property
    def stored_bytes(self) -> int:
        return sum(chunk.stored_bytes for chunk in self.chunks)


class StoredFile(NamedTuple):
    path: str
    kind: str  # weights, embedded or loose
    size: int
    sha256: str | None  # A step of weight sync has none.
    blobs: tuple[int, ...]  # Empty for a loose file.
    xxh3: str | None = None  # Release 0.1 wrote none.


@dataclass(frozen=True)
class Manifest:
    purpose: str
    only: str | None
    hub: dict[str, str] | None
    omitted: dict[str, str]
    files: list[StoredFile]
    blobs: list[Blob]  # In the order in which they are stored.
    format: int = 1
    base: BaseRecord | None = None
    follows: str | None = None  # In weight sync, the `xxh3` of the step before.
    sketch: dict[str, str] | None = None  # In a store, a few weights that show its lineage.

    def to_bytes(self) -> bytes:
        """One line of ASCII with no line ending, so that no text conversion can alter it."""
        base_files = sorted({t.file for blob in self.blobs for t in blob.base if t.file})
        numbers = {file: number for number, file in enumerate(base_files)}
        body: dict[str, Any] = {
            "format": self.format,
            "for": self.purpose,
            "only": self.only,
            "hub": self.hub,
            "omitted": self.omitted,
            "files": [file._asdict() for file in self.files],
            "blobs": [_blob_entry(blob, numbers) for blob in self.blobs],
        }
        if self.format > 1:
            body["base"] = self.base and _base_entry(self.base, base_files)
        optional = {"follows": self.follows, "sketch": self.sketch}
        return seal(body | {key: value for key, value in optional.items() if value is not None})


def needs_format_3(files: list[StoredFile], blobs: list[Blob]) -> bool:
    return (
        all(file.kind != "weights" for file in files)
        or any(file.sha256 is None for file in files)
        or any(t.cast or t.offset is not None for blob in blobs for t in blob.base)
    )


def _base_entry(base: BaseRecord, files: list[str]) -> dict[str, Any]:
    entry = {"path": base.path, "relative": base.relative, "hub": base.hub, "files": files}
    return entry | ({"sha256": [base.sha256[file] for file in files]} if base.sha256 else {})


def _blob_entry(blob: Blob, file_numbers: dict[str, int]) -> dict[str, Any]:
    chunks = [[*c[:3], f"{c.checksum:016x}", *filter(None, [c.base_digest])] for c in blob.chunks]
    entry = {"container": blob.container, "chunks": chunks}
    if blob.base:
        entry["base"] = [
            [file_numbers[file], name if offset is None else offset, size, *(cast or ())]
            if file
            else size
            for file, name, size, cast, offset in blob.base
        ]
    return entry


def seal(body: dict[str, Any]) -> bytes:
    rest = json.dumps(body, separators=(",", ":")).encode()[1:]
    return _PREFIX % checksum(rest) + rest


def open_manifest(folder: Path) -> Manifest:
    if not folder.is_dir():
        raise UnweightError(f"{folder}: is a file, and a bundle is a folder")
    if not (folder / MANIFEST_NAME).exists():
        if is_bundle(folder):
            raise CorruptBundle(f"{folder / MANIFEST_NAME}: is missing; {REDOWNLOAD}")
        raise UnweightError(
            f"{folder}: is not a bundle, as it has no {MANIFEST_NAME}; "
            "`unweight compress` makes one"
        )
    return read_manifest(folder / MANIFEST_NAME)


def own_files(folder: Path) -> list[str]:
    """The files in `folder` that belong to a bundle there, and go when it is replaced."""
    if not is_bundle(folder):
        return []
    names = list(filter(is_bundle_part, os.listdir(folder)))
    with suppress(UnweightError):
        files = read_manifest(folder / MANIFEST_NAME).files
        names += [file.path for file in files if file.kind == "loose"]
    return names


def read_manifest(path: Path) -> Manifest:
    file = InputFile(path)
    if file.size > MAX_MANIFEST_BYTES:
        raise CorruptBundle(f"{path}: is larger than {MAX_MANIFEST_BYTES >> 20} MiB, the limit")
    return parse_manifest(file.read(0, file.size).tobytes(), path)


def parse_manifest(data: bytes, path: Path) -> Manifest:
    if data[:_PREFIX_BYTES] != _PREFIX % checksum(data[_PREFIX_BYTES:]):
        raise CorruptBundle(f"{path}: fails its checksum; {REDOWNLOAD}")
    try:
        body = parse_json(data, MAX_MANIFEST_BYTES // 24)
        version = _integer(body["format"], 1)
        if version > NEWEST_FORMAT:
            raise UnweightError(
                f"{path}: is in format {version} and this release reads up to {NEWEST_FORMAT}; "
                "upgrade unweight"
            )
        return _parse(body, version)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorruptBundle(f"{path}: is not a valid manifest: {error}") from None


def _parse(body: dict[str, Any], version: int) -> Manifest:
    _require(len(body["files"]) <= MAX_FILES, f"it lists more than {MAX_FILES:,} files")
    base = body["base"] if version > 1 else None
    base_files = [] if base is None else [_text(file, _PATH) for file in base["files"]]
    blobs = [_parse_blob(entry, version, base_files) for entry in body["blobs"]]
    _require((base is not None) == any(blob.base for blob in blobs), "its base is unused or absent")
    steps = zip([Blob(0, ()), *blobs], blobs, strict=False)
    _require(all(b.container - a.container in (0, 1) for a, b in steps), "a container is skipped")
    _require(all(blob.chunks for blob in blobs), "a blob has no chunks")
    blob_sizes = [blob.source_bytes for blob in blobs]
    files = [_parse_file(entry, blob_sizes) for entry in body["files"]]
    _require(len({file.path for file in files}) == len(files), "a file is listed twice")
    _require(bool(blobs), "it lists no weights")
    _require(version > 2 or not needs_format_3(files, blobs), "it needs a later format")
    follows, sketch = body.get("follows"), body.get("sketch")
    # An unused blob would be bytes that no check ever reads.
    _require(len({i for file in files for i in file.blobs}) == len(blobs), "a blob is unused")
    return Manifest(
        purpose=_text(body["for"]),
        only=None if body["only"] is None else _text(body["only"]),
        hub=_parse_hub(body["hub"]),
        omitted={path: _text(reason) for path, reason in body["omitted"].items()},
        files=files,
        blobs=blobs,
        format=version,
        base=None if base is None else _parse_base(base, blobs),
        follows=None if follows is None else _text(follows, _XXH3),
        sketch=None if sketch is None else {k: _text(v, "[0-9a-f]{64}") for k, v in sketch.items()},
    )


def _parse_hub(entry: Any) -> dict[str, str] | None:
    return None if entry is None else {key: _text(entry[key]) for key in ("repo", "commit")}


def _parse_base(entry: dict[str, Any], blobs: list[Blob]) -> BaseRecord:
    sha256 = None
    if entry.get("sha256") is not None:
        listed = dict(zip(entry["files"], entry["sha256"], strict=True))
        sha256 = {t.file: _text(listed[t.file], _SHA256) for b in blobs for t in b.base if t.file}
    if (hub := _parse_hub(entry["hub"])) is None:
        path, relative = _text(entry["path"], f"(?=/){_PATH}"), _text(entry["relative"], _PATH)
        return BaseRecord(path, relative, None, sha256 or None)
    # They become parts of an address, and of a path in the cache.
    _text(hub["repo"], r"\w[\w.-]*/\w[\w.-]*")
    _text(hub["commit"], "[0-9a-f]{40}")
    return BaseRecord(None, None, hub, sha256 or None)


def _parse_blob(entry: dict[str, Any], version: int, base_files: list[str]) -> Blob:
    chunks = tuple(_parse_chunk(chunk, version) for chunk in entry["chunks"])
    blob = Blob(_integer(entry["container"], 1), chunks)
    if not any(chunk.base_digest for chunk in chunks):
        return blob
    base = tuple(_parse_base_tensor(tensor, base_files) for tensor in entry["base"])
    _require(sum(t.size for t in base) == blob.source_bytes, "a blob's base has the wrong size")
    return blob._replace(base=base)


def _parse_base_tensor(entry: Any, base_files: list[str]) -> BaseTensor:
    if not isinstance(entry, list):
        return BaseTensor(None, "", _integer(entry, 1))
    file, where, size, *types = entry
    tensor = BaseTensor(base_files[_integer(file, 0)], "", _integer(size, 1))
    if types:
        source, target = (_text(dtype, "|".join(WIDTHS)) for dtype in types)
        _require(source != target and tensor.size % WIDTHS[target] == 0, "a cast is malformed")
        tensor = tensor._replace(cast=(source, target))
    if isinstance(where, str):
        return tensor._replace(name=where)
    return tensor._replace(offset=_integer(where, 0))


def _parse_chunk(entry: list[Any], version: int) -> Chunk:
    encoding, source_bytes, stored_bytes, digest, *rest = entry
    _require(encoding in FORMAT_ENCODINGS[version], f"unknown encoding {encoding!r:.40}")
    _require(len(rest) == (encoding in BASE_ENCODINGS), "a chunk is malformed")
    _require(_integer(stored_bytes, 0) % CHUNK_ALIGNMENT == 0, "a chunk is not aligned")
    _require((stored_bytes == 0) == (encoding == "same"), "a chunk has the wrong size")
    largest = max(_integer(source_bytes, 1), stored_bytes)
    _require(largest <= MAX_CHUNK_SOURCE_BYTES, "a chunk is too large")
    stored_checksum = int(_text(digest, "[0-9a-f]{16}"), 16)
    base_digest = _text(rest[0], _XXH3) if rest else ""
    return Chunk(encoding, source_bytes, stored_bytes, stored_checksum, base_digest)


def _parse_file(entry: dict[str, Any], blob_sizes: list[int]) -> StoredFile:
    file = StoredFile(
        path=_text(entry["path"], _PATH),
        kind=_text(entry["kind"], "weights|embedded|loose"),
        size=_integer(entry["size"], 0),
        sha256=None if entry["sha256"] is None else _text(entry["sha256"], _SHA256),
        blobs=tuple(_integer(index, 0) for index in entry["blobs"]),
        xxh3=None if entry.get("xxh3") is None else _text(entry["xxh3"], _XXH3),
    )
    parts = file.path.lower().split("/")
    # git would run whatever a restored .git folder told it to.
    is_safe = len(parts) <= 1 + MAX_FOLDER_DEPTH and not {"", ".", "..", ".git"} & set(parts)
    _require(is_safe, f"unsafe path {file.path!r:.80}")
    stored = sum(blob_sizes[index] for index in file.blobs)
    _require(stored == (0 if file.kind == "loose" else file.size), "a file has the wrong size")
    _require(file.kind != "weights" or bool(file.blobs), "a weights file is empty")
    _require(bool(file.sha256 or (file.xxh3 and file.blobs)), "a file has no digest")
    return file


def _integer(value: Any, least: int) -> int:
    _require(type(value) is int and least <= value < 1 << 63, "a number is out of range")
    return int(value)


def _text(value: Any, pattern: str = "(?s).*") -> str:
    _require(isinstance(value, str) and bool(re.fullmatch(pattern, value)), "a text is malformed")
    return str(value)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)
