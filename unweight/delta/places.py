"""Paths between a delta and its base, in a form that names no drive, root or home folder."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from unweight import system
from unweight.checkpoint.hub import is_in_cache
from unweight.files.local import Folder
from unweight.files.names import NOTE_NAME
from unweight.files.remote import as_remote
from unweight.files.storage import Storage

_HOME = "~"


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def path_between(start: Path, end: Path, is_model: bool = True) -> str | None:
    """The path to record from one place to another. None if they lie on two drives.

    If it would pass through a home folder, it starts there, with ~ for that folder's name.
    """
    start, end = real(start), real(end)
    for home in (end, *end.parents):
        # A model that lies right in /home is nobody's home folder.
        is_listed = home.parent in system.folders_of_homes() and not (is_model and home == end)
        is_home = is_listed or home == _own_home()
        if is_home and not start.is_relative_to(home):
            return Path(_HOME, end.relative_to(home)).as_posix()
    with suppress(ValueError):
        return Path(os.path.relpath(end, start)).as_posix()
    return None


def follow(start: Storage, recorded: str) -> list[Storage]:
    """Where a recorded path leads from `start`: nowhere, if it means nothing on this system.

    A path from ~ leads into each home folder that has it, or else into our own.
    """
    if remote := as_remote(recorded):
        return [remote]
    first, _, rest = recorded.partition("/")
    if (path := system.local_path(f"./{rest}" if first == _HOME else recorded)) is None:
        return []
    if first == _HOME:
        places = dict.fromkeys(Folder(real(home / path)) for home in _homes())
        return [place for place in places if place.exists()] or [next(iter(places))]
    return [Folder(real(path)) if path.is_absolute() else start.folder(path.as_posix())]


def _own_home() -> Path:
    return real(Path(os.path.expanduser(_HOME)))  # Unlike Path.home, it works for any user id.


def _homes() -> Iterator[Path]:
    yield _own_home()
    for folder in system.folders_of_homes():
        yield from (folder / name for name in Folder(folder).names())


def leave_note(base: Path, delta: Path) -> None:
    """Note beside `base` that the folder of `delta` holds a delta of it, unless it lies there."""
    base, folder = real(base), real(delta).parent
    path = path_between(base.parent, folder, is_model=False)
    if path and not any(map(is_in_cache, (base, *base.parents))):
        # Where no note can be written, nothing can be renamed, so no command can replace the base.
        with suppress(OSError):
            if folder != base.parent and Folder(folder) not in noted_folders(base.parent):
                with (base.parent / NOTE_NAME).open("a", encoding="ascii") as note:
                    note.write(f"{json.dumps(path)}\n")
                system.sync(base.parent / NOTE_NAME)


def noted_folders(folder: Path) -> list[Storage]:
    """The other folders into which deltas were written against a base in `folder`."""
    places: list[Storage] = []
    note = folder / NOTE_NAME
    for line in note.read_bytes().splitlines() if os.path.isfile(note) else ():
        with suppress(ValueError, AttributeError):  # A line that was cut short.
            places += follow(Folder(folder), json.loads(line))
    return places
