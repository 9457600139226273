// The loops for a `delta` chunk in which few elements changed. ans_lanes.h includes it.
//
// They write and read the same bytes as the general loops. A group of unchanged elements is all
// symbol 0, which owns the first slots and has no extra bits, so it needs only that symbol's
// frequency in each context. Any other group, and one that moves a word, takes the general path.

template <class Model>
void count_sparse(const Header& header, const uint8_t* values, const uint8_t* guides, size_t rounds,
                  size_t round_stride, Counts* counts) {
  using Element = typename Model::Element;
  // Each lane has a byte for each context, to count the unchanged elements in.
  constexpr size_t kTallies = kDeltaContexts / sizeof(uint32_t);
  constexpr size_t kRoundsToFill = UINT8_MAX / (kLanes / kVectorLanes);
  const Model model(header);
  for (size_t round = 0; round < rounds;) {
    Lanes tallies[kTallies]{};
    for (size_t done = 0; done < kRoundsToFill && round < rounds; ++done, round += round_stride) {
      for (size_t lane = 0; lane < kLanes; lane += kVectorLanes) {
        const size_t at = (round * kLanes + lane) * sizeof(Element);
        const Lanes value = widen(values + at, Element{}), guide = widen(guides + at, Element{});
        const Lanes context = model.context(guide);
        if (any_above(value ^ guide, Lanes{})) {
          const Lanes symbol = model.split(model.key(value), guide).symbol;
          for (size_t i = 0; i < kVectorLanes; ++i) ++counts[context[i]][symbol[i]];
          continue;
        }
        const Lanes one = repeat(1) << context % 4 * 8;
        UNWEIGHT_UNROLL
        for (uint32_t t = 0; t < kTallies; ++t) {
          tallies[t] = context / 4 == t ? tallies[t] + one : tallies[t];
        }
      }
    }
    UNWEIGHT_UNROLL
    for (uint32_t context = 0; context < kDeltaContexts; ++context) {
      const Lanes tally = tallies[context / 4] >> context % 4 * 8 & UINT8_MAX;
      uint32_t sum = 0;
      for (size_t i = 0; i < kVectorLanes; ++i) sum += tally[i];
      counts[context][0] += sum;
    }
  }
}

template <class Model>
void encode_sparse(const Header& header, const uint32_t* table, const uint8_t* values,
                   const uint8_t* guides, size_t rounds, Stream& stream, uint8_t* stack) {
  using Element = typename Model::Element;
  const Model model(header);
  uint32_t frequencies[kDeltaContexts];
  for (size_t context = 0; context < kDeltaContexts; ++context) {
    const uint32_t entry = table[context * kSymbols];
    frequencies[context] = entry & kIsEscaped ? 0 : entry >> kSlotBits & (2 * kSlots - 1);
  }
  Lanes states[kGroups][kGroupVectors];
  __builtin_memcpy(states, stream.states, sizeof states);
  uint8_t* top = stack + stream.words * sizeof(uint16_t);
  for (size_t round = rounds; round--;) {
    UNWEIGHT_UNROLL
    for (size_t done = 0; done < kGroups; ++done) {
      const size_t group = kGroups - 1 - done;
      const size_t start = (round * kLanes + group * kGroupLanes) * sizeof(Element);
      Lanes* const state = states[group];
      Lanes frequency[kGroupVectors];
      bool is_general = false;
      UNWEIGHT_UNROLL
      for (size_t v = 0; v < kGroupVectors; ++v) {
        const size_t at = start + v * kVectorLanes * sizeof(Element);
        const Lanes guide = widen(guides + at, Element{});
        frequency[v] = pick(frequencies, model.context(guide));
        is_general |= any_above(widen(values + at, Element{}) ^ guide, Lanes{});
        is_general |= any_above((state[v] >> (2 * kWordBits - kSlotBits)) + 1, frequency[v]);
      }
      if (__builtin_expect(is_general, 0)) {
        Pushes pushes[kGroupVectors];
        prepare<kGroupVectors>(model, table, values + start, guides + start, pushes);
        encode_group<Element>(pushes, state, top);
        continue;
      }
      UNWEIGHT_UNROLL
      for (size_t v = 0; v < kGroupVectors; ++v)
        state[v] = advance(state[v], frequency[v], Lanes{});
    }
  }
  __builtin_memcpy(stream.states, states, sizeof states);
  stream.words = (top - stack) / sizeof(uint16_t);
}

// If `values` are the guides themselves, the unchanged groups are not written at all.
template <class Model>
void decode_sparse(const Header& header, const uint32_t* table, uint8_t* values,
                   const uint8_t* guides, size_t rounds, Stream& stream, const uint8_t* stack) {
  using Element = typename Model::Element;
  const Model model(header);
  uint32_t frequencies[kDeltaContexts];
  for (size_t context = 0; context < kDeltaContexts; ++context) {
    const uint32_t entry = table[context << kSlotBits];
    frequencies[context] = entry >> 2 * kSlotBits ? 0 : (entry & (kSlots - 1)) + 1;
  }
  if (values != guides) __builtin_memcpy(values, guides, rounds * kLanes * sizeof(Element));
  Lanes states[kGroups][kGroupVectors];
  __builtin_memcpy(states, stream.states, sizeof states);
  ptrdiff_t words = stream.words;
  for (size_t round = 0; round < rounds; ++round) {
    UNWEIGHT_UNROLL
    for (size_t group = 0; group < kGroups; ++group) {
      const size_t start = (round * kLanes + group * kGroupLanes) * sizeof(Element);
      Lanes* const state = states[group];
      Lanes next[kGroupVectors];
      bool is_general = false;
      UNWEIGHT_UNROLL
      for (size_t v = 0; v < kGroupVectors; ++v) {
        const Lanes guide = widen(guides + start + v * kVectorLanes * sizeof(Element), Element{});
        const Lanes frequency = pick(frequencies, model.context(guide));
        const Lanes slot = state[v] & (kSlots - 1);
        next[v] = frequency * (state[v] >> kSlotBits) + slot;
        is_general |= any_above(slot + 1, frequency);
        is_general |= any_above(repeat(kFirstState), next[v]);
      }
      if (__builtin_expect(is_general, 0)) {
        look_up_group(model, table, guides + start, state, next);
        decode_group(model, next, values + start, guides + start, state, stack, words);
        continue;
      }
      UNWEIGHT_UNROLL
      for (size_t v = 0; v < kGroupVectors; ++v) state[v] = next[v];
    }
  }
  __builtin_memcpy(stream.states, states, sizeof states);
  stream.words = words;
}
