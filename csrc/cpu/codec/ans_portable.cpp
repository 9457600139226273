// The rANS primitives in plain C++, for any processor.
#include "cpu/codec/ans.h"

namespace unweight::ans {
namespace portable {

using Lanes = uint32_t __attribute__((vector_size(16)));
using Signed = int32_t __attribute__((vector_size(16)));
using Reals = float __attribute__((vector_size(16)));

// Loads an element into each lane. The last argument only gives the type.
template <class Element>
UNWEIGHT_INLINE Lanes widen(const uint8_t* from, Element) {
  const auto elements = read_unaligned<std::array<Element, 4>>(from);
  return Lanes{elements[0], elements[1], elements[2], elements[3]};
}

// Stores the low bits of each lane.
template <class Element>
UNWEIGHT_INLINE void narrow(Lanes lanes, uint8_t* to, Element) {
  for (size_t i = 0; i < 4; ++i) write_unaligned<Element>(to + i * sizeof(Element), lanes[i]);
}

UNWEIGHT_INLINE Lanes gather(const uint32_t* table, Lanes at) {
  return Lanes{table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
}

// The same, from a table of kNearSymbols entries that repeats.
UNWEIGHT_INLINE Lanes gather_near(const uint32_t* table, Lanes at) {
  return gather(table, at % kNearSymbols);
}

UNWEIGHT_INLINE bool is_zero(Lanes lanes) { return !(lanes[0] | lanes[1] | lanes[2] | lanes[3]); }

// A bit for each of 64 bytes, from the lowest, which is set if it has that value.
UNWEIGHT_INLINE uint64_t bytes_equal(const uint8_t* bytes, uint8_t value) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  uint64_t bits = 0;
  UNWEIGHT_UNROLL
  for (size_t at = 0; at < 64; at += sizeof(Bytes)) {
    const auto flags = (read_unaligned<Bytes>(bytes + at) == value) & 1;
    const auto halves = read_unaligned<std::array<uint64_t, 2>>(&flags);
    constexpr uint64_t kToTopByte = 0x0102040810204080;  // Moves bit 8i to bit 56 + i.
    bits |= (halves[0] * kToTopByte >> 56 | halves[1] * kToTopByte >> 56 << 8) << at;
  }
  return bits;
}

// Writes `first` plus the number of each set bit. It may write 64 positions in all.
UNWEIGHT_INLINE void write_positions(uint64_t set, uint32_t first, uint32_t* out) {
  write_positions_in_batches(set, first, out);
}

// Moves the low word of each state whose high word is at least its limit to the stack, in the
// order of the lanes. It may write a vector's worth of words.
UNWEIGHT_INLINE Lanes spill(Lanes states, Lanes limits, uint8_t*& top) {
  const Signed stays = Signed(states >> kWordBits) < Signed(limits);
  for (size_t i = 0; i < 4; ++i) {
    write_unaligned<uint16_t>(top, states[i]);
    top += (1 + stays[i]) * sizeof(uint16_t);
  }
  return stays ? states : states >> kWordBits;
}

// The inverse: each state below kFirstState takes a word back. It may read a vector's worth.
UNWEIGHT_INLINE Lanes refill(Lanes states, const uint8_t* stack, ptrdiff_t& words) {
  const Signed is_low = states >> kWordBits == 0;
  const auto pop = [&](size_t lane) {
    return uint32_t{read_unaligned<uint16_t>(popped_words(stack, words += is_low[lane]))};
  };
  const uint32_t fourth = pop(3), third = pop(2), second = pop(1), first = pop(0);
  return is_low ? states << kWordBits | Lanes{first, second, third, fourth} : states;
}

#include "cpu/codec/ans_lanes.h"

}  // namespace portable

const LaneKernels kPortableLanes = portable::kLaneKernels;

}  // namespace unweight::ans
