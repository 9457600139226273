// The rANS primitives for AVX-512. ans_portable.cpp says what each one does.
#include "cpu/codec/ans.h"

#ifdef __x86_64__
#include <immintrin.h>

namespace unweight::ans {

UNWEIGHT_BEGIN_TARGET("avx2,fma,bmi,bmi2,popcnt,avx512f,avx512bw,avx512dq,avx512vl")
namespace avx512 {

using Lanes = uint32_t __attribute__((vector_size(64)));
using Signed = int32_t __attribute__((vector_size(64)));
using Reals = float __attribute__((vector_size(64)));

// The masked forms spare GCC 12 a false warning of an uninitialised vector.
constexpr __mmask16 kAll = 0xFFFF;

UNWEIGHT_INLINE Lanes widen(const uint8_t* from, uint8_t) {
  return Lanes(_mm512_maskz_cvtepu8_epi32(kAll, _mm_loadu_si128((const __m128i*)from)));
}
UNWEIGHT_INLINE Lanes widen(const uint8_t* from, uint16_t) {
  return Lanes(_mm512_maskz_cvtepu16_epi32(kAll, _mm256_loadu_si256((const __m256i*)from)));
}
UNWEIGHT_INLINE Lanes widen(const uint8_t* from, uint32_t) {
  return Lanes(_mm512_loadu_si512(from));
}

UNWEIGHT_INLINE void narrow(Lanes lanes, uint8_t* to, uint8_t) {
  _mm_storeu_si128((__m128i*)to, _mm512_maskz_cvtepi32_epi8(kAll, __m512i(lanes)));
}
UNWEIGHT_INLINE void narrow(Lanes lanes, uint8_t* to, uint16_t) {
  _mm256_storeu_si256((__m256i*)to, _mm512_maskz_cvtepi32_epi16(kAll, __m512i(lanes)));
}
UNWEIGHT_INLINE void narrow(Lanes lanes, uint8_t* to, uint32_t) {
  _mm512_storeu_si512(to, __m512i(lanes));
}

UNWEIGHT_INLINE Lanes gather(const uint32_t* table, Lanes at) {
  return Lanes(_mm512_mask_i32gather_epi32(__m512i{}, kAll, __m512i(at), table, sizeof *table));
}

UNWEIGHT_INLINE bool is_zero(Lanes lanes) {
  return !_mm512_test_epi32_mask(__m512i(lanes), __m512i(lanes));
}

UNWEIGHT_INLINE Lanes gather_near(const uint32_t* table, Lanes at) {
  const auto near = __m512i(at);
  __m512i entries[4];
  for (size_t i = 0; i < 4; ++i) entries[i] = _mm512_loadu_si512(table + 16 * i);
  return Lanes(_mm512_mask_blend_epi32(_mm512_test_epi32_mask(near, _mm512_set1_epi32(32)),
                                       _mm512_permutex2var_epi32(entries[0], near, entries[1]),
                                       _mm512_permutex2var_epi32(entries[2], near, entries[3])));
}

UNWEIGHT_INLINE uint64_t bytes_equal(const uint8_t* bytes, uint8_t value) {
  return _mm512_cmpeq_epi8_mask(_mm512_loadu_si512(bytes), _mm512_set1_epi8(value));
}

UNWEIGHT_INLINE void write_positions(uint64_t set, uint32_t first, uint32_t* out) {
  Lanes positions = first + Lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  UNWEIGHT_UNROLL
  for (size_t part = 0; part < 4; ++part, set >>= 16, positions += 16) {
    const auto all = __m512i(positions);
    _mm512_storeu_si512(out, _mm512_mask_compress_epi32(all, __mmask16(set), all));
    out += __builtin_popcount(uint16_t(set));
  }
}

UNWEIGHT_INLINE Lanes spill(Lanes states, Lanes limits, uint8_t*& top) {
  const auto whole = __m512i(states), high = __m512i(states >> kWordBits);
  const __mmask16 spills = _mm512_cmpge_epi32_mask(high, __m512i(limits));
  // Merging, as Zen 4 makes the zeroing form wait for the register that it overwrites.
  narrow(Lanes(_mm512_mask_compress_epi32(whole, spills, whole)), top, uint16_t{});
  top += __builtin_popcount(spills) * sizeof(uint16_t);
  return Lanes(_mm512_mask_mov_epi32(whole, spills, high));
}

UNWEIGHT_INLINE Lanes refill(Lanes states, const uint8_t* stack, ptrdiff_t& words) {
  const auto whole = __m512i(states);
  const __mmask16 is_low = _mm512_cmplt_epu32_mask(whole, _mm512_set1_epi32(kFirstState));
  words -= __builtin_popcount(is_low);
  const auto popped = __m512i(widen(popped_words(stack, words), uint16_t{}));
  const __m512i placed = _mm512_mask_expand_epi32(popped, is_low, popped);
  return Lanes(_mm512_mask_or_epi32(whole, is_low, __m512i(states << kWordBits), placed));
}

#include "cpu/codec/ans_lanes.h"

}  // namespace avx512
UNWEIGHT_END_TARGET

const LaneKernels kAvx512Lanes = avx512::kLaneKernels;

}  // namespace unweight::ans
#endif  // __x86_64__
