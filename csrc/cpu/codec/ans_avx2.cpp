// The rANS primitives for AVX2. ans_portable.cpp says what each one does.
#include "cpu/codec/ans.h"

#ifdef __x86_64__
#include <immintrin.h>

namespace unweight::ans {

UNWEIGHT_BEGIN_TARGET("avx2,fma,bmi,bmi2,popcnt")
namespace avx2 {

using Lanes = uint32_t __attribute__((vector_size(32)));
using Signed = int32_t __attribute__((vector_size(32)));
using Reals = float __attribute__((vector_size(32)));

constexpr MaskShuffles<8> kShuffles;

UNWEIGHT_INLINE __m128i load_half(const uint8_t* from) {
  return _mm_loadu_si128((const __m128i*)from);
}

UNWEIGHT_INLINE __m128i low_words(Lanes lanes) {
  const auto words = __m256i(lanes & 0xFFFF);
  return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

UNWEIGHT_INLINE Lanes widen(const uint8_t* from, uint8_t) {
  return Lanes(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}
UNWEIGHT_INLINE Lanes widen(const uint8_t* from, uint16_t) {
  return Lanes(_mm256_cvtepu16_epi32(load_half(from)));
}
UNWEIGHT_INLINE Lanes widen(const uint8_t* from, uint32_t) {
  return Lanes(_mm256_loadu_si256((const __m256i*)from));
}

UNWEIGHT_INLINE void narrow(Lanes lanes, uint8_t* to, uint8_t) {
  const __m128i words = low_words(lanes & 0xFF);
  _mm_storel_epi64((__m128i*)to, _mm_packus_epi16(words, words));
}
UNWEIGHT_INLINE void narrow(Lanes lanes, uint8_t* to, uint16_t) {
  _mm_storeu_si128((__m128i*)to, low_words(lanes));
}
UNWEIGHT_INLINE void narrow(Lanes lanes, uint8_t* to, uint32_t) {
  _mm256_storeu_si256((__m256i*)to, __m256i(lanes));
}

UNWEIGHT_INLINE Lanes gather(const uint32_t* table, Lanes at) {
  return Lanes(_mm256_i32gather_epi32((const int*)table, __m256i(at), sizeof *table));
}

UNWEIGHT_INLINE Lanes gather_near(const uint32_t* table, Lanes at) {
  return gather(table, at % kNearSymbols);
}

UNWEIGHT_INLINE bool is_zero(Lanes lanes) {
  return _mm256_testz_si256(__m256i(lanes), __m256i(lanes));
}

UNWEIGHT_INLINE uint64_t bytes_equal(const uint8_t* bytes, uint8_t value) {
  const __m256i halves[] = {__m256i(widen(bytes, uint32_t{})),
                            __m256i(widen(bytes + 32, uint32_t{}))};
  const __m256i values = _mm256_set1_epi8(value);
  const uint32_t low = _mm256_movemask_epi8(_mm256_cmpeq_epi8(halves[0], values));
  const uint32_t high = _mm256_movemask_epi8(_mm256_cmpeq_epi8(halves[1], values));
  return uint64_t{high} << 32 | low;
}

UNWEIGHT_INLINE void write_positions(uint64_t set, uint32_t first, uint32_t* out) {
  write_positions_in_batches(set, first, out);
}

UNWEIGHT_INLINE Lanes spill(Lanes states, Lanes limits, uint8_t*& top) {
  const Signed stays = Signed(states >> kWordBits) < Signed(limits);
  const unsigned spills = _mm256_movemask_ps(__m256(stays)) ^ 0xFF;
  const __m128i packed = _mm_shuffle_epi8(low_words(states), load_half(kShuffles.packing[spills]));
  _mm_storeu_si128((__m128i*)top, packed);
  top += __builtin_popcount(spills) * sizeof(uint16_t);
  return states >> (Lanes(~stays) & kWordBits);
}

UNWEIGHT_INLINE Lanes refill(Lanes states, const uint8_t* stack, ptrdiff_t& words) {
  const Signed is_low = states >> kWordBits == 0;
  const unsigned mask = _mm256_movemask_ps(__m256(is_low));
  words -= __builtin_popcount(mask);
  const __m128i placed =
      _mm_shuffle_epi8(load_half(popped_words(stack, words)), load_half(kShuffles.unpacking[mask]));
  return states << (Lanes(is_low) & kWordBits) | Lanes(_mm256_cvtepu16_epi32(placed));
}

#include "cpu/codec/ans_lanes.h"

}  // namespace avx2
UNWEIGHT_END_TARGET

const LaneKernels kAvx2Lanes = avx2::kLaneKernels;

}  // namespace unweight::ans
#endif  // __x86_64__
