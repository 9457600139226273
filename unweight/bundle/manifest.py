"""The manifest: which chunks make up each source file. docs/format.md specifies it."""

import bisect
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from unweight._native import MAX_CHUNK_SOURCE_BYTES
from unweight.bundle.containers import REDOWNLOAD
from unweight.codec.casts import WIDTHS
from unweight.codec.chunks import ENCODINGS, Chunk, checksum
from unweight.codec.layout import CHUNK_ALIGNMENT
from unweight.codec.low_rank import Matrix
from unweight.errors import CorruptBundle, UnweightError, changed_error
from unweight.files.digests import masked
from unweight.files.limits import MAX_FILES, MAX_FOLDER_DEPTH, MAX_MANIFEST_BYTES, parse_json
from unweight.files.local import Folder
from unweight.files.names import MANIFEST_NAME, NOTE_NAME, holds_bundle, is_bundle_part
from unweight.files.storage import Storage
from unweight.files.urls import is_url, without_secrets

NEWEST_FORMAT = 4

_PREFIX = b'{"checksum":"%016x",'
_PREFIX_BYTES = len(_PREFIX % 0)
_PATH = r"[^\0\ud800-\udc7f\udd00-\udfff]+"
_XXH3 = "[0-9a-f]{32}"
_SHA256 = "[0-9a-f]{64}"


class BaseRecord(NamedTuple):
    """What a delta knows of its base: where it was, and the digests of the files that it used."""

    relative: str | None  # The path from the delta, or from the home folder if it starts with ~.
    hub: dict[str, str] | None
    digests: dict[str, str]  # By file. Formats 2 and 3 may have none.
    path: str | None = None  # A URL, or in formats 2 and 3 the absolute path.


class BaseTensor(NamedTuple):
    """A tensor of the base. With no file, it is so many zeros, where the base had no match."""

    file: str | None
    name: str
    size: int
    cast: tuple[str, str] | None = None  # Its type in the base, and the type that `size` is of.
    offset: int | None = None  # Where it lies in a file that is not safetensors. It has no name.

    @property
    def base_bytes(self) -> int:
        """The tensor's size in the base, before any cast."""
        source, target = map(WIDTHS.__getitem__, self.cast) if self.cast else (1, 1)
        return self.size // target * source

    @property
    def uncast(self) -> "BaseTensor":
        return self._replace(size=self.base_bytes, cast=None)


class TermEntry(NamedTuple):
    """The low-rank term of one matrix in a blob. It lies before the first chunk that uses it."""

    start: int  # Of the matrix, in the blob.
    matrix: Matrix
    rank: int
    stored_bytes: int
    checksum: int
    base_type: str | None = None  # The base's own type, if the term is added before the cast.

    @property
    def end(self) -> int:
        return self.start + self.matrix.size


class Blob(NamedTuple):
    """The chunks of one tensor or other segment. They lie end to end in one container."""

    container: int
    chunks: tuple[Chunk, ...]
    base: tuple[BaseTensor, ...] = ()  # Joined, they are what its deltas are against.
    terms: tuple[TermEntry, ...] = ()  # In the order of their matrices.

    @property
    def source_bytes(self) -> int:
        return sum(chunk.source_bytes for chunk in self.chunks)

    @property
    def stored_bytes(self) -> int:
        return sum(c.stored_bytes for c in self.chunks) + sum(t.stored_bytes for t in self.terms)

    def placed_chunks(self) -> Iterator[tuple[int, Chunk, TermEntry | None]]:
        """Yield where each chunk starts, the chunk, and the term that is added to its base."""
        start, ends = 0, [term.end for term in self.terms]
        for chunk in self.chunks:
            end, number = start + chunk.source_bytes, bisect.bisect(ends, start)
            has_term = chunk.base_digest and number < len(ends) and self.terms[number].start < end
            yield start, chunk, self.terms[number] if has_term else None
            start = end


class StoredFile(NamedTuple):
    """A source file, and the blobs that make it up."""

    path: str
    kind: str  # weights, embedded or loose
    size: int
    sha256: str | None  # A step of weight sync has none.
    blobs: tuple[int, ...]  # Empty for a loose file.
    xxh3: str | None = None  # Release 0.1 wrote none.
    executable: bool = False


@dataclass(frozen=True)
class Manifest:
    """All that `unweight.json` says."""

    purpose: str
    files: list[StoredFile]
    blobs: list[Blob]  # In the order in which they are stored.
    base: BaseRecord | None = None
    only: str | None = None
    hub: dict[str, str] | None = None
    omitted: dict[str, str] = field(default_factory=dict)
    sketch: dict[str, str] | None = None  # In a store, a few weights that show its lineage.
    format: int = NEWEST_FORMAT
    # Its first bytes in the file, which hold its checksum. Empty if it was not read from one.
    prefix: bytes = field(default=b"", compare=False)
    size: int = field(default=0, compare=False)  # Of that file.

    def digests_of(self, file: StoredFile) -> list[str]:
        """Each digest by which a delta can know that file. It records the first."""
        if not file.sha256:
            return [str(file.xxh3)]
        if file.xxh3 and self.format >= 4:
            return [file.sha256, masked(file.xxh3, file.sha256)]
        return [file.sha256]

    def to_bytes(self) -> bytes:
        """One line of ASCII with no line ending, so that no text conversion can alter it."""
        base_files = sorted({t.file for blob in self.blobs for t in blob.base if t.file})
        numbers = {file: number for number, file in enumerate(base_files)}
        before = [1, *(blob.container for blob in self.blobs)]
        body: dict[str, Any] = {
            "format": NEWEST_FORMAT,
            "for": self.purpose,
            "only": self.only,
            "hub": self.hub,
            "omitted": self.omitted,
            "files": [_file_entry(file) for file in self.files],
            "blobs": [
                _blob_entry(blob, last, numbers)
                for blob, last in zip(self.blobs, before, strict=False)
            ],
        }
        if base := self.base:
            place: dict[str, Any] = {"hub": base.hub} if base.hub else {"relative": base.relative}
            place = {"url": base.path} if base.path else place
            digests = [base.digests[file] for file in base_files]
            body["base"] = place | {"files": base_files, "digests": digests}
        return seal(body | ({} if self.sketch is None else {"sketch": self.sketch}))


def _file_entry(file: StoredFile) -> dict[str, Any]:
    return {key: value for key, value in file._asdict().items() if value is not False}


def _blob_entry(blob: Blob, last_container: int, file_numbers: dict[str, int]) -> dict[str, Any]:
    chunks = [[*c[:3], f"{c.checksum:016x}", *filter(None, [c.base_digest])] for c in blob.chunks]
    entry: dict[str, Any] = {"chunks": chunks}
    if blob.container != last_container:
        entry["container"] = blob.container
    if blob.base:
        entry["base"] = [
            [file_numbers[file], name if offset is None else offset, size, *(cast or ())]
            if file
            else size
            for file, name, size, cast, offset in blob.base
        ]
    if blob.terms:
        entry["terms"] = [
            [start, *matrix, rank, size, f"{stored_checksum:016x}", *filter(None, [base_type])]
            for start, matrix, rank, size, stored_checksum, base_type in blob.terms
        ]
    return entry


def seal(body: dict[str, Any]) -> bytes:
    rest = json.dumps(body, separators=(",", ":")).encode()[1:]
    return _PREFIX % checksum(rest) + rest


def open_manifest(storage: Storage) -> Manifest:
    path = storage.path_of(MANIFEST_NAME)
    if (file := storage.open(MANIFEST_NAME)) is None:
        if holds_bundle(storage.names()):
            raise CorruptBundle("is missing", path=path, hint=REDOWNLOAD)
        cause = f"is not a bundle, as it has no {MANIFEST_NAME}"
        raise UnweightError(cause, path=storage, hint="`unweight compress` makes one")
    if file.size > MAX_MANIFEST_BYTES:
        raise CorruptBundle(f"is larger than {MAX_MANIFEST_BYTES >> 20} MiB, the limit", path=path)
    return parse_manifest(file.read(0, file.size).tobytes(), path)


def check_manifest_unchanged(storage: Storage, prefix: bytes) -> None:
    """Raise if the bundle whose manifest had that `prefix` has been replaced or removed."""
    if prefix:
        if (file := storage.open(MANIFEST_NAME)) is None:
            raise changed_error(storage, "was removed")
        if file.read(0, min(file.size, len(prefix))).tobytes() != prefix:
            raise changed_error(storage, "was replaced")


def own_files(folder: Path) -> list[str]:
    """The files in `folder` that we wrote: a bundle's own, or the notes beside bases."""
    if not holds_bundle(names := Folder(folder).names()):
        return [note.relative_to(folder).as_posix() for note in folder.rglob(NOTE_NAME)]
    names = list(filter(is_bundle_part, names))
    with suppress(UnweightError):
        names += [file.path for file in open_manifest(Folder(folder)).files if file.kind == "loose"]
    return names


def parse_manifest(data: bytes, path: object) -> Manifest:
    if data[:_PREFIX_BYTES] != _PREFIX % checksum(data[_PREFIX_BYTES:]):
        raise CorruptBundle("fails its checksum", path=path, hint=REDOWNLOAD)
    try:
        body = parse_json(data, MAX_MANIFEST_BYTES // 24)
        version = _integer(body["format"], 1)
        if version > NEWEST_FORMAT:
            cause = f"is in format {version} and this release reads up to {NEWEST_FORMAT}"
            raise UnweightError(cause, path=path, hint="upgrade unweight")
        return _parse(body, version, data)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorruptBundle(f"is not a valid manifest: {error}", path=path) from None


def _parse(body: dict[str, Any], version: int, data: bytes) -> Manifest:
    _require(len(body["files"]) <= MAX_FILES, f"it lists more than {MAX_FILES:,} files")
    base = body.get("base") if version > 1 else None
    base_files = [] if base is None else [_text(file, _PATH) for file in base["files"]]
    blobs: list[Blob] = []
    for entry in body["blobs"]:
        if version >= 4:
            entry.setdefault("container", blobs[-1].container if blobs else 1)
        blobs.append(_parse_blob(entry, version, base_files))
    _require(bool(blobs), "it lists no weights")
    _require((base is not None) == any(blob.base for blob in blobs), "its base is unused or absent")
    numbers = [blob.container for blob in blobs]
    steps = itertools.pairwise(numbers if version >= 4 else [0, *numbers])
    _require(all(b - a in (0, 1) for a, b in steps), "a container is skipped")
    _require(all(blob.chunks for blob in blobs), "a blob has no chunks")
    blob_sizes = [blob.source_bytes for blob in blobs]
    files = [_parse_file(entry, version, blob_sizes) for entry in body["files"]]
    _require(len({file.path for file in files}) == len(files), "a file is listed twice")
    _require(version >= 3 or not _needs_format_3(files, blobs), "it needs a later format")
    # An unused blob would be bytes that no check ever reads.
    _require(len({i for file in files for i in file.blobs}) == len(blobs), "a blob is unused")
    sketch = body.get("sketch")
    return Manifest(
        purpose=_text(body["for"]),
        files=files,
        blobs=blobs,
        base=None if base is None else _parse_base(body, version, blobs),
        only=None if body["only"] is None else _text(body["only"]),
        hub=_parse_hub(body["hub"]),
        omitted={path: _text(reason) for path, reason in body["omitted"].items()},
        sketch=None if sketch is None else {k: _text(v, "[0-9a-f]{64}") for k, v in sketch.items()},
        format=version,
        prefix=data[:_PREFIX_BYTES],
        size=len(data),
    )


def _needs_format_3(files: list[StoredFile], blobs: list[Blob]) -> bool:
    return (
        all(file.kind != "weights" for file in files)
        or any(file.sha256 is None for file in files)
        or any(t.cast or t.offset is not None for blob in blobs for t in blob.base)
    )


def _parse_hub(entry: Any) -> dict[str, str] | None:
    return None if entry is None else {key: _text(entry[key]) for key in ("repo", "commit")}


def _parse_base(body: dict[str, Any], version: int, blobs: list[Blob]) -> BaseRecord:
    entry, digests = body["base"], {}
    if version >= 4:
        listed = list(entry["digests"])
    elif body.get("follows") is not None:  # A step names the one file of the step before.
        listed = [body["follows"]]
    else:
        listed = entry.get("sha256")
    if listed is not None:
        by_file = dict(zip(entry["files"], listed, strict=True))
        used = {tensor.file for blob in blobs for tensor in blob.base if tensor.file}
        digests = {file: _text(by_file[file], f"{_SHA256}|{_XXH3}") for file in sorted(used)}
    if hub := _parse_hub(entry.get("hub")):
        # They become parts of an address, and of a path in the cache.
        _text(hub["repo"], r"\w[\w.-]*/\w[\w.-]*")
        _text(hub["commit"], "[0-9a-f]{40}")
        return BaseRecord(None, hub, digests)
    if version >= 4 and "url" in entry:
        url = _text(entry["url"], _PATH)
        _require(is_url(url) and url == without_secrets(url), "its base's URL is malformed")
        return BaseRecord(None, None, digests, url)
    if version >= 4:
        return BaseRecord(_text(entry["relative"], f"(?!/){_PATH}"), None, digests)
    path = _text(entry["path"], f"(?=/){_PATH}")
    return BaseRecord(_text(entry["relative"], _PATH), None, digests, path)


def _parse_blob(entry: dict[str, Any], version: int, base_files: list[str]) -> Blob:
    chunks = tuple(_parse_chunk(chunk, version) for chunk in entry["chunks"])
    terms = tuple(map(_parse_term, entry.get("terms", ()) if version >= 4 else ()))
    blob = Blob(_integer(entry["container"], 1), chunks, (), terms)
    if not (terms or any(chunk.base_digest for chunk in chunks)):
        return blob
    base = tuple(_parse_base_tensor(tensor, base_files) for tensor in entry["base"])
    _require(sum(t.size for t in base) == blob.source_bytes, "a blob's base has the wrong size")
    blob = blob._replace(base=base)
    if terms:
        _check_terms(blob)
    return blob


def _parse_term(entry: list[Any]) -> TermEntry:
    start, dtype, rows, columns, rank, stored_bytes, digest, *rest = entry
    matrix = Matrix(_text(dtype, "|".join(WIDTHS)), _integer(rows, 1), _integer(columns, 1))
    _require(_integer(rank, 1) <= matrix.max_rank, "a term's rank is too great")
    _require(_integer(stored_bytes, 0) in matrix.term_sizes(rank), "a term has the wrong size")
    _require(len(rest) <= 1, "a term is malformed")
    stored_checksum, base_type = int(_text(digest, "[0-9a-f]{16}"), 16), map(_text, rest)
    return TermEntry(_integer(start, 0), matrix, rank, stored_bytes, stored_checksum, *base_type)


def _check_terms(blob: Blob) -> None:
    (tensor, *others), terms = blob.base, blob.terms
    _require(bool(tensor.file) and not others, "a term is not of one tensor")
    is_apart = all(a.end <= b.start for a, b in itertools.pairwise(terms))
    _require(is_apart and terms[-1].end <= tensor.size, "a term does not fit its blob")
    used = set()
    for start, chunk, term in blob.placed_chunks():
        if term:
            used.add(term)
            end, width = start + chunk.source_bytes, WIDTHS[term.matrix.dtype]
            is_aligned = start % width == end % width == term.start % width == 0
            _require(term.start <= start and end <= term.end and is_aligned, "a term cuts a chunk")
            types = term.base_type, term.matrix.dtype
            _require(term.base_type is None or types == tensor.cast, "a term is malformed")
    # It would be bytes that no check ever reads.
    _require(len(used) == len(terms), "a term is unused")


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
    is_known = encoding in ENCODINGS and ENCODINGS[encoding].since_format <= version
    _require(is_known, f"unknown encoding {encoding!r:.40}")
    _require(len(rest) == ENCODINGS[encoding].has_base, "a chunk is malformed")
    _require(_integer(stored_bytes, 0) % CHUNK_ALIGNMENT == 0, "a chunk is not aligned")
    _require((stored_bytes == 0) == (encoding == "same"), "a chunk has the wrong size")
    largest = max(_integer(source_bytes, 1), stored_bytes)
    _require(largest <= MAX_CHUNK_SOURCE_BYTES, "a chunk is too large")
    stored_checksum = int(_text(digest, "[0-9a-f]{16}"), 16)
    base_digest = _text(rest[0], _XXH3) if rest else ""
    return Chunk(encoding, source_bytes, stored_bytes, stored_checksum, base_digest)


def _parse_file(entry: dict[str, Any], version: int, blob_sizes: list[int]) -> StoredFile:
    file = StoredFile(
        path=_text(entry["path"], _PATH),
        kind=_text(entry["kind"], "weights|embedded|loose"),
        size=_integer(entry["size"], 0),
        sha256=None if entry["sha256"] is None else _text(entry["sha256"], _SHA256),
        blobs=tuple(_integer(index, 0) for index in entry["blobs"]),
        xxh3=None if entry.get("xxh3") is None else _text(entry["xxh3"], _XXH3),
        executable=version >= 4 and entry.get("executable") is True,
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
