"""`compress`, `verify` and `decompress` with all their options, for the commands and for Python."""

import logging
import os
import posixpath
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from unweight.archive import added, gates, reports, sources
from unweight.archive import compress as compressing
from unweight.archive import decompress as decompressing
from unweight.archive import verify as verifying
from unweight.archive.reports import Report
from unweight.bundle.model import BundledModel
from unweight.bundle.presets import Preset
from unweight.bundle.reader import fetch_files
from unweight.checkpoint import hub
from unweight.checkpoint.folder import open_model
from unweight.delta.chain import check_local_bases, open_bundle
from unweight.errors import CheckFailed, UnweightError
from unweight.files.names import MANIFEST_NAME, as_local
from unweight.files.output import check_not_current
from unweight.files.progress import Progress, silent
from unweight.files.remote import as_remote
from unweight.files.urls import without_secrets

logger = logging.getLogger(__name__)

Given = str | os.PathLike[str]
# Entered only after a download from the Hub, whose client draws bars of its own.
Bars = Callable[[], AbstractContextManager[Progress]]


def _no_bars() -> AbstractContextManager[Progress]:
    return nullcontext(silent)


class BaseNeedsArchive(UnweightError):
    """A base that was given for a kind of bundle that has none."""

    code = "usage"


def compress(
    model: str,
    output: Given | None,
    preset: Preset,
    *,
    base: str | None = None,
    revision: str | None = None,
    force: bool = False,
    bars: Bars = _no_bars,
) -> Report:
    """With a `base`, an archive is a delta against it. Any other kind is made from such a delta."""
    makes_delta = base is not None and preset.purpose == "archive"
    if base is not None and not makes_delta and not sources.is_delta(model, revision):
        raise BaseNeedsArchive(f"--base makes an archive, and not --for {preset.purpose}")
    if bucket := as_remote(output):
        bucket.check_writable()
    target = bucket or _target(output)
    location = sources.locate_source(model, revision, preset.purpose == "archive")
    target = target or Path(f"{sources.name_of(location)}.{preset.purpose}")
    source = sources.open_source(location, Path(str(target)), base, preset.threads)
    with bars() as progress:
        against = None
        if base is not None and makes_delta:
            against = sources.open_new_base(base, source, target, progress)
        if isinstance(source, BundledModel):
            check_local_bases(source.bundle, progress)
        written = compressing.compress(source, target, preset, force, progress, against)
    return reports.summarize(written)


def verify(
    bundle: str,
    model: str | None,
    *,
    base: str | None = None,
    min_reduction: float | None = None,
    max_size: int | None = None,
    revision: str | None = None,
    compare_logits: Callable[[hub.Location, hub.Location], Report] | None = None,
    bars: Bars = _no_bars,
) -> Report:
    """`revision` is that of `model` if that is a Hub id, and otherwise that of `bundle`."""
    model_is_remote = model is not None and hub.is_hub_id(model)
    found = _fetch_bundle(bundle, None if model_is_remote else revision)
    opened = open_bundle(found, base, on_damage="fail")
    added.refuse_added_weights(found, opened.manifest)
    source = None
    if model is not None:
        is_archive, stored = opened.manifest.purpose == "archive", [f.path for f in opened.files]
        its_revision = revision if model_is_remote else None
        location = sources.locate_source(model, its_revision, is_archive, stored)
        source = open_model(location, found.path)
    with bars() as progress:
        if source:
            compared, not_stored = verifying.compare(opened, source, progress)
        else:
            verifying.check_digests(opened, progress)
    report, bundle = reports.summarize(opened), without_secrets(bundle)
    report.update(compared_with=model, min_reduction=min_reduction, max_size=max_size)
    report.update(compared=[], compared_hub=None, added=added.added_files(found, opened.manifest))
    if source:
        report.update(compared=compared, compared_hub=source.hub, not_stored=not_stored)
    if shortfall := gates.failed_gate(report):
        note = f" ({note})" if (note := gates.left_out_of_gates(report)) else ""
        raise CheckFailed(f"{bundle}: is intact, but {shortfall}{note}", report, "gate_failed")
    if compare_logits and source:
        report["logits"] = compare_logits(found, source.location)
        if not (exact := report["logits"]["exact"])["identical"]:
            raise CheckFailed(
                f"{bundle}: in exact mode its logits differ from those of {model}, by up to "
                f"{exact['largest_difference']:g}",
                report,
                "differs",
            )
    return report


def decompress(
    bundle: str,
    output: Given | None,
    *,
    base: str | None = None,
    files: Collection[str] = (),
    salvage: bool = False,
    revision: str | None = None,
    force: bool = False,
    bars: Bars = _no_bars,
) -> Report:
    """Restore all of a bundle's source files, or only `files`."""
    target = _target(output)
    paths = set(map(posixpath.normpath, files))
    location = _fetch_bundle(bundle, revision, paths)
    opened = open_bundle(location, base, files=paths, salvage=salvage)
    if not (salvage or paths):
        added.refuse_added_weights(location, opened.manifest, ", or leave it out with --salvage")
    target = target or Path(f"{sources.name_of(location)}.restored")
    with bars() as progress:
        lost = decompressing.decompress(opened, location, target, force, progress)
    report = reports.summarize(opened)
    report.update(output=str(target), not_restored=lost)
    report["added"] = added.added_files(location, opened.manifest)
    report["files"] = [file for file in report["files"] if file["path"] not in lost]
    for path, cause in lost.items():
        logger.warning(f"{path} is not restored: {cause}")
    if lost:
        done = f"only {len(report['files'])} of {len(opened.files)} files are restored in {target}"
        outcome = done if report["files"] else "no file is intact"
        raise CheckFailed(f"{without_secrets(bundle)}: {outcome}", report, "damaged")
    return report


def _target(output: Given | None) -> Path | None:
    """The output that was given, if any. It is checked before anything is downloaded or read."""
    if output is None:
        return None
    check_not_current(target := as_local(output))
    return target


def _fetch_bundle(bundle: str, revision: str | None, paths: Collection[str] = ()) -> hub.Location:
    """Locate a bundle. From the Hub it gets only what those source files need, or all do."""
    location = hub.locate(bundle, revision, select=lambda names: [MANIFEST_NAME])
    fetch_files(location, paths)
    return location
