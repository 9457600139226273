// Expands a panel's planes with pdep. Part of coded_decode.h, on x86.

// Bits of a stream, or of several that lie `apart_bytes` from one another and are read in step.
class BitReader {
 public:
  explicit BitReader(const uint8_t* start)
      : address_bits_(8 * reinterpret_cast<uintptr_t>(start)) {}

  // The next bits, in the places that `mask` has set. There are at most kMaxLoadBits.
  UNWEIGHT_INLINE uint64_t peek(uint64_t mask, size_t apart_bytes = 0) const {
    const auto* const byte = reinterpret_cast<const uint8_t*>(address_bits_ / 8);
    return _pdep_u64(read_unaligned<uint64_t>(byte + apart_bytes) >> address_bits_ % 8, mask);
  }

  UNWEIGHT_INLINE uint64_t take(uint64_t mask) {
    const uint64_t bits = peek(mask);
    uint64_t count;
    asm("popcnt %1, %0" : "=r"(count) : "r"(mask) : "cc");  // Compilers would first clear `count`.
    address_bits_ += count;
    return bits;
  }

 private:
  uint64_t address_bits_;
};

// Writes the three bits of the palette index of each weight above rank 1, as streams that lie
// `apart_bytes` from one another. Only a fifth of the weights are, so this takes few steps. The
// first bit is inverted, as plane 0 is yet to be added.
inline void index_rare_weights(const Panel& panel, uint8_t* out, size_t apart_bytes) {
  constexpr size_t kStepBytes = kMaxLoadBits / 8;
  const uint8_t* const plane_2 = panel.stream(1);
  BitReader plane_3(panel.stream(2)), plain(panel.stream(3));
  const size_t bytes = panel.header.unary_bytes[1], plain_bytes = panel.header.plain_bytes;
  for (size_t i = 0; i < bytes; i += kStepBytes) {
    const uint64_t above_2 = _bzhi_u64(read_unaligned<uint64_t>(plane_2 + i), 8 * kStepBytes);
    const uint64_t above_3 = plane_3.take(above_2), high = plain.peek(above_3, plain_bytes);
    write_unaligned(out + i, above_2 ^ plain.take(above_3));
    write_unaligned(out + i + apart_bytes, ~high);
    write_unaligned(out + i + 2 * apart_bytes, above_3);
  }
}

// Exchanges the bits of `b` that `mask` has set with those of `a` that are `distance` higher.
UNWEIGHT_INLINE void exchange_bits(QuadWords& a, QuadWords& b, unsigned distance, uint64_t mask) {
  const QuadWords difference = (a >> distance ^ b) & mask;
  a ^= difference << distance;
  b ^= difference;
}

// The codes of a group of runs are made together, from a vector for each bit of a code.
constexpr size_t kGroupRuns = kVectorBytes / sizeof(uint64_t), kCodeBits = 4;
using palette::kCodeBytes;
constexpr size_t kGroupBytes = kGroupRuns * kRunBytes, kGroupCodeBytes = kGroupRuns * kCodeBytes;

// Each vector of `planes` has a lane for each run.
UNWEIGHT_INLINE void write_group_codes(const uint8_t* planes, uint8_t* out, size_t stride) {
  QuadWords bits[kCodeBits];
  UNWEIGHT_UNROLL
  for (size_t i = 0; i < kCodeBits; ++i) bits[i] = load<QuadWords>(planes + i * kVectorBytes);
  exchange_bits(bits[0], bits[1], 1, 0x5555555555555555);
  exchange_bits(bits[2], bits[3], 1, 0x5555555555555555);
  exchange_bits(bits[0], bits[2], 2, 0x3333333333333333);
  exchange_bits(bits[1], bits[3], 2, 0x3333333333333333);
  // Now vector j has quarter j of each run's codes.
  const auto a = __m256i(bits[0]), b = __m256i(bits[1]), c = __m256i(bits[2]), d = __m256i(bits[3]);
  const __m256i first[] = {_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)};
  const __m256i second[] = {_mm256_unpacklo_epi64(c, d), _mm256_unpackhi_epi64(c, d)};
  UNWEIGHT_UNROLL
  for (size_t run = 0; run < 2; ++run) {
    store(out + run * stride, _mm256_permute2x128_si256(first[run], second[run], 0x20));
    store(out + (run + 2) * stride, _mm256_permute2x128_si256(first[run], second[run], 0x31));
  }
}

// Makes a panel's palette codes in order, a group at a time. Those of verbatim runs mean nothing.
class Expander {
 public:
  static size_t scratch_bytes(const Shape& shape) {
    return kRareOffset + 3 * (shape.panel_runs() * sizeof(uint64_t) + kRarePaddingBytes);
  }

  UNWEIGHT_INLINE Expander(const Panel& panel, uint8_t* scratch)
      : scratch_(scratch),
        group_(panel.runs),
        groups_end_(panel.runs + panel.run_count() / kGroupRuns * kGroupBytes),
        apart_bytes_(panel.header.unary_bytes[1] + kRarePaddingBytes),
        plane_1_(panel.stream(0)),
        rare_(scratch + kRareOffset) {
    std::fill_n(scratch + kLastGroupOffset, kGroupBytes, 0);
    std::copy_n(groups_end_, panel.run_count() % kGroupRuns * kRunBytes,
                scratch + kLastGroupOffset);
    index_rare_weights(panel, scratch + kRareOffset, apart_bytes_);
    expand_planes();
  }

  // A vector load would wait for the smaller stores before it, so the planes are a group ahead.
  UNWEIGHT_INLINE void next(uint8_t* codes, size_t stride = kCodeBytes) {
    write_group_codes(scratch_, codes, stride);
    expand_planes();
  }

 private:
  // The scratch has a group's planes, then the last runs padded to a group, and then the bits of
  // the rare weights. Being a group ahead, it expands the last runs twice.
  static constexpr size_t kLastGroupOffset = kGroupCodeBytes;
  static constexpr size_t kRareOffset = kLastGroupOffset + kGroupBytes;
  static constexpr size_t kRarePaddingBytes = (kGroupRuns + 1) * sizeof(uint64_t);
  static_assert(kRarePaddingBytes <= kTailBytes);

  UNWEIGHT_INLINE void expand_planes() {
    const uint8_t* run = scratch_ + kLastGroupOffset;
    if (__builtin_expect(group_ < groups_end_, 1))
      run = std::exchange(group_, group_ + kGroupBytes);
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < kGroupRuns; ++i, run += kRunBytes) {
      uint8_t* const lane = scratch_ + i * sizeof(uint64_t);
      const auto above_0 = read_unaligned<uint64_t>(run + kFirstPlaneOffset);
      const uint64_t above_1 = plane_1_.take(above_0);
      write_unaligned(lane + 3 * kVectorBytes, read_unaligned<uint64_t>(run + kSignsOffset));
      write_unaligned(lane + 2 * kVectorBytes, rare_.peek(above_1, 2 * apart_bytes_));
      write_unaligned(lane + kVectorBytes, rare_.peek(above_1, apart_bytes_));
      write_unaligned(lane, rare_.take(above_1) ^ above_0);
    }
  }

  uint8_t* scratch_;
  const uint8_t *group_, *groups_end_;
  size_t apart_bytes_;
  BitReader plane_1_, rare_;
};

// Walks a panel's runs in order, as palette::Cursor does a chunk's. It makes their codes a group at
// a time. Most of that work is scalar, so it runs beside the multiplying.
class Cursor : public palette::RunCursor<kRunBytes> {
 public:
  static size_t scratch_bytes(const Shape& shape) {
    return 2 * kGroupCodeBytes + Expander::scratch_bytes(shape);
  }

  UNWEIGHT_INLINE Cursor(const Panel& panel, size_t row, uint8_t* scratch)
      : RunCursor(panel, row),
        codes_(scratch + -reinterpret_cast<uintptr_t>(scratch) % kGroupCodeBytes),
        expander_(panel, codes_ + kGroupCodeBytes) {
    const size_t runs_before = (row - panel.first_row) * panel.runs_per_row;
    for (size_t run = 0; run <= runs_before; run += kGroupRuns) expander_.next(codes_);
    codes_ += runs_before % kGroupRuns * kCodeBytes;
  }

  const uint8_t* codes() const { return codes_; }

  UNWEIGHT_INLINE void advance() {
    RunCursor::advance();
    codes_ += kCodeBytes;
    if (reinterpret_cast<uintptr_t>(codes_) % kGroupCodeBytes) return;
    codes_ -= kGroupCodeBytes;
    expander_.next(codes_);
  }

 private:
  uint8_t* codes_;
  Expander expander_;
};
