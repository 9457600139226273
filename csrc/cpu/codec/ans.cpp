#include "cpu/codec/ans.h"

namespace unweight::ans {
namespace {

constexpr size_t kBlockBytes = kBlockElements * sizeof(uint32_t);
constexpr size_t kStateBytes = sizeof(Stream::states);

// F32 that was widened from BF16 has 16.
uint8_t count_zero_bits(const Header& header, const uint8_t* source) {
  const size_t bytes = size_t{header.elements} * header.width;
  uint64_t seen = 0;
  size_t at = 0;
  for (; at + sizeof seen <= bytes && !(seen & 1); at += sizeof seen) {
    seen |= read_unaligned<uint64_t>(source + at);
  }
  for (; at < bytes && !(seen & 1); ++at) seen |= uint64_t{source[at]} << at % sizeof seen * 8;
  for (unsigned bits = 32; bits >= 8 * header.width; bits /= 2) seen |= seen >> bits;
  return __builtin_ctzll(seen | uint64_t{1} << header.low_bits());
}

constexpr size_t kSamples = 256;

uint32_t sample_at(const Header& header, const uint8_t* elements, size_t number) {
  return element_at(header, elements, number * 2654435761 % header.elements);
}

// Exponents end sharply above and trail off below, so the contexts end just past most of a sample.
uint8_t choose_first_exponent(const Header& header, const uint8_t* base) {
  constexpr size_t kSamplesAbove = 4;
  std::array<uint8_t, kSamples> exponents;
  for (size_t i = 0; i < kSamples; ++i) {
    const uint32_t element = sample_at(header, base, i);
    exponents[i] = element >> header.mantissa_bits & header.max_scale() >> kSymbolMantissaBits;
  }
  const auto high = exponents.end() - 1 - kSamplesAbove;
  std::nth_element(exponents.begin(), high, exponents.end());
  return std::max<int>(*high + 2 - int{kDeltaContexts}, 0);
}

// Hands out a chunk's values and guides a block at a time, with the last round padded with zeros.
class Blocks {
 public:
  Blocks(const Header& header, const Model& model, const uint8_t* base)
      : header_(header), model_(model), base_(base) {}

  size_t count() const { return ceil_div(header_.elements, kBlockElements); }
  size_t rounds(size_t block) const { return ceil_div(elements(block), kLanes); }
  size_t offset(size_t block) const { return block * kBlockElements * header_.width; }
  size_t bytes(size_t block) const { return elements(block) * header_.width; }
  bool is_padded(size_t block) const { return elements(block) % kLanes; }
  uint8_t* padded_values() { return values_; }

  const uint8_t* values(const uint8_t* source, size_t block) { return pad(source, block, values_); }

  const uint8_t* guides(size_t block) {
    if (base_) return pad(base_, block, guides_);
    (header_.width == 1   ? fill_scales<uint8_t>
     : header_.width == 2 ? fill_scales<uint16_t>
                          : fill_scales<uint32_t>)(*this, block);
    clear_padding(block, guides_);
    return guides_;
  }

 private:
  size_t elements(size_t block) const {
    return std::min(kBlockElements, header_.elements - block * kBlockElements);
  }

  const uint8_t* pad(const uint8_t* all, size_t block, uint8_t* copy) const {
    if (!is_padded(block)) return all + offset(block);
    std::memcpy(copy, all + offset(block), bytes(block));
    clear_padding(block, copy);
    return copy;
  }

  void clear_padding(size_t block, uint8_t* elements) const {
    std::fill(elements + bytes(block), elements + rounds(block) * kLanes * header_.width, 0);
  }

  // It stores whole lines. The next row, or the padding, overwrites what runs past a row.
  template <class Element>
  static void fill_scales(Blocks& blocks, size_t block) {
    using Quad = uint32_t __attribute__((vector_size(16)));
    const size_t columns = blocks.header_.columns, count = blocks.elements(block);
    const size_t first = blocks.header_.first_column + block * kBlockElements;
    uint8_t* const guides = blocks.guides_;
    for (size_t i = 0, row = first / columns; i < count; ++row) {
      const Quad repeated = Quad{} + blocks.model_.scales[row] * (~uint32_t{0} / Element(~0u));
      const size_t end = std::min(count, (row + 1) * columns - first);
      for (; i < end; i += kCacheLineBytes / sizeof(Element)) {
        UNWEIGHT_UNROLL
        for (size_t at = 0; at < kCacheLineBytes; at += sizeof repeated) {
          write_unaligned(guides + i * sizeof(Element) + at, repeated);
        }
      }
      i = end;
    }
  }

  const Header& header_;
  const Model& model_;
  const uint8_t* base_;
  alignas(kCacheLineBytes) uint8_t values_[kBlockBytes], guides_[kBlockBytes + kCacheLineBytes];
};

std::vector<uint16_t> row_scales(const LaneKernels& kernels, const Header& header,
                                 const uint8_t* source) {
  std::vector<uint16_t> scales;
  for (size_t start = 0; scales.size() < header.rows();) {
    const size_t end = std::min<size_t>(header.elements,
                                        (scales.size() + 1) * header.columns - header.first_column);
    scales.push_back(
        kernels.of(header).row_scale(header, source + start * header.width, end - start));
    start = end;
  }
  return scales;
}

// Then only its changes tell much, so its frequencies need a larger sample.
bool is_mostly_unchanged(const Header& header, const uint8_t* source, const uint8_t* base) {
  constexpr size_t kElementsPerChange = 24;
  size_t changes = 0;
  for (size_t i = 0; i < kSamples; ++i) {
    changes += sample_at(header, source, i) != sample_at(header, base, i);
  }
  return changes * kElementsPerChange <= kSamples;
}

// A quarter of a large chunk gives frequencies that cost about 0.002 bits a weight more than all.
std::vector<Frequencies> choose_frequencies(const Loops& loops, const Header& header,
                                            const uint8_t* source, const uint8_t* base,
                                            Blocks& blocks) {
  constexpr size_t kMaxStride = 4, kLeastSample = 1 << 16;
  const size_t least_sample =
      base && is_mostly_unchanged(header, source, base) ? 6 * kLeastSample : kLeastSample;
  const size_t stride = std::clamp<size_t>(header.elements / least_sample, 1, kMaxStride);
  std::vector<uint32_t> counts(header.contexts() * kSymbols);
  for (size_t block = 0; block < blocks.count(); ++block) {
    // Each block starts elsewhere, so that the sample does not keep to a few columns.
    const size_t first = std::min((block * 2654435761 >> 16) % stride, blocks.rounds(block));
    const size_t skipped = first * kLanes * header.width;
    loops.count(header, blocks.values(source, block) + skipped, blocks.guides(block) + skipped,
                blocks.rounds(block) - first, stride, counts.data());
  }
  std::vector<Frequencies> frequencies;
  for (size_t row = 0; row < counts.size(); row += kSymbols) {
    frequencies.push_back(normalize(read_unaligned<Counts>(&counts[row])));
  }
  return frequencies;
}

}  // namespace

const LaneKernels& lane_kernels([[maybe_unused]] std::string_view isa) {
#if defined(__x86_64__)
  if (isa.substr(0, 6) == "avx512") return kAvx512Lanes;
  if (isa == "avx2") return kAvx2Lanes;
#elif defined(__aarch64__)
  if (isa == "neon") return kNeonLanes;
#endif
  return kPortableLanes;
}

uint8_t* write(const LaneKernels& kernels, Header header, const uint8_t* source,
               const uint8_t* base, uint8_t* chunk) {
  header.zero_bits = count_zero_bits(header, source);
  header.first_exponent = base ? choose_first_exponent(header, base) : 0;
  const Loops& loops = kernels.loops(header);
  Model model{{}, row_scales(kernels, header, source)};
  Blocks blocks(header, model, base);
  model.frequencies = choose_frequencies(loops, header, source, base, blocks);
  const Scratch<uint32_t> table(header.contexts() * kSymbols);
  fill_encode_table(header, model, table.data());

  Stream stream{};
  std::fill_n(stream.states, kLanes, kFirstState);
  uint8_t* const stack = chunk + sizeof header;
  for (size_t block = blocks.count(); block--;) {  // The decoder pops them in order.
    loops.encode(header, table.data(), blocks.values(source, block), blocks.guides(block),
                 blocks.rounds(block), stream, stack);
  }
  header.words = stream.words;
  write_unaligned(chunk, header);
  uint8_t* const states = stack + stream.words * sizeof(uint16_t);
  std::memcpy(states, stream.states, kStateBytes);
  return model.write(states + kStateBytes);
}

size_t pad_chunk(uint8_t* chunk, uint8_t* end) {
  const size_t stored_bytes = round_up(end - chunk, kCacheLineBytes);
  std::fill(end, chunk + stored_bytes, 0);
  return stored_bytes;
}

void decode(const LaneKernels& kernels, const uint8_t* chunk, size_t chunk_bytes,
            const uint8_t* base, uint8_t* out, size_t out_bytes) {
  require(chunk_bytes >= sizeof(Header), "is cut short");
  const auto header = read_unaligned<Header>(chunk);
  check(header, out_bytes);
  require(header.is_delta() == (base != nullptr), "is not in the encoding that it is listed in");
  // A refill loads a whole vector, which may run past the stack but not past the states.
  const size_t model_offset = sizeof header + size_t{header.words} * sizeof(uint16_t) + kStateBytes;
  require(model_offset < chunk_bytes, "is cut short");
  const Model model = Model::read(header, chunk + model_offset, chunk_bytes - model_offset);
  const Scratch<uint32_t> table(header.contexts() * kSlots);
  fill_decode_table(model, table.data());

  const Loops& loops = kernels.loops(header);
  Stream stream{{}, header.words};
  std::memcpy(stream.states, chunk + model_offset - kStateBytes, kStateBytes);
  Blocks blocks(header, model, base);
  for (size_t block = 0; block < blocks.count(); ++block) {
    uint8_t* const target = out + blocks.offset(block);
    uint8_t* const values = blocks.is_padded(block) ? blocks.padded_values() : target;
    loops.decode(header, table.data(), values, blocks.guides(block), blocks.rounds(block), stream,
                 chunk + sizeof header);
    if (values != target) std::memcpy(target, values, blocks.bytes(block));
  }
  require(
      stream.words == 0 && std::count(stream.states, stream.states + kLanes, kFirstState) == kLanes,
      "does not end where it should");
}

}  // namespace unweight::ans
