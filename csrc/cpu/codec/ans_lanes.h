// The rANS loops. Each ans_ISA.cpp includes this inside its namespace, after the primitives that
// ans_portable.cpp describes, and it defines kLaneKernels from them.

constexpr size_t kVectorLanes = sizeof(Lanes) / sizeof(uint32_t);
constexpr size_t kGroupVectors = kGroupLanes / kVectorLanes;
constexpr size_t kGroups = kLanes / kGroupLanes;

#include "cpu/codec/ans_symbols.h"

// The scale is the mean of the largest of each four magnitudes, which zeros and outliers hardly
// move. It is summed in integers, so that every processor gets the same.
template <class Element>
uint16_t row_scale(const Header& header, const uint8_t* values, size_t count) {
  const size_t quarter = count / 4;
  constexpr Element kMagnitude = Element(~Element{0}) >> 1;
  constexpr unsigned kDroppedBits = sizeof(Element) == 4 ? 16 : 0;
  constexpr size_t kMaxTerms = 1 << 16;  // Then 15-bit terms cannot overflow the sum.
  uint32_t sum = 0, terms = 0;
  for (size_t i = 0; i < std::min(quarter, kMaxTerms); ++i) {
    Element largest = 0;
    UNWEIGHT_UNROLL
    for (size_t part = 0; part < 4; ++part) {
      const uint8_t* const value = values + (part * quarter + i) * sizeof(Element);
      const Element magnitude = read_unaligned<Element>(value) & kMagnitude;
      largest = magnitude > largest ? magnitude : largest;
    }
    sum += largest >> kDroppedBits;
    terms += largest != 0;
  }
  return terms ? sum / terms << kDroppedBits >> header.low_bits() : 0;
}

template <class Model>
void count(const Header& header, const uint8_t* values, const uint8_t* guides, size_t rounds,
           size_t round_stride, uint32_t* counts) {
  using Element = typename Model::Element;
  const Model model(header);
  static_assert(kDeltaContexts * kSymbols <= 1 << 16);
  uint16_t places[kBlockElements];
  size_t count = 0;
  for (size_t round = 0; round < rounds; round += round_stride) {
    UNWEIGHT_UNROLL
    for (size_t lane = 0; lane < kLanes; lane += kVectorLanes, count += kVectorLanes) {
      const size_t at = (round * kLanes + lane) * sizeof(Element);
      const Lanes guide = widen(guides + at, Element{});
      const Lanes symbol = model.split(model.key(widen(values + at, Element{})), guide).symbol;
      narrow(model.context(guide) * kSymbols + symbol, (uint8_t*)(places + count), uint16_t{});
    }
  }
  // A cloud's processors let no load pass a store whose address is not yet known. So many places
  // are loaded at once.
  constexpr size_t kWords = 8, kWordPlaces = sizeof(uint64_t) / sizeof(uint16_t);
  for (size_t first = 0; first < count; first += kWords * kWordPlaces) {
    uint64_t words[kWords];
    UNWEIGHT_UNROLL
    for (size_t w = 0; w < kWords; ++w) {
      words[w] = read_unaligned<uint64_t>(places + first + w * kWordPlaces);
      asm volatile("" : "+r"(words[w]));
    }
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < kWords * kWordPlaces; ++i) {
      ++counts[uint16_t(words[i / kWordPlaces] >> 16 * (i % kWordPlaces))];
    }
  }
}

UNWEIGHT_INLINE Lanes low_mask(Lanes bits) { return (repeat(1) << bits) - 1; }

// A state takes at most a word's bits in one step, so the extra bits of an F32 take two.
template <class Element>
constexpr size_t kExtraSteps = ceil_div(8 * sizeof(Element), kWordBits);

template <class Element>
UNWEIGHT_INLINE Lanes bits_of_step(Lanes bits, size_t step) {
  if constexpr (kExtraSteps<Element> == 1) return bits;
  const auto first = Lanes(smaller(Signed(bits), Signed(repeat(kWordBits))));
  return step ? bits - first : first;
}

UNWEIGHT_INLINE Lanes push_bits(Lanes state, Lanes value, Lanes bits, uint8_t*& top) {
  state = spill(state, repeat(1 << kWordBits) >> bits, top);
  return state << bits | (value & low_mask(bits));
}

// After the spill the quotient is below 2^20, so FP32 gets it to within 0.2. Half less, cut to an
// integer, is then the quotient or one short of it, however the processor rounds.
UNWEIGHT_INLINE Lanes advance(Lanes state, Lanes frequency, Lanes first_slot) {
  const Reals reciprocal = 1.0f / __builtin_convertvector(Signed(frequency), Reals);
  const Reals estimate = __builtin_convertvector(state, Reals) * reciprocal - 0.5f;
  const auto quotient = Lanes(__builtin_convertvector(estimate, Signed));
  const Lanes rest = state - quotient * frequency;
  const Lanes pushed = (quotient << kSlotBits) + rest + first_slot;
  return Signed(rest) < Signed(frequency) ? pushed : pushed + (kSlots - frequency);
}

UNWEIGHT_INLINE Lanes push_symbol(Lanes state, Lanes entry, uint8_t*& top) {
  const Lanes frequency = entry >> kSlotBits & (2 * kSlots - 1), first_slot = entry & (kSlots - 1);
  return advance(spill(state, frequency << (kWordBits - kSlotBits), top), frequency, first_slot);
}

template <class Model>
UNWEIGHT_INLINE void prepare(const Model& model, const uint32_t* table, const uint8_t* values,
                             const uint8_t* guides, Pushes* pushes) {
  using Element = typename Model::Element;
  if (__builtin_expect(model.look_up_near(table, values, guides, pushes), 1)) return;
  UNWEIGHT_UNROLL
  for (size_t v = 0; v < kGroups * kGroupVectors; ++v) {
    const size_t at = v * kVectorLanes * sizeof(Element);
    const Lanes guide = widen(guides + at, Element{});
    const Lanes key = model.key(widen(values + at, Element{}));
    const Coded coded = model.split(key, guide);
    const Lanes entry = gather(table, model.context(guide) * kSymbols + coded.symbol);
    pushes[v] = {entry, entry & kIsEscaped ? key : coded.extra};
  }
}

template <class Element>
UNWEIGHT_INLINE void encode_group(const Pushes* pushes, Lanes* states, uint8_t*& top) {
  UNWEIGHT_UNROLL
  for (size_t done = 0; done < kExtraSteps<Element>; ++done) {
    const size_t step = kExtraSteps<Element> - 1 - done;
    UNWEIGHT_UNROLL
    for (size_t v = 0; v < kGroupVectors; ++v) {
      states[v] = push_bits(states[v], pushes[v].extra >> uint32_t(step * kWordBits),
                            bits_of_step<Element>(pushes[v].entry >> kExtraBitsShift, step), top);
    }
  }
  UNWEIGHT_UNROLL
  for (size_t v = 0; v < kGroupVectors; ++v)
    states[v] = push_symbol(states[v], pushes[v].entry, top);
}

template <class Model>
void encode(const Header& header, const uint32_t* table, const uint8_t* values,
            const uint8_t* guides, size_t rounds, Stream& stream, uint8_t* stack) {
  using Element = typename Model::Element;
  const Model model(header);
  Lanes states[kGroups][kGroupVectors];
  __builtin_memcpy(states, stream.states, sizeof states);
  uint8_t* top = stack + stream.words * sizeof(uint16_t);
  for (size_t round = rounds; round--;) {
    const size_t at = round * kLanes * sizeof(Element);
    Pushes pushes[kGroups * kGroupVectors];
    prepare(model, table, values + at, guides + at, pushes);
    UNWEIGHT_UNROLL
    for (size_t done = 0; done < kGroups; ++done) {
      const size_t group = kGroups - 1 - done;
      encode_group<Element>(pushes + group * kGroupVectors, states[group], top);
    }
  }
  __builtin_memcpy(stream.states, states, sizeof states);
  stream.words = (top - stack) / sizeof(uint16_t);
}

// Looks up what a group's states will decode to next.
template <class Model>
UNWEIGHT_INLINE void look_up_group(const Model& model, const uint32_t* table, const uint8_t* guides,
                                   const Lanes* states, Lanes* entries) {
  using Element = typename Model::Element;
  UNWEIGHT_UNROLL
  for (size_t v = 0; v < kGroupVectors; ++v) {
    const Lanes guide = widen(guides + v * kVectorLanes * sizeof(Element), Element{});
    entries[v] = gather(table, model.context(guide) << kSlotBits | (states[v] & (kSlots - 1)));
  }
}

// Vectors refill from the last to the first, as the last one's words were pushed last.
template <class Model>
UNWEIGHT_INLINE void decode_group(const Model& model, const Lanes* entries, uint8_t* values,
                                  const uint8_t* guides, Lanes* states, const uint8_t* stack,
                                  ptrdiff_t& words) {
  using Element = typename Model::Element;
  Coded coded[kGroupVectors];
  Lanes bits[kGroupVectors];
  UNWEIGHT_UNROLL
  for (size_t done = 0; done < kGroupVectors; ++done) {
    const size_t v = kGroupVectors - 1 - done;
    const Lanes frequency = (entries[v] & (kSlots - 1)) + 1;
    const Lanes rank = entries[v] >> kSlotBits & (kSlots - 1);
    states[v] = refill(frequency * (states[v] >> kSlotBits) + rank, stack, words);
    coded[v] = {entries[v] >> 2 * kSlotBits, Lanes{}};
    bits[v] = coded[v].symbol == kEscape ? model.key_bits : model.extra_bits(coded[v].symbol);
  }
  UNWEIGHT_UNROLL
  for (size_t step = 0; step < kExtraSteps<Element>; ++step) {
    UNWEIGHT_UNROLL
    for (size_t done = 0; done < kGroupVectors; ++done) {
      const size_t v = kGroupVectors - 1 - done;
      const Lanes taken = bits_of_step<Element>(bits[v], step);
      coded[v].extra |= (states[v] & low_mask(taken)) << uint32_t(step * kWordBits);
      states[v] = refill(states[v] >> taken, stack, words);
    }
  }
  UNWEIGHT_UNROLL
  for (size_t v = 0; v < kGroupVectors; ++v) {
    const size_t at = v * kVectorLanes * sizeof(Element);
    const Lanes joined = model.join(coded[v], widen(guides + at, Element{}));
    const Lanes key = coded[v].symbol == kEscape ? coded[v].extra : joined;
    narrow(model.element(key), values + at, Element{});
  }
}

// A group is looked up while the one before it is decoded.
template <class Model>
void decode(const Header& header, const uint32_t* table, uint8_t* values, const uint8_t* guides,
            size_t rounds, Stream& stream, const uint8_t* stack) {
  constexpr size_t kGroupBytes = kGroupLanes * sizeof(typename Model::Element);
  const Model model(header);
  Lanes states[kGroups][kGroupVectors], entries[kGroupVectors], next[kGroupVectors];
  __builtin_memcpy(states, stream.states, sizeof states);
  ptrdiff_t words = stream.words;
  look_up_group(model, table, guides, states[0], next);
  for (size_t group = 0, last = rounds * kGroups - 1; group <= last; ++group) {
    const size_t at = group * kGroupBytes, ahead = group + (group < last);
    UNWEIGHT_UNROLL
    for (size_t v = 0; v < kGroupVectors; ++v) entries[v] = next[v];
    look_up_group(model, table, guides + ahead * kGroupBytes, states[ahead % kGroups], next);
    decode_group(model, entries, values + at, guides + at, states[group % kGroups], stack, words);
  }
  __builtin_memcpy(stream.states, states, sizeof states);
  stream.words = words;
}

#include "cpu/codec/ans_sparse.h"

template <class Element>
constexpr ElementKernels kElementKernels{
    row_scale<Element>,
    {count<Scaled<Element>>, encode<Scaled<Element>>, decode<Scaled<Element>>},
    {count<Delta<Element>>, encode<Delta<Element>>, decode<Delta<Element>>},
    kSparseLoops<Element>};

constexpr LaneKernels kLaneKernels{
    {kElementKernels<uint8_t>, kElementKernels<uint16_t>, kElementKernels<uint32_t>}};
