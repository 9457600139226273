#include "cpu/codec/rice.h"

namespace unweight::rice {
namespace {

constexpr unsigned kWindowBits = 56;  // What 8 bytes hold from any bit of the first.
constexpr float kLimit = 1 << (kCodeBits - 1);

uint32_t code_of(float integer) {
  require(integer >= -kLimit && integer < kLimit, "has a factor that is too large");
  const auto value = int32_t(integer);
  return value < 0 ? ~(uint32_t(value) << 1) : uint32_t(value) << 1;
}

// The size falls and then rises with their number, so the search ends at the first rise.
unsigned choose_low_bits(const std::vector<uint32_t>& codes) {
  uint64_t least = UINT64_MAX;
  for (unsigned low_bits = 0; low_bits < kCodeBits; ++low_bits) {
    uint64_t bits = codes.size() * low_bits;
    for (const uint32_t code : codes) bits += code >> low_bits;
    if (bits >= least) return low_bits - 1;
    least = bits;
  }
  return kCodeBits - 1;
}

// The bits from `cursor` on. Those past the end are zeros.
uint64_t window_at(const uint8_t* stored, size_t stored_bytes, size_t cursor_bits) {
  const size_t at = cursor_bits / 8;
  require(at < stored_bytes, "ends inside a factor");
  uint64_t window = 0;
  if (at + sizeof window <= stored_bytes) {
    window = read_unaligned<uint64_t>(stored + at);
  } else {
    std::memcpy(&window, stored + at, stored_bytes - at);
  }
  return window >> cursor_bits % 8;
}

}  // namespace

size_t encode(const float* integers, size_t components, size_t length, uint8_t* out) {
  std::fill_n(out, encoded_bound(components, length) + sizeof(uint64_t), 0);
  std::vector<uint32_t> codes(length);
  size_t cursor_bits = 0;
  for (size_t k = 0; k < components; ++k, integers += length) {
    std::transform(integers, integers + length, codes.begin(), code_of);
    const unsigned low_bits = choose_low_bits(codes);
    out[cursor_bits / 8] = low_bits;
    cursor_bits += 8;
    for (const uint32_t code : codes) {
      cursor_bits += code >> low_bits;
      const uint64_t ending = (code & ((1u << low_bits) - 1)) << 1 | 1;
      uint8_t* const at = out + cursor_bits / 8;
      write_unaligned(at, *at | ending << cursor_bits % 8);
      cursor_bits += 1 + low_bits;
    }
    cursor_bits = round_up(cursor_bits, 8);
  }
  return cursor_bits / 8;
}

size_t decode(const uint8_t* stored, size_t stored_bytes, size_t components, size_t length,
              float* integers) {
  constexpr unsigned kMaxZeros = kWindowBits - kCodeBits;  // Before an ending in the same window.
  size_t cursor_bits = 0;
  for (size_t k = 0; k < components; ++k) {
    const uint8_t low_bits = window_at(stored, stored_bytes, cursor_bits);
    require(low_bits < kCodeBits, "has a factor with too many low bits");
    cursor_bits += 8;
    for (size_t i = 0; i < length; ++i) {
      uint64_t high = 0, window;
      while (!((window = window_at(stored, stored_bytes, cursor_bits)) << (64 - kMaxZeros))) {
        high += kMaxZeros;
        cursor_bits += kMaxZeros;
      }
      const unsigned zeros = __builtin_ctzll(window);
      const uint64_t low = window >> (zeros + 1) & ((1u << low_bits) - 1);
      const uint64_t code = (high + zeros) << low_bits | low;
      require(code >> kCodeBits == 0, "has a factor that is too large");
      *integers++ = int32_t(code >> 1) ^ -int32_t(code & 1);
      cursor_bits += zeros + 1 + low_bits;
    }
    cursor_bits = round_up(cursor_bits, 8);
  }
  require(cursor_bits / 8 <= stored_bytes, "ends inside a factor");
  return cursor_bits / 8;
}

}  // namespace unweight::rice
