"""Lists a model's files and checks that they are whole, before any work starts."""

import codecs
import itertools
import logging
import os
import posixpath
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from unweight.bundle import roles
from unweight.bundle.files import InputFile, fingerprint
from unweight.bundle.header import CONVERT, Header, Segment, Tensor, read_header
from unweight.bundle.hub import Location
from unweight.bundle.limits import (
    MAX_FILES,
    MAX_FOLDER_DEPTH,
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    parse_json,
)
from unweight.codec.layout import Bytes
from unweight.errors import UnweightError

logger = logging.getLogger(__name__)

# A blob costs about 100 bytes, so neighbouring tensors under this size share one, up to the next.
SMALL_TENSOR_BYTES = 8 << 10
MOST_RUN_BYTES = 64 << 10


class Part(NamedTuple):
    """The bytes of a source file that become one chunk."""

    segment: Segment
    offset: int
    size: int

    def read(self, file: InputFile) -> Bytes:
        return file.read(self.offset, self.size)


@dataclass(frozen=True)
class SourceFile:
    name: str  # Relative to the model, with forward slashes.
    path: Path
    size: int
    fingerprint: tuple[int, ...]
    header: Header | None  # None for a side file.

    @property
    def segments(self) -> list[Segment]:
        if self.header:
            return self.header.segments
        return [Segment(0, self.size, self.name)] if self.size else []

    def blob_segments(self) -> Iterator[Segment]:
        """The ranges that each become a blob."""
        run: list[Segment] = []
        for segment in self.segments:
            is_small = segment.tensor is not None and segment.size < SMALL_TENSOR_BYTES
            if run and (not is_small or segment.offset - run[0].offset >= MOST_RUN_BYTES):
                yield _merge(run)
                run = []
            if is_small:
                run.append(segment)
            else:
                yield segment
        if run:
            yield _merge(run)

    def parts(self) -> Iterator[Part]:
        for segment in self.blob_segments():
            for span in segment.layout.cut(segment.size):
                yield Part(segment, segment.offset + span.start, span.stop - span.start)

    def check_unchanged(self) -> None:
        if fingerprint(self.path.stat()) != self.fingerprint:
            raise UnweightError(f"{self.path}: changed while it was being read; run this again")


def _merge(run: list[Segment]) -> Segment:
    if len(run) == 1:
        return run[0]
    dtype, *others = {segment.tensor.dtype for segment in run if segment.tensor}
    tensor = None if others else Tensor(run[0].label, dtype, ())
    return Segment(run[0].offset, sum(segment.size for segment in run), run[0].label, tensor)


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    files: list[SourceFile]
    omitted: dict[str, str]  # What will not be stored, and why.

    @property
    def weight_bytes(self) -> int:
        return sum(file.size for file in self.files if file.header)


def open_checkpoint(location: Location, output: Path | None = None) -> Checkpoint:
    """`output` is a bundle of this model, which is no part of it even if it lies inside."""
    root = location.path
    if not root.is_dir():
        if roles.is_bundle_part(root.name):
            raise UnweightError(f"{root}: is part of a bundle, not a model")
        return Checkpoint(location, [_open_file(root.name, root, is_weights=True)], {})
    if is_bundle(root):
        raise UnweightError(f"{root}: is a bundle, not a model; `unweight decompress` restores it")

    omitted = dict.fromkeys(location.skipped, "the weights again in another format")
    found = _walk(root, "", omitted, output.resolve() if output else None, frozenset())
    names = sorted(itertools.islice(found, MAX_FILES + 1))
    if len(names) > MAX_FILES:
        raise UnweightError(f"{root}: holds more than {MAX_FILES:,} files, the limit")
    files = [_open_file(name, root / name, roles.is_weights(name)) for name in names]
    for name in names:
        if name.endswith(".safetensors.index.json") and not Path(name).name.startswith("._"):
            _check_index(root, name, set(names))
    if not any(file.header for file in files):
        raise UnweightError(f"{root}: {_explain_no_weights([*names, *omitted])}")
    return Checkpoint(location, files, omitted)


def is_bundle(folder: Path) -> bool:
    """Either file is enough, so that a damaged bundle is not taken for a model."""
    if (folder / roles.CONTAINER_NAME.format(1)).exists():
        return True
    return (folder / roles.MANIFEST_NAME).exists() and not any(folder.glob("*.safetensors"))


def _walk(
    folder: Path, prefix: str, omitted: dict[str, str], output: Path | None, above: frozenset[Path]
) -> Iterator[str]:
    """Follows symbolic links, since the Hub's cache is made of them."""
    if prefix.count("/") > MAX_FOLDER_DEPTH:
        raise UnweightError(f"{folder}: is more than {MAX_FOLDER_DEPTH} folders deep, the limit")
    above |= {folder.resolve()}
    for entry in sorted(os.listdir(folder)):
        path, name = folder / entry, prefix + entry
        if name in omitted or entry.endswith(roles.STAGING_SUFFIX):
            continue
        if not path.exists():
            raise UnweightError(f"{path}: is a link to a missing file; download the model again")
        mode = path.stat().st_mode
        if entry.lower() == ".git":
            omitted[name] = "git history"
        elif stat.S_ISREG(mode):
            yield name
        elif not stat.S_ISDIR(mode):
            omitted[name] = "not a regular file"
        elif path.resolve() in above:
            omitted[name] = "a link to a folder above it"
        elif is_bundle(path):
            if path.resolve() != output:
                omitted[name] = "another bundle"
        else:
            yield from _walk(path, name + "/", omitted, output, above)


def _open_file(name: str, path: Path, is_weights: bool) -> SourceFile:
    file = InputFile(path)
    header = read_header(file) if is_weights else None
    if header and header.trailing_bytes:
        logger.warning(f"{path}: {header.trailing_bytes:,} bytes follow the last tensor; kept")
    return SourceFile(name, path, file.size, file.fingerprint, header)


def index_shards(index: bytes) -> set[str]:
    """The files that a shard index names. Raises ValueError if it is not one."""
    try:
        shards = set(
            parse_json(index.removeprefix(codecs.BOM_UTF8), MAX_TENSORS)["weight_map"].values()
        )
        return {posixpath.normpath(shard) for shard in shards}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError("is not a valid shard index; download it again") from None


def _check_index(root: Path, index: str, names: set[str]) -> None:
    try:
        with (root / index).open("rb") as file:
            shards = index_shards(file.read(MAX_HEADER_BYTES))
    except ValueError as error:
        raise UnweightError(f"{root / index}: {error}") from None
    shards = {posixpath.join(posixpath.dirname(index), shard) for shard in shards}
    missing = sorted(shards - names)
    if missing and len(missing) == len(shards):
        logger.warning(f"{root / index}: none of its shards is present; kept as it is")
    elif missing:
        raise UnweightError(
            f"{root / missing[0]}: is missing, though {index} lists it; finish the download"
        )


def _explain_no_weights(names: list[str]) -> str:
    for name in names:
        if name.endswith(".gguf"):
            return f"holds no .safetensors file, only GGUF ({name}); {CONVERT}"
        if name.endswith(roles.PICKLE_SUFFIXES):
            return f"holds no .safetensors file, only a pickle ({name}), never opened; {CONVERT}"
    return "holds no .safetensors file"
