"""Writes a bundle to a bucket, which has no renames and no locks.

New containers take numbers above those that are there, and cannot replace an object. The loose
files follow, and last the manifest, on condition that it is still the one that was first seen. Only
then are the old containers removed.
"""

import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from unweight.bundle.manifest import open_manifest
from unweight.errors import CorruptBundle, UnweightError
from unweight.files.client import Denied, NotFound, Taken, Unavailable
from unweight.files.local import Folder
from unweight.files.names import MANIFEST_NAME, container_number, is_bundle_part
from unweight.files.progress import Progress, silent
from unweight.files.remote import RemoteFile, RemoteFolder, Upload
from unweight.files.storage import File, FileRange, Output, Storage


class Draft:
    """The `Storage` of a bundle on its way to `target`. All but its containers are `waiting`."""

    is_remote: ClassVar[bool] = True

    def __init__(self, target: RemoteFolder, waiting: Folder, present: list[str]) -> None:
        self.target, self.waiting, self.name = target, waiting, target.name
        self.created: list[str] = []  # The containers that are ours to remove.
        self.uploads: list[Upload] = []
        self._present = present

    def __str__(self) -> str:
        return str(self.target)

    def path_of(self, name: str) -> str:
        return self.target.path_of(name)

    def folder(self, relative: str) -> Storage:
        return self.target.folder(relative)

    def exists(self) -> bool:
        return True

    def names(self) -> list[str]:
        containers = filter(container_number, (*self._present, *self.created))
        return sorted([*containers, *self.waiting.names()])

    def open(self, name: str) -> File | None:
        return self.target.open(name) if container_number(name) else self.waiting.open(name)

    def expect(self, ranges: Iterable[FileRange], progress: Progress = silent) -> None:
        self.target.expect(ranges, progress)

    def create(self, name: str, to_be_mapped: bool = False) -> Output:
        if not container_number(name):
            return self.waiting.create(name)
        self.uploads.append(Upload(self.target.url / name, lambda: self.created.append(name)))
        return self.uploads[-1]

    def remove(self, name: str) -> None:
        self.target.remove(name)
        self.created.remove(name)


@contextmanager
def staged_upload(target: RemoteFolder, loose: Collection[str], force: bool) -> Iterator[Draft]:
    """Yield a `Draft`, which becomes the bundle at `target` if the block succeeds.

    `loose` are the names of the loose files that it will have.
    """
    target.check_writable()
    present = target.all_names()
    old = target.open(MANIFEST_NAME) if MANIFEST_NAME in present else None
    _check_replaceable(target, present, loose, force)
    with tempfile.TemporaryDirectory(prefix="unweight-") as waiting:
        draft = Draft(target, Folder(Path(waiting)), present)
        try:
            yield draft
            _check_not_overtaken(target, old)
            for name in loose:
                _put(target, name, (draft.waiting.path / name).read_bytes())
            # Only the old manifest says that these are its own, so they go before it does.
            for name in present:
                if not is_bundle_part(name) and name not in loose:
                    target.remove(name)
            _commit(draft, old)
        except BaseException as error:
            _abandon(draft)
            if isinstance(error, UnweightError) and not isinstance(error, Denied | Unavailable):
                _check_not_overtaken(target, old)  # That would be the real cause.
            raise
    for name in filter(container_number, present):
        target.remove(name)


def _check_replaceable(
    target: RemoteFolder, present: list[str], loose: Collection[str], force: bool
) -> None:
    if "" in present:
        raise UnweightError("exists and is not a folder", path=target, hint="choose another output")
    own, has_manifest = {*loose, *filter(is_bundle_part, present)}, MANIFEST_NAME in present
    # Containers with no manifest are what a killed run has left. Nothing can read them.
    is_leftover = not has_manifest and any(map(container_number, present)) and own >= set(present)
    if present and not (force or is_leftover):
        raise UnweightError("already exists", path=target, hint="pass --force to replace it")
    if has_manifest:
        with suppress(CorruptBundle):
            own.update(file.path for file in open_manifest(target).files if file.kind == "loose")
    if others := sorted(set(present) - own):
        cause = f"holds {others[0]}, which --force would destroy"
        raise UnweightError(cause, path=target, hint="move it or choose another output")


def _check_not_overtaken(target: RemoteFolder, old: RemoteFile | None) -> None:
    now = target.open(MANIFEST_NAME)
    if (now and now.object.version) != (old and old.object.version):
        raise _overtaken(target) from None


def _overtaken(target: RemoteFolder) -> Taken:
    return Taken("another process has written it meanwhile", path=target)


def _holds(target: RemoteFolder, name: str, data: bytes) -> bool:
    file = target.open(name)
    return file is not None and file.read(0, file.size).tobytes() == data


def _put(target: RemoteFolder, name: str, data: bytes) -> None:
    target.put(name, data)
    if not _holds(target, name, data):
        raise UnweightError("did not read back as it was written", path=target.path_of(name))


def _commit(draft: Draft, old: RemoteFile | None) -> None:
    manifest = (draft.waiting.path / MANIFEST_NAME).read_bytes()
    # A request that fails may still have arrived, so the containers stay unless it surely has not.
    created, draft.created = draft.created, []
    with suppress(Taken, NotFound):  # A retry meets its own first attempt.
        draft.target.swap(MANIFEST_NAME, manifest, old)
    if not _holds(draft.target, MANIFEST_NAME, manifest):
        draft.created = created
        raise _overtaken(draft.target)


def _abandon(draft: Draft) -> None:
    for upload in draft.uploads:
        upload.discard()
    with suppress(UnweightError):  # The next run removes them.
        for name in draft.created:
            draft.target.remove(name)
