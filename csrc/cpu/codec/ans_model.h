// The header and the frequency tables of an `ans` or `delta` chunk, as docs/format.md has them.
#pragma once

#include "cpu/common.h"

namespace unweight::ans {

// Each of a round's elements has an rANS state of its own. They step a group at a time, so that one
// group's look-ups run while another waits for its words.
constexpr size_t kLanes = 64, kGroupLanes = 16;
constexpr unsigned kWordBits = 16;
constexpr uint32_t kFirstState = 1 << kWordBits;
constexpr unsigned kSlotBits = 12;
constexpr uint32_t kSlots = 1 << kSlotBits;
constexpr uint32_t kSymbols = 256;
constexpr uint32_t kEscape = kSymbols - 1;  // Its extra bits are the whole element.

// An `ans` symbol is the exponent and two mantissa bits, counted from the row's scale.
constexpr unsigned kSymbolMantissaBits = 2;
constexpr uint32_t kScaleContexts = 1 << kSymbolMantissaBits;
constexpr uint32_t kScaleSymbol = 192;
constexpr uint32_t kZeroSymbols = 2;  // +0 and -0, which have no extra bits.
constexpr uint32_t kDeltaContexts = 16;

// Bits after a distance's leading one that a `delta` symbol holds. Its 6 bits allow no more.
constexpr int fine_bits(size_t width) { return width == 4 ? 1 : 2; }

struct Header {
  uint32_t elements;
  uint32_t columns;        // Zero in a `delta` chunk.
  uint32_t first_column;   // Of the first element.
  uint32_t words;          // That the rANS states spilled.
  uint8_t width;           // Bytes in an element.
  uint8_t mantissa_bits;   // Of the element's type.
  uint8_t zero_bits;       // So many low bits are zero in every element, and are not stored.
  uint8_t first_exponent;  // That of a `delta` chunk's context 0.

  bool is_delta() const { return columns == 0; }
  size_t rows() const {
    return is_delta() ? 0 : ceil_div(size_t{first_column} + elements, columns);
  }
  size_t contexts() const { return is_delta() ? kDeltaContexts : kScaleContexts; }
  // Bits of a magnitude that lie below its symbol.
  unsigned low_bits() const { return mantissa_bits - kSymbolMantissaBits; }
  uint32_t max_scale() const { return (uint32_t{1} << (8 * width - 1 - low_bits())) - 1; }
};
static_assert(sizeof(Header) == 20);

void check(const Header& header, size_t source_bytes);

inline uint32_t element_at(const Header& header, const uint8_t* elements, size_t index) {
  if (header.width == 1) return elements[index];
  if (header.width == 2) return read_unaligned<uint16_t>(elements + 2 * index);
  return read_unaligned<uint32_t>(elements + 4 * index);
}

// The room that the encoder needs.
size_t encoded_bound(size_t elements, size_t width);

using Counts = std::array<uint32_t, kSymbols>;
using Frequencies = std::array<uint16_t, kSymbols>;  // They sum to kSlots, and kEscape has some.

// Symbols too rare to repay a slot get none, and are escaped. So `counts` may be of a sample.
Frequencies normalize(const Counts& counts);

// What a decoder must know besides the header.
struct Model {
  std::vector<Frequencies> frequencies;  // Of each context.
  std::vector<uint16_t> scales;          // Of each row.

  uint8_t* write(uint8_t* out) const;
  static Model read(const Header& header, const uint8_t* bytes, size_t size);
};

// For each context and symbol, from the lowest bit: its first slot, its frequency, whether it is
// escaped, and its number of extra bits. An escaped symbol has those of kEscape.
constexpr uint32_t kIsEscaped = uint32_t{1} << (2 * kSlotBits + 1);
constexpr unsigned kExtraBitsShift = 2 * kSlotBits + 2;
void fill_encode_table(const Header& header, const Model& model, uint32_t* table);

// For each context and slot: the symbol's frequency - 1, the slot's rank in it << kSlotBits, and
// the symbol << 2 * kSlotBits.
void fill_decode_table(const Model& model, uint32_t* table);

}  // namespace unweight::ans
