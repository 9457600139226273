// Codes floats with interleaved rANS: given their row's scale, or as differences from a base.
//
// An element becomes a symbol, coded with the frequencies of its context, and a few extra bits,
// which pass through the same state uncoded. Its *guide* picks the context: that is its row's
// scale in an `ans` chunk, and the base's element in a `delta` chunk.
#pragma once

#include <string_view>

#include "cpu/codec/ans_model.h"

namespace unweight::ans {

// The rANS states, and the stack of 16-bit words that they spill to and refill from.
struct Stream {
  uint32_t states[kLanes];
  ptrdiff_t words;  // On the stack. A damaged chunk takes it below zero.
};

constexpr size_t kBlockElements = 64 * kLanes;
constexpr uint32_t kNearSymbols = 64;

// The loops over whole rounds of a block, for one model and one width of element. Their tables and
// counts have a row for each context.
struct Loops {
  void (*count)(const Header& header, const uint8_t* values, const uint8_t* guides, size_t rounds,
                size_t round_stride, uint32_t* counts);
  void (*encode)(const Header& header, const uint32_t* table, const uint8_t* values,
                 const uint8_t* guides, size_t rounds, Stream& stream, uint8_t* stack);
  void (*decode)(const Header& header, const uint32_t* table, uint8_t* values,
                 const uint8_t* guides, size_t rounds, Stream& stream, const uint8_t* stack);
};

// Which elements a `sparse` chunk holds: all whose base has an exponent below the threshold, and
// those that are listed. Each exponent from there up has a list, but the last list takes all the
// rest. It gives an element by its rank among those that it takes.
struct Selection {
  uint8_t threshold;
  std::vector<std::vector<uint32_t>> lists;
};
constexpr size_t kMaxLists = 16;

// Room for each selected element's position, its value and its base's.
struct Selected {
  uint32_t* positions;
  uint8_t *values, *guides;
};

constexpr size_t kSelectionBlock = 32 * kLanes;

// Each returns how many elements it found, and stops within a block once that is over `most`. It
// may write a round of elements more.
struct SparseLoops {
  size_t (*find_changes)(const uint8_t* source, const uint8_t* base, size_t count,
                         uint32_t* positions);
  // Fills the lists.
  size_t (*select_changed)(const Header& header, const uint8_t* source, const uint8_t* base,
                           Selection& selection, Selected out, size_t most);
  // Each list ends with a rank that is never reached. It leaves out the values.
  size_t (*select_listed)(const Header& header, const uint8_t* base, const Selection& selection,
                          Selected out, size_t most);
};

struct ElementKernels {
  uint16_t (*row_scale)(const Header& header, const uint8_t* values, size_t count);
  Loops scaled, delta;
  SparseLoops sparse;
};

// ans_lanes.h defines these for each instruction set.
struct LaneKernels {
  ElementKernels by_width[3];  // 1, 2 and 4 bytes.

  const ElementKernels& of(const Header& header) const { return by_width[header.width / 2]; }
  const Loops& loops(const Header& header) const {
    return header.is_delta() ? of(header).delta : of(header).scaled;
  }
};

extern const LaneKernels kAvx512Lanes, kAvx2Lanes, kNeonLanes, kPortableLanes;

// Those that go with the Kernels of that name. They are apart, as they use its widest vectors.
const LaneKernels& lane_kernels(std::string_view isa);

// `header` gives the elements' type and rows. `base` is as long as `source`, or null unless this is
// a delta. `chunk` has room for encoded_bound(). Returns the end, before any padding.
uint8_t* write(const LaneKernels& kernels, Header header, const uint8_t* source,
               const uint8_t* base, uint8_t* chunk);

// Returns the chunk's size.
size_t pad_chunk(uint8_t* chunk, uint8_t* end);

inline size_t encode(const LaneKernels& kernels, const Header& header, const uint8_t* source,
                     const uint8_t* base, uint8_t* chunk) {
  return pad_chunk(chunk, write(kernels, header, source, base, chunk));
}

// `out` may be `base` itself.
void decode(const LaneKernels& kernels, const uint8_t* chunk, size_t chunk_bytes,
            const uint8_t* base, uint8_t* out, size_t out_bytes);

// Where a refill that leaves `words` on the stack reads. It stays inside a damaged chunk.
UNWEIGHT_INLINE const uint8_t* popped_words(const uint8_t* stack, ptrdiff_t words) {
  return stack + (words > 0 ? words : 0) * sizeof(uint16_t);
}

// Writes `first` plus the number of each set bit. Whole batches spare most mispredictions.
UNWEIGHT_INLINE void write_positions_in_batches(uint64_t set, uint32_t first, uint32_t* out) {
  do {
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < 8; ++i, set &= set - 1) {
      *out++ = first + __builtin_ctzll(set | uint64_t{1} << 63);
      asm("" : "+r"(out));  // GCC would join the stores into a vector, which is slower.
    }
  } while (set);
}

// Shuffles for each mask of kCount lanes. `packing` lists the lanes that are set, and `unpacking`
// gives each such lane its place in that list. They move 16-bit words, and 0xFF stands for zero.
template <size_t kCount>
struct MaskShuffles {
  static constexpr size_t kUnitBytes = sizeof(uint16_t);
  uint8_t packing[1 << kCount][kCount * kUnitBytes]{},
      unpacking[1 << kCount][kCount * kUnitBytes]{};

  constexpr MaskShuffles() {
    for (size_t mask = 0; mask < 1 << kCount; ++mask) {
      for (size_t lane = 0, place = 0; lane < kCount; place += mask >> lane++ & 1) {
        for (size_t byte = 0; byte < kUnitBytes; ++byte) {
          packing[mask][place * kUnitBytes + byte] = lane * kUnitBytes + byte;
          unpacking[mask][lane * kUnitBytes + byte] =
              mask >> lane & 1 ? place * kUnitBytes + byte : 0xFF;
        }
      }
    }
  }
};

}  // namespace unweight::ans
