"""Restores a bundle's source files."""

import shutil
from pathlib import Path

from unweight.bundle.output import staged_folder, write_file
from unweight.bundle.progress import Progress, counted, silent
from unweight.bundle.reader import Bundle
from unweight.bundle.roles import MANIFEST_NAME
from unweight.errors import UnweightError


def decompress(
    bundle: Bundle, target: Path, force: bool = False, progress: Progress = silent
) -> None:
    files = bundle.manifest.files
    names = [file.path for file in files]
    with staged_folder(target, [bundle.folder / MANIFEST_NAME], names, force) as folder:
        needed, room = sum(file.size for file in files), shutil.disk_usage(folder)
        if room.total and needed > room.free:  # Some mounts report no sizes at all.
            raise UnweightError(
                f"{target}: needs {needed:,} bytes and its disk has {room.free:,}; choose another "
                "output"
            )
        advance = progress("Restoring", needed)
        for file in files:
            write_file(folder / file.path, counted(bundle.stream(file), advance))
