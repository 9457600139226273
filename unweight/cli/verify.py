"""`unweight verify`."""

import math
from typing import Any

import click

from unweight.cli import show
from unweight.cli.console import CheckFailed, Report, progress_bars, reporting
from unweight.cli.options import fetch_bundle, moved_base_option, revision_option
from unweight.sizes import parse_size


def _left_out(report: Report) -> str:
    return f" ({note})" if (note := show.left_out_of_gates(report)) else ""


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
    bundle: str,
    model: str | None,
    min_reduction: float | None,
    max_size: int | None,
    base: str | None,
    logits: bool,
    revision: str | None,
) -> Report:
    """Check that BUNDLE restores its source, bit for bit.

    Alone, it is checked against the SHA-256 digests that it stores. With MODEL, every byte is
    also compared. --revision applies to MODEL if that is a Hub id, and otherwise to BUNDLE.
    """
    from unweight.archive import reports, verify
    from unweight.checkpoint import hub
    from unweight.checkpoint.folder import open_model
    from unweight.delta.chain import open_bundle

    if logits and model is None:
        raise click.UsageError("--logits needs MODEL")
    model_is_remote = model is not None and hub.is_hub_id(model)
    found = fetch_bundle(bundle, None if model_is_remote else revision)
    opened = open_bundle(found, base, on_damage="fail")
    source = None
    if model is not None:
        location = hub.locate(model, revision if model_is_remote else None)
        source = open_model(location, found.path)
    with progress_bars() as progress:
        if source:
            not_stored = verify.compare(opened, source, progress)
        else:
            verify.check_digests(opened, progress)
    report = reports.summarize(opened)
    report.update(compared_with=model, min_reduction=min_reduction, max_size=max_size)
    if source:
        report["not_stored"] = not_stored
    if min_reduction is not None and report["reduction_percent"] < min_reduction:
        reduction = math.floor(100 * report["reduction_percent"]) / 100
        raise CheckFailed(
            f"{bundle}: is intact, but {reduction:.2f}% smaller is short of {min_reduction:g}%"
            + _left_out(report),
            report,
            "gate_failed",
        )
    if max_size is not None and report["bundle_bytes"] > max_size:
        raise CheckFailed(
            f"{bundle}: is intact, but {report['bundle_bytes']:,} bytes is over {max_size:,}"
            + _left_out(report),
            report,
            "gate_failed",
        )
    if logits and source:
        from unweight.integrations.transformers.text.logits import compare_logits

        report["logits"] = compare_logits(found.path, source.location.path, base)
        if not (exact := report["logits"]["exact"])["identical"]:
            raise CheckFailed(
                f"{bundle}: in exact mode its logits differ from those of {model}, by up to "
                f"{exact['largest_difference']:g}",
                report,
                "differs",
            )
    return report
