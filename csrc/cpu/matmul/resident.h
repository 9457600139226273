// A matrix in either resident form, and the one way in which kernels reach its rows.
#pragma once

#include <optional>

#include "cpu/codec/coded_layout.h"

namespace unweight {

enum class Form { kPalette, kHuffman };

// A Huffman-resident matrix keeps the palette's payload where coding would not make it smaller.
struct Resident {
  Resident(const uint8_t* payload, size_t payload_bytes, size_t rows, size_t columns, Form form)
      : rows(rows), columns(columns), runs_per_row(ceil_div(columns, palette::kRunWeights)) {
    if (!rows || !columns) return;
    if (form == Form::kHuffman && coded::is_coded(payload, payload_bytes)) {
      coded.emplace(payload, payload_bytes, rows, columns);
    } else {
      palette.emplace(payload, payload_bytes, rows, columns);
    }
  }

  // Throws unless the kernels can read all of the payload without leaving it.
  void check(size_t payload_bytes) const;

  // Tasks that start on multiples of this never transcode a panel twice.
  size_t row_unit() const { return coded ? coded->panel_rows : 1; }

  // Where the runs of these rows lie.
  Extent extent(size_t first_row, size_t count) const {
    if (coded) {
      return {reinterpret_cast<uintptr_t>(coded->payload + coded->row_offset(first_row)),
              count * runs_per_row * coded::kRunBytes};
    }
    const palette::Chunk& chunk = palette->chunk_of(first_row);
    const size_t row_bytes = runs_per_row * palette::kRunBytes;
    return {reinterpret_cast<uintptr_t>(chunk.runs + (first_row - chunk.first_row) * row_bytes),
            count * row_bytes};
  }

  size_t rows, columns, runs_per_row;
  std::optional<palette::Matrix> palette;
  std::optional<coded::Matrix> coded;
  std::shared_ptr<const void> owner;  // Keeps the payload alive.
};

using SharedMatrix = std::shared_ptr<const Resident>;

// One thread's view of a matrix as palette chunks. Those of `max_rows` consecutive rows are valid
// together.
class RowReader {
 public:
  RowReader(const Resident& matrix, const Kernels& kernels, size_t max_rows = 1);

  const palette::Chunk& chunk_of(size_t row) {
    return matrix_.palette ? matrix_.palette->chunk_of(row) : transcoded(row);
  }

 private:
  const palette::Chunk& transcoded(size_t row);

  const Resident& matrix_;
  const Kernels& kernels_;
  std::vector<palette::Chunk> panels_;
  std::optional<Scratch<uint8_t>> scratch_;
};

// Writes rows as dense BF16, on several threads.
void decode_rows(const Resident& matrix, const Kernels& kernels, size_t first_row, size_t end_row,
                 uint8_t* out, size_t threads);

// Throws std::out_of_range at a bad index.
void gather_rows(const Resident& matrix, const Kernels& kernels, const int64_t* indices,
                 size_t count, uint8_t* out);

}  // namespace unweight
