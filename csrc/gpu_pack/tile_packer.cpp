#include "gpu_pack/tile_packer.h"

#include "gpu_pack/tile_streams.h"

namespace unweight {
namespace {

constexpr size_t kPairs = tile::kSlabRows / 2;
constexpr uint32_t kSigns = 0x80808080;

// The table index of each high byte, sign aside, or kMissing.
class Indices {
 public:
  static constexpr uint32_t kMissing = 1 << 16;

  explicit Indices(const uint8_t* table) {
    of_.fill(kMissing);
    for (uint32_t i = 0; i < palette::kTableEntries; ++i) {
      of_[table[i]] = of_[table[i] | palette::kSignBit] = i;
    }
  }

  // Four indices as nibbles. The result is at least kMissing if any byte is not in the table.
  uint32_t of_word(uint32_t high) const {
    return of_[high & 255] | of_[high >> 8 & 255] << 4 | of_[high >> 16 & 255] << 8 |
           of_[high >> 24] << 12;
  }

 private:
  std::array<uint32_t, 256> of_;
};

// What the four threads that own a pair of rows read in one step.
struct Pair {
  static constexpr size_t kWords = 4 * tile::kSlices;

  Pair(const uint16_t* even, const uint16_t* odd, const Indices& indices) {
    uint32_t seen = 0;
    for (size_t word = 0; word < kWords; ++word) {
      for (size_t half = 0; half < 2; ++half) {
        const size_t column = word % tile::kSlices * 16 + 8 * half + word / tile::kSlices * 2;
        const uint64_t four = read_unaligned<uint32_t>(even + column) |
                              uint64_t{read_unaligned<uint32_t>(odd + column)} << 32;
        const auto even_bytes = [](uint64_t bytes) -> uint32_t {
          bytes &= 0x00FF00FF00FF00FF;
          bytes = (bytes | bytes >> 8) & 0x0000FFFF0000FFFF;
          return bytes | bytes >> 16;
        };
        low[half][word] = even_bytes(four);
        high[half][word] = even_bytes(four >> 8);
      }
      const uint32_t first = indices.of_word(high[0][word]),
                     second = indices.of_word(high[1][word]);
      seen |= first | second;
      codes[word] = first | second << 16 | (high[0][word] & kSigns) | (high[1][word] & kSigns) >> 4;
    }
    is_in_table = seen < Indices::kMissing;
  }

  bool fits(const PairCode& code) const {
    return std::all_of(codes, codes + kWords,
                       [&](uint32_t word) { return coded_bits(code, word) <= 32; });
  }

  uint32_t low[2][kWords], high[2][kWords], codes[kWords];
  bool is_in_table;
};

// The parts of one row of tiles whose sizes, and so whose offsets, are not known beforehand.
struct RowTile {
  std::vector<std::vector<uint32_t>> side;     // For each step.
  std::vector<std::vector<uint32_t>> streams;  // For each slab and segment.
};

struct Packer {
  const palette::Matrix& matrix;
  const Kernels& kernels;
  const TileOffsets at;
  const std::optional<PairCode> code;
  uint8_t* const out;

  // Decodes a slab into whole steps, pads it with a finite weight, and returns its table.
  palette::Table decode_slab(size_t first_row, uint16_t* slab) const {
    const size_t rows = std::min<size_t>(tile::kSlabRows, matrix.rows - first_row);
    const size_t columns = matrix.columns, stride = at.steps * tile::kColumns;
    decode_rows(matrix, kernels, first_row, first_row + rows, reinterpret_cast<uint8_t*>(slab));
    // One Huffman code serves all slabs, so each has its commonest high byte first.
    const auto table =
        code ? palette::rank_table(
                   kernels.count_high_bytes(reinterpret_cast<uint8_t*>(slab), rows * columns))
             : read_unaligned<palette::Table>(matrix.chunk_of(first_row).high_byte_of_code);
    for (size_t row = tile::kSlabRows; row--;) {
      const size_t count = row < rows ? columns : 0;
      if (stride != columns) std::memmove(slab + row * stride, slab + row * columns, 2 * count);
      std::fill(slab + row * stride + count, slab + (row + 1) * stride, table[0] << 8);
    }
    return table;
  }

  void pack_slab(size_t row_tile, size_t warp, uint16_t* slab, uint8_t* high_parts,
                 RowTile& parts) const {
    const size_t number = row_tile * tile::kWarps + warp, stride = at.steps * tile::kColumns;
    const palette::Table table = decode_slab(number * tile::kSlabRows, slab);
    write_unaligned(out + at.tables + number * sizeof table, table);
    const Indices indices(table.data());
    for (size_t step = 0; step < at.steps; ++step) {
      uint8_t* const high_part = high_parts + step * tile::kCodeBytes;
      uint8_t* low[2];
      for (size_t half = 0; half < 2; ++half) {
        low[half] =
            out + tile::low_plane_offset(matrix.rows, at.steps, row_tile * at.steps + step, half);
      }
      std::vector<uint32_t>& side = parts.side[step];
      uint32_t flags = side.size() / Pair::kWords << 8;
      for (size_t i = 0; i < kPairs; ++i) {
        const uint16_t* const even = slab + 2 * i * stride + step * tile::kColumns;
        const Pair pair(even, even + stride, indices);
        const bool is_verbatim = !pair.is_in_table || (code && !pair.fits(*code));
        const size_t offset = (32 * warp + 4 * i) * tile::kThreadBytes;
        std::memcpy(low[0] + offset, pair.low[0], sizeof pair.codes);
        std::memcpy(low[1] + offset, pair.low[1], sizeof pair.codes);
        std::memcpy(high_part + offset, is_verbatim ? pair.high[0] : pair.codes, sizeof pair.codes);
        if (is_verbatim) side.insert(side.end(), pair.high[1], pair.high[1] + Pair::kWords);
        flags |= is_verbatim << i;
      }
      write_unaligned(high_part + tile::kPlaneBytes + 4 * warp, flags);
    }
  }

  RowTile pack_row_tile(size_t row_tile) const {
    const size_t upper_bytes = at.steps * tile::kCodeBytes;
    const size_t slabs = std::min<size_t>(
        tile::kWarps, ceil_div(matrix.rows - row_tile * tile::kRows, tile::kSlabRows));
    const Scratch<uint16_t> slab(tile::kSlabRows * at.steps * tile::kColumns);
    const Scratch<uint8_t> to_encode(code ? upper_bytes : 0);
    uint8_t* const high_parts = code ? to_encode.data() : out + at.codes + row_tile * upper_bytes;
    if (slabs < tile::kWarps) std::fill_n(high_parts, upper_bytes, 0);
    RowTile parts;
    parts.side.resize(at.steps);
    for (size_t warp = 0; warp < slabs; ++warp) {
      pack_slab(row_tile, warp, slab.data(), high_parts, parts);
      for (size_t step = 0; code && step < at.steps; step += at.segment_steps) {
        parts.streams.push_back(encode_segment(*code, high_parts + step * tile::kCodeBytes,
                                               std::min(at.segment_steps, at.steps - step), warp));
      }
    }
    return parts;
  }
};

}  // namespace

TileOffsets::TileOffsets(size_t rows, size_t columns, Form form)
    : row_tiles(ceil_div(rows, tile::kRows)),
      steps(ceil_div(columns, tile::kColumns)),
      segments(ceil_div(steps, tile::kMaxSegmentSteps)),
      segment_steps(segments ? ceil_div(steps, segments) : 0) {
  const bool has_streams = form == Form::kHuffman;
  const size_t tiles = row_tiles * steps, streams = ceil_div(rows, tile::kSlabRows) * segments;
  tables = ceil_div(rows, tile::kSlabRows) * steps * (tile::kLowBytes / tile::kWarps);
  side_starts = tables + row_tiles * tile::kWarps * palette::kTableEntries;
  codes = round_up(side_starts + (tiles + 1) * sizeof(uint32_t), kCacheLineBytes);
  // Either way, a whole plane can be read from the start of the last short one.
  stream_starts =
      codes + (has_streams ? tile::kWindows * sizeof(uint16_t) : tiles * tile::kCodeBytes);
  side = round_up(stream_starts + has_streams * streams * sizeof(uint32_t), tile::kSideEntryBytes);
  // A step's stream is at most its signs and a word in every turn.
  max_bytes =
      side + tiles * (tile::kMaxSideBytes + has_streams * 2 * tile::kCodeBytes) + sizeof(uint64_t);
}

size_t pack_tiles(const palette::Matrix& matrix, const Kernels& kernels, Form form, uint8_t* out,
                  size_t threads) {
  const TileOffsets at(matrix.rows, matrix.columns, form);
  require(at.row_tiles * at.steps < UINT32_MAX / (tile::kRows / 2) &&
              (form == Form::kPalette || at.max_bytes / sizeof(uint32_t) < UINT32_MAX),
          "is too large for a GPU");
  std::optional<PairCode> code;
  std::fill(out + at.tables, out + at.codes, 0);
  std::fill(out + at.stream_starts, out + at.side, 0);
  if (form == Form::kHuffman) {
    write_window_table(code.emplace(matrix, kernels, tile::kSlabRows),
                       reinterpret_cast<uint16_t*>(out + at.codes));
  }
  const Packer packer{matrix, kernels, at, code, out};
  std::vector<RowTile> row_tiles(at.row_tiles);
  parallel_for(at.row_tiles, threads,
               [&](size_t task, size_t) { row_tiles[task] = packer.pack_row_tile(task); });

  uint32_t* const words = reinterpret_cast<uint32_t*>(out);
  uint32_t* const side = words + at.side / sizeof(uint32_t);
  uint32_t* side_start = words + at.side_starts / sizeof(uint32_t);
  uint32_t* stream_start = words + at.stream_starts / sizeof(uint32_t);
  uint32_t* end = side;
  for (const RowTile& parts : row_tiles) {
    for (const auto& entries : parts.side) {
      end = std::copy(entries.begin(), entries.end(), end);
      *++side_start = (end - side) / Pair::kWords;
    }
  }
  for (const RowTile& parts : row_tiles) {
    for (const auto& stream : parts.streams) {
      *stream_start++ = end - words;
      end = std::copy(stream.begin(), stream.end(), end);
    }
  }
  if ((end - words) % 2) *end++ = 0;  // Whole 64-bit words, so that any integer type can hold it.
  return (end - words) * sizeof(uint32_t);
}

}  // namespace unweight
