"""Matrices in the GPU's layout, which csrc/cuda/tile_layout.h describes."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unweight import _native
from unweight.codec import palette
from unweight.codec.layout import SLAB_ROWS, Bytes, padded, reserve
from unweight.codec.workers import thread_count

TILE_ROWS = 128
TILE_COLUMNS = 64
TILE_WARPS = TILE_ROWS // SLAB_ROWS
# Bulk copies take rows of activations that start on 16 bytes, and outputs are stored in pairs.
INPUT_ALIGNMENT = 8
OUTPUT_ALIGNMENT = 2


class Offsets(NamedTuple):
    row_tiles: int
    steps: int
    tables: int
    side_starts: int
    side: int


@functools.cache
def offsets(rows: int, columns: int) -> Offsets:
    return Offsets(*_native.tile_offsets(rows, columns))


class TiledMatrix(NamedTuple):
    """A packed matrix in a GPU's memory."""

    address: int
    rows: int
    columns: int

    @property
    def input_stride(self) -> int:
        return padded(self.columns, INPUT_ALIGNMENT)

    @property
    def output_stride(self) -> int:
        return padded(self.rows, OUTPUT_ALIGNMENT)

    @property
    def dense_stride(self) -> int:
        """Of the rows that decoding writes."""
        return padded(self.columns, OUTPUT_ALIGNMENT)

    def parts(self) -> tuple[int, int, int, int, int, int]:
        """The fields of the kernels' PackedMatrix."""
        at, base = offsets(self.rows, self.columns), self.address
        return base, base + at.tables, base + at.side_starts, base + at.side, self.rows, at.steps


class Product(NamedTuple):
    """out = x @ weights.T + bias, all BF16, by address.

    `x` starts on 16 bytes, and its rows are padded with zeros to the weights' `input_stride`. Those
    of `out` have their `output_stride`.
    """

    weights: TiledMatrix
    x: int
    tokens: int
    bias: int  # Zero for none.
    out: int
    # False if the kernel before this one may have written the weights.
    weights_are_settled: bool = False


def pack_tiles(payload: Bytes, rows: int, columns: int, threads: int | None = None) -> Bytes:
    """Repack a palette payload on the host."""
    at = offsets(rows, columns)
    out = reserve(at.side + at.row_tiles * at.steps * _native.TILE_MOST_SIDE_BYTES)
    _native.prefer_huge_pages(out.ctypes.data, at.side)
    return out[: _native.tiles_pack(payload, rows, columns, out, thread_count(threads))]


def pack_bits(bits: NDArray[np.uint16]) -> Bytes:
    return pack_tiles(palette.pack(bits), *bits.shape)


def dense_tiles(bits: NDArray[np.uint16]) -> Bytes:
    """Uncompressed tiles, for the benchmark's control."""
    rows, columns = bits.shape
    whole = np.pad(bits, ((0, -rows % TILE_ROWS), (0, -columns % TILE_COLUMNS)))
    # Axes: row tile, pair, row of the pair; step, slice, half of the slice, lane of the four.
    words = whole.view(np.uint32).reshape(-1, 64, 2, whole.shape[1] // TILE_COLUMNS, 4, 2, 4)
    return words.transpose(0, 3, 4, 1, 6, 5, 2).ravel().view(np.uint8)
