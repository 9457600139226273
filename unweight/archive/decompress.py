"""Restores a bundle's source files."""

import shutil
from contextlib import suppress
from pathlib import Path

from unweight.archive import privacy
from unweight.bundle.containers import CURE
from unweight.bundle.manifest import own_files
from unweight.bundle.reader import Bundle
from unweight.checkpoint.hub import Location
from unweight.delta import safeguards
from unweight.delta.chain import check_local_bases
from unweight.errors import InputChanged, UnweightError
from unweight.files.output import staged_folder, write_file
from unweight.files.progress import Progress, counted, silent


class _NothingIntact(Exception):
    """Leaves the staged folder without naming it."""


def decompress(
    bundle: Bundle,
    location: Location,
    target: Path,
    force: bool = False,
    progress: Progress = silent,
) -> dict[str, str]:
    """Restore the files that `bundle` was opened for.

    If it was opened to salvage, those that fail are left out, and returned with their causes.
    """
    if not bundle.salvage:
        check_local_bases(bundle, progress)
    names, lost = {file.path for file in bundle.files}, {}
    inputs = [Path(bundle.manifest_path)]
    readers = privacy.readers_of_bundle(bundle, location, target)
    staged = staged_folder(target, inputs, names, force, own_files, readers)
    with suppress(_NothingIntact), staged as folder:
        safeguards.check_chains_kept(target, [bundle])
        needed, disk = sum(file.size for file in bundle.files), shutil.disk_usage(folder)
        if disk.total and needed > disk.free:  # Some mounts report no sizes at all.
            cause = f"needs {needed:,} bytes and its disk has {disk.free:,}"
            raise UnweightError(cause, path=target, hint="choose another output", code="disk_full")
        advance = progress("Restoring", needed)
        for file in bundle.files:
            try:
                parts = counted(bundle.stream(file, quick=True), advance)
                write_file(folder / file.path, parts, file.executable)
            except UnweightError as error:  # A failure to write is an OSError, and ends it all.
                if not bundle.salvage or isinstance(error, InputChanged):
                    raise
                lost[file.path] = error.fault if error.hint == CURE else str(error)
                names.remove(file.path)  # So --force keeps an earlier copy of it.
                _remove(folder, file.path)
        if not names:
            raise _NothingIntact
        safeguards.check_dependents_served(target, folder)
    return lost


def _remove(folder: Path, name: str) -> None:
    """Remove a file, and the folders that were made for it alone."""
    (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()
