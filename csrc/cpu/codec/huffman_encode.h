// Writes Huffman chunks. Compiled once for each instruction set: see per_isa.h.

namespace huffman_encoder {
using namespace huffman;

// Plane 0 goes to `first`, and the rest to their places in `planes`.
template <class Element>
void split_planes(const uint8_t* source, size_t count, unsigned rotation, uint8_t* first,
                  uint8_t* planes) {
  constexpr unsigned kBits = 8 * sizeof(Element);
  constexpr size_t kPrefetchBytes = 2048;
  size_t i = 0;
  if constexpr (sizeof(Element) == 2) {
    for (; rotation && i + kVectorBytes <= count; i += kVectorBytes) {
      const Words a = load<Words>(source + 2 * i), b = load<Words>(source + 2 * i + kVectorBytes);
      prefetch(source, 2 * i + kPrefetchBytes);
      const BytePlanes split = split_words(a << 1 | a >> 15, b << 1 | b >> 15);
      store(first + i, split.low);
      store(planes + count + i, split.high);
    }
  }
  for (; i < count; ++i) {
    Element element = read_unaligned<Element>(source + i * sizeof(Element));
    if (rotation) element = element << 1 | element >> (kBits - 1);
    first[i] = element;
    for (size_t p = 1; p < sizeof(Element); ++p) planes[p * count + i] = element >> (8 * p);
  }
}

// Mantissas are near to noise, and a sample shows it for a small part of the cost of counting them:
// two of its bytes match hardly more often than 1 time in 256.
inline bool looks_like_noise(const uint8_t* plane, size_t count) {
  constexpr size_t kStrips = 256, kStripBytes = 32, kSampled = kStrips * kStripBytes;
  if (count < 8 * kSampled) return false;
  uint8_t sample[kSampled];
  const size_t spacing = count / kStrips;
  for (size_t strip = 0; strip < kStrips; ++strip) {
    const size_t at = strip * spacing + strip * 2654435761 % (spacing - kStripBytes);
    std::memcpy(sample + strip * kStripBytes, plane + at, kStripBytes);
  }
  uint64_t matches = 0;
  for (const uint64_t times : histogram(sample, kSampled)) matches += times * times;
  return matches * 256 * 8 < kSampled * kSampled * 9;
}

// The codes of two symbols in a row, by the 16 bits that they make. Only pairs that can occur are
// filled in, so with the few symbols that exponents have, it is quick to build and stays in L1.
struct PairCodes {
  static constexpr size_t kMaxSymbols = 64;

  PairCodes(const Codes& single_codes, const Lengths& single_lengths) {
    for (size_t second = 0; second < 256; ++second) {
      for (size_t first = 0; single_lengths[second] && first < 256; ++first) {
        if (!single_lengths[first]) continue;
        codes[second << 8 | first] = single_codes[first] | single_codes[second]
                                                               << single_lengths[first];
        lengths[second << 8 | first] = single_lengths[first] + single_lengths[second];
      }
    }
  }

  uint32_t codes[1 << 16];
  uint8_t lengths[1 << 16];
};

inline uint8_t* write_stream(const uint8_t* symbols, size_t count, const Codes& codes,
                             const Lengths& lengths, uint8_t* out,
                             const PairCodes* pairs = nullptr) {
  // A flush leaves at most 7 bits pending, so five more codes fit in the word.
  constexpr size_t kCodesPerFlush = 5;
  static_assert(7 + kCodesPerFlush * kMaxCodeBits < 64);
  uint64_t pending = 0, pending_bits = 0;
  const auto append = [&](uint8_t symbol) {
    pending |= uint64_t{codes[symbol]} << pending_bits;
    pending_bits += lengths[symbol];
  };
  const auto flush = [&] {
    write_unaligned(out, pending);
    out += pending_bits / 8;
    pending >>= pending_bits & ~7;
    pending_bits &= 7;
  };
  size_t i = 0;
  constexpr size_t kQuads = 4;
  for (; pairs && i + 4 * kQuads <= count; i += 4 * kQuads) {
    // Codes are joined apart from what is pending, which shortens the chain of dependencies.
    uint64_t bits[kQuads], used[kQuads];
    UNWEIGHT_UNROLL
    for (size_t q = 0; q < kQuads; ++q) {
      const size_t a = read_unaligned<uint16_t>(symbols + i + 4 * q),
                   b = read_unaligned<uint16_t>(symbols + i + 4 * q + 2);
      bits[q] = pairs->codes[a] | uint64_t{pairs->codes[b]} << pairs->lengths[a];
      used[q] = pairs->lengths[a] + pairs->lengths[b];
    }
    if (__builtin_expect(7 + used[0] + used[1] + used[2] + used[3] < 64, 1)) {
      const uint64_t low = bits[0] | bits[1] << used[0], high = bits[2] | bits[3] << used[2];
      const uint64_t low_bits = used[0] + used[1];
      pending |= (low | high << low_bits) << pending_bits,
          pending_bits += low_bits + used[2] + used[3];
      flush();
      continue;
    }
    UNWEIGHT_UNROLL
    for (size_t q = 0; q < kQuads; ++q) {
      pending |= bits[q] << pending_bits, pending_bits += used[q];
      flush();
    }
  }
  for (; i + kCodesPerFlush <= count; i += kCodesPerFlush) {
    UNWEIGHT_UNROLL
    for (size_t j = 0; j < kCodesPerFlush; ++j) append(symbols[i + j]);
    flush();
  }
  for (; i < count; ++i) append(symbols[i]);
  write_unaligned(out, pending);
  return out + ceil_div(pending_bits, 8);
}

// How a plane is to be stored.
struct Plan {
  Mode mode;
  size_t min_bytes;  // After the mode. Each stream's padding comes on top.
  Lengths lengths{};
};

inline Plan plan_plane(const uint8_t* plane, size_t count) {
  if (looks_like_noise(plane, count)) return {kRaw, count};
  const Histogram counts = count_bytes(plane, count);
  if (counts[plane[0]] == count) return {kConstant, 1};
  const Lengths lengths = optimal_lengths(counts);
  const size_t streams = ceil_div(count, kStreamSymbols);
  const size_t bits = std::inner_product(counts.begin(), counts.end(), lengths.begin(), size_t{0});
  const size_t min_bytes = kPackedLengthsBytes + streams * sizeof(uint16_t) + bits / 8;
  // A raw plane decodes for free, so a code must save more than a trifle.
  if (min_bytes + streams >= count - count / 64) return {kRaw, count};
  return {kCoded, min_bytes, lengths};
}

// Writes at most 1 + count bytes, and may touch the 8 after them.
inline uint8_t* write_plane(const Plan& plan, const uint8_t* plane, size_t count, uint8_t* out) {
  *out++ = plan.mode;
  if (plane == out) return out + plan.min_bytes;  // It is raw or constant, and in place.
  if (plan.mode != kCoded) return std::copy_n(plane, plan.min_bytes, out);

  const Lengths& lengths = plan.lengths;
  const size_t streams = ceil_div(count, kStreamSymbols);
  pack_lengths(lengths, out);
  uint8_t* const stream_sizes = out + kPackedLengthsBytes;
  out = stream_sizes + streams * sizeof(uint16_t);
  const Codes codes = canonical_codes(lengths);
  const size_t used = lengths.size() - std::count(lengths.begin(), lengths.end(), 0);
  const auto pairs = streams > 4 && used <= PairCodes::kMaxSymbols
                         ? std::make_unique<PairCodes>(codes, lengths)
                         : nullptr;
  for (size_t stream = 0; stream < streams; ++stream) {
    const size_t first = stream * kStreamSymbols;
    uint8_t* const end = write_stream(plane + first, std::min(kStreamSymbols, count - first), codes,
                                      lengths, out, pairs.get());
    write_unaligned<uint16_t>(stream_sizes + stream * sizeof(uint16_t), end - out);
    out = end;
  }
  return out;
}

inline void split(const uint8_t* source, Header header, uint8_t* first, uint8_t* planes) {
  const auto of_width = header.width == 1   ? split_planes<uint8_t>
                        : header.width == 2 ? split_planes<uint16_t>
                        : header.width == 4 ? split_planes<uint32_t>
                                            : split_planes<uint64_t>;
  of_width(source, header.elements, header.rotation, first, planes);
}

// No more than `encode` would write, and within a byte of it for each stream.
inline size_t min_bytes(const uint8_t* source, Header header) {
  const size_t count = header.elements;
  const Scratch<uint8_t> planes(count * header.width);
  split(source, header, planes.data(), planes.data());
  size_t bytes = sizeof header;
  for (size_t p = 0; p < header.width; ++p)
    bytes += 1 + plan_plane(planes.data() + p * count, count).min_bytes;
  return round_up(bytes, kCacheLineBytes);
}

inline size_t encode(const uint8_t* source, Header header, uint8_t* chunk) {
  const size_t count = header.elements;
  const Scratch<uint8_t> planes(count * header.width);
  write_unaligned(chunk, header);
  uint8_t* out = chunk + sizeof header;
  uint8_t* const first = out + 1;  // Plane 0 is nearly always raw, and then it is already in place.
  split(source, header, first, planes.data());
  for (size_t p = 0; p < header.width; ++p) {
    const uint8_t* plane = p ? planes.data() + p * count : first;
    const Plan plan = plan_plane(plane, count);
    if (!p && plan.mode == kCoded) plane = std::copy_n(first, count, planes.data()) - count;
    out = write_plane(plan, plane, count, out);
  }
  const size_t stored_bytes = round_up(out - chunk, kCacheLineBytes);
  std::fill(out, chunk + stored_bytes, 0);
  return stored_bytes;
}

}  // namespace huffman_encoder
