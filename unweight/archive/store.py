"""A store: a plain folder of bundles, none of which needs anything outside it.

It has no index. Each change is one rename, after which every entry can be restored.
"""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from unweight import system
from unweight.archive import verify
from unweight.archive.compress import loose_names, write_bundle
from unweight.bundle.base import Base
from unweight.bundle.encoder import UnreadableBase
from unweight.bundle.manifest import own_files
from unweight.bundle.presets import Preset
from unweight.bundle.reader import BundledModel, open_base
from unweight.bundle.shelf import Entry, Shelf
from unweight.checkpoint.model import Model
from unweight.delta.choice import choose_bases, sketch, warn_of_unreadable
from unweight.delta.lineage import Lineage, open_entry
from unweight.errors import UnweightError
from unweight.files import output
from unweight.files.names import (
    STAGING_SUFFIX,
    is_bundle,
    is_bundle_part,
    is_named_as_tensors,
    is_weights,
)
from unweight.files.progress import Progress

MAX_LINKS = 8

_LOCK_NAME = ".unweight-lock"
_REMOVED_SUFFIX = ".unweight-removed"
_SYSTEM_FOLDERS = ("lost+found", "System Volume Information", "$RECYCLE.BIN")


class Store:
    """The store in `folder`. `reading` and `writing` open it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shelf = Shelf(folder)
        for name in self._visible_names():
            path = self.shelf.folder / name
            if name not in self.shelf.entries and (path.is_dir() or path.is_symlink()):
                self.shelf.entries[name] = Entry(path, UnweightError(f"{path}: is not a bundle"))
        for entry in self.shelf.entries.values():
            if link := _link_to_outside(entry.path):
                entry.fault = UnweightError(f"{link}: is a link to something outside its entry")
        self.lineage = Lineage(self.shelf)

    def _visible_names(self) -> list[str]:
        names = sorted(os.listdir(self.folder))
        return [name for name in names if not name.startswith(".") and name not in _SYSTEM_FOLDERS]

    def check(self, entry: Entry, progress: Progress) -> None:
        """Raise unless the entry can be restored from the store alone."""
        with closing(open_entry(entry, self.shelf)) as bundle:
            verify.check_digests(bundle, progress)

    def check_name(self, name: str) -> None:
        twins = [n for n in self._visible_names() if n != name and n.casefold() == name.casefold()]
        if not name or name.startswith(".") or not name.isprintable() or set(name) & set("/\\"):
            fault = "it must not be hidden, or hold a slash"
        elif is_bundle_part(name) or name in _SYSTEM_FOLDERS:
            fault = "that name is reserved"
        elif twins:
            fault = f"some file systems take it for {twins[0]}"
        elif not (fault := system.name_faults([name]).get(name, "")):
            return
        raise UnweightError(
            f"{self.folder}: cannot call an entry {name!r}, as {fault}; pass --name"
        )

    def add(self, source: Model, name: str, progress: Progress) -> str:
        """Returns what became of it: "added", "unchanged" or "repaired"."""
        self.check_name(name)
        if output.holds(source.location.path, self.folder):
            raise UnweightError(
                f"{self.folder}: lies in {source.location.path}, and would be deleted with it; "
                "choose another store"
            )
        if not os.path.lexists(self.folder / name):
            self._write(source, name, set(), progress)
            return "added"
        entry = self.shelf.entries.get(name)
        if entry and entry.fault and is_bundle(entry.path):
            raise UnweightError(
                f"{self.folder / name}: is taken by an entry that cannot be read; pass --name"
            )
        if not entry or entry.fault or not verify.has_same_files(entry.path, source, progress):
            raise UnweightError(f"{self.folder / name}: is taken by other content; pass --name")
        with suppress(UnweightError):
            self.check(entry, progress)
            return "unchanged"
        self._write(source, name, set(), progress)
        return "repaired"

    def remove(self, names: Collection[str], progress: Progress) -> list[str]:
        """Returns the entries that were first written again, as they needed one of `names`."""
        entries, leaving = self.shelf.entries, set(names)
        for name in names:
            if name not in entries:
                raise UnweightError(f"{self.folder}: has no entry {name}; `store list` shows them")
            if not (is_bundle(entries[name].path) or entries[name].path.is_symlink()):
                raise UnweightError(f"{self.folder / name}: is not a bundle, so it is left alone")
        staying = sorted(
            entries.keys() - leaving, key=lambda name: (self.lineage.depth(name), name)
        )
        for entry in map(entries.__getitem__, staying):
            if entry.fault and is_bundle(entry.path):
                raise UnweightError(
                    f"{entry.fault}. So what {entry.name} needs is not known, and nothing is "
                    "removed; mend it, or remove it too"
                )
        rewritten = [name for name in staying if self._free(name, leaving, progress)]
        # Descendants go first, so that a kill leaves none of these without its base either.
        for name in sorted(leaving, key=self.lineage.depth, reverse=True):
            hidden = self.folder / f".{name}{_REMOVED_SUFFIX}"
            system.rename(self.folder / name, hidden)
            system.sync(self.folder)
            _delete(hidden)
            del entries[name]
        return rewritten

    def _free(self, name: str, leaving: set[str], progress: Progress) -> bool:
        """Make an entry do without those that are leaving. Returns whether it was written again."""
        entry = self.shelf.entries[name]
        if not self.lineage.may_need(name, leaving):
            return False

        def check_base() -> None:
            with closing(
                open_entry(self.shelf.entries[name], self.shelf.without(leaving))
            ) as found:
                found.check_base(progress)

        if self.lineage.parent(name) not in leaving:
            with suppress(UnweightError):
                check_base()
                return False
        try:
            with closing(open_entry(entry, self.shelf)) as bundle:
                source = BundledModel.of(bundle, entry.locate())
                self._write(source, name, leaving, progress)
            check_base()
        except UnweightError as error:
            raise UnweightError(
                f"{self.folder / name}: could not be written without its base, so nothing is "
                f"removed: {error}"
            ) from None
        return True

    def _write(self, source: Model, name: str, leaving: set[str], progress: Progress) -> None:
        """Write an entry, against the best base that is sure to stay, or none."""
        target, barred = self.folder / name, leaving | {name}
        room = MAX_LINKS - self.lineage.height(name)
        others = self.shelf.without(barred)
        candidates = [
            entry
            for entry in others.entries.values()
            if self.lineage.depth(entry.name) < room
            and barred.isdisjoint(self.lineage.ancestors(entry.name))
        ]

        def open_candidate(entry: Entry) -> Base:
            return open_base(entry.locate(), others)

        preset, marks = Preset("archive"), sketch(source)
        for base in (*choose_bases(source, target, candidates, open_candidate, progress), None):
            try:
                with output.staged_folder(
                    target, [], loose_names(source), True, own_files
                ) as folder:
                    write_bundle(folder, source, target, preset, progress, base, marks)
                break
            except UnreadableBase as error:
                warn_of_unreadable(base.name if base else target, error)
        self.shelf.entries[name] = Entry.read(self.shelf.folder / name)
        self.lineage.forget(name)


def _link_to_outside(entry: Path) -> Path | None:
    """A symbolic link among an entry's files. One to another entry would break with that one."""
    paths = (entry, *entry.rglob("*")) if is_bundle(entry) else ()
    return next((p for p in paths if not Path(os.path.realpath(p)).is_relative_to(entry)), None)


def _delete(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path)


def _leftovers(folder: Path) -> list[str]:
    suffixes = _LOCK_NAME, _REMOVED_SUFFIX, STAGING_SUFFIX
    return [name for name in os.listdir(folder) if name[0] == "." and name.endswith(suffixes)]


@contextmanager
def _locked_and_tidy(folder: Path) -> Iterator[None]:
    with ExitStack() as held:
        try:
            held.enter_context(system.locked(folder / _LOCK_NAME))
        except BlockingIOError:
            raise UnweightError(f"{folder}: another process is writing to this store") from None
        for name in _leftovers(folder):
            if name.endswith(_REMOVED_SUFFIX):
                _delete(folder / name)
            elif name.endswith(STAGING_SUFFIX):
                output.tidy(folder / name[1:].removesuffix(STAGING_SUFFIX))
        yield


def _check_is_store(folder: Path) -> None:
    if not folder.is_dir():
        cause = "is not a folder" if os.path.lexists(folder) else "no such store"
        raise UnweightError(f"{folder}: {cause}; `unweight store add STORE MODEL` makes one")
    if is_bundle(folder):
        raise UnweightError(f"{folder}: is a bundle, and a store is a folder of bundles")
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    has_entries = _leftovers(folder) or any(is_bundle(folder / name) for name in names)
    for name in set(names).difference(_SYSTEM_FOLDERS):
        has_weights = is_weights(name) or is_named_as_tensors(name)
        if not has_entries or (has_weights and (folder / name).is_file()):
            raise UnweightError(f"{folder}: is not a store, as it holds {name}")


def reading(folder: Path) -> Store:
    """It tidies up after a writer that was killed, unless one is at work or it may not write."""
    _check_is_store(folder)
    with suppress(UnweightError, OSError):
        if _leftovers(folder):
            with _locked_and_tidy(folder):
                pass
    return Store(folder)


@contextmanager
def writing(folder: Path, create: bool = False) -> Iterator[Store]:
    """Any other writer is refused until the block ends."""
    is_new = create and not os.path.lexists(folder)
    if is_new:
        folder.mkdir(parents=True, exist_ok=True)
        system.sync(folder.parent)
    try:
        _check_is_store(folder)
        with _locked_and_tidy(folder):
            yield Store(folder)
    finally:
        with suppress(OSError):
            if is_new:
                folder.rmdir()  # Only if nothing was added.
