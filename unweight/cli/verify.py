"""`unweight verify`."""

import math
from typing import TYPE_CHECKING, Any

import click

from unweight.cli import show
from unweight.cli.console import Report, progress_bars, reporting
from unweight.cli.options import moved_base_option, revision_option
from unweight.sizes import parse_size

if TYPE_CHECKING:
    from unweight.checkpoint.hub import Location


def _check_percent(context: click.Context, option: click.Parameter, value: float | None) -> Any:
    # No reduction is below NaN, so the gate would never fail.
    if value is not None and math.isnan(value):
        raise click.BadParameter("must be a number")
    return value


@click.command()
@click.argument("bundle")
@click.argument("model", required=False)
@click.option(
    "--min-reduction",
    type=click.FloatRange(max=100),
    metavar="PERCENT",
    callback=_check_percent,
    help="Fail unless the weights shrank this much: 30 suits distribution, 22 inference.",
)
@click.option(
    "--max-size",
    type=parse_size,
    metavar="SIZE",
    help="Fail if the compressed weights are larger than this, as in 480MB or 12GiB.",
)
@moved_base_option
@click.option("--logits", is_flag=True, help="Also run both on one text, and compare the logits.")
@revision_option
@reporting(show.verified)
def verify(
    bundle: str, model: str | None, base: str | None, logits: bool, **options: Any
) -> Report:
    """Check that BUNDLE restores its source, bit for bit.

    Alone, it is checked against the SHA-256 digests that it stores. With MODEL, every byte is
    also compared. --revision applies to MODEL if that is a Hub id, and otherwise to BUNDLE.
    """
    from unweight.archive import commands

    if logits and model is None:
        raise click.UsageError("--logits needs MODEL")

    def compare_logits(found: "Location", source: "Location") -> Report:
        from unweight.integrations.transformers.text import logits

        return logits.compare_logits(found.folder, source.path, base)

    options["compare_logits"] = compare_logits if logits else None
    return commands.verify(bundle, model, base=base, bars=progress_bars, **options)
