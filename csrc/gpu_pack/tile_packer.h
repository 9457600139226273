// Repacks a palette matrix into the layouts that the GPU kernels read.
#pragma once

#include "cpu/isa/kernels.h"
#include "cuda/tile_layout.h"

namespace unweight {

// A packed matrix's counts, and the byte offsets of what follows its low planes. In the Huffman
// form `codes` is the decoding table, and the streams follow the side entries.
struct TileOffsets {
  TileOffsets(size_t rows, size_t columns, Form form);
  size_t row_tiles, steps, segments, segment_steps;
  size_t tables, side_starts, codes, stream_starts, side, max_bytes;
};

// Fills `out`, which has room for TileOffsets::max_bytes, and returns the bytes used.
size_t pack_tiles(const palette::Matrix& matrix, const Kernels& kernels, Form form, uint8_t* out,
                  size_t threads);

}  // namespace unweight
