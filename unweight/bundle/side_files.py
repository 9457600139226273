"""A local folder with the side files of a remote bundle, for libraries that read only from disk."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from unweight import system
from unweight.bundle.manifest import StoredFile
from unweight.bundle.reader import Bundle
from unweight.codec.workers import ordered_map
from unweight.errors import UnweightError
from unweight.files.names import is_read_by_loaders
from unweight.files.remote import RemoteFolder

_THREADS = 16  # They only wait for replies.
_SMALL_BYTES = 1 << 20  # A larger file that no loader is known to read, such as a video, is left.


def fetch_side_files(bundle: Bundle) -> Path:
    """Put the config, the tokenizer and any code in the cache, checked, and return their folder.

    The folder is named for their digests, so the checkpoints of one run share it.
    """
    loose = [file for file in bundle.manifest.files if file.kind == "loose"]
    runs_own_code = any(file.path.endswith(".py") for file in loose)
    files = [
        file
        for file in loose
        if runs_own_code or is_read_by_loaders(file.path) or file.size <= _SMALL_BYTES
    ]
    for name, fault in system.name_faults([file.path for file in files]).items():
        raise UnweightError(f"cannot read {name}, as {fault}", path=bundle.storage)
    listing = json.dumps([(file.path, file.sha256) for file in files])
    root = platformdirs.user_cache_path("unweight") / "side-files"
    root.parent.mkdir(parents=True, exist_ok=True)
    root.mkdir(0o700, exist_ok=True)  # A bucket may be private.
    folder = root / hashlib.sha256(listing.encode()).hexdigest()[:32]
    folder.mkdir(exist_ok=True)

    def fetch(file: StoredFile) -> None:
        path = folder / file.path
        with suppress(FileNotFoundError), path.open("rb") as cached:
            if hashlib.file_digest(cached, "sha256").hexdigest() == file.sha256:
                return
        # Other processes, such as the other ranks of one model, may be doing the same.
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            with open(draft := Path(scratch, "file"), "wb") as out:
                out.writelines(part.data for part in bundle.stream(file, threads=1))
            path.parent.mkdir(parents=True, exist_ok=True)
            os.replace(draft, path)

    list(ordered_map(fetch, files, _THREADS))
    return folder


def side_files_of(folder: Path | RemoteFolder) -> Path:
    """A local folder with the config and the tokenizer of the model in `folder`."""
    return fetch_side_files(Bundle(folder)) if isinstance(folder, RemoteFolder) else folder
