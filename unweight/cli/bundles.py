"""compress, verify, decompress and inspect. None of them needs torch."""

import dataclasses
import logging
import math
import posixpath
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unweight.cli import show
from unweight.cli.console import CheckFailed, Report, progress_bars, reporting
from unweight.sizes import parse_size

if TYPE_CHECKING:
    from unweight.bundle.hub import Location

logger = logging.getLogger(__name__)

PURPOSES = ("distribution", "inference", "archive")
PATH = click.Path(path_type=Path, readable=False)  # A bad path is bad input, not wrong usage.

revision_option = click.option("--revision", help="The branch, tag or commit of a Hub id.")
force_option = click.option("--force", is_flag=True, help="Replace an earlier output.")
moved_base_option = click.option(
    "--base",
    metavar="BASE",
    help="Where to look first for a delta's base: a model, a bundle or a folder of bundles.",
)


def _fetch(bundle: str, revision: str | None, paths: Collection[str] = ()) -> "Location":
    """Locate a bundle. From the Hub it gets only what those source files need, or all do."""
    from unweight.bundle import hub, reader, roles

    location = hub.locate(bundle, revision, select=lambda names: [roles.MANIFEST_NAME])
    reader.fetch_files(location, paths)
    return location


def _left_out(report: Report) -> str:
    return f" ({note})" if (note := show.left_out_of_gates(report)) else ""


def _check_percent(context: click.Context, option: click.Parameter, value: float | None) -> Any:
    # No reduction is below NaN, so the gate would never fail.
    if value is not None and math.isnan(value):
        raise click.BadParameter("must be a number")
    return value


@click.command()
@click.argument("model")
@click.option("-o", "--output", type=PATH, metavar="BUNDLE", help="[default: ./NAME.PURPOSE]")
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
    output: Path | None,
    base: str | None,
    config: Path | None,
    revision: str | None,
    force: bool,
    **settings: Any,
) -> Report:
    """Compress MODEL into a bundle, and check it.

    MODEL is a folder, a file of weights, a Hub id, or a bundle to convert to another kind.
    """
    from unweight.bundle import compress, hub, presets, reader, reports, sources

    preset = presets.read_preset(config) if config else presets.Preset()
    makes_delta = base is not None and settings["purpose"] in (None, "archive")
    if makes_delta:
        settings["purpose"] = "archive"
    preset = dataclasses.replace(preset, **{k: v for k, v in settings.items() if v is not None})
    if base is not None and not makes_delta and not sources.is_delta(model, revision):
        raise click.UsageError(f"--base makes an archive, and not --for {preset.purpose}")
    location = hub.locate(model, revision)
    output = output or Path(f"{sources.name_of(location)}.{preset.purpose}")
    source = sources.open_source(location, output, base, preset.threads)
    with progress_bars() as progress:
        against = None
        if base is not None and makes_delta:
            against = sources.open_new_base(base, source, output, progress)
        if isinstance(source, reader.BundledCheckpoint):
            source.bundle.check_base(progress)
        written = compress.compress(source, output, preset, force, progress, against)
    return reports.summarize(written)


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
    from unweight.bundle import checkpoint, hub, reader, reports, search, verify

    if logits and model is None:
        raise click.UsageError("--logits needs MODEL")
    model_is_remote = model is not None and hub.is_hub_id(model)
    folder = _fetch(bundle, None if model_is_remote else revision).path
    opened = reader.Bundle(folder, base=search.Rules(base, is_strict=True))
    source = None
    if model is not None:
        location = hub.locate(model, revision if model_is_remote else None)
        source = checkpoint.open_checkpoint(location, opened.folder)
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
        )
    if max_size is not None and report["bundle_bytes"] > max_size:
        raise CheckFailed(
            f"{bundle}: is intact, but {report['bundle_bytes']:,} bytes is over {max_size:,}"
            + _left_out(report),
            report,
        )
    if logits and source:
        from unweight.integrations.transformers.text.logits import compare_logits

        report["logits"] = compare_logits(opened.folder, source.location.path, base)
        if not (exact := report["logits"]["exact"])["identical"]:
            raise CheckFailed(
                f"{bundle}: in exact mode its logits differ from those of {model}, by up to "
                f"{exact['largest_difference']:g}",
                report,
            )
    return report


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
    from unweight.bundle import decompress, reader, reports, sources

    paths = set(map(posixpath.normpath, files))
    location = _fetch(bundle, revision, paths)
    opened = reader.Bundle(location.path, base=base, files=paths, salvage=salvage)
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
            f"{bundle}: only {done}" if report["files"] else f"{bundle}: no file is intact", report
        )
    return report


@click.command()
@click.argument("path")
@click.option("--tensors", is_flag=True, help="Also list each tensor.")
@revision_option
@reporting(show.inspected)
def inspect(path: str, tensors: bool, revision: str | None) -> Report:
    """Describe a bundle, or a model and its bundles' sizes."""
    from unweight.bundle import checkpoint, hub, reader, repo_files, reports, roles

    def select(names: list[str]) -> list[str]:
        if repo_files.holds_bundle(names):
            return list(filter(roles.is_bundle_part, names))
        return repo_files.to_store(names, path.partition("/")[2])

    location = hub.locate(path, revision, select=select)
    if checkpoint.is_bundle(location.path):
        bundle = reader.Bundle(location.path)
        report, listed = reports.describe_bundle(bundle), reports.list_bundle_tensors(bundle)
    else:
        model = checkpoint.open_checkpoint(location)
        with progress_bars() as progress:
            report = reports.describe_model(model, progress)
        listed = reports.list_model_tensors(model)
    return report | {"tensor_list": list(listed)} if tensors else report
