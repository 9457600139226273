// Rice codes for the integers of a low-rank factor. Each component has its own number of low bits.
#pragma once

#include "cpu/common.h"

namespace unweight::rice {

// An integer is from -2^24 to 2^24 - 1, so FP32 holds it. Codes 0, 1, 2 are 0, -1, 1.
constexpr unsigned kCodeBits = 25;

constexpr size_t encoded_bound(size_t components, size_t length) {
  return components * (1 + ceil_div(length * (kCodeBits + 1), 8));
}

// Both return the size of the encoded components. `out` needs 8 bytes beyond the bound.
size_t encode(const float* integers, size_t components, size_t length, uint8_t* out);
size_t decode(const uint8_t* stored, size_t stored_bytes, size_t components, size_t length,
              float* integers);

}  // namespace unweight::rice
