"""Cuts a source file into the parts that are encoded at once, and encodes each."""

import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from unweight.bundle.manifest import BaseTensor
from unweight.bundle.presets import Preset
from unweight.bundle.writer import Encoded
from unweight.checkpoint.model import Part, SourceFile
from unweight.codec.chunks import digest, encode_against, encode_chunk
from unweight.codec.layout import Bytes
from unweight.delta.base import Base, BaseError
from unweight.errors import UnweightError


class UnreadableBase(BaseError):
    """The base of a new delta has failed, and not its source."""


class Job(NamedTuple):
    """A part to encode."""

    part: Part
    against: tuple[BaseTensor, ...]  # What the base has for the whole of the part's blob.


class Encoder(NamedTuple):
    """Encodes a model's files by a preset, against a base or none."""

    preset: Preset
    base: Base | None

    def jobs(self, file: SourceFile) -> Iterator[Job]:
        segments = iter(file.segments)
        for merged, parts in itertools.groupby(file.parts(), key=lambda part: part.segment):
            members = [next(segments)]
            while members[-1].offset + members[-1].size < merged.offset + merged.size:
                members.append(next(segments))
            against = self.base.match(file, members) if self.base else ()
            yield from (Job(part, against) for part in parts)

    def encode(self, job: Job, data: Bytes) -> list[Encoded]:
        """The chunks of a part whose bytes are `data`."""
        part, encodings, theirs = job.part, self.preset.encodings(job.part.segment), None
        if self.base and job.against and encodings:
            try:
                theirs = self.base.read_unchecked(
                    job.against, part.offset - part.segment.offset, part.size
                )
            except UnweightError as error:
                raise UnreadableBase(
                    error.cause, path=error.path, hint=error.hint, code=error.code
                ) from error
        encoded = []
        for span, layout in part.runs(data):
            if theirs is None:
                chunk, stored = encode_chunk(data[span], layout, encodings)
            else:
                chunk, stored = encode_against(data[span], layout, encodings, theirs[span])
            # Twin tensors need not have twins in the base, so their chunks can differ.
            identity: Hashable = digest(data[span]) if self.base else chunk
            encoded.append(Encoded(chunk, stored, identity))
        return encoded
