"""Matrices in the GPU's layout, which csrc/cuda/tile_layout.h describes."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unweight import _native
from unweight.codec import palette
from unweight.codec.forms import RESIDENT_FORMS
from unweight.codec.layout import SLAB_ROWS, Bytes, padded, reserve
from unweight.codec.workers import thread_count

TILE_ROWS = 128
TILE_COLUMNS = 64
TILE_WARPS = TILE_ROWS // SLAB_ROWS
# Bulk copies take rows of activations that start on 16 bytes, and outputs are stored in pairs.
INPUT_ALIGNMENT = 8
OUTPUT_ALIGNMENT = 2
# What each kind of tile has besides its low planes. "dense" is the benchmark's control.
HIGH_PART_BYTES = {
    "palette": _native.TILE_CODE_BYTES,
    "exponent": TILE_ROWS * TILE_COLUMNS,
    "dense": TILE_ROWS * TILE_COLUMNS,
}
PALETTE_TILE_BYTES = _native.TILE_LOW_BYTES + _native.TILE_CODE_BYTES


class Offsets(NamedTuple):
    row_tiles: int
    steps: int
    segments: int
    segment_steps: int
    tables: int
    side_starts: int
    codes: int
    stream_starts: int
    side: int
    max_bytes: int


@functools.cache
def offsets(rows: int, columns: int, resident: str = "palette") -> Offsets:
    return Offsets(*_native.tile_offsets(rows, columns, RESIDENT_FORMS[resident].id))


class TiledMatrix(NamedTuple):
    """A packed matrix in a GPU's memory."""

    address: int
    rows: int
    columns: int
    resident: str = "palette"
    # What a matmul reads. A Huffman-resident matrix must first get its high parts decoded.
    tile: str = "palette"
    high_parts: int = 0  # The address of the decoded ones.

    @property
    def offsets(self) -> Offsets:
        return offsets(self.rows, self.columns, self.resident)

    @property
    def needs_decoding(self) -> bool:
        return RESIDENT_FORMS[self.resident].needs_decoding

    def high_part_bytes(self, tile: str) -> int:
        return self.offsets.row_tiles * self.offsets.steps * HIGH_PART_BYTES[tile]

    def with_high_parts(self, tile: str, address: int) -> "TiledMatrix":
        """The matrix as a matmul reads it, once the Huffman decoder has written to `address`."""
        return self._replace(tile=tile, high_parts=address)

    @property
    def input_stride(self) -> int:
        return padded(self.columns, INPUT_ALIGNMENT)

    @property
    def output_stride(self) -> int:
        return padded(self.rows, OUTPUT_ALIGNMENT)

    @property
    def dense_stride(self) -> int:
        """The stride of the rows that decoding writes, 16 bytes at a time."""
        return padded(self.columns, INPUT_ALIGNMENT)

    def parts(self) -> tuple[int, ...]:
        """The fields of the kernels' PackedMatrix."""
        at, base = self.offsets, self.address
        high_parts = self.high_parts or base + at.codes
        return (
            base,
            high_parts,
            base + at.tables,
            base + at.side_starts,
            base + at.side,
            self.rows,
            at.steps,
        )


def pack_tiles(
    payload: Bytes, rows: int, columns: int, resident: str = "palette", threads: int | None = None
) -> Bytes:
    """Repack a palette payload on the host."""
    at = offsets(rows, columns, resident)
    out = reserve(at.max_bytes)
    _native.prefer_huge_pages(out.ctypes.data, at.side)
    form = RESIDENT_FORMS[resident].id
    return out[: _native.tiles_pack(payload, rows, columns, form, out, thread_count(threads))]


def pack_bits(bits: NDArray[np.uint16], resident: str = "palette") -> Bytes:
    rows, columns = bits.shape
    return pack_tiles(palette.pack(bits), rows, columns, resident)


def dense_tiles(bits: NDArray[np.uint16]) -> Bytes:
    """Uncompressed tiles, for the benchmark's control."""
    rows, columns = bits.shape
    whole = np.pad(bits, ((0, -rows % TILE_ROWS), (0, -columns % TILE_COLUMNS)))
    # Axes: row tile, pair, row of the pair; step, slice, half of the slice, lane of the four.
    words = whole.view(np.uint32).reshape(-1, 64, 2, whole.shape[1] // TILE_COLUMNS, 4, 2, 4)
    planes = words.transpose(0, 3, 4, 1, 6, 5, 2)
    # The first two slices take the place of the low planes, whose last row of tiles is short.
    last_pairs = padded(rows, SLAB_ROWS) // 2 - 64 * (len(planes) - 1)
    low = [planes[:-1, :, :2].ravel(), planes[-1, :, :2, :last_pairs].ravel()]
    at = offsets(rows, columns)
    gap = np.zeros((at.codes - at.tables) // 4, np.uint32)
    return np.concatenate([*low, gap, planes[:, :, 2:].ravel()]).view(np.uint8)
