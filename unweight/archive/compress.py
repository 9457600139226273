"""Streams a checkpoint into a bundle."""

import dataclasses
import itertools
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import closing, nullcontext
from pathlib import Path

from unweight.archive import privacy
from unweight.bundle.manifest import BaseRecord, Manifest, StoredFile, open_manifest, own_files
from unweight.bundle.model import BundledFile
from unweight.bundle.presets import Preset
from unweight.bundle.reader import Bundle
from unweight.bundle.upload import staged_upload
from unweight.bundle.writer import BundleWriter, Encoded
from unweight.checkpoint.hub import Location
from unweight.checkpoint.model import Model, SourceFile
from unweight.codec.workers import ordered_map, shared_pool
from unweight.delta import places, safeguards
from unweight.delta.base import Base
from unweight.delta.chain import chain_of, open_bundle
from unweight.delta.encoder import Encoder, Job
from unweight.delta.terms import TermFinder
from unweight.errors import CorruptBundle, UnweightError
from unweight.files.digests import Digests, masked
from unweight.files.local import Folder
from unweight.files.names import ARRAY_SUFFIXES, MANIFEST_NAME, is_read_by_loaders, lies_loose
from unweight.files.output import staged_folder
from unweight.files.progress import Advance, Progress, counted, silent
from unweight.files.remote import RemoteFolder
from unweight.files.storage import Storage
from unweight.lowrank.blas import one_blas_thread

logger = logging.getLogger(__name__)

MAX_CHAIN_DELTAS = 32  # Of a chain that is made by hand. A reader has no limit.
_MAX_LOOSE_ARRAY_BYTES = 1 << 20


def compress(
    checkpoint: Model,
    target: Path | RemoteFolder,
    preset: Preset,
    force: bool = False,
    progress: Progress = silent,
    base: Base | None = None,
) -> Bundle:
    """Write the bundle, decode all of it against a digest of the source, and only then name it."""
    if preset.purpose != "archive":
        checkpoint = privacy.without_secrets(checkpoint)
    files = checkpoint.files
    if preset.only and not any(
        preset.encodings(segment) for file in files for segment in file.segments
    ):
        logger.warning(f"{checkpoint.location.folder}: no tensor is named like an MLP matrix")
    named = [checkpoint, *([base.model] if base else [])]
    if base:
        base = safeguards.without_source(base, checkpoint)
        _check_base(base, checkpoint, target)
    if isinstance(target, RemoteFolder):
        safeguards.check_bucket_kept(target, named)
        with staged_upload(target, loose_names(checkpoint), force) as draft:
            manifest = write_bundle(draft, checkpoint, target, preset, progress, base)
            safeguards.check_bucket_kept(target, named)  # Stand-ins may have been read since.
            safeguards.check_neighbours_served(target, manifest)
    else:
        inputs = [path for model in named for path in model.paths]
        loose, readers = loose_names(checkpoint), privacy.readers_of(checkpoint, base, target)
        with staged_folder(target, inputs, loose, force, own_files, readers) as folder:
            safeguards.check_chains_kept(target, named)
            manifest = write_bundle(Folder(folder), checkpoint, target, preset, progress, base)
            safeguards.check_chains_kept(target, named)
            safeguards.check_dependents_served(target, folder)
            if base and manifest.base and not (manifest.base.hub or manifest.base.path):
                places.leave_note(base.model.location.path, target)
    if base and not manifest.base:
        logger.warning(
            f"{base.name}: has no tensor like the model's, outside the model's own files, so the "
            "bundle does not need it"
        )
    written = Folder(target) if isinstance(target, Path) else target
    return open_bundle(Location.at(written), threads=preset.threads)


def loose_names(checkpoint: Model) -> set[str]:
    """The side files that lie in the bundle under their own names."""
    files = checkpoint.files
    # A model's own code may open any of them, such as a filter bank in a .npy file.
    can_run = any(file.header for file in files)
    runs_own_code = can_run and any(file.name.endswith(".py") for file in files)
    linked = {name for file in files if file.twin_of for name in (file.name, file.twin_of)}

    def is_loose(file: SourceFile) -> bool:
        is_array = file.name.endswith(ARRAY_SUFFIXES) and file.size <= _MAX_LOOSE_ARRAY_BYTES
        may_be_opened = runs_own_code or is_read_by_loaders(file.name) or (can_run and is_array)
        return may_be_opened or not (file.holds_tensors or file.name in linked)

    return {f.name for f in files if not f.header and lies_loose(f.name) and is_loose(f)}


def write_bundle(
    folder: Storage,
    checkpoint: Model,
    target: Path | RemoteFolder,
    preset: Preset,
    progress: Progress,
    base: Base | None,
    sketch: dict[str, str] | None = None,
) -> Manifest:
    """Fill and check the staged `folder` of `target`. No file is left open, so it can be moved."""
    try:
        with (
            one_blas_thread() if base else nullcontext(),
            shared_pool(preset.threads) as (pool, stop),
        ):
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


def _check_base(base: Base, checkpoint: Model, target: Path | RemoteFolder) -> None:
    if (chain := chain_of(base)) and len(chain.bases()) >= MAX_CHAIN_DELTAS:
        cause = f"is a chain of more than {MAX_CHAIN_DELTAS} deltas, the limit"
        raise UnweightError(cause, path=target, hint="use a base that is nearer to the start")
    if needed := safeguards.needed_source(base, checkpoint, Path(str(target))):
        raise UnweightError(
            f"{target}: would need {needed}, which is part of what it is made from; "
            "choose another base"
        )


def _check_unchanged(checkpoint: Model, base: Base | None) -> None:
    checkpoint.check_unchanged()
    for file in base.model.files if base else []:
        file.check_unchanged()


def _hash(file: SourceFile, stop: threading.Event, with_sha256: bool = True) -> Digests:
    if isinstance(file, BundledFile):  # This checks it against the bundle's digest too.
        parts = file.bundle.stream(file.stored, quick=True, threads=1)
    else:
        parts = file.stream()
    digests = Digests(with_sha256)
    for part in itertools.takewhile(lambda _: not stop.is_set(), parts):
        digests.add(part)
    return digests


def _base_digest(file: SourceFile, stop: threading.Event) -> str:
    """The digest by which a delta knows a file of its base. A bundle has it already."""
    if isinstance(file, BundledFile):
        return file.bundle.manifest.digests_of(file.stored)[0]
    return _hash(file, stop, with_sha256=False).xxh3()


def _record(base: Base, target: Path | RemoteFolder, digests: dict[str, str]) -> BaseRecord:
    location = base.model.location
    if location.hub:
        return BaseRecord(None, location.hub, digests)
    if location.remote:
        path = None if isinstance(target, Path) else target.url.path_to(location.remote.url)
        return BaseRecord(path, None, digests, None if path else str(location.remote))
    path = places.path_between(target, location.path) if isinstance(target, Path) else None
    if path is None:
        logger.warning(f"{target}: does not lie on its base's drive; give its readers --base")
    return BaseRecord(path or f"../{location.path.name}", None, digests)


@dataclasses.dataclass(frozen=True)
class _Writer:
    """Fills the folder of a new bundle.

    SHA-256 is serial and the slowest step. So each file's is one long task that reads for itself,
    while the pool's other threads encode, hash later files, and decode what was written.
    """

    storage: Storage
    encoder: Encoder
    pool: Executor
    sketch: dict[str, str] | None

    def write(
        self,
        checkpoint: Model,
        target: Path | RemoteFolder,
        progress: Progress,
        stop: threading.Event,
    ) -> Manifest:
        total_bytes = sum(file.size for file in checkpoint.files)
        advance = progress("Compressing", total_bytes)
        hashes: dict[str, Future[Digests]] = {}
        entries: dict[str, StoredFile] = {}
        loose = loose_names(checkpoint)
        preset, base = self.encoder
        with closing(BundleWriter(self.storage, preset.purpose == "inference")) as writer:
            for file in sorted(checkpoint.files, key=lambda file: file.twin_of is not None):
                hashes[file.name] = self.pool.submit(_hash, file, stop)
                kind = "weights" if file.header else "loose" if file.name in loose else "embedded"
                if file.twin_of and loose.isdisjoint((file.name, file.twin_of)):
                    twin = entries[file.twin_of]._replace(executable=file.is_executable)
                    entries[file.name] = twin._replace(path=file.name, kind=kind)
                    advance(file.size)
                else:
                    entries[file.name] = self._store(file, kind, writer, advance)
        stored = [entries[file.name] for file in checkpoint.files]
        used = {tensor.file for blob in writer.blobs for tensor in blob.base if tensor.file}
        base_files = [base.files[name] for name in sorted(used)] if base else []
        base_hashes = {f.name: self.pool.submit(_base_digest, f, stop) for f in base_files}
        manifest = Manifest(
            purpose=preset.purpose,
            files=stored,
            blobs=writer.blobs,
            only=preset.only,
            hub=checkpoint.hub,
            omitted=checkpoint.omitted,
            sketch=self.sketch,
        )
        try:
            decoded = list(self._read_back(manifest, progress("Verifying", total_bytes)))
        except CorruptBundle as error:
            raise _misread(target) from error

        files = []
        for source, entry, found in zip(checkpoint.files, stored, decoded, strict=True):
            hashed = hashes[source.name]
            sha256, xxh3 = str(hashed.result().sha256), hashed.result().xxh3()
            if found.xxh3() != xxh3:
                raise _misread(source.path)
            files.append(entry._replace(sha256=sha256, xxh3=masked(xxh3, sha256)))
        digests = {name: hashed.result() for name, hashed in base_hashes.items()}
        record = _record(base, target, digests) if base and used else None
        writer.commit(manifest := dataclasses.replace(manifest, files=files, base=record))
        if open_manifest(self.storage) != manifest:
            raise _misread(f"{target}/{MANIFEST_NAME}")
        return manifest

    def _read_back(self, manifest: Manifest, advance: Advance) -> Iterator[Digests]:
        preset, base = self.encoder
        with closing(Bundle(self.storage, base, preset.threads, manifest=manifest)) as bundle:
            for file in manifest.files:
                digests = Digests(with_sha256=False)
                for part in counted(bundle.stream_unhashed(file, pool=self.pool), advance):
                    digests.add(part)
                yield digests

    def _store(
        self, file: SourceFile, kind: str, writer: BundleWriter, advance: Advance
    ) -> StoredFile:
        source = file.open()
        finder = TermFinder(self.encoder, source, advance)

        def encode(job: Job) -> tuple[Job, list[Encoded]]:
            return job, self.encoder.encode(job, job.part.read(source))

        def chunks(done: Iterator[tuple[Job, list[Encoded]]]) -> Iterator[Encoded]:
            for job, encoded in done:
                yield from encoded
                finder.advance(job.part.size)

        blobs = []
        if kind == "loose":
            parts = (part.read(source) for part in file.parts())
            writer.add_loose(file.name, counted(parts, advance))
        else:
            threads = self.encoder.preset.threads
            jobs = finder.add_terms(self.encoder.jobs(file), self.pool)
            done = ordered_map(encode, jobs, threads, pool=self.pool)
            by_blob = itertools.groupby(done, lambda item: (item[0].part.segment, item[0].against))
            for (segment, against), group in by_blob:
                blobs.append(writer.add_blob(chunks(group), segment.size, against))
        return StoredFile(file.name, kind, file.size, None, tuple(blobs), None, file.is_executable)


def _misread(path: object) -> UnweightError:
    return UnweightError(f"{path}: did not read back as it was, so nothing was saved")
