// 256-bit vector primitives for avx2.cpp and avx512.h. portable.cpp says what each one does.

constexpr size_t kVectorBytes = 32, kVectorRegisters = 16;
#include "cpu/isa/vector_types.h"

#define UNWEIGHT_HAS_PDEP

UNWEIGHT_INLINE Bytes repeat_table(const uint8_t* table) {
  return Bytes(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table)));
}

UNWEIGHT_INLINE Bytes look_up(Bytes table, Bytes codes) {
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
}

UNWEIGHT_INLINE void spread_ranks(const uint8_t* from, uint8_t bits, uint8_t* out) {
  const uint8_t* const places = coded::kPlaces[bits].data();
  const __m128i ranks = _mm_add_epi8(_mm_loadl_epi64((const __m128i*)from), _mm_set1_epi8(1));
  _mm_storel_epi64((__m128i*)out, _mm_shuffle_epi8(ranks, _mm_loadl_epi64((const __m128i*)places)));
}

UNWEIGHT_INLINE bool all_signs_set(Bytes bytes) {
  return _mm256_movemask_epi8(__m256i(bytes)) == -1;
}

UNWEIGHT_INLINE WordPair join_words_unordered(BytePlanes planes) {
  const auto low = __m256i(planes.low), high = __m256i(planes.high);
  return {Words(_mm256_unpacklo_epi8(low, high)), Words(_mm256_unpackhi_epi8(low, high))};
}

// Packing and unpacking work within 128-bit halves; exchanging the middle quarters undoes that.
UNWEIGHT_INLINE Bytes swap_middle(__m256i bytes) {
  return Bytes(_mm256_permute4x64_epi64(bytes, 0b11'01'10'00));
}

UNWEIGHT_INLINE WordPair join_words(BytePlanes planes) {
  return join_words_unordered(
      {swap_middle(__m256i(planes.low)), swap_middle(__m256i(planes.high))});
}

UNWEIGHT_INLINE BytePlanes split_words(Words first, Words second) {
  return {swap_middle(_mm256_packus_epi16(__m256i(first & 255), __m256i(second & 255))),
          swap_middle(_mm256_packus_epi16(__m256i(first >> 8), __m256i(second >> 8)))};
}

UNWEIGHT_INLINE Floats broadcast(const float* value) { return _mm256_set1_ps(*value); }

UNWEIGHT_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  return _mm256_fmadd_ps(a, b, sum);
}

// Given the intrinsic, GCC moves the sums from register to register, and even spills one.
UNWEIGHT_INLINE Floats add_products(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

UNWEIGHT_INLINE float sum_lanes(Floats floats) {
  __m128 sum = _mm256_castps256_ps128(floats) + _mm256_extractf128_ps(floats, 1);
  sum += _mm_movehl_ps(sum, sum);
  return sum[0] + sum[1];
}
