#include "tile_packer.h"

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

// Writes what the four threads that own a pair of rows read in one step. Returns whether the pair
// is verbatim, and then leaves its side entry in `rest`.
bool pack_pair(const uint16_t* even, const uint16_t* odd, const Indices& indices, uint8_t* out,
               uint32_t (&rest)[4 * tile::kSlices]) {
  constexpr size_t kWords = 4 * tile::kSlices;
  uint32_t low[2][kWords], high[2][kWords], codes[kWords], seen = 0;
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
    const uint32_t first = indices.of_word(high[0][word]), second = indices.of_word(high[1][word]);
    seen |= first | second;
    codes[word] = first | second << 16 | (high[0][word] & kSigns) | (high[1][word] & kSigns) >> 4;
  }
  const bool verbatim = seen >= Indices::kMissing;
  std::memcpy(out, low[0], sizeof codes);
  std::memcpy(out + tile::kPlaneBytes, low[1], sizeof codes);
  std::memcpy(out + 2 * tile::kPlaneBytes, verbatim ? high[0] : codes, sizeof codes);
  std::memcpy(rest, high[1], sizeof rest);
  return verbatim;
}

// Decodes a slab into rows of `stride` weights, and pads it with a finite weight from its table.
void decode_slab(const palette::Matrix& matrix, const Kernels& kernels, size_t first_row,
                 uint16_t padding, size_t stride, uint16_t* slab) {
  for (size_t row = first_row; row < first_row + tile::kSlabRows; ++row, slab += stride) {
    const size_t columns = row < matrix.rows ? matrix.columns : 0;
    if (columns) {
      kernels.palette_decode(matrix.chunk_of(row), row, row + 1, reinterpret_cast<uint8_t*>(slab));
    }
    std::fill(slab + columns, slab + stride, padding);
  }
}

// Packs one row of tiles. Each tile's side entries go to a place of its own in `spare`, and their
// number is left where the following tile's start belongs.
void pack_row_tile(const palette::Matrix& matrix, const Kernels& kernels, const TileOffsets& at,
                   size_t row_tile, uint16_t* slab, uint8_t* out, uint8_t* spare) {
  const size_t stride = at.steps * tile::kColumns;
  uint32_t* const counts =
      reinterpret_cast<uint32_t*>(out + at.side_starts) + row_tile * at.steps + 1;
  std::fill_n(counts, at.steps, 0);
  for (size_t warp = 0; warp < tile::kWarps; ++warp) {
    const size_t number = row_tile * tile::kWarps + warp, first_row = number * tile::kSlabRows;
    const uint8_t* const table =
        matrix.chunk_of(std::min(first_row, matrix.rows - 1)).high_byte_of_code;
    std::copy_n(table, palette::kTableEntries, out + at.tables + number * palette::kTableEntries);
    decode_slab(matrix, kernels, first_row, table[0] << 8, stride, slab);
    const Indices indices(table);
    for (size_t step = 0; step < at.steps; ++step) {
      uint8_t* const packed = out + (row_tile * at.steps + step) * tile::kBytes;
      uint32_t flags = counts[step] << 8, rest[4 * tile::kSlices];
      for (size_t pair = 0; pair < kPairs; ++pair) {
        const uint16_t* const even = slab + 2 * pair * stride + step * tile::kColumns;
        const size_t thread = 32 * warp + 4 * pair;
        if (pack_pair(even, even + stride, indices, packed + thread * tile::kThreadBytes, rest)) {
          flags |= 1 << pair;
          const size_t entry = counts[step]++;
          std::memcpy(spare + step * tile::kMostSideBytes + entry * sizeof rest, rest, sizeof rest);
        }
      }
      write_unaligned(packed + tile::kFlagsOffset + 4 * warp, flags);
    }
  }
}

}  // namespace

TileOffsets::TileOffsets(size_t rows, size_t columns)
    : row_tiles(ceil_div(rows, tile::kRows)),
      steps(ceil_div(columns, tile::kColumns)),
      tables(row_tiles * steps * tile::kBytes),
      side_starts(tables + row_tiles * tile::kWarps * palette::kTableEntries),
      side(round_up(side_starts + (row_tiles * steps + 1) * sizeof(uint32_t),
                    tile::kSideEntryBytes)) {}

size_t pack_tiles(const palette::Matrix& matrix, const Kernels& kernels, uint8_t* out,
                  size_t out_bytes, size_t threads) {
  const TileOffsets at(matrix.rows, matrix.columns);
  const size_t tiles = at.row_tiles * at.steps;
  require(tiles < UINT32_MAX / (tile::kRows / 2), "is too large for a GPU");
  require(out_bytes >= at.side + tiles * tile::kMostSideBytes, "has no room to be written");
  uint32_t* const starts = reinterpret_cast<uint32_t*>(out + at.side_starts);
  starts[0] = 0;
  std::fill(reinterpret_cast<uint8_t*>(starts + tiles + 1), out + at.side, 0);

  // Rows of tiles are packed a batch at a time, and their side entries then moved together.
  const size_t batch = std::min(at.row_tiles, 4 * threads);
  const size_t slab_weights = tile::kSlabRows * at.steps * tile::kColumns;
  const size_t spare_bytes = at.steps * tile::kMostSideBytes;
  const Scratch<uint16_t> slabs(threads * slab_weights);
  const Scratch<uint8_t> spare(batch * spare_bytes);
  for (size_t first = 0; first < at.row_tiles; first += batch) {
    const size_t count = std::min(batch, at.row_tiles - first);
    parallel_for(count, threads, [&](size_t task, size_t worker) {
      pack_row_tile(matrix, kernels, at, first + task, slabs.data() + worker * slab_weights, out,
                    spare.data() + task * spare_bytes);
    });
    for (size_t i = 0; i < count * at.steps; ++i) {
      uint32_t* const start = starts + first * at.steps + i;
      std::copy_n(spare.data() + i * tile::kMostSideBytes, size_t{start[1]} * tile::kSideEntryBytes,
                  out + at.side + size_t{start[0]} * tile::kSideEntryBytes);
      start[1] += start[0];
    }
  }
  return at.side + size_t{starts[tiles]} * tile::kSideEntryBytes;
}

}  // namespace unweight
