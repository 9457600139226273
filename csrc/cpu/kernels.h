// The hot loops, as one table of functions for each instruction set.
#pragma once

#include "parallel.h"
#include "product.h"

namespace unweight {

// A head's size is a multiple of this.
constexpr size_t kAttentionRows = 8;

struct Attention {
  float* queries;       // [batch][tokens][heads][head_size]. The results replace them.
  Values keys, values;  // [batch][key_heads][capacity][head_size]
  const bool* mask;     // [batch][tokens][past + tokens], or null for the causal one.
  size_t batch, tokens, past, capacity, head_size, heads, key_heads;
  float scale;
};

struct Kernels {
  const char* name;
  size_t (*huffman_encode)(const uint8_t* source, huffman::Header header, uint8_t* chunk);
  void (*huffman_decode)(const uint8_t* chunk, size_t chunk_bytes, uint8_t* out, size_t out_bytes);
  Histogram (*count_high_bytes)(const uint8_t* weights, size_t count);
  size_t (*palette_encode)(const uint8_t* weights, palette::Header header, uint8_t* chunk);
  void (*palette_decode)(const palette::Chunk& chunk, size_t first_row, size_t end_row,
                         uint8_t* out);
  size_t (*panel_encode)(const uint8_t* weights, size_t rows, size_t columns, const PairCode& code,
                         uint8_t* panel);
  palette::Chunk (*panel_transcode)(const coded::Matrix& matrix, size_t panel, uint8_t* scratch);
  void (*multiply)(const std::vector<Product>& products, size_t threads, const Kernels& kernels);
  size_t most_bf16_tokens_in_registers;
  void (*dense_multiply)(Values weights, size_t rows, size_t columns, const float* x, float* y);
  void (*attend)(const Attention& attention, size_t threads);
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
const Kernels* avx512_kernels();
const Kernels* avx2_kernels();
const Kernels* neon_kernels();
const Kernels* portable_kernels();

// Best first.
inline std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> available;
  for (const Kernels* kernels :
       {avx512_kernels(), avx2_kernels(), neon_kernels(), portable_kernels()}) {
    if (kernels) available.push_back(kernels);
  }
  return available;
}

}  // namespace unweight
