// The rANS primitives for 64-bit Arm. ans_portable.cpp says what each one does.
#include "cpu/codec/ans.h"

#ifdef __aarch64__
#include <arm_neon.h>

namespace unweight::ans {
namespace neon {

using Lanes = uint32_t __attribute__((vector_size(16)));
using Signed = int32_t __attribute__((vector_size(16)));
using Reals = float __attribute__((vector_size(16)));

constexpr MaskShuffles<4> kShuffles;

UNWEIGHT_INLINE Lanes widen_words(uint8x8_t words) {
  return Lanes(vmovl_u16(vreinterpret_u16_u8(words)));
}

UNWEIGHT_INLINE uint8x8_t low_words(Lanes lanes) {
  return vreinterpret_u8_u16(vmovn_u32(uint32x4_t(lanes)));
}

UNWEIGHT_INLINE Lanes widen(const uint8_t* from, uint8_t) {
  return Lanes(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read_unaligned<uint32_t>(from))))));
}
UNWEIGHT_INLINE Lanes widen(const uint8_t* from, uint16_t) { return widen_words(vld1_u8(from)); }
UNWEIGHT_INLINE Lanes widen(const uint8_t* from, uint32_t) { return Lanes(vld1q_u8(from)); }

UNWEIGHT_INLINE void narrow(Lanes lanes, uint8_t* to, uint8_t) {
  const uint8x8_t words = low_words(lanes);
  write_unaligned(to, vget_lane_u32(vreinterpret_u32_u8(vuzp1_u8(words, words)), 0));
}
UNWEIGHT_INLINE void narrow(Lanes lanes, uint8_t* to, uint16_t) { vst1_u8(to, low_words(lanes)); }
UNWEIGHT_INLINE void narrow(Lanes lanes, uint8_t* to, uint32_t) { vst1q_u8(to, uint8x16_t(lanes)); }

UNWEIGHT_INLINE Lanes gather(const uint32_t* table, Lanes at) {
  return Lanes{table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
}

UNWEIGHT_INLINE Lanes gather_near(const uint32_t* table, Lanes at) {
  return gather(table, at % kNearSymbols);
}

UNWEIGHT_INLINE bool is_zero(Lanes lanes) { return !vmaxvq_u32(uint32x4_t(lanes)); }

UNWEIGHT_INLINE uint64_t bytes_equal(const uint8_t* bytes, uint8_t value) {
  const uint8x16_t bits = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
  const auto part = [&](size_t at) {
    return vandq_u8(vceqq_u8(vld1q_u8(bytes + at), vdupq_n_u8(value)), bits);
  };
  const uint8x16_t sums = vpaddq_u8(vpaddq_u8(part(0), part(16)), vpaddq_u8(part(32), part(48)));
  return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}

UNWEIGHT_INLINE void write_positions(uint64_t set, uint32_t first, uint32_t* out) {
  write_positions_in_batches(set, first, out);
}

// A bit for each true lane, and above those four, their count.
UNWEIGHT_INLINE unsigned mask_and_count(Signed lanes) {
  return vaddvq_u32(uint32x4_t(Lanes(lanes) & Lanes{0x11, 0x12, 0x14, 0x18}));
}

UNWEIGHT_INLINE Lanes spill(Lanes states, Lanes limits, uint8_t*& top) {
  const Signed spills = states >> kWordBits >= limits;
  const unsigned found = mask_and_count(spills);
  vst1_u8(top, vtbl1_u8(low_words(states), vld1_u8(kShuffles.packing[found & 15])));
  top += (found >> 4) * sizeof(uint16_t);
  return spills ? states >> kWordBits : states;
}

UNWEIGHT_INLINE Lanes refill(Lanes states, const uint8_t* stack, ptrdiff_t& words) {
  const Signed is_low = states < kFirstState;
  const unsigned found = mask_and_count(is_low);
  words -= found >> 4;
  const uint8x8_t placed =
      vtbl1_u8(vld1_u8(popped_words(stack, words)), vld1_u8(kShuffles.unpacking[found & 15]));
  return is_low ? states << kWordBits | widen_words(placed) : states;
}

#include "cpu/codec/ans_lanes.h"

}  // namespace neon

const LaneKernels kNeonLanes = neon::kLaneKernels;

}  // namespace unweight::ans
#endif  // __aarch64__
