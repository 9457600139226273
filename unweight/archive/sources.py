"""Opens what the user has named as the source of a bundle, and as its base."""

import logging
from collections.abc import Collection
from pathlib import Path

from unweight.archive.added import refuse_added_weights
from unweight.bundle.manifest import open_manifest
from unweight.bundle.model import BundledModel
from unweight.checkpoint import hub, repo_files
from unweight.checkpoint.folder import NoWeights, open_model
from unweight.checkpoint.model import Model
from unweight.delta.base import Base
from unweight.delta.catalog import Catalog
from unweight.delta.chain import as_base, open_base, open_bundle, open_entry
from unweight.delta.choice import choose_bases
from unweight.delta.entries import Entry
from unweight.errors import UnweightError
from unweight.files.client import Denied, Unavailable
from unweight.files.local import Folder
from unweight.files.names import MANIFEST_NAME, model_name
from unweight.files.progress import Progress
from unweight.files.remote import RemoteFolder
from unweight.files.urls import without_secrets

logger = logging.getLogger(__name__)


def name_of(location: hub.Location) -> str:
    """What to call an output that is made from a model or a bundle."""
    return model_name(location.name) if location.is_bundle else location.name


def is_delta(given: str, revision: str | None) -> bool:
    """Whether `given` is a delta bundle. Downloads only its manifest."""
    try:
        location = hub.locate(given, revision, select=lambda names: [MANIFEST_NAME])
        return open_manifest(location.storage).base is not None
    except (Denied, Unavailable):
        raise
    except UnweightError:
        return False


def locate_source(
    given: str, revision: str | None, is_archive: bool, also: Collection[str] = ()
) -> hub.Location:
    """Locate a whole model or bundle. From the Hub it gets what is to be stored, and `also`."""

    def select(names: list[str]) -> list[str]:
        return [*repo_files.to_store(names, given.partition("/")[2], is_archive), *also]

    hub.check_whole(location := hub.locate(given, revision, select=select))
    return location


def open_source(
    location: hub.Location, output: Path, base: str | Path | None, threads: int | None = None
) -> Model:
    """A model, or the one that a bundle holds. If that is a delta, `base` may hold its base."""
    if not location.is_bundle:
        return open_model(location, output)
    bundle = open_bundle(location, base, threads, must_use_base=False)
    refuse_added_weights(location, bundle.manifest)
    for file in bundle.files:
        if file.kind == "loose":
            bundle.open(file)  # From now on, a change to it is seen as one.
    return BundledModel.of(bundle, location)


def open_new_base(
    given: str, source: Model, output: Path | RemoteFolder, progress: Progress
) -> Base | None:
    """The model or bundle that is given, or else the best of a folder of bundles, if any helps."""
    location = hub.locate(given, select=repo_files.to_use_as_base)
    if location.is_bundle:
        refuse_added_weights(location, open_manifest(location.storage))
    catalog = Catalog()
    try:
        return open_base(location)
    except NoWeights:
        if not (bundles := catalog.bundles_in(location.storage.folder(".")).entries):
            raise

    def open_candidate(entry: Entry) -> Base:
        catalog.resolve(entry, may_download=True)
        return as_base(open_entry(catalog, entry, "fail", threads=1), entry.location)

    place = Folder(output).folder(".") if isinstance(output, Path) else output
    entries = [entry for entry in bundles if entry.place != place]
    if bases := choose_bases(source, Path(str(output)), entries, open_candidate, progress):
        return bases[0]
    logger.warning(
        f"{without_secrets(given)}: holds no bundle like the model, so the bundle does not need it"
    )
    return None
