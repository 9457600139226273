"""Chooses an encoding for each chunk, and checks a chunk before it is decoded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import xxhash

from unweight._native import FormatError
from unweight.codec import ans, huffman, palette, raw
from unweight.codec.layout import Bytes, Layout, aligned


class Encoding(NamedTuple):
    """A row of `ENCODINGS`."""

    since_format: int
    decode: Callable[..., None]  # Takes the stored bytes, the output, and any base bytes.
    encode: Callable[[Bytes, Layout], Bytes | None] | None = None  # If it needs no base.

    @property
    def has_base(self) -> bool:
        return self.encode is None


def _copy_base(stored: Bytes, out: Bytes, base: Bytes) -> None:
    out[:] = base


ENCODINGS = {
    "raw": Encoding(1, raw.decode, raw.encode),
    "huffman": Encoding(1, huffman.decode, huffman.encode),
    "palette": Encoding(1, palette.decode, palette.encode),
    "ans": Encoding(2, ans.decode, ans.encode),
    "delta": Encoding(2, ans.decode),
    "same": Encoding(2, _copy_base),
    "sparse": Encoding(4, ans.decode_sparse),
}

# A delta under this share of the Huffman chunk is taken without trying ANS alone.
_CLEAR_DELTA_SHARE = 0.8
# A delta must repay its entries in the manifest, and needing a base at all.
_MIN_DELTA_GAIN_BYTES = 128
_MAX_DELTA_SHARE = 0.98
_SAMPLE_BYTES, _SAMPLE_PER_BYTE = 4096, 8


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
        """Check it, and decode it into `out`. `base` must have matched `base_digest`."""
        self.check(stored)
        ENCODINGS[self.encoding].decode(stored, out, *(() if base is None else (base,)))


def checksum(data: Bytes | bytes) -> int:
    return xxhash.xxh3_64_intdigest(data if isinstance(data, bytes) else data.data)


def digest(data: Bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data.data)


def encode_chunk(source: Bytes, layout: Layout, encodings: Sequence[str]) -> tuple[Chunk, Bytes]:
    """Use the first of `encodings` that shrinks `source`, or else store it raw."""
    for encoding in encodings:
        encode = ENCODINGS[encoding].encode
        stored = encode(source, layout) if encode else None
        if stored is not None and stored.size < aligned(source.size):
            break
    else:
        encoding, stored = "raw", raw.encode(source, layout)
    return Chunk(encoding, source.size, stored.size, checksum(stored)), stored


def encode_difference(source: Bytes, layout: Layout, base: Bytes) -> tuple[str, Bytes]:
    """The encoding that suits the difference from `base`, and the stored bytes."""
    if (stored := ans.encode_sparse(source, layout, base)) is not None:
        return "sparse" if stored.size else "same", stored
    return "delta", ans.encode_delta(source, layout, base)


def encode_against(
    source: Bytes,
    layout: Layout,
    encodings: Sequence[str],
    base: Bytes,
    predicted: Bytes | None = None,
) -> tuple[Chunk, Bytes]:
    """Store the difference from `base`, unless `encode_chunk` does about as well without it.

    If a low-rank term has `predicted` the source from `base`, the difference is from that.
    """
    encoding, stored = encode_difference(source, layout, base if predicted is None else predicted)
    if predicted is not None and encoding == "sparse":
        # Either can be a little smaller, and beside fitting the term, trying both costs little.
        delta = ans.encode_delta(source, layout, predicted)
        encoding, stored = ("delta", delta) if delta.size < stored.size else (encoding, stored)
    # If little or nothing changed, a little of the chunk shows that it is worth more than that.
    sample = source[: _SAMPLE_BYTES + _SAMPLE_PER_BYTE * stored.size]
    cost = stored.size + _MIN_DELTA_GAIN_BYTES
    if cost > _CLEAR_DELTA_SHARE * huffman.min_bytes(sample, layout):
        alone = encode_chunk(source, layout, encodings)
        if cost > _MAX_DELTA_SHARE * alone[0].stored_bytes:
            return alone
    return Chunk(encoding, source.size, stored.size, checksum(stored), digest(base)), stored
