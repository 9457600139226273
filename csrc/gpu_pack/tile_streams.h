// Huffman-codes the high parts of palette tiles, as the GPU's decoder reads them.
#pragma once

#include "cuda/tile_layout.h"
#include "gpu_pack/pair_code.h"

namespace unweight {

// The bits that the indices of a code word take. A stream has room for 32.
inline unsigned coded_bits(const PairCode& code, uint32_t word) {
  unsigned bits = 0;
  for (unsigned shift = 0; shift < 32; shift += 8)
    bits += code.lengths[word >> shift & kPairIndexBits];
  return bits;
}

void write_window_table(const PairCode& code, uint16_t* table);

// The stream of one warp's slab through `steps` consecutive high parts.
std::vector<uint32_t> encode_segment(const PairCode& code, const uint8_t* high_parts, size_t steps,
                                     size_t warp);

}  // namespace unweight
