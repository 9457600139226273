"""Checks a bundle against the digests that it stores, or against its source."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from unweight.archive.added import added_files, added_weights
from unweight.bundle.manifest import StoredFile, open_manifest
from unweight.bundle.reader import Bundle
from unweight.checkpoint.folder import ANOTHER_BUNDLE
from unweight.checkpoint.hub import Location
from unweight.checkpoint.model import Model, SourceFile
from unweight.checkpoint.tensor_files import MIN_UNNAMED_BYTES
from unweight.codec.layout import Bytes
from unweight.delta import safeguards
from unweight.errors import UnweightError
from unweight.files.digests import Digests
from unweight.files.local import Folder
from unweight.files.names import is_named_as_tensors
from unweight.files.progress import Progress, counted, silent


def check_digests(bundle: Bundle, progress: Progress = silent) -> None:
    files = bundle.manifest.files
    advance = progress("Verifying", sum(file.size for file in files))
    for file in files:
        for part in bundle.stream(file):
            advance(part.size)


def has_same_files(folder: Path, model: Model, progress: Progress = silent) -> bool:
    """Whether the bundle in `folder` was made from the same files, by its manifest alone."""
    stored = {file.path: file for file in open_manifest(Folder(folder)).files}
    if {f.name: f.size for f in model.files} != {f.path: f.size for f in stored.values()}:
        return False
    advance = progress("Comparing", sum(file.size for file in model.files))
    for file in model.files:
        found = Digests()
        for part in file.stream():
            advance(found.add(part).size)
        if found.sha256 != stored[file.name].sha256:
            return False
    return True


def compare(
    bundle: Bundle, model: Model, progress: Progress = silent
) -> tuple[list[str], dict[str, str]]:
    """Check the digests and compare every byte.

    Returns the files that were compared, and those that are not stored, with the reasons.
    """
    stored = {file.path: file for file in bundle.manifest.files}
    sources = {file.name: file for file in model.files}
    root = model.location.path
    if not root.is_dir():
        # One file stands for itself alone, whatever it is now called.
        weights = [file.path for file in bundle.gated_files]
        is_alone = len(weights) == 1 and sources.keys().isdisjoint(stored)
        sources = {weights[0]: model.files[0]} if is_alone else sources
    elif missing := sorted(stored.keys() - sources.keys()):
        raise _differs(root / missing[0], f"is missing, though {bundle.storage} holds it")

    not_stored = {n: why for n, why in model.omitted.items() if n not in stored}
    for name, source in sources.items():
        if name not in stored and source.holds_tensors:
            raise _differs(source.path, f"holds weights that are not in {bundle.storage}")
        if name not in stored:
            not_stored[name] = "not in the bundle"

    advance = progress("Comparing", sum(file.size for file in stored.values()))
    # Weights go first: when a config differs too, the tensor is the more useful answer.
    for file in sorted(stored.values(), key=lambda file: file.kind != "weights"):
        parts = counted(bundle.stream(file), advance)
        if file.path in sources:
            _compare_file(bundle, file, parts, sources[file.path])
        for _ in parts:
            pass
    if needed := safeguards.needed_source(bundle, model, Path(str(bundle.storage))):
        raise UnweightError(
            f"{bundle.storage}: needs {needed} as its base, so it is no copy of {root}; "
            "compress it again with another base, or none"
        )
    for name, why in model.omitted.items():
        if why == ANOTHER_BUNDLE and not _has_weights_of(bundle, Folder(root / name)):
            cause = f"is a bundle of weights that are not in {bundle.storage}"
            raise _differs(root / name, cause, f"move it out of {root}")
    return sorted(stored.keys() & sources.keys()), not_stored | bundle.manifest.omitted


def _differs(path: Path, cause: str, hint: str | None = None) -> UnweightError:
    return UnweightError(cause, path=path, hint=hint, code="differs")


def _has_weights_of(bundle: Bundle, other: Folder) -> bool:
    """Whether `bundle` stores every file of weights that another bundle's folder has."""
    manifest, location = open_manifest(other), Location.at(other)
    digests = {file.sha256 or file.xxh3 for file in bundle.manifest.files}
    return not added_weights(location, added_files(location, manifest)) and all(
        (file.sha256 or file.xxh3) in digests
        for file in manifest.files
        if file.kind == "weights"
        or is_named_as_tensors(file.path)
        or (file.blobs and file.size >= MIN_UNNAMED_BYTES)
    )


def _compare_file(
    bundle: Bundle, file: StoredFile, parts: Iterator[Bytes], source: SourceFile
) -> None:
    opened, offset = source.open(), 0
    for part in parts:
        theirs = opened.read(offset, min(part.size, source.size - offset))
        if not np.array_equal(part, theirs):
            different = np.flatnonzero(part[: theirs.size] != theirs)
            offset += int(different[0]) if different.size else theirs.size
            break
        offset += part.size
    else:
        if offset == source.size:
            return
    culprit = _name_culprit(bundle, file, source, offset)
    raise _differs(source.path, f"{culprit} from {bundle.storage} at byte {offset:,}")


def _name_culprit(bundle: Bundle, file: StoredFile, source: SourceFile, offset: int) -> str:
    if source.header is None or file.kind != "weights":
        return "differs"
    segment = next(s for s in reversed(source.segments) if s.offset <= offset)
    if offset >= min(source.size, file.size):
        return "its length differs"
    if segment.tensor:
        return f"tensor {segment.label} differs"
    if segment.offset:
        return f"{segment.label} differ"
    ours, theirs = bundle.header(file).tensors, source.header.tensors
    changed = set(ours) ^ set(theirs)
    for tensor in (*theirs, *ours):
        if tensor in changed:
            return f"the header's entry for tensor {tensor.name} differs"
    return "the header differs"
