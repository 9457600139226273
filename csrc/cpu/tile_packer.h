// Repacks a palette matrix into the layout that the GPU kernels read.
#pragma once

#include "../cuda/tile_layout.h"
#include "kernels.h"

namespace unweight {

// Byte offsets in a packed matrix. It starts with its tiles, and ends with the side entries.
struct TileOffsets {
  TileOffsets(size_t rows, size_t columns);
  size_t row_tiles, steps, tables, side_starts, side;
};

// Fills `out` and returns the bytes used. It must have room for every pair to be verbatim.
size_t pack_tiles(const palette::Matrix& matrix, const Kernels& kernels, uint8_t* out,
                  size_t out_bytes, size_t threads);

}  // namespace unweight
