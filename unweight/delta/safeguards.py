"""What keeps a delta from being lost: it never needs its own source, and its base is kept."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from unweight.bundle.base import Base
from unweight.bundle.link import Link, Span, spread
from unweight.bundle.reader import Bundle, BundledModel, chain_of, open_candidate
from unweight.bundle.search import MAX_CHAIN_DELTAS, Rules
from unweight.bundle.shelf import Entry, Shelf
from unweight.checkpoint.hub import Location
from unweight.checkpoint.model import Model
from unweight.errors import UnweightError
from unweight.files.names import is_bundle
from unweight.files.output import holds


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def without_source(base: Base, source: Model) -> Base:
    """A plain base less the source's own files, which it has if it is the folder of a whole run."""
    if isinstance(base.model, BundledModel):
        return base
    own = set(map(_identity, source.paths))
    files = [file for file in base.model.files if _identity(file.path) not in own]
    return Base(dataclasses.replace(base.model, files=files))


def needed_source(bases: Iterable[Base], source: Model, delta: Path) -> Path | None:
    """A file that `bases` have been read from, and that would go if the source were deleted."""
    own, root = set(map(_identity, source.paths)), source.location.path
    for base in bases:
        if isinstance(base.model, BundledModel):
            (manifest,) = base.model.paths
            if _identity(manifest) in own or (holds(root, manifest) and not holds(root, delta)):
                return manifest.parent
        elif shared := [n for n in sorted(base.used) if _identity(base.files[n].path) in own]:
            return base.files[shared[0]].path
    return None


def _recorded_links(folders: Iterable[Path]) -> Iterator[Link]:
    """The links of those bundles, and of each that their recorded paths lead to."""
    pending, seen = [Path(os.path.realpath(folder)) for folder in folders], set()
    while pending:
        if (folder := pending.pop()) not in seen and is_bundle(folder):
            seen.add(folder)
            with suppress(UnweightError):
                if link := Bundle(folder, salvage=True).link:
                    pending += link.recorded_paths
                    yield link


def _chain_paths(model: Model | Bundle) -> Iterator[Path]:
    """Wherever a link of its chain is or may be, whether or not this command reads it."""
    if isinstance(model, BundledModel):
        model = model.bundle
    if isinstance(model, Model):
        yield from model.paths
        return
    with closing(Bundle(model.folder, salvage=True)) as as_recorded:
        bases = [found.base.model for found in (*model.bases(), *as_recorded.bases())]
    folders = [model.folder, *(base.location.path for base in bases)]
    yield from folders
    yield from (path for base in bases for path in base.paths)
    yield from (path for link in _recorded_links(folders) for path in link.recorded_paths)
    yield from model.search.given_paths() if model.search else ()


def check_chains_kept(target: Path, models: Iterable[Model | Bundle]) -> None:
    """Refuse an output that would replace a link of a chain that the command names."""
    for model in models if os.path.exists(target) else ():
        for path in _chain_paths(model):
            if os.path.exists(path) and holds(target, path):
                raise UnweightError(
                    f"{target}: is or holds the input, {path}; choose another output"
                )


def check_dependents_served(target: Path, staged: Path) -> None:
    """Refuse to replace the base of a bundle beside `target`, unless `staged` serves it too."""
    final = Path(os.path.realpath(target))
    if not final.is_dir() or not any(final.iterdir()):
        return
    shelf = Shelf(final.parent)
    old = Entry.read(final) if is_bundle(final) else None
    for link in _recorded_links(entry.path for entry in shelf.entries.values() if entry.base):
        if link.path != final and _would_be_lost(link, final, old, staged):
            raise UnweightError(
                f"{target}: is a base of {link.folder}, which the new content would not restore; "
                "choose another output"
            )


def _would_be_lost(link: Link, final: Path, entry: Entry | None, staged: Path) -> bool:
    """Whether a delta needs `final`, whose manifest is `entry`, and `staged` would not do."""
    old, new, spans, is_recorded = final, staged, link.spans, True
    if inside := next((path for path in link.recorded_paths if holds(final, path)), None):
        old = inside
        new = staged if is_bundle(staged) else staged / os.path.relpath(inside, final)
    elif entry:
        if not entry.may_serve(link):
            return False
        is_recorded = False
    else:  # Its base may be the folder of a whole run.
        above = [path for path in link.recorded_paths if holds(path, final)]
        prefixes = tuple(Path(os.path.relpath(final, path)).as_posix() + "/" for path in above)
        spans = [s for s in spans if any((t.file or "").startswith(prefixes) for t in s.tensors)]
    if not spans:
        return False
    sampled = set(_verdicts(link, old, link.sample if spans is link.spans else spread(spans, 3)))
    if False in sampled and not (is_recorded and True in sampled):
        return False
    if is_bundle(new) and _serves(link, new, link.spans):
        return False
    if is_recorded and not is_bundle(new) and _serves(link, new, spans):
        return False
    with closing(Bundle(link.folder, salvage=True)) as delta:
        found = [base.path for base in delta.bases()] if delta.is_served else []
    has_another = bool(found) and not any(holds(final, p) or holds(p, final) for p in found)
    if sampled != {True} or not all(_verdicts(link, old, spans)):
        return not has_another  # It is damaged, but some files may yet be salvaged through it.
    # A plain folder may be an original, which is to be deleted now that `old` holds it.
    return is_recorded or not (has_another and is_bundle(found[0]))


def _verdicts(link: Link, path: Path, spans: list[Span]) -> Iterator[bool | None]:
    """Whether the model or bundle at `path` gives each span. None is for damage."""
    try:
        with closing(_open(path, link)) as base:
            yield from (not link.differs_from(base, [span]) for span in spans)
    except UnweightError:
        yield None


def _serves(link: Link, path: Path, spans: list[Span]) -> bool:
    """Whether `path` gives those spans, with no help from the delta that needs them."""
    with suppress(UnweightError), closing(_open(path, link)) as base:
        if not link.differs_from(base, spans):
            below = [below.model.location.path for below in chain_of(base.model)]
            return len(below) < MAX_CHAIN_DELTAS and not any(holds(link.path, p) for p in below)
    return False


def _open(path: Path, link: Link) -> Base:
    return open_candidate(Location(path, path.name), link.files, Rules()).base
