"""The `store` commands. None of them needs torch."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from unweight.cli import show_store
from unweight.cli.console import Report, progress_bars, reporting
from unweight.cli.options import PATH
from unweight.errors import CheckFailed, UnweightError
from unweight.files.names import is_secret

if TYPE_CHECKING:
    from unweight.archive.store import Store
    from unweight.files.progress import Progress

store_argument = click.argument("folder", metavar="STORE", type=PATH)


@click.group()
def store() -> None:
    """Keep many models in one folder, each stored against its best base."""


def _entry(opened: "Store", name: str, error: UnweightError | None = None) -> Report:
    entry = opened.entries[name]
    base = opened.catalog.base_of(entry)
    return {
        "name": name,
        "base": base and base.name,
        "depth": opened.catalog.depth(entry),
        "source_bytes": entry.source_bytes,
        "stored_bytes": opened.stored_bytes(name),
        **_fault(error),
    }


def _fault(error: UnweightError | None) -> Report:
    return {"error": error and str(error), "code": error and error.code}


def _named(progress: "Progress", name: str) -> "Progress":
    return lambda label, total_bytes: progress(f"{label} {name}", total_bytes)


@store.command()
@store_argument
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--name", help="What to call the entry.  [default: the name of MODEL]")
@reporting(show_store.added)
def add(folder: Path, models: tuple[str, ...], name: str | None) -> Report:
    """Add each MODEL to STORE, which is made if need be, and check it.

    MODEL is a folder, a file of weights, a Hub id or a bundle.
    """
    from unweight.archive import sources, store

    if name is not None and len(models) > 1:
        raise click.UsageError("--name needs a single MODEL")
    locations = [sources.locate_source(model, None, is_archive=True) for model in models]
    entries: list[Report] = []
    report = {"store": str(folder), "entries": entries}
    with store.writing(folder, create=True) as opened, progress_bars() as progress:
        for location in locations:
            called = sources.name_of(location) if name is None else name
            try:
                bases = folder if opened.entries else None  # For a MODEL that is a delta.
                source = sources.open_source(location, folder / called, bases)
                outcome = opened.add(source, called, _named(progress, called))
            except UnweightError as error:
                done = ", ".join(entry["name"] for entry in entries)
                message = f"{error}" + f" (stored: {done})" * bool(done)
                raise CheckFailed(message, report, error.code) from None
            secrets = [file.name for file in source.files if is_secret(file.name)]
            notes = {"outcome": outcome, "not_stored": source.omitted, "secrets": secrets}
            entries.append(_entry(opened, called) | notes)
    return report


@store.command("list")
@store_argument
@reporting(show_store.listed)
def list_entries(folder: Path) -> Report:
    """Show the entries of STORE as a tree, with their sizes."""
    from unweight.archive import store

    opened = store.reading(folder)
    faults = opened.faults()
    entries = [_entry(opened, name, faults.get(name)) for name in sorted(opened.entries)]
    totals = {key: sum(e[key] for e in entries) for key in ("source_bytes", "stored_bytes")}
    return {"store": str(folder), "entries": entries, **totals}


@store.command()
@store_argument
@reporting(show_store.verified)
def verify(folder: Path) -> Report:
    """Check that each entry can be restored from STORE alone."""
    from unweight.archive import store

    opened = store.reading(folder)
    with progress_bars() as progress:
        faults = opened.verify(progress)
    entries = [{"name": name, **_fault(faults.get(name))} for name in sorted(opened.entries)]
    report = {"store": str(folder), "entries": entries}
    if lost := [entry for entry in entries if entry["error"]]:
        show_store.lost(lost)
        message = f"{folder}: {len(lost)} of {len(entries)} entries cannot be restored"
        raise CheckFailed(message, report, next(iter(faults.values())).code)
    return report


@store.command()
@store_argument
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@reporting(show_store.removed)
def remove(folder: Path, names: tuple[str, ...]) -> Report:
    """Remove entries from STORE, once those that need them have been written again."""
    from unweight.archive import store

    leaving = list(dict.fromkeys(name.rstrip("/") for name in names))
    with store.writing(folder) as opened, progress_bars() as progress:
        rewritten = [_entry(opened, name) for name in opened.remove(leaving, progress)]
    return {"store": str(folder), "removed": leaving, "rewritten": rewritten}
