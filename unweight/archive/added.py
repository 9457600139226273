"""Files that were put into a bundle's folder after it was written, and are no part of it."""

import os
import posixpath
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from unweight.bundle.manifest import Manifest, own_files
from unweight.checkpoint.hub import Location
from unweight.errors import UnweightError
from unweight.files.client import Denied
from unweight.files.names import (
    EXPORT_SUFFIXES,
    is_bundle,
    is_bundle_part,
    is_named_as_tensors,
    is_weights,
)

_ADAPTER_CONFIG = "adapter_config.json"


def added_files(location: Location, manifest: Manifest | None = None) -> list[str]:
    """Their names, less the hidden ones. An output of ours inside it is named as its folder."""
    loose = {f.path for f in manifest.files if f.kind == "loose"} if manifest else set()
    if not manifest:  # It may be damaged.
        loose.update(own_files(location.path))
    names = {*location.skipped, *_list(location)} - loose
    return sorted(n for n in names if not is_bundle_part(n) and "/." not in f"/{n}")


def added_weights(location: Location, added: Collection[str]) -> list[str]:
    """Those of the added files that are weights or an adapter."""
    found = [
        name
        for name in added
        if is_weights(name)
        or is_named_as_tensors(name)
        or posixpath.basename(name) == _ADAPTER_CONFIG
    ]
    if not location.hub:
        return found
    # A repository may offer exports, and other bundles, and its readers cannot move them.
    others = tuple(posixpath.dirname(n) + "/" for n in added if is_bundle_part(Path(n).name))
    return [n for n in found if not n.endswith(EXPORT_SUFFIXES) and not n.startswith(others)]


def refuse_added_weights(
    location: Location, manifest: Manifest | None = None, also: str = ""
) -> None:
    """Raise if a command would pass over weights or an adapter. `also` ends the hint."""
    if found := added_weights(location, added_files(location, manifest)):
        raise UnweightError(
            f"is a bundle, and {found[0]} was saved into it afterwards",
            path=location.hub["repo"] if location.hub else location.storage,
            hint=f"move what was saved to a folder of its own{also}",
            code="added_weights",
        )


def _list(location: Location) -> list[str]:
    if location.remote:
        with suppress(Denied):
            return location.remote.all_names()
    if not location.path.is_dir():
        return location.storage.names()
    names = []
    for folder, inner, files in os.walk(location.path):
        ours = [n for n in inner if n.endswith(".restored") or is_bundle(Path(folder, n))]
        inner[:] = [name for name in inner if name not in ours and not name.startswith(".")]
        names += [Path(folder, n).relative_to(location.path).as_posix() for n in files + ours]
    return names
