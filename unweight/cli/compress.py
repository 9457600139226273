"""`unweight compress`."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from unweight.cli import show
from unweight.cli.console import Report, progress_bars, reporting
from unweight.cli.options import (
    PATH,
    force_option,
    revision_option,
)

PURPOSES = ("distribution", "inference", "archive")


@click.command()
@click.argument("model")
@click.option(
    "-o",
    "--output",
    metavar="BUNDLE",
    shell_complete=PATH.shell_complete,
    help="A folder or a bucket's URL.  [default: ./NAME.PURPOSE]",
)
@click.option(
    "--for",
    "purpose",
    type=click.Choice(PURPOSES),
    help="distribution is small and quick. inference is larger, and runs without being decoded "
    "first. archive is the smallest.  [default: distribution]",
)
@click.option(
    "--base",
    metavar="BASE",
    help="Store only the difference from this model, bundle or Hub id, or from the best in this "
    "folder of bundles. Implies --for archive. If MODEL is a delta, its base is sought here too.",
)
@click.option("--only", type=click.Choice(["mlp"]), help="Encode only MLP and expert matrices.")
@click.option("--config", type=PATH, metavar="FILE", help="A TOML preset. Options override it.")
@click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="[default: the cores]")
@revision_option
@force_option
@reporting(show.compressed)
def compress(
    model: str,
    output: str | None,
    base: str | None,
    config: Path | None,
    revision: str | None,
    force: bool,
    **settings: Any,
) -> Report:
    """Compress MODEL into a bundle, and check it.

    MODEL is a folder, a file of weights, a Hub id, or a bundle to convert to another kind.
    """
    from unweight.archive import commands
    from unweight.bundle import presets

    preset = presets.read_preset(config) if config else presets.Preset()
    if base is not None:
        settings["purpose"] = settings["purpose"] or "archive"
    preset = dataclasses.replace(preset, **{k: v for k, v in settings.items() if v is not None})
    try:
        return commands.compress(
            model, output, preset, base=base, revision=revision, force=force, bars=progress_bars
        )
    except commands.BaseNeedsArchive as error:
        raise click.UsageError(str(error)) from None
