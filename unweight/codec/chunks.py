"""Chooses an encoding for each chunk, and checks a chunk before it is decoded."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import xxhash

from unweight._native import FormatError
from unweight.codec import huffman, palette, raw
from unweight.codec.layout import Bytes, Layout, aligned


class Encoding(Protocol):
    def encode(self, source: Bytes, layout: Layout) -> Bytes | None: ...
    def decode(self, stored: Bytes, out: Bytes) -> None: ...


ENCODINGS: dict[str, Encoding] = {"raw": raw, "huffman": huffman, "palette": palette}


class Chunk(NamedTuple):
    """What must be known to read a chunk back."""

    encoding: str
    source_bytes: int
    stored_bytes: int
    checksum: int

    def check(self, stored: Bytes) -> None:
        if checksum(stored) != self.checksum:
            raise FormatError("fails its checksum")

    def decode(self, stored: Bytes, out: Bytes) -> None:
        self.check(stored)
        ENCODINGS[self.encoding].decode(stored, out)


def checksum(data: Bytes | bytes) -> int:
    return xxhash.xxh3_64_intdigest(data if isinstance(data, bytes) else data.data)


def encode_chunk(source: Bytes, layout: Layout, encodings: Sequence[str]) -> tuple[Chunk, Bytes]:
    """Use the first of `encodings` that shrinks `source`, or else store it raw."""
    for encoding in encodings:
        stored = ENCODINGS[encoding].encode(source, layout)
        if stored is not None and stored.size < aligned(source.size):
            break
    else:
        encoding, stored = "raw", raw.encode(source, layout)
    return Chunk(encoding, source.size, stored.size, checksum(stored)), stored
