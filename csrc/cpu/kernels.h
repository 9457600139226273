// The hot loops, as one table of functions for each instruction set.
#pragma once

#include "parallel.h"
#include "resident.h"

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

// kByTokens picks whichever of the other two is usually faster.
enum class Matmul { kByTokens, kRegisters, kPanels };
constexpr size_t kMostTokensInRegisters = 12;
constexpr size_t kMostPanelRows = 96;

// output[tokens, rows] = input[tokens, columns] * transpose(weights) + bias[rows]
struct Product {
  const Resident& weights;
  size_t tokens;
  Values input, output;
  Values bias;  // Null data for none.
  size_t threads;
  Matmul matmul;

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
  size_t (*panel_encode)(const uint8_t* weights, size_t rows, size_t columns, const PairCode& code,
                         uint8_t* panel);
  palette::Chunk (*panel_transcode)(const coded::Matrix& matrix, size_t panel, uint8_t* scratch);
  void (*multiply)(const Product& product, const Kernels& kernels);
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
const Kernels* avx2_kernels();
const Kernels* portable_kernels();

// Best first.
inline std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> available;
  for (const Kernels* kernels : {avx2_kernels(), portable_kernels()}) {
    if (kernels) available.push_back(kernels);
  }
  return available;
}

}  // namespace unweight
