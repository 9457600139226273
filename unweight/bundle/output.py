"""Writes a folder or a file so that its name always holds the old contents or the new, whole."""

import ctypes
import fcntl
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from unweight.bundle import roles
from unweight.bundle.checkpoint import is_bundle
from unweight.bundle.files import write_through
from unweight.bundle.manifest import read_manifest
from unweight.codec.layout import Bytes
from unweight.errors import UnweightError


@contextmanager
def staged_folder(
    target: Path, sources: Iterable[Path], names: Collection[str], force: bool
) -> Iterator[Path]:
    """Yield an empty folder that becomes `target` if the block succeeds, and vanishes if not.

    `names` are the files to be written, and `sources` what they are made from.
    """
    final = Path(os.path.realpath(target))
    for source in sources:
        if any(Path(os.path.realpath(p)).is_relative_to(final) for p in (source, source.parent)):
            raise UnweightError(f"{target}: is or holds the input, {source}; choose another output")
    staging = final.with_name(f".{final.name}{roles.STAGING_SUFFIX}")
    new, old = staging / "new", staging / "old"
    with _naming(target), _parents(staging), _locked(staging, target):
        try:
            _clear(new, old, final)
            _check_replaceable(target, names, force)
            new.mkdir()
            yield new
            _sync_tree(new)
            _check_replaceable(target, names, force)  # Hours may have passed.
            _move_into_place(new, old, final)
            _sync(final.parent)
        finally:
            _clear(new, old, final)


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Yield an empty file that replaces `target` if the block succeeds, and vanishes if not."""
    final = Path(os.path.realpath(target))
    staging = final.with_name(f".{final.name}{roles.STAGING_SUFFIX}")
    draft = staging / "new"
    with _naming(target), _parents(staging), _locked(staging, target):
        try:
            draft.write_bytes(b"")
            yield draft
            _sync(draft)
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def _naming(target: Path) -> Iterator[None]:
    """The user knows the target, and not the hidden names that stand for it."""
    try:
        yield
    except OSError as error:
        is_ours = not error.filename or roles.STAGING_SUFFIX in str(error.filename)
        raise UnweightError(f"{target if is_ours else error.filename}: {error.strerror}") from None


@contextmanager
def _parents(path: Path) -> Iterator[None]:
    """Make the missing folders above `path`, and remove them again if they stay empty."""
    missing = [parent for parent in path.parents if not parent.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for parent in missing:
                parent.rmdir()


@contextmanager
def _locked(staging: Path, target: Path) -> Iterator[None]:
    """The lock dies with its process, so what a killed run left is told from a live writer."""
    busy = UnweightError(f"{target}: another process is writing it")
    staging.mkdir(exist_ok=True)
    path = staging / "lock"
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        except OSError:
            pass  # Some network mounts have no locks.
        # A writer that was just finishing may have removed the file that we then locked.
        if not path.exists() or not os.path.samestat(path.stat(), os.fstat(lock.fileno())):
            raise busy
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
                staging.rmdir()


def _clear(new: Path, old: Path, final: Path) -> None:
    """Remove what this run or a killed one left, first putting back an output moved aside."""
    if old.exists() and not final.exists():
        old.rename(final)
    for leftover in (new, old):
        shutil.rmtree(leftover, ignore_errors=True)


def _check_replaceable(target: Path, names: Collection[str], force: bool) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise UnweightError(f"{target}: exists and is not a folder; choose another output")
    present = sorted(
        path.relative_to(target).as_posix()
        for path in target.rglob("*")
        if path.is_symlink() or not path.is_dir()
    )
    if not force and any(target.iterdir()):
        raise UnweightError(f"{target}: already exists; pass --force to replace it")
    replaceable = set(names)
    if is_bundle(target):
        replaceable.update(filter(roles.is_bundle_part, present))
        with suppress(UnweightError):
            manifest = read_manifest(target / roles.MANIFEST_NAME)
            replaceable.update(file.path for file in manifest.files if file.kind == "loose")
    for name in present:
        if name not in replaceable:
            raise UnweightError(
                f"{target}: holds {name}, which --force would destroy; "
                "move it or choose another output"
            )


def _move_into_place(new: Path, old: Path, final: Path) -> None:
    if final.exists():
        if _exchange(new, final):
            return
        final.rename(old)
    new.rename(final)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders in one step, if the system and the file system can."""
    libc = ctypes.CDLL(None)
    at_fdcwd, swap = -100, 2  # RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS are both 2.
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(at_fdcwd, bytes(a), at_fdcwd, bytes(b), swap) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(bytes(a), bytes(b), swap) == 0


def _sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Not every file system can sync a folder.
            raise
    finally:
        os.close(descriptor)


def write_file(path: Path, parts: Iterable[Bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Exclusive, or two names that differ in case could overwrite each other unnoticed.
    with path.open("xb") as file:
        for part in parts:
            write_through(file, part)
