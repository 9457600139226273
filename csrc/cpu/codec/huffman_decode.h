// Reads Huffman chunks. Compiled once for each instruction set: see per_isa.h.

namespace huffman_decoder {
using namespace huffman;

// Each look-up waits for the one before it, so this many streams are decoded side by side.
constexpr size_t kLanes = 4;
constexpr size_t kGroupSymbols = kLanes * kStreamSymbols;

// A refill leaves at least 56 bits and a look-up takes at most 11, so five need no check.
constexpr size_t kLookupsPerRound = 5;
static_assert(kLookupsPerRound * kMaxCodeBits <= 56);
constexpr size_t kRoundSymbols = kLookupsPerRound * DecodeTable::kMaxSymbols;

// However damaged, a stream is not read further than this from its start.
constexpr size_t kReachBytes = kMaxStreamBytes + sizeof(uint64_t);

struct Lane {
  size_t cursor_bits;
  uint8_t* out;
  uint8_t* out_end;
};

UNWEIGHT_INLINE uint64_t peek(const uint8_t* streams, size_t cursor_bits) {
  return read_unaligned<uint64_t>(streams + cursor_bits / 8) >> (cursor_bits % 8);
}

// Decodes until one of the lanes has no room for another round.
template <size_t kCount>
UNWEIGHT_INLINE void decode_rounds(const DecodeTable& table, const uint8_t* streams, Lane* lanes) {
  for (;;) {
    size_t rounds = SIZE_MAX;
    uint8_t* out[kCount];
    UNWEIGHT_UNROLL
    for (size_t l = 0; l < kCount; ++l) {
      out[l] = lanes[l].out;
      rounds = std::min(rounds, (lanes[l].out_end - out[l]) / kRoundSymbols);
    }
    if (rounds == 0) return;
    for (; rounds; --rounds) {
      // The top bit is a marker: how far it has moved down is how many bits were used.
      uint64_t bits[kCount];
      UNWEIGHT_UNROLL
      for (size_t l = 0; l < kCount; ++l) {
        bits[l] = peek(streams, lanes[l].cursor_bits) | uint64_t{1} << 63;
      }
      UNWEIGHT_UNROLL
      for (size_t lookup = 0; lookup < kLookupsPerRound; ++lookup) {
        UNWEIGHT_UNROLL
        for (size_t l = 0; l < kCount; ++l) {
          const size_t window = bits[l] % kWindows;
          bits[l] >>= table.bit_count[window];
          write_unaligned(out[l], table.symbols[window]);
          out[l] += table.symbol_count[window];
        }
      }
      UNWEIGHT_UNROLL
      for (size_t l = 0; l < kCount; ++l) lanes[l].cursor_bits += __builtin_clzll(bits[l]);
    }
    UNWEIGHT_UNROLL
    for (size_t l = 0; l < kCount; ++l) lanes[l].out = out[l];
  }
}

inline void finish_lane(const DecodeTable& table, const uint8_t* streams, Lane& lane) {
  decode_rounds<1>(table, streams, &lane);
  while (lane.out < lane.out_end) {
    const uint8_t symbol = table.symbols[peek(streams, lane.cursor_bits) % kWindows];
    *lane.out++ = symbol;
    lane.cursor_bits += table.lengths[symbol];
  }
}

// Decodes the plane's next `count` <= kGroupSymbols symbols and steps past their streams.
inline void decode_group(Plane& plane, size_t count, const uint8_t* chunk_end, uint8_t* out) {
  const size_t lane_count = ceil_div(count, kStreamSymbols);
  Lane lanes[kLanes];
  size_t end_bytes[kLanes], group_bytes = 0;
  for (size_t l = 0; l < lane_count; ++l, plane.stream_sizes += sizeof(uint16_t)) {
    const size_t first = l * kStreamSymbols;
    lanes[l] = {group_bytes * 8, out + first, out + std::min(count, first + kStreamSymbols)};
    end_bytes[l] = group_bytes += read_unaligned<uint16_t>(plane.stream_sizes);
  }
  const uint8_t* streams = plane.data;
  plane.data += group_bytes;
  // Near the end of the chunk a padded copy is read, so that the loops need no bounds check.
  std::vector<uint8_t> padded;
  if (static_cast<size_t>(chunk_end - plane.data) < kReachBytes) {
    padded.resize(group_bytes + kReachBytes);
    std::copy_n(streams, group_bytes, padded.data());
    streams = padded.data();
  }

  if (lane_count == kLanes) decode_rounds<kLanes>(*plane.table, streams, lanes);
  for (size_t l = 0; l < lane_count; ++l) {
    finish_lane(*plane.table, streams, lanes[l]);
    require(ceil_div(lanes[l].cursor_bits, 8) == end_bytes[l], "has a stream of the wrong length");
  }
}

template <class Element>
void join_planes(const uint8_t* const* planes, size_t count, unsigned rotation, uint8_t* out) {
  constexpr unsigned kBits = 8 * sizeof(Element);
  const uint8_t* from[sizeof(Element)];
  std::copy_n(planes, sizeof(Element), from);  // Stores to `out` cannot alias this copy.
  size_t i = 0;
  if constexpr (sizeof(Element) == 2) {
    for (; rotation && i + kVectorBytes <= count; i += kVectorBytes) {
      const auto [a, b] = join_words({load<Bytes>(from[0] + i), load<Bytes>(from[1] + i)});
      store(out + 2 * i, a >> 1 | a << 15);
      store(out + 2 * i + kVectorBytes, b >> 1 | b << 15);
    }
  }
  for (; i < count; ++i) {
    Element element = 0;
    for (size_t p = 0; p < sizeof(Element); ++p) element |= Element{from[p][i]} << (8 * p);
    if (rotation) element = element >> 1 | element << (kBits - 1);
    write_unaligned(out + i * sizeof(Element), element);
  }
}

inline void decode(const uint8_t* stored, size_t stored_bytes, uint8_t* out, size_t out_bytes) {
  Chunk chunk(stored, stored_bytes, out_bytes);
  const size_t width = chunk.header.width, elements = chunk.header.elements;
  const auto join = width == 1   ? join_planes<uint8_t>
                    : width == 2 ? join_planes<uint16_t>
                    : width == 4 ? join_planes<uint32_t>
                                 : join_planes<uint64_t>;
  const Scratch<uint8_t> scratch(width * kGroupSymbols);
  for (size_t first = 0; first < elements; first += kGroupSymbols) {
    const size_t count = std::min(kGroupSymbols, elements - first);
    const uint8_t* group[kMaxWidth];
    for (size_t p = 0; p < width; ++p) {
      Plane& plane = chunk.planes[p];
      uint8_t* const decoded = scratch.data() + p * kGroupSymbols;
      if (plane.mode == kCoded) decode_group(plane, count, stored + stored_bytes, decoded);
      if (plane.mode == kConstant && first == 0) std::fill_n(decoded, count, *plane.data);
      group[p] = plane.mode == kRaw ? plane.data + first : decoded;
    }
    join(group, count, chunk.header.rotation, out + first * width);
  }
}

}  // namespace huffman_decoder
