"""The options that several commands share."""

import re
from pathlib import Path
from typing import Any

import click

from unweight.files.names import as_local


class _LocalPath(click.Path):
    """A path on this machine. A bad one is bad input, and not wrong usage."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return as_local(value)


PATH = _LocalPath()

revision_option = click.option("--revision", help="The branch, tag or commit of a Hub id.")
force_option = click.option("--force", is_flag=True, help="Replace an earlier output.")
moved_base_option = click.option(
    "--base",
    metavar="BASE",
    help="Where to look first for a delta's base: a model, a bundle or a folder of bundles.",
)
device_option = click.option(
    "--device",
    "device_map",
    default="cpu",
    show_default=True,
    metavar="D",
    help="cpu, cuda, cuda:N, mps, xpu or auto.",
)


def parse_counts(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    if not re.fullmatch(r"\s*[1-9]\d*\s*([,x]\s*[1-9]\d*\s*)*", text):
        raise click.BadParameter(f"expected positive integers, as in {option.default}")
    return [int(number) for number in re.split("[,x]", text)]
