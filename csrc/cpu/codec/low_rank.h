// What the kernels for a matrix's low-rank term work on. docs/format.md has the arithmetic.
#pragma once

#include "cpu/common.h"

namespace unweight::low_rank {

enum class FloatType : uint8_t { kBf16, kF16, kF32 };

constexpr size_t width_of(FloatType type) { return type == FloatType::kF32 ? 4 : 2; }

// Both factors hold one component after another.
struct Term {
  const float* left;
  const float* right;
  size_t rank, rows, columns;
  FloatType product_type, sum_type;
};

// Consecutive elements of a matrix, which may start and end inside a row.
struct Range {
  FloatType type;
  size_t first, count;
  const uint8_t* base;
  uint8_t* predicted;
};

// A rectangle of a matrix, and the same of its base.
struct Block {
  FloatType type;
  size_t rows, columns, row_bytes;
  const uint8_t* source;
  const uint8_t* base;
};

// An element is right wherever base plus product rounds to it: within its *slack*, of half a unit
// in its last place. Loss in unweight/lowrank/pair.py describes the fields.
struct Loss {
  float relative_slack, least_slack, softness, max_error;
  bool is_hinged;
};

}  // namespace unweight::low_rank
