// Vector primitives for 64-bit Arm, where every processor has NEON. portable.cpp says what each
// one does.
#include "cpu/isa/kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

namespace unweight::neon {

constexpr char kName[] = "neon";
constexpr size_t kVectorBytes = 16, kVectorRegisters = 32;
#include "cpu/isa/vector_types.h"

UNWEIGHT_INLINE Bytes repeat_table(const uint8_t* table) { return Bytes(vld1q_u8(table)); }

UNWEIGHT_INLINE Bytes look_up(Bytes table, Bytes codes) {
  return Bytes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
}

UNWEIGHT_INLINE void spread_ranks(const uint8_t* from, uint8_t bits, uint8_t* out) {
  const uint8_t* const places = coded::kPlaces[bits].data();
  vst1_u8(out, vtbl1_u8(vadd_u8(vld1_u8(from), vdup_n_u8(1)), vld1_u8(places)));
}

UNWEIGHT_INLINE bool all_signs_set(Bytes bytes) { return vminvq_u8(uint8x16_t(bytes)) >= 0x80; }

UNWEIGHT_INLINE WordPair join_words(BytePlanes planes) {
  const auto low = uint8x16_t(planes.low), high = uint8x16_t(planes.high);
  return {Words(vzip1q_u8(low, high)), Words(vzip2q_u8(low, high))};
}

UNWEIGHT_INLINE WordPair join_words_unordered(BytePlanes planes) { return join_words(planes); }

UNWEIGHT_INLINE BytePlanes split_words(Words first, Words second) {
  const auto a = uint8x16_t(first), b = uint8x16_t(second);
  return {Bytes(vuzp1q_u8(a, b)), Bytes(vuzp2q_u8(a, b))};
}

UNWEIGHT_INLINE Floats broadcast(const float* value) { return Floats(vld1q_dup_f32(value)); }

UNWEIGHT_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  return Floats(vfmaq_f32(float32x4_t(sum), float32x4_t(a), float32x4_t(b)));
}

UNWEIGHT_INLINE Floats add_products(Floats a, Floats b, Floats sum) {
  return multiply_add(a, b, sum);
}

UNWEIGHT_INLINE float sum_lanes(Floats floats) { return vaddvq_f32(float32x4_t(floats)); }

#include "cpu/codec/per_isa.h"
#include "cpu/isa/per_isa.h"

}  // namespace unweight::neon

const unweight::Kernels* unweight::neon_kernels() { return &neon::kKernels; }
#else
const unweight::Kernels* unweight::neon_kernels() { return nullptr; }
#endif
