"""A store: a plain folder of bundles, none of which needs anything outside it.

It has no index. Each change is one rename, after which every entry can be restored.
"""

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from unweight import system
from unweight.archive import privacy, verify
from unweight.archive.added import refuse_added_weights
from unweight.archive.compress import loose_names, write_bundle
from unweight.bundle.manifest import own_files
from unweight.bundle.model import BundledModel
from unweight.bundle.presets import Preset
from unweight.checkpoint.hub import Location
from unweight.checkpoint.model import Model
from unweight.delta import safeguards
from unweight.delta.base import Base
from unweight.delta.catalog import Catalog
from unweight.delta.chain import as_base, chain_of, open_entry
from unweight.delta.choice import choose_bases, sketch, warn_of_unreadable
from unweight.delta.encoder import UnreadableBase
from unweight.delta.entries import Entry
from unweight.delta.places import real
from unweight.errors import InputChanged, UnweightError, changed_error
from unweight.files import output
from unweight.files.local import Folder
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
_RELATIVES = 32  # An entry that is written again finds its base among so many on either side.
_VERIFY_CACHE_BYTES = 256 << 20
_ATTEMPTS = 5  # To read a store that a writer is changing.


class _Unfit(Exception):
    """Leaves a staged entry without naming it."""


class Store:
    """The store in `folder`. `reading` and `writing` open it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._real = folder, real(folder)
        self._load()

    def _load(self) -> None:
        paths = (self._real / name for name in self._visible_names())
        self._use(_read_entry(path) for path in paths if path.is_dir() or path.is_symlink())

    def _use(self, entries: Iterable[Entry]) -> None:
        self.entries = {entry.name: entry for entry in entries}
        self.catalog = Catalog(store=self.entries.values())

    def _visible_names(self) -> list[str]:
        names = sorted(os.listdir(self.folder))
        return [name for name in names if not name.startswith(".") and name not in _SYSTEM_FOLDERS]

    def stored_bytes(self, name: str) -> int:
        """The size of an entry's files, less any that a writer has just removed."""
        total = 0
        for folder, _, files in os.walk(self._real / name):
            for file in files:
                with suppress(FileNotFoundError):
                    total += os.lstat(os.path.join(folder, file)).st_size
        return total

    def in_tree_order(self) -> list[Entry]:
        """All the entries, each before its descendants, and with those just after it."""
        entries, ordered = [self.entries[name] for name in sorted(self.entries)], []
        bases = {entry: self.catalog.base_of(entry) for entry in entries}
        pending = [entry for entry in reversed(entries) if not bases[entry]]
        while pending:
            ordered.append(base := pending.pop())
            dependents = [e for e in self.catalog.dependents_of(base) if bases[e] is base]
            pending += sorted(dependents, key=lambda entry: entry.name, reverse=True)
        return ordered

    def faults(self) -> dict[str, UnweightError]:
        """The entries that the manifests alone show cannot be restored, with the reasons."""

        def find() -> dict[str, UnweightError]:
            faults: dict[str, UnweightError] = {}
            for entry in self.in_tree_order():
                if base := self.catalog.base_of(entry):
                    if base.name in faults or not self.catalog.is_complete(entry):
                        faults[entry.name] = faults.get(base.name) or UnweightError(
                            f"cannot read its base, {base}", path=entry
                        )
                elif entry.fault or entry.record:
                    faults[entry.name] = entry.fault or self.catalog.missing_base(entry)
            return faults

        return self._of_one_moment(find)

    def verify(self, progress: Progress) -> dict[str, UnweightError]:
        """Decode every entry from the store alone. Returns those that fail, with the reasons."""
        advance = progress("Verifying", sum(entry.source_bytes for entry in self.entries.values()))
        passed: set[tuple[str, bytes]] = set()

        def find() -> dict[str, UnweightError]:
            faults = {}
            for entry in self.in_tree_order():
                self.catalog.links.cache_bytes = _cache_bytes(entry)
                try:
                    if (entry.name, entry.prefix) not in passed:
                        self._refuse_added_weights(entry)
                        self._check(entry, lambda label, total_bytes: advance)
                        passed.add((entry.name, entry.prefix))
                except UnweightError as error:
                    faults[entry.name] = error.without_frames()
            return faults

        faults = self._of_one_moment(find)
        if not self.entries:
            hint = "if it is on another disk, see that this is mounted"
            raise UnweightError("holds no entries", path=self.folder, hint=hint)
        return faults

    def _of_one_moment(
        self, find: Callable[[], dict[str, UnweightError]]
    ) -> dict[str, UnweightError]:
        """Find faults, and find them again if a writer has changed the store meanwhile."""
        for _ in range(_ATTEMPTS):
            with suppress(InputChanged):
                faults = find()
                is_stale = any(isinstance(error, InputChanged) for error in faults.values())
                if not faults or not (is_stale or self._has_changed()):
                    return faults
            self._load()
        raise changed_error(self.folder)

    def _has_changed(self) -> bool:
        now = Store(self.folder).entries
        return [(n, e.prefix) for n, e in now.items()] != [
            (name, self.entries[name].prefix) for name in sorted(self.entries)
        ]

    def _check(self, entry: Entry, progress: Progress) -> None:
        with closing(open_entry(self.catalog, entry, "ignore")) as bundle:
            verify.check_digests(bundle, progress)

    def _refuse_added_weights(self, entry: Entry) -> None:
        if entry.is_bundle and not entry.location.path.is_symlink():
            refuse_added_weights(entry.location)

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
        cause = f"cannot call an entry {name!r}, as {fault}"
        raise UnweightError(cause, path=self.folder, hint="pass --name")

    def add(self, source: Model, name: str, progress: Progress) -> str:
        """Store a model, and return what became of it: "added", "unchanged" or "repaired"."""
        self.check_name(name)
        path, entry, catalog = self.folder / name, self.entries.get(name), self.catalog
        if output.holds(source.location.path, self.folder):
            cause = f"lies in {source.location.path}, and would be deleted with it"
            raise UnweightError(cause, path=self.folder, hint="choose another store")
        if os.path.lexists(path):
            if entry and entry.fault and entry.is_bundle:
                cause = "is taken by an entry that cannot be read"
                raise UnweightError(cause, path=path, hint="pass --name")
            if not entry or entry.fault or not verify.has_same_files(path, source, progress):
                raise UnweightError("is taken by other content", path=path, hint="pass --name")
            with suppress(UnweightError):
                self._check(entry, progress)
                return "unchanged"

        depths = {e: catalog.depth(e) for e in self.in_tree_order() if catalog.is_complete(e)}
        above = set(catalog.descendants_of(entry)) if entry else set()
        room = depths.get(entry, MAX_LINKS) if entry and above else MAX_LINKS
        candidates = [e for e in depths if depths[e] < room and e not in above and e is not entry]

        def fits(new: Entry) -> bool:
            """Whether no other entry would take the new one for its base, to its own cost."""
            after = Catalog(store=(self.entries | {name: new}).values())
            with closing(after.links):
                limits = [(e, depths.get(e)) for e in self.entries.values() if e is not entry]
                return all(
                    after.depth(e) <= (MAX_LINKS if old is None else old)
                    if after.resolve(e)
                    else old is None
                    for e, old in (*limits, (new, MAX_LINKS))
                )

        new = self._write(source, name, candidates, progress, fits)
        self._use((self.entries | {name: new}).values())
        return "repaired" if entry else "added"

    def remove(self, names: Collection[str], progress: Progress) -> list[str]:
        """Remove entries. Returns the others that needed them, which were first written again."""
        for name in names:
            if (entry := self.entries.get(name)) is None:
                cause = f"has no entry {name}"
                raise UnweightError(cause, path=self.folder, hint="`store list` shows them")
            if not (entry.is_bundle or entry.location.path.is_symlink()):
                raise UnweightError("is not a bundle, so it is left alone", path=self.folder / name)
            self._refuse_added_weights(entry)
        leaving, ordered = {self.entries[name] for name in names}, self.in_tree_order()
        safeguards.check_no_dependents_elsewhere(self.folder, leaving)
        staying = [entry for entry in ordered if entry not in leaving]
        for entry in staying:
            self._check_can_stay(entry, leaving)
        heights = dict.fromkeys(ordered, 0)
        for entry in reversed(staying):
            if base := self.catalog.base_of(entry):
                heights[base] = max(heights[base], heights[entry] + 1)

        rewritten = []
        for number, entry in enumerate(staying):
            if self._needs(entry, leaving, progress):
                relatives = staying[max(number - _RELATIVES, 0) : number + _RELATIVES]
                self._rewrite(entry, relatives, leaving, MAX_LINKS - heights[entry], progress)
                rewritten.append(entry.name)
        self.catalog.links.close()
        # Descendants go first, so that a kill leaves none of these without its base either.
        for entry in filter(leaving.__contains__, reversed(ordered)):
            hidden = self.folder / f".{entry.name}{_REMOVED_SUFFIX}"
            system.rename(self.folder / entry.name, hidden)
            system.sync(self.folder)
            _delete(hidden)
        self._use([entry for entry in self.entries.values() if entry not in leaving])
        return rewritten

    def _check_can_stay(self, entry: Entry, leaving: set[Entry]) -> None:
        if entry.fault and entry.is_bundle:
            raise UnweightError(
                f"{entry.fault.cause}. So what {entry.name} needs is not known, and nothing is "
                "removed",
                path=entry.fault.path,
                hint="mend it, or remove it too",
                code=entry.fault.code,
            )
        if entry.is_step and (base := self.catalog.base_of(entry)) in leaving:
            raise UnweightError(
                f"is a training step that follows {base and base.name}, so nothing is removed",
                path=self.folder / entry.name,
                hint="remove only the steps before a whole one",
            )

    def _needs(self, entry: Entry, leaving: set[Entry], progress: Progress) -> bool:
        """Whether one of those that are leaving is its base, or stands in for a damaged one."""
        catalog = self.catalog
        if not entry.record or catalog.base_of(entry) in leaving:
            return bool(entry.record)
        if not any(
            catalog.is_complete(other) and catalog.serves(other, entry) for other in leaving
        ):
            return False
        with closing(open_entry(catalog, entry, "ignore")) as bundle:
            with suppress(UnweightError):
                bundle.check_base(progress)
            chain = chain_of(bundle)
            return bool(chain and not leaving.isdisjoint(chain.bases()))

    def _rewrite(
        self,
        entry: Entry,
        relatives: list[Entry],
        leaving: set[Entry],
        room: int,
        progress: Progress,
    ) -> None:
        """Write an entry again, against a relative whose chain stays and has room, or none."""
        catalog = self.catalog
        candidates: dict[Entry, None] = {}
        for relative in [*catalog.bases_of(entry), *relatives]:
            relative = self.entries[relative.name]
            if catalog.is_complete(relative) and catalog.depth(relative) < 2 * MAX_LINKS:
                for depth, base in enumerate(reversed([relative, *catalog.bases_of(relative)])):
                    if base in leaving or base is entry or depth >= room:
                        break
                    candidates[base] = None
        try:
            with closing(open_entry(catalog, entry, "ignore")) as bundle:
                source = BundledModel.of(bundle, entry.location)
                new = self._write(source, entry.name, candidates, progress)
        except UnweightError as error:
            cause = f"could not be written without its base, so nothing is removed: {error.fault}"
            path = self.folder / entry.name
            raise UnweightError(cause, path=path, hint=error.hint, code=error.code) from None
        self.entries[entry.name] = new
        catalog.replace(entry, new)

    def _write(
        self,
        source: Model,
        name: str,
        candidates: Collection[Entry],
        progress: Progress,
        fits: Callable[[Entry], bool] = lambda new: True,
    ) -> Entry:
        """Write an entry against the best of the candidates with which it `fits`, or else none."""

        def open_candidate(entry: Entry) -> Base:
            return as_base(open_entry(self.catalog, entry, "stop", threads=1), entry.location)

        target, place = self.folder / name, Folder(self._real / name)
        preset, marks, loose = Preset("archive"), sketch(source), loose_names(source)
        for base in (*choose_bases(source, target, candidates, open_candidate, progress), None):
            try:
                readers = privacy.readers_of(source, base, target)
                with output.staged_folder(target, [], loose, True, own_files, readers) as folder:
                    write_bundle(Folder(folder), source, target, preset, progress, base, marks)
                    if base and not fits(Entry.read(Location.at(Folder(folder)), place)):
                        raise _Unfit
                    self.catalog.links.close()
                break
            except UnreadableBase as error:
                warn_of_unreadable(base.name if base else target, error)
            except _Unfit:
                pass
        return _read_entry(place.path)


def _cache_bytes(entry: Entry) -> int:
    """Room for the base bytes of an entry and of the next, which then decodes only two links."""
    if 2 * entry.source_bytes <= _VERIFY_CACHE_BYTES:
        return _VERIFY_CACHE_BYTES
    # Only a chain of steps is long enough to be worth more memory.
    wanted = 2 * entry.source_bytes + _VERIFY_CACHE_BYTES
    return wanted if entry.is_step and wanted < system.memory_bytes() // 2 else 0


def _read_entry(path: Path) -> Entry:
    entry = Entry.read(Location.at(Folder(path)), Folder(path))
    if not entry.is_bundle:
        entry.fault = UnweightError("is not a bundle", path=path)
    # A link to another entry would break with that one.
    for file in (path, *path.rglob("*")) if entry.is_bundle else ():
        if file.is_symlink() and not real(file).is_relative_to(path):
            entry.fault = UnweightError("is a link to something outside its entry", path=file)
            break
    return entry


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
            raise UnweightError(
                "another process is writing to this store", path=folder, code="busy"
            ) from None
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
    """Open a store to read it. What a killed writer left is tidied up, if the lock is free."""
    _check_is_store(folder)
    with suppress(UnweightError, OSError):
        if _leftovers(folder):
            with _locked_and_tidy(folder):
                pass
    return Store(folder)


@contextmanager
def writing(folder: Path, create: bool = False) -> Iterator[Store]:
    """Open a store to change it. Any other writer is refused until the block ends."""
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
