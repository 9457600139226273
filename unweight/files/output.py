"""Writes a folder or a file so that its name always holds the old contents or the new, whole."""

import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from unweight import system
from unweight.codec.layout import Bytes
from unweight.errors import UnweightError, system_error
from unweight.files.access import EVERYONE, Readers, readers_of, restrict
from unweight.files.limits import MAX_FOLDER_DEPTH
from unweight.files.local import OutputFile
from unweight.files.names import STAGING_SUFFIX

Owned = Callable[[Path], Collection[str]]


@contextmanager
def staged_folder(
    target: Path,
    sources: Iterable[Path],
    names: Collection[str],
    force: bool,
    owned: Owned = lambda folder: (),
    readers: Readers = EVERYONE,
) -> Iterator[Path]:
    """Yield an empty folder that becomes `target` if the block succeeds, and vanishes if not.

    `names` are the files to be written. `sources` are the files or folders that they are made from
    or depend on, which `force` never replaces. `names` is read again after the block, so a name
    that the block removes from it is not replaced either. `force` also replaces the files that
    `owned` names in the old folder. It is closed to all but `readers`, and to any whom the old
    folder was closed to.
    """
    for name, fault in system.name_faults(names).items():
        raise UnweightError(
            f"{target}: cannot hold {name}, as {fault}; write it on Linux or in WSL"
        )
    final, staging = _resolve(target)
    for source in sources:
        if holds(final, source) or holds(final, source.parent):
            raise UnweightError(f"{target}: is or holds the input, {source}; choose another output")
    check_not_current(target)
    new, old = staging / "new", staging / "old"
    with _naming(target), _parents(staging), _locked(staging, target):
        try:
            _clear(new, old, final)
            if leftovers := list(filter(os.path.lexists, (new, old))):
                raise UnweightError(
                    f"{leftovers[0]}: was left by an earlier run and cannot be removed; "
                    "look inside, then remove it"
                )
            _check_replaceable(target, names, force, owned)
            new.mkdir()
            _restrict_tree(new, final, readers)  # Before it holds anything.
            yield new
            _check_replaceable(target, names, force, owned)  # Hours may have passed.
            _restrict_tree(new, final, readers)
            _sync_tree(new)
            _move_into_place(new, old, final)
            system.sync(final.parent)
        finally:
            _clear(new, old, final)


@contextmanager
def staged_file(target: Path, force: bool, readers: Readers = EVERYONE) -> Iterator[Path]:
    """Yield an empty file that becomes `target` if the block succeeds, and vanishes if not."""
    final, staging = _resolve(target)
    if os.path.exists(final) and not final.is_file():
        raise UnweightError(f"{target}: exists and is not a file; choose another output")
    draft = staging / "new"
    with _naming(target), _parents(staging), _locked(staging, target):
        try:
            draft.unlink(missing_ok=True)
            _check_absent(target, force)
            draft.touch()
            _restrict_tree(draft, final, readers)
            yield draft
            _check_absent(target, force)
            system.sync(draft)
            system.rename(draft, final)
        finally:
            draft.unlink(missing_ok=True)


def check_not_current(target: Path) -> None:
    """Refuse the working folder, since whoever stands in it would be left in a removed one."""
    with suppress(FileNotFoundError):  # The working folder itself may be gone.
        if holds(target, Path.cwd()):
            cause = "is or holds the current folder, which an output cannot replace"
            raise UnweightError(cause, path=target, hint="name a new folder, or run this elsewhere")


def _check_absent(target: Path, force: bool) -> None:
    if not force and target.exists():
        raise UnweightError(f"{target}: already exists; pass --force to replace it")


def _restrict_tree(new: Path, final: Path, readers: Readers) -> None:
    """Close `new` to all but those of `readers` who can read what lies at `final`."""
    most = 0o777
    if final.exists():
        readers &= readers_of([final, *final.rglob("*")], final)
        most = final.stat().st_mode
    restrict(new, readers, most)
    for path in new.rglob("*"):
        restrict(path, readers, most | 0o555)


def tidy(target: Path) -> None:
    """Clear away what a killed writer of `target` left, putting back an output moved aside."""
    final, staging = _resolve(target)
    with _naming(target), _locked(staging, target):
        _clear(staging / "new", staging / "old", final)


def _resolve(target: Path) -> tuple[Path, Path]:
    """Where `target` really is, and the hidden folder beside it in which it is written."""
    with _naming(target), suppress(FileNotFoundError):
        target.stat()  # Raises for a loop of links, which realpath would pass over.
    with _naming(target):
        final = Path(os.path.realpath(target))
    return final, final.parent / f".{final.name}{STAGING_SUFFIX}"


def holds(folder: Path, path: Path) -> bool:
    """Whether `path` is or lies in `folder`. Names can differ in case or by a bind mount."""
    real = Path(os.path.realpath(path))
    for above in (real, *real.parents):
        with suppress(OSError):
            if above.samefile(folder):
                return True
    return False


@contextmanager
def _naming(target: Path) -> Iterator[None]:
    """Name `target` in the block's errors, and not the hidden names that stand for it."""
    try:
        yield
    except OSError as error:
        is_ours = not error.filename or STAGING_SUFFIX in str(error.filename)
        raise system_error(error, target if is_ours else None) from None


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
    """Make the hidden folder, and refuse any other writer of `target` until the block ends."""
    path = staging / "lock"
    with suppress(FileExistsError):
        staging.mkdir()
    # What lies in it is deleted, so it must not be a link to a folder of someone else's.
    is_link = Path(os.path.realpath(staging)) != staging
    if is_link or not staging.is_dir() or (path.exists() and not path.is_file()):
        raise UnweightError(f"{staging}: is in the way of writing {target}; remove it")
    with ExitStack() as held:
        try:
            held.enter_context(system.locked(path))
        except BlockingIOError:
            raise UnweightError("another process is writing it", path=target, code="busy") from None
        try:
            yield
        finally:
            held.close()
            with suppress(OSError):
                staging.rmdir()


def _clear(new: Path, old: Path, final: Path) -> None:
    """Remove what this run or a killed one left, first putting back an output moved aside."""
    if old.exists() and not final.exists():
        system.rename(old, final)
    for leftover in (new, old):
        shutil.rmtree(leftover, ignore_errors=True)


def _check_replaceable(target: Path, names: Collection[str], force: bool, owned: Owned) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise UnweightError(f"{target}: exists and is not a folder; choose another output")
    _check_absent(target, force or not any(target.iterdir()))
    present = sorted(_removable_files(target, target))
    replaceable = {*names, *owned(target)}
    for name in present:
        if name not in replaceable:
            raise UnweightError(
                f"{target}: holds {name}, which --force would destroy; "
                "move it or choose another output"
            )


def _removable_files(target: Path, folder: Path) -> Iterator[str]:
    """The names in `target` of all but folders. Raises for a part that is out of our reach."""
    if len(folder.relative_to(target).parts) > MAX_FOLDER_DEPTH:
        raise UnweightError(f"{target}: is too many folders deep to examine; choose another output")
    try:
        paths = list(folder.iterdir())
        modes = [path.lstat().st_mode for path in paths]
    except OSError as error:
        raise UnweightError(
            f"{folder}: cannot be examined ({error.strerror}), so it is not replaced; "
            "move it or choose another output"
        ) from None
    if os.path.ismount(folder) or (paths and not os.access(folder, os.W_OK)):
        cause = "a mount point" if os.path.ismount(folder) else "read-only"
        raise UnweightError(f"{folder}: is {cause}, so it is not replaced; choose another output")
    for path, mode in zip(paths, modes, strict=True):
        if stat.S_ISDIR(mode):
            yield from _removable_files(target, path)
        else:
            yield path.relative_to(target).as_posix()


def _move_into_place(new: Path, old: Path, final: Path) -> None:
    if final.exists():
        if system.exchange(new, final):
            return
        system.rename(final, old)
    system.rename(new, final)


def _sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        system.sync(path)


def write_file(path: Path, parts: Iterable[Bytes], is_executable: bool = False) -> None:
    with closing(OutputFile(path)) as file:
        for part in parts:
            file.write(part)
    if is_executable:  # For all who may read it.
        mode = path.stat().st_mode
        with suppress(PermissionError):  # Some mounts have no modes.
            path.chmod(mode | (mode & 0o444) >> 2)
