#include "cpu/codec/palette_layout.h"

#include <functional>

namespace unweight::palette {

Header make_header(size_t rows, size_t columns) {
  require(rows > 0 && columns > 0 && rows <= kMaxChunkSourceBytes / sizeof(uint16_t) / columns,
          "is empty or too large");
  Header header{};
  header.rows = rows;
  header.columns = columns;
  return header;
}

Table rank_table(const Histogram& counts) {
  std::array<uint8_t, kSignBit> ranked;
  std::iota(ranked.begin(), ranked.end(), 0);
  std::stable_sort(ranked.begin(), ranked.end(), [&](uint8_t a, uint8_t b) {
    return counts[a] + counts[a | kSignBit] > counts[b] + counts[b | kSignBit];
  });
  Table table;
  std::copy_n(ranked.begin(), table.size(), table.begin());
  return table;
}

Table choose_table(const Histogram& counts) {
  Table table = rank_table(counts);
  std::sort(table.begin(), table.end());
  return table;
}

Chunk::Chunk(const uint8_t* stored, size_t available_bytes, size_t first_row) {
  require(reinterpret_cast<uintptr_t>(stored) % alignof(uint32_t) == 0, "is not aligned");
  require(available_bytes >= sizeof(Header), "is cut short");
  const auto header = read_unaligned<Header>(stored);
  require(header.verbatim_runs <= make_header(header.rows, header.columns).runs(),
          "has more verbatim runs than runs");
  require(header.reserved == 0, "has an unknown palette header");
  require(header.stored_bytes() <= available_bytes, "is cut short");
  *this = unchecked(stored, first_row);
}

Chunk Chunk::unchecked(const uint8_t* stored, size_t first_row) {
  const auto header = read_unaligned<Header>(stored);
  Chunk chunk;
  chunk.stored_bytes = header.stored_bytes();
  chunk.first_row = first_row;
  chunk.end_row = first_row + header.rows;
  chunk.columns = header.columns;
  chunk.runs_per_row = header.runs_per_row();
  chunk.use_table(header.table);
  chunk.runs = stored + sizeof(Header);
  chunk.verbatim_bytes = stored + header.verbatim_bytes_offset();
  chunk.verbatim_numbers =
      reinterpret_cast<const uint32_t*>(stored + header.verbatim_numbers_offset());
  chunk.verbatim_numbers_end = chunk.verbatim_numbers + header.verbatim_runs;
  return chunk;
}

void Chunk::use_table(const Table& table) {
  for (size_t i = 0; i < kTableEntries; ++i) {
    require(table[i] < kSignBit, "has a sign in its palette");
    high_byte_of_code[i] = table[i];
    high_byte_of_code[i + kTableEntries] = table[i] | kSignBit;
  }
}

void Chunk::check_verbatim_order() const {
  if (verbatim_numbers == verbatim_numbers_end) return;
  require(std::adjacent_find(verbatim_numbers, verbatim_numbers_end, std::greater_equal<>()) ==
                  verbatim_numbers_end &&
              verbatim_numbers_end[-1] < (end_row - first_row) * runs_per_row,
          "has verbatim runs out of order or out of range");
}

Matrix::Matrix(const uint8_t* payload, size_t payload_bytes, size_t rows, size_t columns)
    : rows(rows), columns(columns), runs_per_row(ceil_div(columns, kRunWeights)) {
  chunks.reserve(payload_bytes / (512 << 10) + 1);
  size_t row = 0;
  for (size_t offset = 0; offset < payload_bytes; offset += chunks.back().stored_bytes) {
    const Chunk& chunk = chunks.emplace_back(payload + offset, payload_bytes - offset, row);
    require(chunk.columns == columns, "has the wrong number of columns");
    row = chunk.end_row;
  }
  require(row == rows, "has the wrong number of rows");
}

}  // namespace unweight::palette
