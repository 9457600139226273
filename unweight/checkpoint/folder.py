"""Lists a model's files and checks that they are whole, before any work starts."""

import codecs
import itertools
import logging
import os
import posixpath
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from unweight.checkpoint.header import (
    LFS_CAUSE,
    LFS_SIGNATURE,
    read_header,
)
from unweight.checkpoint.hub import Location, is_in_cache
from unweight.checkpoint.model import Model, SourceFile, with_twins
from unweight.errors import InputChanged, UnweightError, changed_error
from unweight.files.limits import (
    MAX_FILES,
    MAX_FOLDER_DEPTH,
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    parse_json,
)
from unweight.files.local import InputFile
from unweight.files.names import (
    NOTE_NAME,
    STAGING_SUFFIX,
    is_bundle,
    is_bundle_part,
    is_named_as_tensors,
    is_read_by_loaders,
    is_weights,
)

logger = logging.getLogger(__name__)

ANOTHER_BUNDLE = "another bundle"

_INDEX = re.compile(r"(?!\._).*\.safetensors\.index(\.\w+)?\.json")
_PICKLE_INDEX = re.compile(r"(?!\._).*\.bin\.index(\.\w+)?\.json")
_PART_LISTS = ("model_index.json", "modules.json")  # Beside them, a folder is a part of the model.
_LOG = re.compile(r"(?<![a-z])(?:logs?|wandb|std(?:out|err)|slurm)(?![a-z])", re.IGNORECASE)
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})(\.\w+)?\.safetensors)")


class NoWeights(UnweightError):
    """A folder that holds no tensor file at all."""


class _Folder(Model):
    """A plain model in a local folder."""

    def check_unchanged(self) -> None:
        """Raise if a file was changed, removed or added since they were listed."""
        super().check_unchanged()
        root = self.location.path
        if root.is_dir():
            names, _ = _list_files(self.location, None)
            if added := set(names) - {file.name for file in self.files} - self.omitted.keys():
                cause = "was added while the model was being read"
                raise InputChanged(cause, path=root / min(added), hint="run this again")


def open_model(location: Location, output: Path | None = None) -> Model:
    """The model at `location`. `output` is a bundle of it, and no part of it even if inside it."""
    root = location.path
    if location.remote:
        cause = "is a URL, where only a bundle or a base can be read"
        raise UnweightError(cause, path=location.remote, hint="download the model")
    if not root.is_dir():
        if is_bundle_part(root.name):
            raise UnweightError(f"{root}: is part of a bundle, not a model")
        return Model(location, [_open_lone_file(root)], {})
    if is_bundle(root):
        raise UnweightError(f"{root}: is a bundle, not a model; `unweight decompress` restores it")

    names, omitted = _list_files(location, output)
    files = [_open_file(name, root / name, is_weights(name)) for name in names]
    has_safetensors, present = any(file.header for file in files), set(names)
    weight_folders = {posixpath.dirname(file.name) for file in files if file.header}
    may_be_partial = not location.is_listed if location.hub else is_in_cache(root.absolute())
    for name in names:
        if (_INDEX if has_safetensors else _PICKLE_INDEX).fullmatch(posixpath.basename(name)):
            may_be_stale = not may_be_partial or posixpath.dirname(name) in weight_folders
            _check_index(root, name, present, may_be_stale)
    if may_be_partial:
        _check_shards(root, present)
    if not has_safetensors:
        _check_other_weights(root, files)
    return _Folder(location, with_twins(files, _identity), omitted)


def _identity(file: SourceFile) -> object:
    """What a file shares with the links to it. Some mounts give all files one inode number."""
    with _named_errors(file.path):
        status = file.path.stat()
    is_hard_link = status.st_nlink > 1 and status.st_ino
    return (status.st_dev, status.st_ino) if is_hard_link else os.path.realpath(file.path)


def open_files(location: Location, names: Collection[str]) -> Model:
    """Open only the named files of a folder, whatever the state of the others."""
    files = [_open_file(n, location.path / n, is_weights(n)) for n in sorted(names)]
    return _Folder(location, files, {})


def _open_lone_file(path: Path) -> SourceFile:
    """A safetensors file, whatever it is called, or else a tensor file of another format."""
    try:
        return _open_file(path.name, path, is_weights=True)
    except UnweightError:
        file = _open_file(path.name, path, is_weights=False)
        is_safetensors = file.size > 8 and file.open().read(8, 1).tobytes() == b"{"
        if is_safetensors or is_weights(path.name) or not file.holds_tensors:
            raise
    _check_other_weights(path, [file])
    return file


def _check_other_weights(root: Path, files: list[SourceFile]) -> None:
    """Refuse a model with no safetensors file, unless it has weights of another format."""
    if not (others := [file for file in files if file.holds_tensors]):
        raise NoWeights(f"{root}: holds no .safetensors file, and no weights in any other format")
    for file in others:
        if file.open().read(0, min(file.size, len(LFS_SIGNATURE))).tobytes() == LFS_SIGNATURE:
            raise UnweightError(f"{file.path}: {LFS_CAUSE}")


def _list_files(location: Location, output: Path | None) -> tuple[list[str], dict[str, str]]:
    """The names of the files to store, and of those left out with the reasons."""
    omitted = dict(location.skipped)
    real_output = os.path.realpath(output) if output else None
    found = _walk(location.path, "", omitted, real_output, frozenset())
    names = sorted(itertools.islice(found, MAX_FILES + 1))
    if len(names) > MAX_FILES:
        raise UnweightError(f"{location.path}: holds more than {MAX_FILES:,} files, the limit")
    return names, omitted


def _walk(
    folder: Path, prefix: str, omitted: dict[str, str], output: str | None, above: frozenset[str]
) -> Iterator[str]:
    """The files under `folder`. It follows symbolic links, as the Hub's cache is made of them."""
    if prefix.count("/") > MAX_FOLDER_DEPTH:
        raise UnweightError(f"{folder}: is more than {MAX_FOLDER_DEPTH} folders deep, the limit")
    above |= {os.path.realpath(folder)}
    with _named_errors(folder):
        entries = sorted(os.listdir(folder))
    for entry in entries:
        path, name = folder / entry, prefix + entry
        if name in omitted or entry == NOTE_NAME or entry.endswith(STAGING_SUFFIX):
            continue
        with _named_errors(path):
            try:
                mode = path.stat().st_mode
            except FileNotFoundError:
                if not _is_spare_link(path, name):
                    raise
                omitted[name] = "a link to a missing file"
                continue
        if entry.lower() == ".git":
            omitted[name] = "git history"
        elif stat.S_ISREG(mode):
            yield name
        elif not stat.S_ISDIR(mode):
            omitted[name] = "not a regular file"
        elif os.path.realpath(path) in above:
            omitted[name] = "a link to a folder above it"
        elif is_bundle(path):
            if os.path.realpath(path) != output:
                omitted[name] = ANOTHER_BUNDLE
        else:
            yield from _walk(path, name + "/", omitted, output, above)


def _is_spare_link(path: Path, name: str) -> bool:
    """Whether `path` is a link that a model is whole without."""
    if not os.path.islink(path):
        return False
    names = name, os.readlink(path)
    is_weights_link = any(is_weights(n) or is_named_as_tensors(n) for n in names)
    if is_weights_link or any(map(is_in_cache, path.absolute().parents)):
        return False
    is_part = not path.suffix and any((path.parent / index).exists() for index in _PART_LISTS)
    return bool(_LOG.search(name)) or not (is_part or is_read_by_loaders(name))


@contextmanager
def _named_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        if not os.path.islink(path):
            raise changed_error(path, "was removed") from None
        raise UnweightError(
            f"{path}: is a link to a missing file; download the model again, or remove the link"
        ) from None
    except OSError as error:
        raise UnweightError(f"{path}: {error.strerror}") from None


def _open_file(name: str, path: Path, is_weights: bool) -> SourceFile:
    file = InputFile(path)
    header = read_header(file) if is_weights else None
    if header and header.trailing_bytes:
        logger.warning(f"{path}: {header.trailing_bytes:,} bytes follow the last tensor; kept")
    return SourceFile(name, path, file.size, file.fingerprint, header, file.is_executable)


def index_shards(index: bytes) -> set[str]:
    """The files that a shard index names. Raises ValueError if it is not one."""
    try:
        shards = set(
            parse_json(index.removeprefix(codecs.BOM_UTF8), MAX_TENSORS)["weight_map"].values()
        )
        return {posixpath.normpath(shard) for shard in shards}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError("is not a valid shard index; download it again") from None


def _check_index(root: Path, index: str, names: set[str], may_be_stale: bool) -> None:
    folder = posixpath.dirname(index)
    try:
        with _named_errors(root / index), (root / index).open("rb") as file:
            shards = index_shards(file.read(MAX_HEADER_BYTES))
    except ValueError as error:
        raise UnweightError(f"{root / index}: {error}") from None
    shards = {posixpath.join(folder, shard) for shard in shards}
    if not (missing := sorted(shards - names)):
        return
    # An index can outlive its shards, but in a cache they are more likely yet to be downloaded.
    if len(missing) < len(shards) or not may_be_stale:
        raise UnweightError(
            f"{root / missing[0]}: is missing, though {index} lists it; finish the download"
        )
    logger.warning(f"{root / index}: none of its shards is present; kept as it is")


def _check_shards(root: Path, names: set[str]) -> None:
    """Refuse a gap that the shards' own names show."""
    matches = filter(None, map(_SHARD.fullmatch, sorted(names)))
    for match in {(match[1], match[3]): match for match in matches}.values():
        shards = [f"{match[1]}{n:0{len(match[2])}}{match[3]}" for n in range(int(match[4]) + 1)]
        # Most writers count from 1, and some from 0.
        expected = shards[:-1] if shards[0] in names else shards[1:]
        if missing := [name for name in expected if name not in names]:
            raise UnweightError(
                f"{root / missing[0]}: is missing from the cache; finish the download"
            )
