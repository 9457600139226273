"""Streams a checkpoint into a bundle."""

import hashlib
import itertools
import logging
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from unweight.bundle import roles
from unweight.bundle.checkpoint import Checkpoint, Part, SourceFile
from unweight.bundle.containers import ContainerWriter
from unweight.bundle.files import InputFile
from unweight.bundle.header import Segment
from unweight.bundle.manifest import Manifest, StoredFile
from unweight.bundle.output import staged_folder, write_file
from unweight.bundle.presets import Preset
from unweight.bundle.progress import Advance, Progress, silent
from unweight.bundle.reader import Bundle
from unweight.bundle.verify import check_digests
from unweight.codec.chunks import Chunk, encode_chunk
from unweight.codec.layout import Bytes
from unweight.codec.workers import ordered_map

logger = logging.getLogger(__name__)


def compress(
    checkpoint: Checkpoint,
    target: Path,
    preset: Preset,
    force: bool = False,
    progress: Progress = silent,
) -> Bundle:
    """Write the bundle, decode all of it against the source's digests, and only then name it."""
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
            files=stored,
            blobs=containers.blobs,
        )
        (folder / roles.MANIFEST_NAME).write_bytes(manifest.to_bytes())
        check_digests(Bundle(folder, preset.threads), progress)
        for file in files:
            file.check_unchanged()
    return Bundle(target, preset.threads)


def _kind(file: SourceFile) -> str:
    if file.header:
        return "weights"
    return "loose" if roles.lies_loose(file.name) else "embedded"


def _store(
    file: SourceFile, folder: Path, containers: ContainerWriter, preset: Preset, advance: Advance
) -> StoredFile:
    kind, source, digest = _kind(file), InputFile(file.path), hashlib.sha256()

    def count(data: Bytes) -> Bytes:
        digest.update(data.data)
        advance(data.size)
        return data

    def encode(part: Part) -> tuple[Part, Bytes, tuple[Chunk, Bytes]]:
        data = part.read(source)
        return part, data, encode_chunk(data, part.segment.layout, preset.encodings(part.segment))

    def encode_in_order() -> Iterator[tuple[Segment, tuple[Chunk, Bytes]]]:
        for part, data, encoded in ordered_map(encode, file.parts(), preset.threads):
            count(data)
            yield part.segment, encoded

    blobs = []
    if kind == "loose":
        write_file(folder / file.name, (count(part.read(source)) for part in file.parts()))
    else:
        for segment, group in itertools.groupby(encode_in_order(), key=lambda pair: pair[0]):
            blobs.append(containers.add((encoded for _, encoded in group), segment.size))
    return StoredFile(file.name, kind, file.size, digest.hexdigest(), tuple(blobs))
