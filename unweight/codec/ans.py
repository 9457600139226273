"""ANS chunks: floats coded given the scale of their row, or as differences from a base."""

import numpy as np

from unweight import _native
from unweight.codec import huffman
from unweight.codec.layout import Bytes, Layout

# Shorter rows would not repay the bits of their scale, so they share one.
MIN_ROW_WEIGHTS = 64
# Any element can be a delta if it is read as a float. These are the floats for each width.
_MANTISSA_BITS = {1: 3, 2: 7, 4: 23}
# A sample of a large chunk gives its Huffman size to about 0.1%, which is mostly close enough.
_MIN_SAMPLED_BYTES, _PIECE_BYTES, _SAMPLE_STRIDE = 512 << 10, 64, 7
_CLEAR_SHARE = 0.992


def encode(source: Bytes, layout: Layout) -> Bytes | None:
    """None unless these are floats, and a Huffman chunk of them would be larger."""
    if not layout.mantissa_bits:
        return None
    stored = encode_rows(source, layout)
    if source.size >= _MIN_SAMPLED_BYTES:
        pieces = source[: source.size // _PIECE_BYTES * _PIECE_BYTES].reshape(-1, _PIECE_BYTES)
        sample = pieces[::_SAMPLE_STRIDE].ravel()
        if (
            stored.size / source.size
            < _CLEAR_SHARE * huffman.min_bytes(sample, layout) / sample.size
        ):
            return stored
    return stored if stored.size < huffman.min_bytes(source, layout) else None


def encode_rows(source: Bytes, layout: Layout) -> Bytes:
    columns, first_column = layout.row_weights, layout.first_column
    if not MIN_ROW_WEIGHTS <= columns < 1 << 32:
        columns, first_column = max(MIN_ROW_WEIGHTS, source.size), 0
    return _encode(source, None, layout.width, layout.mantissa_bits, columns, first_column)


def encode_delta(source: Bytes, layout: Layout, base: Bytes) -> Bytes:
    return _encode(source, base, *_as_float(layout), 0, 0)


def encode_sparse(source: Bytes, layout: Layout, base: Bytes, update: bool = False) -> Bytes | None:
    """A `sparse` chunk, which is empty if no element changed, or None unless few did.

    With `update`, a chunk is also applied to `base`.
    """
    width, mantissa_bits = _as_float(layout)
    chunk = np.empty(_native.sparse_bound(source.size, width), np.uint8)
    size = _native.sparse_encode(
        source, base, width, mantissa_bits, chunk, base if update else None
    )
    return None if size is None else chunk[:size]


def _as_float(layout: Layout) -> tuple[int, int]:
    """The width and the mantissa bits with which a delta reads its elements."""
    width = min(layout.width, max(_MANTISSA_BITS))
    return width, layout.mantissa_bits or _MANTISSA_BITS[width]


def _encode(
    source: Bytes, base: Bytes | None, width: int, mantissa_bits: int, columns: int, first: int
) -> Bytes:
    chunk = np.empty(_native.ans_bound(source.size, width), np.uint8)
    return chunk[: _native.ans_encode(source, base, width, mantissa_bits, columns, first, chunk)]


def stack_bytes(stored: Bytes) -> int:
    """The part of a chunk's size that grows with its source: all but its states and its tables."""
    return 2 * int(stored[12:16].view("<u4")[0])


def decode(stored: Bytes, out: Bytes, base: Bytes | None = None) -> None:
    _native.ans_decode(stored, base, out)


def decode_sparse(stored: Bytes, out: Bytes, base: Bytes) -> None:
    _native.sparse_decode(stored, base, out)
