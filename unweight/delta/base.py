"""The base of a delta: which of its tensors match a model's, and their bytes."""

import bisect
import functools
import posixpath
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from unweight.bundle.chunks import BaseRange
from unweight.bundle.manifest import BaseTensor
from unweight.checkpoint.header import Segment
from unweight.checkpoint.model import Model, SourceFile
from unweight.checkpoint.tensor_files import WHOLE_FILE, float_type
from unweight.codec.casts import WIDTHS, cast
from unweight.codec.chunks import digest
from unweight.codec.layout import Bytes, ceil_div
from unweight.delta.prefixes import BaseNames, Renaming
from unweight.errors import UnweightError
from unweight.files.storage import Readable

_MAX_OPEN_FILES = 16
# A smaller one, such as a random generator's state, is not worth depending on.
_MIN_OTHER_FILE_BYTES = 32 << 10


class BaseError(UnweightError):
    """A base that is missing, changed or wrong."""

    code = "missing_base"


class WrongBase(BaseError):
    """A base that can be read, and does not hold what a delta needs."""

    difference = ""
    delta: object = None

    def of(self, delta: object) -> "WrongBase":
        """The same error, with the delta named."""
        cause = f"is not the base that {delta} was made from, or has changed: {self.cause}"
        hint = "put the base back as it was, or give its place with --base"
        error = WrongBase(cause, path=self.path, hint=hint)
        error.difference, error.delta = self.cause, delta
        return error


class MissingTensor(LookupError):
    """The base has no tensor of that name and size."""


class _Holders:
    """For each key, the files that have a segment under it. A pipeline's parts share names."""

    def __init__(self) -> None:
        self.by_key: defaultdict[Hashable, dict[str, Segment]] = defaultdict(dict)
        self._first_in_folder: dict[tuple[Hashable, str], str] = {}

    def add(self, key: Hashable, file: str, segment: Segment) -> None:
        self.by_key[key][file] = segment
        self._first_in_folder.setdefault((key, posixpath.dirname(file)), file)

    def nearest(self, key: Hashable, file: str) -> tuple[str, Segment] | None:
        """That very file, or else the first in its folder, or else the first of all."""
        if not (holders := self.by_key.get(key)):
            return None
        if file not in holders:
            file = self._first_in_folder.get((key, posixpath.dirname(file))) or next(iter(holders))
        return file, holders[file]


class Base:
    """A plain or bundled model, with its tensors indexed. It is the `BaseReader` of one link."""

    def __init__(self, model: Model) -> None:
        self.model = model
        hub = model.location.hub
        self.name = hub["repo"] if hub else str(model.location.folder)
        self.used: set[str] = set()  # The files whose bytes have matched a delta's digests.
        files = {file.name: file for file in sorted(model.files, key=lambda file: file.name)}
        self.files = files
        self._open = functools.lru_cache(_MAX_OPEN_FILES)(lambda name: files[name].open())
        self._by_size = _Holders()
        for name, segment in self._tensors():
            self._by_size.add((segment.label, segment.size), name, segment)
        self._members: dict[str, dict[str, Segment]] = {}
        self._moved: dict[str, str] = {}  # Where the contents of a recorded file were found.
        self._last_found = ""

    def close(self) -> None:
        """Let go of its files and those of the chain below it. Reading opens them again."""
        self._open.cache_clear()
        self.model.close()

    def renaming(self, file: SourceFile) -> Renaming:
        """How to get from the names of a file's tensors to the base's."""
        return self._names.renaming([t.name for t in file.header.tensors] if file.header else [])

    def match(
        self, file: SourceFile, segments: Sequence[Segment], renaming: Renaming
    ) -> tuple[BaseTensor, ...]:
        """What the base has in the place of one blob's segments. Empty if it has nothing."""
        if segments[0].is_untyped:
            return self._match_untyped(file, segments[0])
        matches = tuple(self._match_tensor(file.name, segment, renaming) for segment in segments)
        return matches if any(match.file for match in matches) else ()

    def read_unchecked(self, tensors: Sequence[BaseTensor], start: int, size: int) -> Bytes:
        """Read a range of the bytes that `tensors` make when they are joined."""
        return self._read(tensors, start, size, "")[0]

    def read(self, needed: BaseRange) -> Bytes:
        """Read a range from whichever file gives its digest, or raise `WrongBase`."""
        try:
            for near in self._guesses(needed.tensors):
                data, files = self._read(*needed[:3], near)
                if digest(data) == needed.digest:
                    self.used.update(files.values())
                    if near:
                        self._moved.update(files)
                        self._last_found = near
                    return data
        except MissingTensor as missing:
            raise WrongBase(f"it has no {missing} of the same size", path=self.name) from None
        raise WrongBase(f"its {_describe(needed.tensors)} differs", path=self.name)

    def digests_at(self, needed: BaseRange) -> frozenset[str]:
        """The digest of a range in each file that could hold it."""
        with suppress(MissingTensor):
            found = (self._read(*needed[:3], near)[0] for near in self._guesses(needed.tensors))
            return frozenset(map(digest, found))
        return frozenset()

    def _tensors(self) -> Iterator[tuple[str, Segment]]:
        for name, file in self.files.items():
            for segment in file.header.segments if file.header else ():
                if segment.tensor:
                    yield name, segment

    @functools.cached_property
    def _by_entry(self) -> _Holders:
        holders = _Holders()
        for name, segment in self._tensors():
            holders.add(segment.tensor, name, segment)
        return holders

    @functools.cached_property
    def _names(self) -> BaseNames:
        return BaseNames((file, segment.label) for file, segment in self._tensors())

    @functools.cached_property
    def _other_files(self) -> _Holders:
        holders = _Holders()
        for name, file in self.files.items():
            for key in () if file.header else _likenesses(file):
                holders.add(key, name, Segment(0, file.size, name))
        return holders

    def _match_tensor(self, file: str, segment: Segment, renaming: Renaming) -> BaseTensor:
        if tensor := segment.tensor:
            tensor = tensor._replace(name=renaming.of(tensor.name))
            for dtype in (tensor.dtype, *(WIDTHS if tensor.dtype in WIDTHS else ())):
                if found := self._by_entry.nearest(tensor._replace(dtype=dtype), file):
                    types = None if dtype == tensor.dtype else (dtype, tensor.dtype)
                    return BaseTensor(found[0], tensor.name, segment.size, types)
        return BaseTensor(None, "", segment.size)

    def _match_untyped(self, file: SourceFile, segment: Segment) -> tuple[BaseTensor, ...]:
        if not segment.label or file.size < _MIN_OTHER_FILE_BYTES:
            return ()
        alike = (self._other_files.nearest(key, file.name) for key in _likenesses(file))
        if not (name := next((found[0] for found in alike if found), None)):
            return ()
        if name not in self._members:
            self._members[name] = {s.label: s for s in self.files[name].segments if s.is_untyped}
        if not (theirs := self._members[name].get(segment.label)):
            return ()
        whole = BaseTensor(name, "", segment.size, offset=theirs.offset)
        if theirs.size == segment.size:
            return (whole,)
        if segment.label == WHOLE_FILE:  # Metadata comes first, so it is the ends that line up.
            if (extra := theirs.size - segment.size) > 0:
                return (whole._replace(offset=extra),)
            return BaseTensor(None, "", -extra), whole._replace(size=theirs.size)
        source, target = float_type(self._open(name), theirs), float_type(file.open(), segment)
        if source and target and segment.size % WIDTHS[target] == 0:
            converted = whole._replace(cast=(source, target))
            return (converted,) if converted.base_bytes == theirs.size else ()
        return ()

    def _guesses(self, tensors: Sequence[BaseTensor]) -> Iterator[str]:
        """The files to look near: none at first, and then each that could hold the tensors.

        They start after the last that was found, so files that kept their order cost one try each.
        """
        yield ""
        if first := next((tensor for tensor in tensors if tensor.file), None):
            names = list(self._holders(first))
            if len(names) > 1:
                turn = bisect.bisect(names, self._last_found)
                yield from names[turn:] + names[:turn]

    def _holders(self, tensor: BaseTensor) -> Iterator[str]:
        if tensor.offset is None:
            return iter(self._by_size.by_key.get((tensor.name, tensor.base_bytes), ()))
        return (name for name in self.files if self._holds_range(name, tensor))

    def _holds_range(self, name: str, tensor: BaseTensor) -> bool:
        file = self.files.get(name)
        end = (tensor.offset or 0) + tensor.base_bytes
        return file is not None and file.header is None and file.size >= end

    def _find(self, tensor: BaseTensor, near: str) -> tuple[str, int]:
        """The file that holds a tensor, and its offset there."""
        if tensor.offset is None:
            if found := self._by_size.nearest((tensor.name, tensor.base_bytes), near):
                return found[0], found[1].offset
            raise MissingTensor(f"tensor {tensor.name}")
        if name := near if self._holds_range(near, tensor) else next(self._holders(tensor), None):
            return name, tensor.offset
        raise MissingTensor(f"file {tensor.file}")

    def _read(
        self, tensors: Sequence[BaseTensor], start: int, size: int, near: str
    ) -> tuple[Bytes, dict[str, str]]:
        """The range, and the file that was read in the place of each recorded one."""
        parts, files = [], {}
        for tensor in tensors:
            if (count := min(start + size, tensor.size) - max(start, 0)) > 0:
                if tensor.file is None:
                    parts.append(np.zeros(count, np.uint8))
                else:
                    hint = near or self._moved.get(tensor.file, tensor.file)
                    files[tensor.file], offset = self._find(tensor, hint)
                    file = self._open(files[tensor.file])
                    parts.append(_read_cast(file, offset, max(start, 0), count, tensor.cast))
            start -= tensor.size
        return parts[0] if len(parts) == 1 else np.concatenate(parts), files


def _describe(tensors: Sequence[BaseTensor]) -> str:
    first, *others = [tensor for tensor in tensors if tensor.file] or tensors
    if first.offset is not None:
        return f"file {first.file}"
    return f"tensor {first.name}" + " or one of the small ones after it" * bool(others)


def _likenesses(file: SourceFile) -> list[Hashable]:
    """What a file may share with its earlier self, the most telling first."""
    suffix = posixpath.splitext(file.name)[1]
    return [("name", posixpath.basename(file.name)), (suffix, file.size), suffix]


def _read_cast(
    file: Readable, offset: int, start: int, size: int, types: tuple[str, str] | None
) -> Bytes:
    """A range of the tensor at `offset`, as it is after a cast between `types`."""
    if types is None:
        return file.read(offset + start, size)
    source, target = (WIDTHS[dtype] for dtype in types)
    first, end = start // target, ceil_div(start + size, target)
    data = cast(file.read(offset + first * source, (end - first) * source), *types)
    return data[start - first * target :][:size]
