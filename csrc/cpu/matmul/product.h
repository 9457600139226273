// What the matmul is asked for.
#pragma once

#include "cpu/matmul/resident.h"

namespace unweight {

// A dense array of BF16 or FP32 values, read and written as FP32.
struct Values {
  void* data = nullptr;
  bool is_bf16 = false;

  size_t value_bytes() const { return is_bf16 ? 2 : 4; }

  Values operator+(size_t count) const {
    return {static_cast<uint8_t*>(data) + count * value_bytes(), is_bf16};
  }

  UNWEIGHT_INLINE void read(size_t count, float* __restrict out) const {
    if (!is_bf16) return void(std::copy_n(static_cast<const float*>(data), count, out));
    for (size_t i = 0; i < count; ++i) {
      write_unaligned(out + i, uint32_t{static_cast<const uint16_t*>(data)[i]} << 16);
    }
  }

  UNWEIGHT_INLINE void write(size_t count, const float* __restrict values) const {
    if (!is_bf16) return void(std::copy_n(values, count, static_cast<float*>(data)));
    for (size_t i = 0; i < count; ++i) {
      const auto bits = read_unaligned<uint32_t>(values + i);
      const uint32_t nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
      static_cast<uint16_t*>(data)[i] = (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : nearest_even;
    }
  }
};

// kByTokens picks whichever of the other two is usually faster.
enum class Matmul { kByTokens, kRegisters, kPanels };
constexpr size_t kMaxPanelRows = 96;

enum class Activation { kSilu, kGeluTanh };

// A matrix from one of its rows on. An expert's gate and up may be two halves of one.
struct Rows {
  const Resident* matrix = nullptr;
  size_t first = 0;
};

// output[tokens, rows] = input[tokens, columns] * transpose(weights) + bias[rows]
struct Product {
  Rows weights;
  size_t rows, tokens;
  Values input, output;
  Values bias = {};
  Matmul matmul = Matmul::kByTokens;
  // With `up`, the output is activation(input * weights) * (input * up).
  Rows up = {};
  Activation activation = Activation::kSilu;
  // For routed tokens: the row of the input and of the output that each has, if it is not its own,
  // and a factor for each row of the output.
  const uint32_t* input_rows = nullptr;
  const uint32_t* output_rows = nullptr;
  const float* output_scales = nullptr;
  // Whether an FP32 input stands for a BF16 one, and so may be rounded where that is faster.
  bool may_round = false;

  size_t columns() const { return weights.matrix->columns; }
  size_t runs_per_row() const { return weights.matrix->runs_per_row; }
};

}  // namespace unweight
