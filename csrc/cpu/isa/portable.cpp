// Vector primitives in plain C++, for any processor.
#include "cpu/isa/kernels.h"

namespace unweight::portable {

constexpr char kName[] = "portable";
constexpr size_t kVectorBytes = 16, kVectorRegisters = 16;
#include "cpu/isa/vector_types.h"

// Puts a chunk's 16 high bytes in the form that look_up takes.
UNWEIGHT_INLINE Bytes repeat_table(const uint8_t* table) { return read_unaligned<Bytes>(table); }

// The high byte of each code. Not every processor has a variable shuffle, but all can compare.
UNWEIGHT_INLINE Bytes look_up(Bytes table, Bytes codes) {
  Bytes found = Bytes(Words(codes & 8) << 4);
  UNWEIGHT_UNROLL
  for (uint8_t i = 0; i < palette::kTableEntries; ++i) found |= Bytes((codes & 7) == i) & table[i];
  return found;
}

// For each byte of bits, the bytes of a word that take what lies 4, 2 and 1 below them, in turn, so
// that the first ones end at the set bits. The last mask has those.
constexpr auto kSpreadMasks = [] {
  std::array<std::array<uint64_t, 4>, 256> masks{};
  for (size_t bits = 0; bits < masks.size(); ++bits) {
    for (size_t to = 0, from = 0; to < 8; ++to) {
      if (!(bits >> to & 1)) continue;
      for (size_t step = 0, at = from; step < 3; ++step) {
        if ((to - from) & 4 >> step) masks[bits][step] |= uint64_t{0xFF} << 8 * (at += 4 >> step);
      }
      masks[bits][3] |= uint64_t{0xFF} << 8 * to;
      ++from;
    }
  }
  return masks;
}();

// Writes a byte for each of eight bits: 0 if it is clear, or else one more than the next of `from`.
UNWEIGHT_INLINE void spread_ranks(const uint8_t* from, uint8_t bits, uint8_t* out) {
  const auto& masks = kSpreadMasks[bits];
  uint64_t ranks = read_unaligned<uint64_t>(from) + 0x0101010101010101;
  UNWEIGHT_UNROLL
  for (size_t step = 0; step < 3; ++step) ranks ^= (ranks ^ ranks << (32 >> step)) & masks[step];
  write_unaligned(out, ranks & masks[3]);
}

UNWEIGHT_INLINE bool all_signs_set(Bytes bytes) {
  constexpr uint64_t kSigns = 0x8080808080808080;
  const auto halves = read_unaligned<std::array<uint64_t, 2>>(&bytes);
  return (halves[0] & halves[1] & kSigns) == kSigns;
}

// Word i is made of low[i] and high[i].
UNWEIGHT_INLINE WordPair join_words(BytePlanes planes) {
  const Bytes a = planes.low, b = planes.high;
  return {
      Words(UNWEIGHT_SHUFFLE(Bytes, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)),
      Words(UNWEIGHT_SHUFFLE(Bytes, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15,
                             31))};
}

// The same words, in whichever fixed order is cheapest.
UNWEIGHT_INLINE WordPair join_words_unordered(BytePlanes planes) { return join_words(planes); }

// The inverse of join_words.
UNWEIGHT_INLINE BytePlanes split_words(Words first, Words second) {
  const auto a = Bytes(first), b = Bytes(second);
  return {UNWEIGHT_SHUFFLE(Bytes, a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30),
          UNWEIGHT_SHUFFLE(Bytes, a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31)};
}

UNWEIGHT_INLINE Floats broadcast(const float* value) {
  return Floats{*value, *value, *value, *value};
}

UNWEIGHT_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

// The same for a long-lived sum, which should stay in its register.
UNWEIGHT_INLINE Floats add_products(Floats a, Floats b, Floats sum) {
  return multiply_add(a, b, sum);
}

UNWEIGHT_INLINE float sum_lanes(Floats floats) {
  return (floats[0] + floats[2]) + (floats[1] + floats[3]);
}

#include "cpu/codec/per_isa.h"
#include "cpu/isa/per_isa.h"

}  // namespace unweight::portable

const unweight::Kernels* unweight::portable_kernels() { return &portable::kKernels; }
