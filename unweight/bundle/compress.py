"""Streams a checkpoint into a bundle."""

import hashlib
import itertools
import logging
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import xxhash

from unweight.bundle import roles
from unweight.bundle.checkpoint import Checkpoint, Part, SourceFile
from unweight.bundle.containers import ContainerWriter
from unweight.bundle.files import InputFile
from unweight.bundle.header import Segment
from unweight.bundle.manifest import Manifest, StoredFile
from unweight.bundle.output import staged_folder, write_file
from unweight.bundle.presets import Preset
from unweight.bundle.progress import Advance, Progress, counted, silent
from unweight.bundle.reader import Bundle
from unweight.codec.chunks import Chunk, encode_chunk
from unweight.codec.layout import Bytes
from unweight.codec.workers import map_aside, ordered_map
from unweight.errors import UnweightError

logger = logging.getLogger(__name__)


class _Encoded(NamedTuple):
    segment: Segment
    source: Bytes
    chunk: tuple[Chunk, Bytes]


def compress(
    checkpoint: Checkpoint,
    target: Path,
    preset: Preset,
    force: bool = False,
    progress: Progress = silent,
) -> Bundle:
    """Write the bundle, decode all of it against a digest of the source, and only then name it."""
    files = checkpoint.files
    if not any(preset.encodings(segment) for file in files for segment in file.segments):
        logger.warning(f"{checkpoint.location.path}: no tensor is named like an MLP matrix")
    loose = [file.name for file in files if _kind(file) == "loose"]
    with staged_folder(target, [file.path for file in files], loose, force) as folder:
        advance = progress("Compressing", sum(file.size for file in files))
        with closing(ContainerWriter(folder)) as containers:
            stored = [_store(file, folder, containers, preset, advance) for file in files]
        manifest = Manifest(
            purpose=preset.purpose,
            only=preset.only,
            hub=checkpoint.location.hub,
            omitted=checkpoint.omitted,
            files=[file for file, _ in stored],
            blobs=containers.blobs,
        )
        (folder / roles.MANIFEST_NAME).write_bytes(manifest.to_bytes())
        _read_back(Bundle(folder, preset.threads), [d for _, d in stored], checkpoint, progress)
        for file in files:
            file.check_unchanged()
    return Bundle(target, preset.threads)


def _read_back(
    bundle: Bundle, digests: list[bytes], checkpoint: Checkpoint, progress: Progress
) -> None:
    """The digests are XXH3-128: a second SHA-256 would take longer than all the decoding."""
    advance = progress("Verifying", sum(file.size for file in checkpoint.files))
    for source, file, expected in zip(
        checkpoint.files, bundle.manifest.files, digests, strict=True
    ):
        digest = xxhash.xxh3_128()
        for part in counted(bundle.stream_unhashed(file), advance):
            digest.update(part.data)
        if digest.digest() != expected:
            raise UnweightError(f"{source.path}: did not read back as it was, so nothing was saved")


def _kind(file: SourceFile) -> str:
    if file.header:
        return "weights"
    return "loose" if roles.lies_loose(file.name) else "embedded"


def _store(
    file: SourceFile, folder: Path, containers: ContainerWriter, preset: Preset, advance: Advance
) -> tuple[StoredFile, bytes]:
    """Its entry in the manifest, and its digest for `_read_back`."""
    kind, source = _kind(file), InputFile(file.path)
    sha256, xxh3 = hashlib.sha256(), xxhash.xxh3_128()

    def count(data: Bytes) -> Bytes:
        sha256.update(data.data)
        xxh3.update(data.data)
        advance(data.size)
        return data

    def encode(part: Part) -> _Encoded:
        data, segment = part.read(source), part.segment
        return _Encoded(
            segment, data, encode_chunk(data, segment.layout, preset.encodings(segment))
        )

    def hashed(item: _Encoded) -> _Encoded:
        count(item.source)
        return item

    blobs = []
    if kind == "loose":
        write_file(folder / file.name, (count(part.read(source)) for part in file.parts()))
    else:
        items = map_aside(hashed, ordered_map(encode, file.parts(), preset.threads), preset.threads)
        for segment, group in itertools.groupby(items, key=lambda item: item.segment):
            blobs.append(containers.add((item.chunk for item in group), segment.size))
    return StoredFile(file.name, kind, file.size, sha256.hexdigest(), tuple(blobs)), xxh3.digest()
