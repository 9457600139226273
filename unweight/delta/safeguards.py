"""What keeps a delta from being lost: it never needs its own source, and its base is kept."""

import dataclasses
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from unweight.bundle.chunks import BaseRange, base_ranges
from unweight.bundle.manifest import Manifest, open_manifest
from unweight.bundle.model import BundledModel
from unweight.bundle.reader import Bundle
from unweight.checkpoint.hub import Location
from unweight.checkpoint.model import Model
from unweight.delta.base import Base
from unweight.delta.catalog import Catalog
from unweight.delta.chain import chain_of
from unweight.delta.entries import Entry, spread
from unweight.delta.places import noted_folders, real
from unweight.errors import UnweightError
from unweight.files.local import Folder
from unweight.files.names import MANIFEST_NAME, NOTE_NAME, is_bundle
from unweight.files.output import holds
from unweight.files.remote import RemoteFolder
from unweight.files.storage import Storage

_ELSEWHERE = "choose another output"


def _identity(path: Path) -> object:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return path  # It is gone, or stands for a URL.


def without_source(base: Base, source: Model) -> Base:
    """A plain base less the source's own files, which it has if it is the folder of a whole run."""
    if isinstance(base.model, BundledModel):
        return base
    own = set(map(_identity, source.paths))
    files = [file for file in base.model.files if _identity(file.path) not in own]
    return Base(dataclasses.replace(base.model, files=files))


def needed_source(read: Base | Bundle, source: Model, delta: Path) -> Path | None:
    """What a base or a delta has been read from, and would go if the source were deleted."""
    own, root = set(map(_identity, source.paths)), source.location.path
    folders, plain = [], []
    if isinstance(read, Base) and isinstance(read.model, BundledModel):
        folders.append(read.model.location.path)
    elif isinstance(read, Base):
        plain.append(read)
    if chain := chain_of(read):
        bases = chain.bases()
        folders += [base.location.path for base in bases if base.is_bundle]
        plain += chain.catalog.links.plain_bases(bases)
    for folder in folders:
        is_inside = holds(root, folder) and not holds(root, delta)
        if is_inside or _identity(folder / MANIFEST_NAME) in own:
            return folder
    paths = (base.files[name].path for base in plain for name in sorted(base.used))
    return next((path for path in paths if _identity(path) in own), None)


def check_chains_kept(target: Path, models: Iterable[Model | Bundle]) -> None:
    """Refuse an output that would replace a link of a chain that the command names."""
    for model in models if os.path.exists(target) else ():
        for path in _chain_paths(model):
            if os.path.exists(path) and holds(target, path):
                raise UnweightError(f"is or holds the input, {path}", path=target, hint=_ELSEWHERE)


def _chain_paths(model: Model | Bundle) -> Iterator[Path]:
    """Wherever a link of its chain is or may be, whether or not this command reads it."""
    yield from model.paths if isinstance(model, Model) else ()
    if not (chain := chain_of(model)):
        return
    catalog = Catalog()  # The chain as it is without the base that was given.
    with closing(catalog.links):
        delta = catalog.add(chain.delta)
        entries = [delta, *chain.bases(), *catalog.bases_of(delta)]
        entries += _recorded_from(catalog, entries)
    yield from (entry.location.path for entry in entries)
    yield from (
        path for base in chain.catalog.links.plain_bases(entries) for path in base.model.paths
    )
    yield from [] if chain.catalog.given is None else [Path(chain.catalog.given)]


def _recorded_from(catalog: Catalog, deltas: Iterable[Entry]) -> list[Entry]:
    """List `deltas`, and every entry that their recorded paths lead to."""
    found = list(deltas)
    seen = set(found)
    for entry in found:  # It grows.
        for base in map(catalog.at, entry.recorded_places):
            if base and base not in seen:
                seen.add(base)
                found.append(base)
    return found


def _deltas_in(catalog: Catalog, folders: Iterable[Storage]) -> list[Entry]:
    entries = [entry for folder in folders for entry in catalog.bundles_in(folder).entries]
    return [entry for entry in _recorded_from(catalog, entries) if entry.record]


def check_no_dependents_elsewhere(store: Path, leaving: Collection[Entry]) -> None:
    """Refuse to remove an entry of a store that a delta in another folder needs."""
    catalog, store, places = Catalog(), real(store), {entry.place for entry in leaving}
    with closing(catalog.links):
        for delta in _deltas_in(catalog, noted_folders(store)):
            base = None if delta.location.path.parent == store else catalog.base_of(delta)
            if base and base.place in places:
                raise UnweightError(
                    f"is the base of {delta}, which lies outside the store, so nothing is removed",
                    path=base,
                    hint="delete that delta first, once `unweight store add` has taken it in",
                )


def check_dependents_served(target: Path, staged: Path) -> None:
    """Refuse to replace the base of a known delta, unless `staged` serves that too.

    A delta is known if it lies beside `target`, or in a folder that a note names. Notes are kept.
    """
    final = real(target)
    if not final.is_dir() or not any(final.iterdir()):
        return
    notes = list(final.rglob(NOTE_NAME))  # Of bases that lie inside it.
    noting = *final.parents, *(note.parent for note in notes)
    folders = [Folder(final.parent), *(found for one in noting for found in noted_folders(one))]
    catalog = Catalog()
    with closing(catalog.links):
        for delta in _deltas_in(catalog, folders):
            if delta.location.path != final and _would_be_lost(catalog, delta, final, staged):
                cause = f"is a base of {delta}, which the new content would not restore"
                raise UnweightError(cause, path=target, hint=_ELSEWHERE)
    for note in () if is_bundle(staged) else notes:
        with suppress(FileNotFoundError):  # Its folder is no part of the new content.
            shutil.copy(note, staged / note.relative_to(final))


def check_bucket_kept(target: RemoteFolder, models: Iterable[Model]) -> None:
    """Refuse an output in a bucket that is or holds an input, or a link of an input's chain."""
    for model in models:
        chain = chain_of(model)
        for place in (model.location.storage, *(b.place for b in (chain.bases() if chain else ()))):
            if f"{place}/".startswith(f"{target}/"):
                raise UnweightError(f"is or holds the input, {place}", path=target, hint=_ELSEWHERE)


def check_neighbours_served(target: RemoteFolder, manifest: Manifest) -> None:
    """Refuse to replace the base of a delta beside it in a bucket, unless by the same files."""
    catalog = Catalog()
    if not (old := catalog.at(target)) or old.fault or not old.prefix:
        return
    new = Entry(old.location, target)
    new.summarize(manifest)
    with closing(catalog.links):
        for delta in catalog.bundles_in(target.folder("..")).entries:
            is_served = new.has_digests_for(delta) and not delta.is_step
            if delta.record and not is_served and catalog.base_of(delta) is old:
                cause = f"is a base of {delta}, which the new content would not restore"
                raise UnweightError(cause, path=target, hint=_ELSEWHERE)


def _would_be_lost(catalog: Catalog, delta: Entry, final: Path, staged: Path) -> bool:
    """Whether `delta` needs what lies at `final`, and `staged` would not do."""
    recorded = [Path(str(place)) for place in delta.recorded_places]
    inside = next((path for path in recorded if holds(final, path)), None)
    # Its base may be the folder of a whole run.
    above = [path for path in recorded if not inside and holds(path, final)]
    old = catalog.at(Folder(inside or final))
    is_recorded = bool(inside or above)
    if not old or not (is_recorded or _may_stand_in(old, delta)):
        return False

    blobs = open_manifest(delta.location.storage).blobs
    ranges = [needed for blob in blobs for needed in base_ranges(blob) if needed]
    sample = list(delta.sample)
    if above and not old.is_bundle:
        prefixes = tuple(Path(os.path.relpath(final, path)).as_posix() + "/" for path in above)
        ranges = [r for r in ranges if any((t.file or "").startswith(prefixes) for t in r.tensors)]
        sample = spread(ranges, 3)
    elif above:
        is_recorded = False
    catalog.resolve(old)
    verdicts = {catalog.links.gives(old, delta, [needed]) for needed in sample}
    if not ranges or (False in verdicts and not (is_recorded and True in verdicts)):
        return False
    if delta.is_step:  # A receiver reads only what a sender wrote.
        return is_recorded
    if is_bundle(staged):
        # It is found at its place, or as a neighbour, and not inside a plain folder.
        is_found = inside == final or final.parent == delta.location.path.parent
        if is_found and _serves(
            Entry.read(Location.at(Folder(staged)), Folder(final)), delta, ranges
        ):
            return False
    elif is_recorded:
        new = Folder(staged / os.path.relpath(inside or final, final))
        if _serves(Entry.read(Location.at(new), Folder(inside or final)), delta, ranges):
            return False

    others = catalog.bases_of(delta) if catalog.resolve(delta) else []
    paths = [other.location.path for other in others]
    if not others or any(holds(final, path) or holds(path, final) for path in paths):
        return True
    if verdicts != {True}:  # It is damaged, and the delta does without it.
        return False
    # A plain folder may be an original, which is to be deleted now that a bundle holds it.
    return is_recorded or not others[0].is_bundle or not _gives(catalog, others[0], delta, ranges)


def _may_stand_in(entry: Entry, delta: Entry) -> bool:
    """Whether `entry` could be the base of `delta`, and is no sibling that needs that base too."""
    is_sibling = bool(delta.base_digests) and entry.base_digests >= delta.base_digests
    return entry.is_bundle and entry.may_serve(delta) and not is_sibling


def _serves(new: Entry, delta: Entry, ranges: list[BaseRange]) -> bool:
    """Whether a staged output gives those ranges, with no help from what it replaces or serves."""
    catalog = Catalog()
    catalog.add(new)
    with closing(catalog.links):
        is_apart = catalog.add(delta) not in catalog.bases_of(new)
        return is_apart and catalog.is_complete(new) and _gives(catalog, new, delta, ranges)


def _gives(catalog: Catalog, base: Entry, delta: Entry, ranges: list[BaseRange]) -> bool:
    with suppress(UnweightError):
        for needed in ranges:
            catalog.links.read(delta, needed, base)
        return True
    return False
