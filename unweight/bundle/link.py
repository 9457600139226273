"""A delta's hold on its base. None of the base is used before it has matched its digest."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from unweight import system
from unweight.bundle.base import Base, MissingTensor
from unweight.bundle.manifest import BaseRecord, BaseTensor, Blob
from unweight.checkpoint.header import SMALL_TENSOR_BYTES
from unweight.codec.layout import Bytes
from unweight.errors import UnweightError

_SECTOR_BYTES = 512

Item = TypeVar("Item")
Error = TypeVar("Error", bound=BaseException)


class BaseError(UnweightError):
    """A base that is missing, changed or wrong."""


class WrongBase(BaseError):
    """A base that can be read, and does not hold what `link` needs."""

    def __init__(self, message: str, link: "Link | None" = None) -> None:
        super().__init__(message)
        self.link = link


class Span(NamedTuple):
    """The bytes of the base that one chunk is against."""

    tensors: tuple[BaseTensor, ...]
    start: int
    size: int
    digest: str
    is_unchanged: bool

    def describe(self) -> str:
        first, *others = [tensor for tensor in self.tensors if tensor.file] or self.tensors
        if first.offset is not None:
            return f"file {first.file}"
        return f"tensor {first.name}" + " or one of the small ones after it" * bool(others)


def spans_of(blob: Blob) -> Iterator[Span | None]:
    """What each chunk needs of the base."""
    start = 0
    for encoding, size, _, _, digest in blob.chunks:
        yield Span(blob.base, start, size, digest, encoding == "same") if digest else None
        start += size


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, evenly spaced."""
    count = min(count, len(items))
    return [items[len(items) * (2 * i + 1) // (2 * count)] for i in range(count)]


class Candidate(NamedTuple):
    """An open model or bundle that may be a base, and its own link if it is a delta."""

    base: Base
    link: "Link | None"

    @property
    def path(self) -> Path:
        return Path(os.path.realpath(self.base.model.location.path))


class Link:
    """What the delta in `folder` needs of a base, and the one that a `Search` has found for it."""

    def __init__(self, folder: Path, record: BaseRecord, blobs: Sequence[Blob]) -> None:
        self.folder, self.record = folder, record
        self.path = Path(os.path.realpath(folder))
        self.spans = [span for blob in blobs for span in spans_of(blob) if span]
        tensors = [tensor for blob in blobs for tensor in blob.base]
        self.files = frozenset(tensor.file for tensor in tensors if tensor.file)
        # A bundle that can be its base has a blob of each of these sizes.
        named = {tensor.base_bytes for tensor in tensors if tensor.file and tensor.offset is None}
        self.blob_sizes = frozenset(size for size in named if size >= SMALL_TENSOR_BYTES)
        self.target: Candidate | None = None
        self.fault: UnweightError | None = None  # Why it has no target, if not that it is missing.
        self.failed: dict[Span, None] = {}  # What a target has failed to give.
        self.sources: dict[Candidate, None] = {}  # Each target that has given a span.
        self.cure = "put the base back as it was, or give its place with --base"

    @property
    def sample(self) -> list[Span]:
        """A few spans that tell bases apart. Relatives share the tensors that are not trained."""
        changed = [span for span in self.spans if not span.is_unchanged]
        return list(dict.fromkeys(spread(changed, 3) + spread(self.spans, 2)))

    @property
    def relative_path(self) -> Path | None:
        """Where the base would be if it had moved with the delta."""
        relative = self.record.relative and system.local_path(self.record.relative)
        return Path(os.path.realpath(self.path / relative)) if relative else None

    @property
    def absolute_path(self) -> Path | None:
        path = self.record.path and system.local_path(self.record.path)
        return Path(os.path.realpath(path)) if path else None

    @property
    def recorded_paths(self) -> list[Path]:
        return [path for path in (self.relative_path, self.absolute_path) if path]

    def chain(self) -> Iterator["Link"]:
        """This link, and those below it as far as they have been found."""
        link: Link | None = self
        while link:
            yield link
            link = link.target.link if link.target else None

    def read(self, span: Span) -> Bytes:
        if not (target := self.target):
            cause = f"needs its base, {self.record.name}, which is missing; {self.cure}"
            raise self.fault or BaseError(f"{self.folder}: {cause}")
        try:
            data = self.read_from(target.base, span)
        except UnweightError:
            self.failed[span] = None
            raise
        self.sources[target] = None
        return data

    def read_from(self, base: Base, span: Span) -> Bytes:
        try:
            data = base.read_matching(span.tensors, span.start, span.size, span.digest)
        except MissingTensor as missing:
            fault = f"it has no {missing.args[0]} of the same size"
        else:
            if data is not None:
                return data
            fault = f"its {span.describe()} differs"
        raise WrongBase(
            f"{base.name}: is not the base that {self.folder} was made from, or has changed: "
            f"{fault}; {self.cure}",
            self,
        )

    def resembles(self, copy: Base, original: Base) -> bool:
        """Whether most sectors of some span are the same in both. Training changes nearly all."""
        for span in (*self.failed, *self.sample):
            with suppress(MissingTensor):
                ours = copy.read(span.tensors, span.start, span.size)
                differs = ours != self.read_from(original, span)
                sectors = np.logical_or.reduceat(differs, range(0, span.size, _SECTOR_BYTES))
                if 2 * np.count_nonzero(sectors) <= sectors.size:
                    return True
        return False

    def differs_from(self, base: Base, spans: Sequence[Span]) -> WrongBase | None:
        """How `base` differs in these spans. Failing that, it raises if one cannot be read."""
        unreadable = None
        for span in spans:
            try:
                self.read_from(base, span)
            except UnweightError as error:
                if isinstance(error, WrongBase) and error.link is self:
                    return forget_frames(error)
                unreadable = unreadable or forget_frames(error)
        if unreadable:
            raise unreadable
        return None


def forget_frames(error: Error) -> Error:
    """Make an error fit to be kept. Its frames would hold chunks in memory, and files open."""
    error.__context__ = None
    return error.with_traceback(None)
