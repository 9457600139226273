// Expands a panel's planes with AVX-512 VBMI2, a byte for each weight. Part of isa/avx512.h.
//
// Its two instructions are written out, so that the matmuls need not be compiled again for them.

#define UNWEIGHT_HAS_BYTE_EXPAND

namespace coded_expander {
using namespace coded;

// `others`, with the next of `deeper` at each set bit.
UNWEIGHT_INLINE Bytes expand(Bytes others, uint64_t bits, const uint8_t*& deeper) {
  asm("vpexpandb %2, %0%{%1%}" : "+v"(others) : "Yk"(__mmask64(bits)), "v"(load<Bytes>(deeper)));
  deeper += _mm_popcnt_u64(bits);
  return others;
}

UNWEIGHT_INLINE Bytes add_where(Bytes bytes, uint64_t bits, uint8_t addend) {
  const auto sum = __m512i(bytes);
  return Bytes(_mm512_mask_add_epi8(sum, bits, sum, _mm512_set1_epi8(addend)));
}

// From the order of a plane's bits to that of the weights.
template <uint8_t... kLane>
UNWEIGHT_INLINE Bytes transpose(Bytes bytes, std::integer_sequence<uint8_t, kLane...>) {
  const Bytes places{uint8_t(kLane % 8 * 8 + kLane / 8)...};
  asm("vpermb %1, %2, %0" : "=v"(bytes) : "v"(bytes), "v"(places));
  return bytes;
}

// Walks a panel's runs in order. It first finds the palette indices of all above rank 0, from the
// last plane up.
class Cursor : public palette::RunCursor<kRunBytes> {
 public:
  // Two arrays take turns, and each is written and read in whole vectors.
  static size_t scratch_bytes(const Shape& shape) {
    return 2 * (shape.panel_runs() + 1) * kRunWeights;
  }

  UNWEIGHT_INLINE Cursor(const Panel& panel, size_t row, uint8_t* scratch) : RunCursor(panel, row) {
    uint8_t *indices = scratch, *other = scratch + (panel.run_count() + 1) * kRunWeights;
    const uint8_t *const low = panel.stream(kStreams - 2), *const high = panel.stream(kStreams - 1);
    for (size_t i = 0; i < panel.header.plain_bytes; i += sizeof(uint64_t)) {
      const Bytes partial = add_where(Bytes{} + 4, read_unaligned<uint64_t>(low + i), 1);
      store(indices + 8 * i, add_where(partial, ~read_unaligned<uint64_t>(high + i), 2));
    }
    for (size_t s = kUnaryPlanes - 1; s-- > 0;) {
      std::swap(indices, other);
      const uint8_t *deeper = other, *const bits = panel.stream(s);
      const Bytes own = Bytes{} + kIndexOfRank[s + 1];
      for (size_t i = 0, end = panel.header.unary_bytes[s]; i < end; i += sizeof(uint64_t)) {
        store(indices + 8 * i, expand(own, read_unaligned<uint64_t>(bits + i), deeper));
      }
    }
    deeper_ = indices;
    for (const uint8_t* before = panel.runs; before < run(); before += kRunBytes) {
      deeper_ += _mm_popcnt_u64(read_unaligned<uint64_t>(before + kFirstPlaneOffset));
    }
  }

  // Call this once for each run that is not verbatim.
  UNWEIGHT_INLINE Bytes take_codes() {
    const auto above_0 = read_unaligned<uint64_t>(run() + kFirstPlaneOffset);
    const auto signs = read_unaligned<uint64_t>(run() + kSignsOffset);
    return transpose(add_where(expand(Bytes{}, above_0, deeper_), signs, palette::kTableEntries),
                     std::make_integer_sequence<uint8_t, kRunWeights>{});
  }

 private:
  const uint8_t* deeper_;
};

}  // namespace coded_expander
