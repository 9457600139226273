"""Opens what the user has named as the source of a bundle, and as its base."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from unweight.bundle import search
from unweight.bundle.base import Base
from unweight.bundle.manifest import open_manifest
from unweight.bundle.reader import Bundle, BundledModel, open_base
from unweight.bundle.shelf import Entry, Shelf
from unweight.checkpoint import hub, repo_files
from unweight.checkpoint.folder import NoWeights, open_model
from unweight.checkpoint.model import Model
from unweight.delta.choice import choose_bases
from unweight.errors import UnweightError
from unweight.files.names import MANIFEST_NAME, is_bundle, model_name
from unweight.files.progress import Progress

logger = logging.getLogger(__name__)


def name_of(location: hub.Location) -> str:
    """What to call an output that is made from a model or a bundle."""
    return model_name(location.name) if is_bundle(location.path) else location.name


def is_delta(given: str, revision: str | None) -> bool:
    """It downloads no more than a manifest."""
    with suppress(UnweightError):
        location = hub.locate(given, revision, select=lambda names: [MANIFEST_NAME])
        return open_manifest(location.path).base is not None
    return False


def open_source(
    location: hub.Location, output: Path, base: str | Path | None, threads: int | None = None
) -> Model:
    """A model, or the one that a bundle holds. If that is a delta, `base` may hold its base."""
    if not is_bundle(location.path):
        return open_model(location, output)
    rules = search.Rules(base, given_may_be_unused=True)
    return BundledModel.of(Bundle(location.path, threads, rules), location)


def open_new_base(given: str, source: Model, output: Path, progress: Progress) -> Base | None:
    """The model or bundle that is given, or else the best of a folder of bundles, if any helps."""
    location = hub.locate(given, select=repo_files.to_use_as_base)
    shelf = Shelf(location.path)
    try:
        return open_base(location)
    except NoWeights:
        if not shelf.entries:
            raise

    def open_entry(entry: Entry) -> Base:
        return open_base(entry.locate())

    entries = shelf.without({Path(os.path.realpath(output)).name}).entries.values()
    if bases := choose_bases(source, output, entries, open_entry, progress):
        return bases[0]
    logger.warning(f"{given}: holds no bundle like the model, so the bundle does not need it")
    return None
