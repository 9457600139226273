"""`unweight decompress`."""

from pathlib import Path
from typing import Any

import click

from unweight.cli import show
from unweight.cli.console import Report, progress_bars, reporting
from unweight.cli.options import PATH, force_option, moved_base_option, revision_option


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
def decompress(bundle: str, output: Path | None, **options: Any) -> Report:
    """Restore BUNDLE's source files, byte for byte."""
    from unweight.archive import commands

    return commands.decompress(bundle, output, bars=progress_bars, **options)
