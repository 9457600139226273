// Reads the panels of coded_layout.h. Compiled once for each instruction set: see per_isa.h.
//
// With pdep, the planes are expanded a word at a time. Without it, a panel's ranks are rebuilt as
// bytes, from the last plane up, with a shuffle for each eight.

namespace coded_decoder {
using namespace coded;

// How far ahead a panel's runs are fetched while it is transcoded.
constexpr size_t kPrefetchBytes = 8 << 10;

// Copies a run's low bytes into a palette run.
UNWEIGHT_INLINE void copy_low_bytes(const uint8_t* run, uint8_t* out) {
  prefetch_to_l2({reinterpret_cast<uintptr_t>(run) + kPrefetchBytes, kRunBytes});
  UNWEIGHT_UNROLL
  for (size_t i = 0; i < kRunWeights; i += kVectorBytes) store(out + i, load<Bytes>(run + i));
}

#ifdef UNWEIGHT_HAS_PDEP
#include "cpu/codec/coded_pdep.h"

inline void transcode_with_pdep(const Matrix& matrix, Panel& panel, uint8_t* out) {
  panel.use_table(in_index_order(panel.header.ranked_table));
  const Scratch<uint8_t> scratch(Expander::scratch_bytes(matrix));
  Expander expander(panel, scratch.data());
  for (size_t run = 0; run < panel.run_count(); ++run, out += palette::kRunBytes) {
    if (run % kGroupRuns == 0) expander.next(out + kRunWeights, palette::kRunBytes);
    copy_low_bytes(panel.runs + run * kRunBytes, out);
  }
}
#endif

// Gives each bit of a plane's byte a rank: 0 if it is clear, or else one above the next of
// `deeper`.
UNWEIGHT_INLINE void expand_byte(uint8_t bits, const uint8_t*& deeper, uint8_t* out) {
  spread_ranks(deeper, bits, out);
  deeper += kOnes[bits];
}

// Writes a run's codes, from its ranks in the order of a plane's bits.
UNWEIGHT_INLINE void write_codes(const uint8_t* ranks, uint64_t signs, uint8_t* out) {
  using Half = uint8_t __attribute__((vector_size(16)));
  using Quarters = uint32_t __attribute__((vector_size(16)));
  // A code has the ranks that are four apart. The 8 x 4 codes are then transposed.
  Half pairs[2];
  UNWEIGHT_UNROLL
  for (size_t i = 0; i < 2; ++i) {
    const auto a = load<Quarters>(ranks + 32 * i), b = load<Quarters>(ranks + 32 * i + 16);
    pairs[i] = Half(UNWEIGHT_SHUFFLE(Quarters, a, b, 0, 2, 4, 6) |
                    UNWEIGHT_SHUFFLE(Quarters, a, b, 1, 3, 5, 7) << 4);
  }
  UNWEIGHT_UNROLL
  for (size_t round = 0; round < 3; ++round) {
    const Half a = pairs[0], b = pairs[1];
    pairs[0] = UNWEIGHT_SHUFFLE(Half, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    pairs[1] =
        UNWEIGHT_SHUFFLE(Half, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
  }
  UNWEIGHT_UNROLL
  for (size_t i = 0; i < 2; ++i) {
    using Pair = uint64_t __attribute__((vector_size(16)));
    const Pair shifted{signs << (3 - 2 * i), signs << (2 - 2 * i)};
    store(out + 16 * i, pairs[i] | (Half(shifted) & 0x88));
  }
}

inline void transcode_with_shuffles(Panel& panel, uint8_t* out) {
  panel.use_table(panel.header.ranked_table);
  // Each plane's ranks follow those of the plane after it, which are read a word at a time.
  const size_t stream_bytes = panel.stream(kUnaryPlanes) - panel.stream(0);
  const Scratch<uint8_t> scratch(8 * stream_bytes + sizeof(uint64_t));
  uint8_t* end = scratch.data();
  std::fill_n(end + 8 * stream_bytes, sizeof(uint64_t), 0);
  const uint8_t *const low = panel.stream(kStreams - 2), *const high = panel.stream(kStreams - 1);
  for (size_t i = 0; i < 8 * size_t{panel.header.plain_bytes}; ++i) {
    *end++ = (low[i / 8] >> i % 8 & 1) | (high[i / 8] >> i % 8 & 1) << 1;
  }
  const uint8_t* deeper = scratch.data();
  for (size_t s = kUnaryPlanes - 1; s-- > 0;) {
    const uint8_t* const start = end;
    for (const uint8_t *bits = panel.stream(s), *last = panel.stream(s + 1); bits < last;
         end += 8) {
      expand_byte(*bits++, deeper, end);
    }
    deeper = start;
  }

  // A vector load would wait for the smaller stores before it, so a block of runs goes between.
  constexpr size_t kBlockRuns = 16;
  alignas(kCacheLineBytes) uint8_t ranks[kBlockRuns][kRunWeights];
  const uint8_t* run = panel.runs;
  for (size_t left = panel.run_count(), count; (count = std::min(left, kBlockRuns));
       left -= count) {
    for (size_t i = 0; i < count; ++i) {
      const uint8_t* const plane = run + i * kRunBytes + kFirstPlaneOffset;
      UNWEIGHT_UNROLL
      for (size_t k = 0; k < 8; ++k) expand_byte(plane[k], deeper, ranks[i] + 8 * k);
    }
    for (size_t i = 0; i < count; ++i, run += kRunBytes, out += palette::kRunBytes) {
      copy_low_bytes(run, out);
      write_codes(ranks[i], read_unaligned<uint64_t>(run + kSignsOffset), out + kRunWeights);
    }
  }
}

// A panel as a palette chunk. `scratch` takes its runs, and its verbatim runs stay where they are.
inline palette::Chunk transcode(const Matrix& matrix, size_t number, uint8_t* scratch) {
  Panel panel = matrix.panel(number);
  // This panel's side block, unless the last call has fetched it, and the next, of a like size.
  prefetch_to_l2({reinterpret_cast<uintptr_t>(panel.side), 2 * panel.header.side_bytes()});
#ifdef UNWEIGHT_HAS_PDEP
  if (decoder == Decoder::kShuffles) {
    transcode_with_shuffles(panel, scratch);
  } else {
    transcode_with_pdep(matrix, panel, scratch);
  }
#else
  transcode_with_shuffles(panel, scratch);
#endif
  panel.runs = scratch;
  return panel;
}

}  // namespace coded_decoder
