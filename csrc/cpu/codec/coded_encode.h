// Writes the panels of coded_layout.h. Compiled once for each instruction set: see per_isa.h.

namespace coded_encoder {
using namespace coded;

// Appends up to kMaxLoadBits at a time. It writes a word past its end.
class BitWriter {
 public:
  explicit BitWriter(uint8_t* start = nullptr) : start_(start), out_(start) {}

  UNWEIGHT_INLINE void append(uint64_t bits, unsigned count) {
    pending_ |= bits << pending_bits_;
    write_unaligned(out_, pending_);
    const unsigned bytes = (pending_bits_ + count) / 8;
    out_ += bytes;
    pending_ = pending_ >> 4 * bytes >> 4 * bytes;  // One shift could not be by all 64.
    pending_bits_ = (pending_bits_ + count) % 8;
  }

  const uint8_t* start() const { return start_; }
  size_t bytes() const { return out_ - start_ + (pending_bits_ > 0); }

 private:
  uint8_t *start_, *out_;
  uint64_t pending_ = 0;
  unsigned pending_bits_ = 0;
};

// pext, for `bits` that all lie within `mask`. They are few, so it visits each.
template <bool kPext>
UNWEIGHT_INLINE uint64_t extract(uint64_t bits, uint64_t mask) {
#ifdef UNWEIGHT_HAS_PDEP
  if (kPext) return _pext_u64(bits, mask);
#endif
  uint64_t packed = 0;
  for (; bits; bits &= bits - 1) {
    packed |= uint64_t{1} << __builtin_popcountll(mask & ~bits & (bits - 1));
  }
  return packed;
}

// One bit of each of a run's palette codes.
UNWEIGHT_INLINE uint64_t plane_of(const uint8_t* codes, unsigned bit) {
  uint64_t plane = 0;
  UNWEIGHT_UNROLL
  for (unsigned j = 0; j < 4; ++j) {
    plane |= (read_unaligned<uint64_t>(codes + 8 * j) >> bit & 0x1111111111111111) << j;
  }
  return plane;
}

// Takes a palette chunk apart. Its table is in index order.
template <bool kPext>
PanelHeader split_chunk(const palette::Chunk& chunk, uint8_t* out, uint8_t* side) {
  const size_t runs = chunk.end_row * chunk.runs_per_row, stream_bytes = 8 * runs + 8;
  const Scratch<uint8_t> streams(kStreams * stream_bytes), verbatim(runs * kRunWeights);
  BitWriter writers[kStreams];
  for (size_t s = 0; s < kStreams; ++s) writers[s] = BitWriter(streams.data() + s * stream_bytes);
  const Bytes lookup = palette_codec::load_lookup(chunk);
  PanelHeader header{};
  palette::Cursor cursor(chunk, 0);
  for (uint32_t run = 0; run < runs; ++run, out += kRunBytes) {
    const uint8_t* const codes = cursor.run() + kRunWeights;
    const uint64_t low = plane_of(codes, 0), middle = plane_of(codes, 1), high = plane_of(codes, 2);
    uint64_t above[kUnaryPlanes] = {low | middle | high, middle | high, high | (middle & ~low),
                                    high};
    std::copy_n(cursor.run(), kRunWeights, out);
    write_unaligned(out + kSignsOffset, plane_of(codes, 3));
    if (cursor.on_verbatim() || unsigned(__builtin_popcountll(above[0])) > kMaxLoadBits) {
      const palette_codec::Run whole = palette_codec::next_run(cursor, lookup);
      uint8_t* const to = verbatim.data() + header.verbatim_runs * kRunWeights;
      for (size_t v = 0; v < palette_codec::kRunVectors; ++v) {
        store(to + v * kVectorBytes, whole.parts[v].high);
      }
      write_unaligned(side + header.verbatim_runs++ * sizeof run, run);
      write_unaligned<uint64_t>(out + kFirstPlaneOffset, 0);
      continue;
    }
    cursor.advance();
    write_unaligned(out + kFirstPlaneOffset, above[0]);
    const uint64_t planes[kStreams] = {above[1], above[2], above[3], high & low, high & ~middle};
    UNWEIGHT_UNROLL
    for (size_t s = 0; s < kStreams; ++s) {
      const uint64_t mask = above[std::min(s, kUnaryPlanes - 1)];
      writers[s].append(extract<kPext>(planes[s], mask), __builtin_popcountll(mask));
    }
  }

  for (size_t s = 0; s < kUnaryPlanes - 1; ++s) header.unary_bytes[s] = writers[s].bytes();
  header.plain_bytes = writers[kStreams - 1].bytes();
  uint8_t* end = std::copy_n(verbatim.data(), header.verbatim_runs * kRunWeights,
                             side + header.verbatim_runs * sizeof(uint32_t));
  for (const BitWriter& writer : writers) end = std::copy_n(writer.start(), writer.bytes(), end);
  std::fill(end, side + header.side_bytes(), 0);
  return header;
}

// Writes a panel's runs and its side block. The header that it returns lacks the block's offset.
inline PanelHeader encode(const uint8_t* weights, size_t rows, size_t columns, uint8_t* runs,
                          uint8_t* side) {
  const palette::Table ranked = palette::rank_table(count_high_bytes(weights, rows * columns));
  palette::Header shape{};
  shape.rows = rows;
  shape.columns = columns;
  shape.table = in_index_order(ranked);
  shape.verbatim_runs = shape.runs();
  const Scratch<uint8_t> stored(shape.stored_bytes());
  palette_codec::encode(weights, shape, stored.data());
  const palette::Chunk chunk = palette::Chunk::unchecked(stored.data(), 0);
  PanelHeader header = decoder != Decoder::kShuffles ? split_chunk<true>(chunk, runs, side)
                                                     : split_chunk<false>(chunk, runs, side);
  header.ranked_table = ranked;
  return header;
}

}  // namespace coded_encoder
