"""The manifest: which chunks make up each source file. docs/format.md specifies it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from unweight._native import MAX_CHUNK_SOURCE_BYTES
from unweight.bundle.files import InputFile
from unweight.bundle.limits import MAX_FILES, MAX_FOLDER_DEPTH, MAX_MANIFEST_BYTES, parse_json
from unweight.codec.chunks import ENCODINGS, Chunk, checksum
from unweight.codec.layout import CHUNK_ALIGNMENT
from unweight.errors import CorruptBundle, UnweightError

FORMAT = 1
REDOWNLOAD = "download or compress the bundle again"

_PREFIX = b'{"checksum":"%016x",'
_PREFIX_BYTES = len(_PREFIX % 0)


class Blob(NamedTuple):
    """The chunks of one tensor or other segment. They lie end to end in one container."""

    container: int
    chunks: tuple[Chunk, ...]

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
    sha256: str
    blobs: tuple[int, ...]  # Empty for a loose file.


@dataclass(frozen=True)
class Manifest:
    purpose: str
    only: str | None
    hub: dict[str, str] | None
    omitted: dict[str, str]
    files: list[StoredFile]
    blobs: list[Blob]  # In the order in which they are stored.

    def to_bytes(self) -> bytes:
        """One line of ASCII with no line ending, so that no text conversion can alter it."""
        body = {
            "format": FORMAT,
            "for": self.purpose,
            "only": self.only,
            "hub": self.hub,
            "omitted": self.omitted,
            "files": [file._asdict() for file in self.files],
            "blobs": [
                {
                    "container": blob.container,
                    "chunks": [[*chunk[:3], f"{chunk.checksum:016x}"] for chunk in blob.chunks],
                }
                for blob in self.blobs
            ],
        }
        return seal(body)


def seal(body: dict[str, Any]) -> bytes:
    rest = json.dumps(body, separators=(",", ":")).encode()[1:]
    return _PREFIX % checksum(rest) + rest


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
        if version > FORMAT:
            raise UnweightError(
                f"{path}: is in format {version} and this release reads {FORMAT}; upgrade unweight"
            )
        return _parse(body)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorruptBundle(f"{path}: is not a valid manifest: {error}") from None


def _parse(body: dict[str, Any]) -> Manifest:
    _require(len(body["files"]) <= MAX_FILES, f"it lists more than {MAX_FILES:,} files")
    blobs = [
        Blob(_integer(blob["container"], 1), tuple(map(_parse_chunk, blob["chunks"])))
        for blob in body["blobs"]
    ]
    steps = zip([Blob(0, ()), *blobs], blobs, strict=False)
    _require(all(b.container - a.container in (0, 1) for a, b in steps), "a container is skipped")
    _require(all(blob.chunks for blob in blobs), "a blob has no chunks")
    blob_sizes = [blob.source_bytes for blob in blobs]
    files = [_parse_file(entry, blob_sizes) for entry in body["files"]]
    _require(len({file.path for file in files}) == len(files), "a file is listed twice")
    _require(any(file.kind == "weights" for file in files), "it lists no weights")
    # An unused blob would be bytes that no check ever reads.
    _require(len({i for file in files for i in file.blobs}) == len(blobs), "a blob is unused")
    return Manifest(
        purpose=_text(body["for"]),
        only=None if body["only"] is None else _text(body["only"]),
        hub=None if body["hub"] is None else {k: _text(body["hub"][k]) for k in ("repo", "commit")},
        omitted={path: _text(reason) for path, reason in body["omitted"].items()},
        files=files,
        blobs=blobs,
    )


def _parse_chunk(entry: list[Any]) -> Chunk:
    encoding, source_bytes, stored_bytes, digest = entry
    _require(encoding in ENCODINGS, f"unknown encoding {encoding!r:.40}")
    _require(_integer(stored_bytes, 1) % CHUNK_ALIGNMENT == 0, "a chunk is not aligned")
    largest = max(_integer(source_bytes, 1), stored_bytes)
    _require(largest <= MAX_CHUNK_SOURCE_BYTES, "a chunk is too large")
    return Chunk(encoding, source_bytes, stored_bytes, int(_text(digest, "[0-9a-f]{16}"), 16))


def _parse_file(entry: dict[str, Any], blob_sizes: list[int]) -> StoredFile:
    file = StoredFile(
        path=_text(entry["path"], r"[^\0\ud800-\udc7f\udd00-\udfff]+"),
        kind=_text(entry["kind"], "weights|embedded|loose"),
        size=_integer(entry["size"], 0),
        sha256=_text(entry["sha256"], "[0-9a-f]{64}"),
        blobs=tuple(_integer(index, 0) for index in entry["blobs"]),
    )
    parts = file.path.lower().split("/")
    # git would run whatever a restored .git folder told it to.
    is_safe = len(parts) <= 1 + MAX_FOLDER_DEPTH and not {"", ".", "..", ".git"} & set(parts)
    _require(is_safe, f"unsafe path {file.path!r:.80}")
    stored = sum(blob_sizes[index] for index in file.blobs)
    _require(stored == (0 if file.kind == "loose" else file.size), "a file has the wrong size")
    _require(file.kind != "weights" or bool(file.blobs), "a weights file is empty")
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
