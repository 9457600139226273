// The bit codes of docs/format.md that hold an ANS chunk's tables and a sparse chunk's lists.
#pragma once

#include "cpu/common.h"

namespace unweight::ans {

constexpr unsigned kMaxNumberBits = 24;  // Of a number plus 1. It can count a chunk's elements.
constexpr size_t kMaxNumberBytes = ceil_div(2 * kMaxNumberBits - 1, 8);
static_assert(kMaxChunkSourceBytes + 1 < size_t{1} << kMaxNumberBits);

constexpr unsigned floor_log2(uint32_t value) { return 31 - __builtin_clz(value); }

// The Golomb code for a divisor of at least 1. The remainders from `first_long` up take a bit more.
struct Golomb {
  explicit Golomb(uint32_t by) : divisor(by), bits(floor_log2(by)), first_long((2 << bits) - by) {}

  uint32_t divisor, bits, first_long;
};

// Writes numbers in the Exp-Golomb code, or in a Golomb code.
class NumberWriter {
 public:
  explicit NumberWriter(uint8_t* out) : out_(out) {}

  void write(uint32_t number) {
    const unsigned zeros = floor_log2(number + 1);
    const uint64_t rest = number + 1 - (uint32_t{1} << zeros);
    append((rest << 1 | 1) << zeros, 2 * zeros + 1);
  }

  void write_step(int from, int to) { write(to > from ? 2 * (to - from) - 1 : 2 * (from - to)); }

  void write(uint32_t number, Golomb code) {
    const uint32_t rest = number % code.divisor, shifted = rest + code.first_long;
    const bool is_long = rest >= code.first_long;
    append(0, number / code.divisor);
    append((is_long ? shifted >> 1 | (shifted & 1) << code.bits : rest) << 1 | 1,
           1 + code.bits + is_long);
  }

  uint8_t* finish() {
    if (pending_bits_) *out_++ = pending_;
    return out_;
  }

 private:
  void append(uint64_t bits, unsigned count) {
    pending_ |= bits << pending_bits_;
    for (pending_bits_ += count; pending_bits_ >= 8; pending_bits_ -= 8, pending_ >>= 8) {
      *out_++ = pending_;
    }
  }

  uint8_t* out_;
  uint64_t pending_ = 0;
  unsigned pending_bits_ = 0;
};

class NumberReader {
 public:
  NumberReader(const uint8_t* bytes, size_t size) : bytes_(bytes), size_(size) {}

  size_t bytes_read() const { return ceil_div(cursor_bits_, 8); }

  uint32_t read() {
    const uint64_t window = peek();
    const unsigned zeros = __builtin_ctzll(window | uint64_t{1} << kMaxNumberBits);
    require(zeros < kMaxNumberBits, "has a damaged table");
    skip(2 * zeros + 1);
    const uint32_t least = (uint32_t{1} << zeros) - 1;
    return least + (window >> (zeros + 1) & least);
  }

  int read_step(int from) {
    const int number = read();
    return number % 2 ? from + (number + 1) / 2 : from - number / 2;
  }

  uint64_t read(Golomb code) {
    uint64_t quotient = 0, window;
    for (; !uint32_t(window = peek()); quotient += 32) skip(32);
    const unsigned zeros = __builtin_ctzll(window);
    window >>= zeros + 1;
    const uint32_t low = window & ((uint32_t{1} << code.bits) - 1);
    const bool is_long = low >= code.first_long;
    skip(zeros + 1 + code.bits + is_long);
    const uint32_t rest = is_long ? 2 * low + (window >> code.bits & 1) - code.first_long : low;
    return (quotient + zeros) * code.divisor + rest;
  }

 private:
  // At least 57 bits. Those past the end are zeros.
  uint64_t peek() const {
    const size_t at = cursor_bits_ / 8;
    uint64_t window = 0;
    if (at + sizeof window <= size_) {
      window = read_unaligned<uint64_t>(bytes_ + at);
    } else if (at < size_) {
      std::memcpy(&window, bytes_ + at, size_ - at);
    }
    return window >> cursor_bits_ % 8;
  }

  void skip(unsigned bits) { require((cursor_bits_ += bits) <= 8 * size_, "has a damaged table"); }

  const uint8_t* bytes_;
  size_t size_, cursor_bits_ = 0;
};

}  // namespace unweight::ans
