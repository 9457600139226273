// Expands a panel's planes with pdep, a run at a time. Part of coded_decode.h, on x86.

// The three bits of each palette index, and the signs.
struct Planes {
  uint64_t bits[4];
};

// Each stream has a place of its own, so no run waits for more than an addition in the one before.
class PlaneReader {
 public:
  explicit PlaneReader(const Panel& panel) : plain_bytes_(panel.header.plain_bytes) {
    UNWEIGHT_UNROLL
    for (size_t s = 0; s < kUnaryPlanes; ++s) {
      address_bits_[s] = 8 * reinterpret_cast<uintptr_t>(panel.stream(s));
    }
  }

  UNWEIGHT_INLINE Planes next(const uint8_t* run) {
    const auto above_0 = read_unaligned<uint64_t>(run + kFirstPlaneOffset);
    const uint64_t above_1 = take(0, above_0), above_2 = take(1, above_1);
    const uint64_t above_3 = take(2, above_2);
    const uint64_t high = peek(kUnaryPlanes - 1, above_3, plain_bytes_);
    const uint64_t low = take(kUnaryPlanes - 1, above_3);
    return {{above_0 ^ above_2 ^ low, above_1 ^ high, above_3,
             read_unaligned<uint64_t>(run + kSignsOffset)}};
  }

 private:
  UNWEIGHT_INLINE uint64_t peek(size_t stream, uint64_t mask, size_t offset) const {
    const auto* const byte = reinterpret_cast<const uint8_t*>(address_bits_[stream] / 8);
    return _pdep_u64(read_unaligned<uint64_t>(byte + offset) >> address_bits_[stream] % 8, mask);
  }

  UNWEIGHT_INLINE uint64_t take(size_t stream, uint64_t mask) {
    const uint64_t bits = peek(stream, mask, 0);
    uint64_t count;
    asm("popcnt %1, %0" : "=r"(count) : "r"(mask) : "cc");  // Compilers would first clear `count`.
    address_bits_[stream] += count;
    return bits;
  }

  uint64_t address_bits_[kUnaryPlanes];
  size_t plain_bytes_;
};

// A run's palette codes, with a plane's bits in place `bit` of each and zeros in the others.
UNWEIGHT_INLINE Bytes spread_plane(uint64_t plane, unsigned bit) {
  const QuadWords planes = QuadWords{} + plane, shifts{0, 1, 2, 3};
  if (bit == 3) return Bytes(planes << (3 - shifts)) & 0x88;
  return Bytes(QuadWords(Bytes(planes >> shifts) & 0x11) << bit);
}

UNWEIGHT_INLINE Bytes codes_of(const Planes& planes) {
  return (spread_plane(planes.bits[0], 0) | spread_plane(planes.bits[1], 1)) |
         (spread_plane(planes.bits[2], 2) | spread_plane(planes.bits[3], 3));
}

// Walks a panel's runs in order, as palette::Cursor does a chunk's.
class Cursor : public palette::RunCursor<kRunBytes> {
 public:
  static size_t scratch_bytes(const Shape&) { return 0; }

  UNWEIGHT_INLINE Cursor(const Panel& panel, size_t row, uint8_t*)
      : RunCursor(panel, row), reader_(panel) {
    for (const uint8_t* before = panel.runs; before < run(); before += kRunBytes) {
      reader_.next(before);
    }
  }

  // Call this once for each run that is not verbatim. Those that are have no bits in the streams.
  UNWEIGHT_INLINE Planes take_planes() { return reader_.next(run()); }

 private:
  PlaneReader reader_;
};

UNWEIGHT_INLINE Bytes take_codes(Cursor& cursor, size_t) { return codes_of(cursor.take_planes()); }
