"""A model's files, and the ranges of each that become blobs and chunks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from unweight.checkpoint import tensor_files
from unweight.checkpoint.header import (
    SMALL_TENSOR_BYTES,
    Header,
    Segment,
    Tensor,
)
from unweight.checkpoint.hub import Location
from unweight.codec.floats import find_runs
from unweight.codec.layout import Bytes, Layout
from unweight.errors import changed_error
from unweight.files.local import InputFile, check_fingerprint
from unweight.files.names import is_named_as_tensors, is_secret
from unweight.files.storage import Readable

MAX_RUN_BYTES = 64 << 10  # Of the small tensors that share a blob.


class Part(NamedTuple):
    """The bytes of a source file that become one chunk, or a few if they are untyped."""

    segment: Segment
    offset: int
    size: int

    def read(self, file: Readable) -> Bytes:
        return file.read(self.offset, self.size)

    def runs(self, data: Bytes) -> list[tuple[slice, Layout]]:
        """The range of `data` that each chunk holds, and its layout."""
        if self.segment.is_untyped:
            return [(run.span, run.layout) for run in find_runs(data)]
        return [(slice(None), self.segment.layout.at(self.offset - self.segment.offset))]


@dataclass(frozen=True)
class SourceFile:
    """One file of a model."""

    name: str  # Relative to the model, with forward slashes.
    path: Path
    size: int
    fingerprint: tuple[int, ...]
    header: Header | None  # None for a side file.
    is_executable: bool
    # The file that it is a link to, or that links to it, and whose blobs it can share.
    twin_of: str | None = field(default=None, kw_only=True)

    @cached_property
    def holds_tensors(self) -> bool:
        """Whether it is a tensor file, of any format."""
        return bool(self.header) or tensor_files.is_tensor_file(self.name, self.open, self.size)

    @cached_property
    def segments(self) -> list[Segment]:
        if self.header:
            return self.header.segments
        if self.holds_tensors:
            return tensor_files.split(self.open(), self.size)
        return [Segment(0, self.size, self.name)] if self.size else []

    def blob_segments(self) -> Iterator[Segment]:
        """The ranges that each become a blob."""
        run: list[Segment] = []
        for segment in self.segments:
            is_small = segment.tensor is not None and segment.size < SMALL_TENSOR_BYTES
            if run and (not is_small or segment.offset - run[0].offset >= MAX_RUN_BYTES):
                yield _merge(run)
                run = []
            if is_small:
                run.append(segment)
            else:
                yield segment
        if run:
            yield _merge(run)

    def parts(self) -> Iterator[Part]:
        for segment in self.blob_segments():
            for span in segment.layout.cut(segment.size):
                yield Part(segment, segment.offset + span.start, span.stop - span.start)

    def stream(self) -> Iterator[Bytes]:
        file = self.open()
        return (file.read(span.start, span.stop - span.start) for span in Layout().cut(self.size))

    def open(self) -> Readable:
        """The file, provided that it is still the one that was listed."""
        self.check_unchanged()
        file = InputFile(self.path)
        if file.fingerprint != self.fingerprint:
            raise changed_error(self.path)
        return file

    def check_unchanged(self) -> None:
        check_fingerprint(self.path, self.fingerprint)


def with_twins(
    files: list[SourceFile], identity: Callable[[SourceFile], object]
) -> list[SourceFile]:
    """Mark the files of one `identity` as twins of the one whose name says most of its format."""
    first: dict[object, str] = {}
    twins = {}
    for file in sorted(files, key=lambda f: (not f.header, not is_named_as_tensors(f.name))):
        can_share = file.size and not is_secret(file.name)  # A secret may yet be left out.
        if can_share and (name := first.setdefault(identity(file), file.name)) != file.name:
            twins[file.name] = replace(file, twin_of=name)
    return [twins.get(file.name, file) for file in files]


def _merge(run: list[Segment]) -> Segment:
    if len(run) == 1:
        return run[0]
    dtype, *others = {segment.tensor.dtype for segment in run if segment.tensor}
    tensor = None if others else Tensor(run[0].label, dtype, ())
    return Segment(run[0].offset, sum(segment.size for segment in run), run[0].label, tensor)


@dataclass(frozen=True)
class Model:
    """A model's files, which lie in a folder or in a bundle."""

    location: Location
    files: list[SourceFile]
    omitted: dict[str, str]  # What will not be stored, and why.

    @property
    def hub(self) -> dict[str, str] | None:
        """The repository and commit that the files came from."""
        return self.location.hub

    @property
    def paths(self) -> list[Path]:
        """The model's own files on the disk, which an output must not replace."""
        return [file.path for file in self.files]

    def close(self) -> None:
        """Let go of any open file. It is opened again if it is read."""

    def check_unchanged(self) -> None:
        """Raise if a file was written to, replaced or removed since they were listed."""
        for file in self.files:
            file.check_unchanged()
