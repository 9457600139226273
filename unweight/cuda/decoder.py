"""Launches the Huffman decoder, which every GPU backend shares."""

import struct

from unweight.codec.layout import SLAB_ROWS, ceil_div
from unweight.cuda import compiler, driver
from unweight.cuda.tiles import TILE_WARPS, TiledMatrix
from unweight.cuda.variants import HUFFMAN_DECODER

_ARGUMENTS = struct.Struct("<5Q2I3Q2I3I4x")
_ENTRIES = {"palette": "to_codes", "exponent": "to_high_bytes", "dense": "to_dense"}
# When the decoder has the GPU to itself, this many of its blocks fit an SM.
_BLOCKS_PER_SM = 2


class Decoder:
    """`sms` is the most SMs that a launch occupies. With zero it fills the GPU."""

    def __init__(self, device: driver.Device) -> None:
        self._device = device
        binary = compiler.binary(HUFFMAN_DECODER, compiler.arch_name(device.capability))
        self._kernels = {
            e: driver.Kernel(device, binary, e) for e in (*_ENTRIES.values(), "gather")
        }

    def decode(self, weights: TiledMatrix, tile: str, out: int, stream: int, sms: int = 0) -> None:
        """To the upper parts of "palette" or "exponent" tiles, or to "dense" rows."""
        slabs = weights.offsets.row_tiles * TILE_WARPS
        if tile == "dense":
            slabs = ceil_div(weights.rows, SLAB_ROWS)
        self._launch(_ENTRIES[tile], weights, 0, slabs, out, stream, sms)

    def gather(self, weights: TiledMatrix, indices: int, count: int, out: int, stream: int) -> None:
        self._launch("gather", weights, indices, count, out, stream, 0)

    def _launch(
        self,
        entry: str,
        weights: TiledMatrix,
        indices: int,
        items: int,
        out: int,
        stream: int,
        sms: int,
    ) -> None:
        at = weights.offsets
        streams = items * at.segments
        arguments = _ARGUMENTS.pack(
            *weights.parts(),
            *(weights.address + at.stream_starts, indices),
            *(out, weights.columns, weights.dense_stride),
            *(streams, at.segments, at.segment_steps),
        )
        blocks = min(sms, self._device.sms) or _BLOCKS_PER_SM * self._device.sms
        self._kernels[entry].launch(min(blocks, ceil_div(streams, 4)), (arguments,), stream)
