// Writes and reads palette runs. Compiled once for each instruction set: see per_isa.h.

namespace palette_codec {
using namespace palette;

constexpr size_t kRunVectors = kRunWeights / kVectorBytes;
constexpr size_t kCodeVectors = kRunVectors / 2;

UNWEIGHT_INLINE Bytes load_lookup(const Chunk& chunk) {
  return repeat_table(chunk.high_byte_of_code);
}

// One vector of a run that is not verbatim.
UNWEIGHT_INLINE BytePlanes coded_part(const uint8_t* run, const uint8_t* codes, size_t part,
                                      Bytes lookup) {
  const Bytes pairs = load<Bytes>(codes + part % kCodeVectors * kVectorBytes);
  return {load<Bytes>(run + part * kVectorBytes),
          look_up(lookup, part < kCodeVectors ? pairs & 15 : pairs >> 4)};
}

#include "cpu/codec/palette_runs.h"

UNWEIGHT_INLINE void store_run(const Run& run, uint8_t* weights) {
  UNWEIGHT_UNROLL
  for (size_t v = 0; v < kRunVectors; ++v) {
    const auto [first, second] = join_words(run.parts[v]);
    store(weights + 2 * v * kVectorBytes, first);
    store(weights + (2 * v + 1) * kVectorBytes, second);
  }
}

inline void decode_rows(const Chunk& chunk, size_t first_row, size_t end_row, uint8_t* out) {
  constexpr size_t kDenseRunBytes = kRunWeights * sizeof(uint16_t);
  const size_t whole_runs = chunk.columns / kRunWeights;
  const size_t tail_bytes = chunk.columns % kRunWeights * sizeof(uint16_t);
  const Bytes lookup = load_lookup(chunk);
  Cursor cursor(chunk, first_row);
  for (size_t row = first_row; row < end_row; ++row) {
    for (size_t i = 0; i < whole_runs; ++i, out += kDenseRunBytes) {
      store_run(next_run(cursor, lookup), out);
    }
    if (tail_bytes) {
      uint8_t tail[kDenseRunBytes];
      store_run(next_run(cursor, lookup), tail);
      out = std::copy_n(tail, tail_bytes, out);
    }
  }
}

// Writes one run. If it is verbatim, returns true and leaves its high bytes in `high`.
UNWEIGHT_INLINE bool encode_run(const uint8_t* weights, const Table& table, uint8_t* out,
                                uint8_t* high) {
  Bytes codes[kRunVectors], all_found = ~Bytes{};
  UNWEIGHT_UNROLL
  for (size_t v = 0; v < kRunVectors; ++v) {
    const uint8_t* const from = weights + 2 * v * kVectorBytes;
    const BytePlanes split = split_words(load<Words>(from), load<Words>(from + kVectorBytes));
    store(out + v * kVectorBytes, split.low);
    store(high + v * kVectorBytes, split.high);
    // A match sets the sign bit beside the index, to say that there was one.
    Bytes match{};
    UNWEIGHT_UNROLL
    for (uint8_t i = 0; i < kTableEntries; ++i) {
      match |= Bytes((split.high & 0x7F) == table[i]) & uint8_t(i | kSignBit);
    }
    all_found &= match;
    codes[v] = (match & 7) | (split.high & kSignBit) >> 4;
  }
  const bool verbatim = !all_signs_set(all_found);
  UNWEIGHT_UNROLL
  for (size_t v = 0; v < kCodeVectors; ++v) {
    store(out + kRunWeights + v * kVectorBytes,
          verbatim ? Bytes{} : codes[v] | codes[v + kCodeVectors] << 4);
  }
  return verbatim;
}

// `header` brings the shape and the table. `chunk` has room for the case in which every run is
// verbatim.
inline size_t encode(const uint8_t* weights, Header header, uint8_t* chunk) {
  const Table table = header.table;
  uint8_t* out = chunk + sizeof header;
  uint8_t* high = chunk + header.verbatim_bytes_offset();
  std::vector<uint32_t> verbatim_numbers;
  uint32_t number = 0;
  for (size_t row = 0; row < header.rows; ++row) {
    for (size_t left = header.columns; left; ++number, out += kRunBytes) {
      const size_t count = std::min(left, kRunWeights);
      const uint8_t* from = weights;
      uint16_t padded[kRunWeights];
      if (count < kRunWeights) {
        std::fill_n(padded, kRunWeights, table[0] << 8);
        from = static_cast<uint8_t*>(std::memcpy(padded, weights, count * sizeof(uint16_t)));
      }
      if (encode_run(from, table, out, high)) {
        verbatim_numbers.push_back(number);
        high += kRunWeights;
      }
      weights += count * sizeof(uint16_t);
      left -= count;
    }
  }
  header.verbatim_runs = verbatim_numbers.size();
  write_unaligned(chunk, header);
  std::fill(high, chunk + header.stored_bytes(), 0);
  std::copy_n(reinterpret_cast<const uint8_t*>(verbatim_numbers.data()),
              verbatim_numbers.size() * sizeof(uint32_t), high);
  return header.stored_bytes();
}

}  // namespace palette_codec
