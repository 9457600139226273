// The hot loops, as one table of functions for each instruction set.
#pragma once

#include "cpu/codec/kernels.h"
#include "cpu/engine/kernels.h"
#include "cpu/matmul/product.h"
#include "cpu/parallel.h"

namespace unweight {

struct Kernels : CodecKernels, EngineKernels {
  const char* name;
  void (*multiply)(const std::vector<Product>& products, size_t threads, const Kernels& kernels);
  bool (*are_panels_faster)(size_t bf16_tokens);
};

// Writes rows of a palette::Matrix or a RowReader as dense BF16.
template <class Chunks>
void decode_rows(Chunks&& chunks, const Kernels& kernels, size_t row, size_t end_row,
                 uint8_t* out) {
  while (row < end_row) {
    const palette::Chunk& chunk = chunks.chunk_of(row);
    const size_t end = std::min(end_row, chunk.end_row);
    kernels.palette_decode(chunk, row, end, out);
    out += (end - row) * chunk.columns * sizeof(uint16_t);
    row = end;
  }
}

// Null where the processor lacks the instructions.
const Kernels* avx512_bf16_kernels();
const Kernels* avx512_kernels();
const Kernels* avx2_kernels();
const Kernels* neon_kernels();
const Kernels* portable_kernels();

// Best first.
inline std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> available;
  for (const Kernels* kernels : {avx512_bf16_kernels(), avx512_kernels(), avx2_kernels(),
                                 neon_kernels(), portable_kernels()}) {
    if (kernels) available.push_back(kernels);
  }
  return available;
}

}  // namespace unweight
