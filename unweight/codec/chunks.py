"""Chooses an encoding for each chunk, and checks a chunk before it is decoded."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from unweight._native import FormatError
from unweight.codec import ans, huffman, palette, raw
from unweight.codec.layout import Bytes, Layout, aligned


class Encoding(Protocol):
    def encode(self, source: Bytes, layout: Layout) -> Bytes | None: ...
    def decode(self, stored: Bytes, out: Bytes) -> None: ...


ENCODINGS: dict[str, Encoding] = {"raw": raw, "huffman": huffman, "palette": palette, "ans": ans}
# These decode only with the same range of a base. A `same` chunk stores nothing.
BASE_ENCODINGS = ("delta", "same")
FORMAT_ENCODINGS = {
    1: ("raw", "huffman", "palette"),
    **dict.fromkeys((2, 3), (*ENCODINGS, *BASE_ENCODINGS)),
}

# A delta under this share of the Huffman chunk is taken without trying ANS alone.
_CLEAR_DELTA_SHARE = 0.8
# A delta must repay its entries in the manifest, and needing a base at all.
_MIN_DELTA_GAIN_BYTES = 128
_MAX_DELTA_SHARE = 0.98
_SAMPLE_BYTES = 4096


class Chunk(NamedTuple):
    """What must be known to read a chunk back."""

    encoding: str
    source_bytes: int
    stored_bytes: int
    checksum: int
    base_digest: str = ""  # Of the bytes that it is against, if its encoding has a base.

    def check(self, stored: Bytes) -> None:
        if checksum(stored) != self.checksum:
            raise FormatError("fails its checksum")

    def decode(self, stored: Bytes, out: Bytes, base: Bytes | None = None) -> None:
        """`base` must have been checked against `base_digest`."""
        self.check(stored)
        if base is None:
            ENCODINGS[self.encoding].decode(stored, out)
        elif self.encoding == "delta":
            ans.decode(stored, out, base)
        else:
            out[:] = base


def checksum(data: Bytes | bytes) -> int:
    return xxhash.xxh3_64_intdigest(data if isinstance(data, bytes) else data.data)


def digest(data: Bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data.data)


def encode_chunk(source: Bytes, layout: Layout, encodings: Sequence[str]) -> tuple[Chunk, Bytes]:
    """Use the first of `encodings` that shrinks `source`, or else store it raw."""
    for encoding in encodings:
        stored = ENCODINGS[encoding].encode(source, layout)
        if stored is not None and stored.size < aligned(source.size):
            break
    else:
        encoding, stored = "raw", raw.encode(source, layout)
    return Chunk(encoding, source.size, stored.size, checksum(stored)), stored


def encode_against(
    source: Bytes, layout: Layout, encodings: Sequence[str], base: Bytes
) -> tuple[Chunk, Bytes]:
    """Store the difference from `base`, unless `encode_chunk` does about as well without it."""
    if np.array_equal(source, base):
        # A little of the chunk is enough to show that it is worth more than an entry.
        encoding, stored, sample = "same", source[:0], source[:_SAMPLE_BYTES]
    else:
        encoding, stored, sample = "delta", ans.encode_delta(source, layout, base), source
    cost = stored.size + _MIN_DELTA_GAIN_BYTES
    if cost > _CLEAR_DELTA_SHARE * huffman.min_bytes(sample, layout):
        alone = encode_chunk(source, layout, encodings)
        if cost > _MAX_DELTA_SHARE * alone[0].stored_bytes:
            return alone
    return Chunk(encoding, source.size, stored.size, checksum(stored), digest(base)), stored
