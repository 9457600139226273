"""Turns what the user typed, a path or a Hub id, into files on this disk."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from unweight.bundle import roles
from unweight.errors import UnweightError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Location:
    path: Path
    name: str  # For naming outputs.
    hub: dict[str, str] | None = None  # The repository and its commit.
    skipped: list[str] = field(default_factory=list)  # Files that were left on the Hub.


def is_hub_id(text: str) -> bool:
    """A path that exists wins, and a missing name in a folder that exists is a missing path."""
    return bool(_HUB_ID.fullmatch(text)) and not os.path.lexists(text.partition("/")[0])


def locate(given: str | os.PathLike[str], revision: str | None = None, **options: Any) -> Location:
    """`options` go to `huggingface_hub.snapshot_download`."""
    text = os.fspath(given)
    if is_hub_id(text):
        return _download(text, revision, options)
    if not os.path.exists(text):
        raise UnweightError(f"{text}: no such file or folder")
    if revision is not None:
        raise UnweightError(f"{text}: is a local path, and only a Hub id takes a revision")
    name = Path(os.path.abspath(text)).name.removesuffix(".safetensors")
    return Location(Path(text), name or "model")


def other_copies(names: Iterable[str]) -> list[str]:
    """The files of a repository that hold its weights again, in another format."""
    paths = [PurePosixPath(name) for name in names]
    folders = {path.parent for path in paths if roles.is_weights(str(path))}
    folders.add(PurePosixPath("original"))

    def is_copy(path: PurePosixPath) -> bool:
        is_pickle = path.suffix in roles.PICKLE_SUFFIXES and bool(
            re.search("model|consolidated", path.name)
        )
        # A pickle in a folder with no safetensors may be the only copy of a part of the model.
        return path.suffix in roles.EXPORT_SUFFIXES or (
            is_pickle and (path.parent in folders or len(folders) == 1)
        )

    return sorted(str(path) for path in paths if is_copy(path))


def _download(repo: str, revision: str | None, options: dict[str, Any]) -> Location:
    from huggingface_hub import HfApi, snapshot_download  # It takes a while to import.

    try:
        try:
            if options.get("local_files_only"):
                raise ConnectionError("it is not in the cache, and local_files_only is set")
            names = HfApi(token=options.get("token")).list_repo_files(repo, revision=revision)
        except Exception as unreachable:
            try:
                cached: dict[str, Any] = options | {"local_files_only": True}
                folder = Path(snapshot_download(repo, revision=revision, **cached))
            except Exception:
                raise unreachable from None
            skipped = other_copies(p.relative_to(folder).as_posix() for p in folder.rglob("*"))
        else:
            skipped = other_copies(names)
            ignored = [glob.escape(name) for name in skipped]
            folder = Path(
                snapshot_download(repo, revision=revision, ignore_patterns=ignored, **options)
            )
    except Exception as error:  # The HTTP library under the Hub's client has its own hierarchy.
        lines = [line for line in str(error).splitlines() if line.strip()]
        cause = re.sub(r" ?\(Request ID.*?\)", "", " ".join(lines[:2])) or type(error).__name__
        raise UnweightError(
            f"{repo}: no such file or folder, and the Hub did not supply it: {cause}"
        ) from error
    hub = {"repo": repo, "commit": folder.name}
    return Location(folder, repo.partition("/")[2], hub, skipped)
