"""Restores a bundle's source files."""

from pathlib import Path

from unweight.bundle.output import staged_folder, write_file
from unweight.bundle.progress import Progress, counted, silent
from unweight.bundle.reader import Bundle
from unweight.bundle.roles import MANIFEST_NAME


def decompress(
    bundle: Bundle, target: Path, force: bool = False, progress: Progress = silent
) -> None:
    files = bundle.manifest.files
    names = [file.path for file in files]
    with staged_folder(target, [bundle.folder / MANIFEST_NAME], names, force) as folder:
        advance = progress("Restoring", sum(file.size for file in files))
        for file in files:
            write_file(folder / file.path, counted(bundle.stream(file), advance))
