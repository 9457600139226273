"""Streams a checkpoint into a bundle."""

import dataclasses
import itertools
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import closing
from pathlib import Path

from unweight.bundle import search
from unweight.bundle.base import Base
from unweight.bundle.containers import ContainerWriter, Encoded
from unweight.bundle.encoder import Encoder, Job
from unweight.bundle.manifest import Manifest, StoredFile, needs_format_3, own_files, read_manifest
from unweight.bundle.presets import Preset
from unweight.bundle.reader import Bundle, BundledFile, chain_of
from unweight.checkpoint.model import Model, SourceFile
from unweight.codec.layout import Layout
from unweight.codec.workers import ordered_map, shared_pool
from unweight.delta import safeguards
from unweight.errors import CorruptBundle, UnweightError
from unweight.files.digests import Digests
from unweight.files.names import MANIFEST_NAME, lies_loose
from unweight.files.output import staged_folder, write_file
from unweight.files.progress import Advance, Progress, counted, silent

logger = logging.getLogger(__name__)

_UNKNOWN_SHA256 = "0" * 64


def compress(
    checkpoint: Model,
    target: Path,
    preset: Preset,
    force: bool = False,
    progress: Progress = silent,
    base: Base | None = None,
) -> Bundle:
    """Write the bundle, decode all of it against a digest of the source, and only then name it."""
    files = checkpoint.files
    if preset.only and not any(
        preset.encodings(segment) for file in files for segment in file.segments
    ):
        logger.warning(f"{checkpoint.location.path}: no tensor is named like an MLP matrix")
    named = [checkpoint, *([base.model] if base else [])]
    if base:
        base = safeguards.without_source(base, checkpoint)
        _check_base(base, checkpoint, target)
    inputs = [path for model in named for path in model.paths]
    with staged_folder(target, inputs, loose_names(checkpoint), force, own_files) as folder:
        safeguards.check_chains_kept(target, named)
        manifest = write_bundle(folder, checkpoint, target, preset, progress, base)
        safeguards.check_dependents_served(target, folder)
    if base and not manifest.base:
        logger.warning(
            f"{base.name}: has no tensor like the model's, outside the model's own files, so the "
            "bundle does not need it"
        )
    return Bundle(target, preset.threads)


def loose_names(checkpoint: Model) -> set[str]:
    """The side files that lie in the bundle under their own names."""
    files = checkpoint.files
    # A model's own code may open any of them, such as a filter bank in a .npy file.
    runs_own_code = any(f.header for f in files) and any(f.name.endswith(".py") for f in files)
    return {
        file.name
        for file in files
        if not file.header and lies_loose(file.name) and (runs_own_code or not file.holds_tensors)
    }


def write_bundle(
    folder: Path,
    checkpoint: Model,
    target: Path,
    preset: Preset,
    progress: Progress,
    base: Base | None,
    sketch: dict[str, str] | None = None,
) -> Manifest:
    """Fill and check the staged `folder` of `target`. No file is left open, so it can be moved."""
    try:
        with shared_pool(preset.threads) as (pool, stop):
            writer = _Writer(folder, Encoder(preset, base), pool, sketch)
            manifest = writer.write(checkpoint, target, progress, stop)
    except UnweightError:
        _check_unchanged(checkpoint, base)  # A change would be the real cause.
        raise
    _check_unchanged(checkpoint, base)
    if base:
        _check_base(base, checkpoint, target)  # More of its chain has been read by now.
        base.close()
    checkpoint.close()
    return manifest


def _check_base(base: Base, checkpoint: Model, target: Path) -> None:
    below = chain_of(base.model)
    if len(below) >= search.MAX_CHAIN_DELTAS:
        raise search.ChainTooLong(target)
    if needed := safeguards.needed_source([base, *below], checkpoint, target):
        raise UnweightError(
            f"{target}: would need {needed}, which is part of what it is made from; "
            "choose another base"
        )


def _check_unchanged(checkpoint: Model, base: Base | None) -> None:
    checkpoint.check_unchanged()
    for file in base.model.files if base else []:
        file.check_unchanged()


def _hash(file: SourceFile, stop: threading.Event) -> Digests:
    if isinstance(file, BundledFile):  # This checks it against the bundle's digest too.
        parts = file.bundle.stream(file.stored, quick=True, threads=1)
    else:
        source = file.open()
        parts = (source.read(s.start, s.stop - s.start) for s in Layout().cut(file.size))
    digests = Digests()
    for part in itertools.takewhile(lambda _: not stop.is_set(), parts):
        digests.add(part)
    return digests


@dataclasses.dataclass(frozen=True)
class _Writer:
    """Fills the folder of a new bundle.

    SHA-256 is serial and the slowest step. So each file's is one long task that reads for itself,
    while the pool's other threads encode, hash later files, and decode what was written.
    """

    folder: Path
    encoder: Encoder
    pool: Executor
    sketch: dict[str, str] | None

    def write(
        self, checkpoint: Model, target: Path, progress: Progress, stop: threading.Event
    ) -> Manifest:
        total_bytes = sum(file.size for file in checkpoint.files)
        advance = progress("Compressing", total_bytes)
        hashes: list[Future[Digests]] = []
        stored, loose = [], loose_names(checkpoint)
        preset, base = self.encoder
        with closing(ContainerWriter(self.folder, preset.purpose == "inference")) as containers:
            for file in checkpoint.files:
                hashes.append(self.pool.submit(_hash, file, stop))
                kind = "weights" if file.header else "loose" if file.name in loose else "embedded"
                stored.append(self._store(file, kind, containers, advance))
        used = {tensor.file for blob in containers.blobs for tensor in blob.base if tensor.file}
        manifest = Manifest(
            purpose=preset.purpose,
            only=preset.only,
            hub=checkpoint.hub,
            omitted=checkpoint.omitted,
            files=stored,
            blobs=containers.blobs,
            format=3 if needs_format_3(stored, containers.blobs) else preset.format,
            base=base.record(target, used) if base and used else None,
            sketch=self.sketch,
        )
        path = self.folder / MANIFEST_NAME
        path.write_bytes(manifest.to_bytes())
        try:
            decoded = list(self._read_back(progress("Verifying", total_bytes)))
        except CorruptBundle as error:
            raise _misread(target) from error

        files = []
        for source, entry, hashed, found in zip(
            checkpoint.files, stored, hashes, decoded, strict=True
        ):
            sha256 = str(hashed.result().sha256)
            files.append(entry._replace(sha256=sha256, xxh3=hashed.result().xxh3(sha256)))
            if found.xxh3(sha256) != files[-1].xxh3:
                raise _misread(source.path)
        manifest = dataclasses.replace(manifest, files=files)
        path.write_bytes(manifest.to_bytes())
        if read_manifest(path) != manifest:
            raise _misread(target / MANIFEST_NAME)
        return manifest

    def _read_back(self, advance: Advance) -> Iterator[Digests]:
        preset, base = self.encoder
        with closing(Bundle(self.folder, preset.threads, base)) as bundle:
            for file in bundle.manifest.files:
                digests = Digests(with_sha256=False)
                for part in counted(bundle.stream_unhashed(file, pool=self.pool), advance):
                    digests.add(part)
                yield digests

    def _store(
        self, file: SourceFile, kind: str, containers: ContainerWriter, advance: Advance
    ) -> StoredFile:
        source = file.open()

        def encode(job: Job) -> tuple[Job, list[Encoded]]:
            return job, self.encoder.encode(job, job.part.read(source))

        def chunks(done: Iterator[tuple[Job, list[Encoded]]]) -> Iterator[Encoded]:
            for job, encoded in done:
                yield from encoded
                advance(job.part.size)

        blobs = []
        if kind == "loose":
            parts = (part.read(source) for part in file.parts())
            write_file(self.folder / file.name, counted(parts, advance))
        else:
            threads = self.encoder.preset.threads
            done = ordered_map(encode, self.encoder.jobs(file), threads, pool=self.pool)
            by_blob = itertools.groupby(done, lambda item: (item[0].part.segment, item[0].against))
            for (segment, against), group in by_blob:
                blobs.append(containers.add(chunks(group), segment.size, against))
        return StoredFile(file.name, kind, file.size, _UNKNOWN_SHA256, tuple(blobs))


def _misread(path: Path) -> UnweightError:
    return UnweightError(f"{path}: did not read back as it was, so nothing was saved")
