"""`unweight decompress`."""

import logging
import posixpath
from pathlib import Path

import click

from unweight.cli import show
from unweight.cli.console import CheckFailed, Report, progress_bars, reporting
from unweight.cli.options import (
    PATH,
    fetch_bundle,
    force_option,
    moved_base_option,
    revision_option,
)

logger = logging.getLogger(__name__)


@click.command()
@click.argument("bundle")
@click.option("-o", "--output", type=PATH, metavar="DIR", help="[default: ./NAME.restored]")
@moved_base_option
@click.option(
    "--file",
    "files",
    multiple=True,
    metavar="PATH",
    help="Restore only this file, as `inspect` names it. Can be repeated.",
)
@click.option(
    "--salvage",
    is_flag=True,
    help="Restore the intact files of a damaged bundle, and name the rest.",
)
@revision_option
@force_option
@reporting(show.restored)
def decompress(
    bundle: str,
    output: Path | None,
    base: str | None,
    files: tuple[str, ...],
    salvage: bool,
    revision: str | None,
    force: bool,
) -> Report:
    """Restore BUNDLE's source files, byte for byte."""
    from unweight.archive import decompress, reports, sources
    from unweight.delta.chain import open_bundle

    paths = set(map(posixpath.normpath, files))
    location = fetch_bundle(bundle, revision, paths)
    opened = open_bundle(location, base, files=paths, salvage=salvage)
    output = output or Path(f"{sources.name_of(location)}.restored")
    with progress_bars() as progress:
        lost = decompress.decompress(opened, output, force, progress)
    report = reports.summarize(opened)
    report.update(output=str(output), not_restored=lost)
    report["files"] = [file for file in report["files"] if file["path"] not in lost]
    for path, cause in lost.items():
        logger.warning(f"{path} is not restored: {cause}")
    if lost:
        done = f"{len(report['files'])} of {len(opened.files)} files are restored in {output}"
        raise CheckFailed(
            f"{bundle}: only {done}" if report["files"] else f"{bundle}: no file is intact",
            report,
            "damaged",
        )
    return report
