// The hot loops, as one table of functions for each instruction set.
#pragma once

#include "huffman_code.h"
#include "palette_layout.h"
#include "parallel.h"

namespace unweight {

// A dense array of BF16 or FP32 values, read and written as FP32.
struct Values {
  void* data;
  bool is_bf16;

  float get(size_t index) const {
    if (!is_bf16) return static_cast<const float*>(data)[index];
    const uint32_t bits = uint32_t{static_cast<const uint16_t*>(data)[index]} << 16;
    return read_unaligned<float>(&bits);
  }

  void set(size_t index, float value) const {
    if (is_bf16) {
      const auto bits = read_unaligned<uint32_t>(&value);
      const uint16_t nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
      static_cast<uint16_t*>(data)[index] = value == value ? nearest_even : 0x7FC0;
    } else {
      static_cast<float*>(data)[index] = value;
    }
  }
};

// output[tokens, rows] = input[tokens, columns] * transpose(weights) + bias[rows]
struct Product {
  const palette::Matrix& weights;
  size_t tokens;
  Values input, output;
  Values bias;  // Null data for none.
  size_t threads;

  void finish(size_t token, size_t row, float sum) const {
    output.set(token * weights.rows + row, bias.data ? sum + bias.get(row) : sum);
  }
};

struct Kernels {
  const char* name;
  size_t (*huffman_encode)(const uint8_t* source, huffman::Header header, uint8_t* chunk);
  void (*huffman_decode)(const uint8_t* chunk, size_t chunk_bytes, uint8_t* out, size_t out_bytes);
  size_t (*palette_encode)(const uint8_t* weights, palette::Header header, uint8_t* chunk);
  void (*palette_decode)(const palette::Chunk& chunk, size_t first_row, size_t end_row,
                         uint8_t* out);
  void (*multiply)(const Product& product);
};

// Null where the processor lacks the instructions.
const Kernels* avx2_kernels();
const Kernels* portable_kernels();

}  // namespace unweight
