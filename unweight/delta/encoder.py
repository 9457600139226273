"""Cuts a source file into the parts that are encoded at once, and encodes each."""

import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from unweight.bundle.chunks import base_place
from unweight.bundle.manifest import BaseTensor, TermEntry
from unweight.bundle.presets import Preset
from unweight.bundle.terms import predict
from unweight.bundle.writer import Encoded
from unweight.checkpoint.model import Part, SourceFile
from unweight.codec.chunks import digest, encode_against, encode_chunk
from unweight.codec.layout import Bytes
from unweight.codec.low_rank import Term
from unweight.delta.base import Base, BaseError
from unweight.delta.prefixes import Renaming
from unweight.errors import UnweightError


class UnreadableBase(BaseError):
    """The base of a new delta has failed, and not its source."""


class FittedTerm(NamedTuple):
    """A low-rank term that is yet to be written."""

    entry: TermEntry
    stored: Bytes
    term: Term


class Job(NamedTuple):
    """A part to encode."""

    part: Part
    against: tuple[BaseTensor, ...]  # What the base has for the whole of the part's blob.
    term: FittedTerm | None = None  # That of the one matrix that the part lies in.


class Encoder(NamedTuple):
    """Encodes a model's files by a preset, against a base or none."""

    preset: Preset
    base: Base | None

    def jobs(self, file: SourceFile) -> Iterator[Job]:
        segments = iter(file.segments)
        renaming = self.base.renaming(file) if self.base else Renaming()
        for merged, parts in itertools.groupby(file.parts(), key=lambda part: part.segment):
            members = [next(segments)]
            while members[-1].offset + members[-1].size < merged.offset + merged.size:
                members.append(next(segments))
            base = self.base if self.preset.encodings(merged) else None
            against = base.match(file, members, renaming) if base else ()
            yield from (Job(part, against) for part in parts)

    def encode(self, job: Job, data: Bytes) -> list[Encoded]:
        """The chunks of a part whose bytes are `data`."""
        if job.term:
            return [self._encode_with_term(job, job.term, data)]
        part, encodings, theirs = job.part, self.preset.encodings(job.part.segment), None
        if job.against:
            theirs = self.read_base(job.against, part.offset - part.segment.offset, part.size)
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

    def read_base(self, tensors: tuple[BaseTensor, ...], start: int, size: int) -> Bytes:
        assert self.base, "only a base matches tensors"
        try:
            return self.base.read_unchecked(tensors, start, size)
        except UnweightError as error:
            raise UnreadableBase(
                error.cause, path=error.path, hint=error.hint, code=error.code
            ) from error

    def _encode_with_term(self, job: Job, fitted: FittedTerm, data: Bytes) -> Encoded:
        segment, (entry, term_bytes, term) = job.part.segment, fitted
        start = job.part.offset - segment.offset
        base = self.read_base(*base_place(job.against, start, data.size, entry))
        layout, encodings = segment.layout.at(start), self.preset.encodings(segment)
        predicted = predict(entry, term, start, base)
        chunk, stored = encode_against(data, layout, encodings, base, predicted)
        return Encoded(
            chunk, stored, digest(data), (entry, term_bytes) if chunk.base_digest else None
        )
