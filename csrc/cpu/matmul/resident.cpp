#include "cpu/matmul/resident.h"

#include "cpu/isa/kernels.h"

namespace unweight {

void Resident::check(size_t payload_bytes) const {
  if (palette) {
    for (const palette::Chunk& chunk : palette->chunks) chunk.check_verbatim_order();
  } else if (coded) {
    coded->check(payload_bytes);
  }
}

RowReader::RowReader(const Resident& matrix, const Kernels& kernels, size_t max_rows)
    : matrix_(matrix), kernels_(kernels) {
  if (!matrix.coded) return;
  panels_.resize(1 + ceil_div(max_rows - 1, matrix.coded->panel_rows));
  scratch_.emplace(panels_.size() * matrix.coded->panel_runs() * palette::kRunBytes);
}

const palette::Chunk& RowReader::transcoded(size_t row) {
  const coded::Matrix& coded = *matrix_.coded;
  const size_t number = row / coded.panel_rows, place = number % panels_.size();
  palette::Chunk& chunk = panels_[place];
  if (row < chunk.first_row || row >= chunk.end_row) {
    chunk = kernels_.panel_transcode(
        coded, number, scratch_->data() + place * coded.panel_runs() * palette::kRunBytes);
  }
  return chunk;
}

void decode_rows(const Resident& matrix, const Kernels& kernels, size_t first_row, size_t end_row,
                 uint8_t* out, size_t threads) {
  if (first_row > end_row || end_row > matrix.rows) throw std::out_of_range("index out of range");
  if (first_row == end_row || !matrix.columns) return;
  const size_t row_bytes = matrix.columns * sizeof(uint16_t);
  const size_t task_rows = round_up(ceil_div(256 << 10, row_bytes), matrix.row_unit());
  const size_t first_task = first_row / task_rows;
  parallel_for(ceil_div(end_row, task_rows) - first_task, threads, [&](size_t task, size_t) {
    const size_t start = (first_task + task) * task_rows, row = std::max(first_row, start);
    decode_rows(RowReader(matrix, kernels), kernels, row, std::min(end_row, start + task_rows),
                out + (row - first_row) * row_bytes);
  });
}

void gather_rows(const Resident& matrix, const Kernels& kernels, const int64_t* indices,
                 size_t count, uint8_t* out) {
  // In the order of the rows, so that a panel is transcoded once for all who want it. Each index is
  // read once, as another thread may be changing them.
  std::vector<std::pair<size_t, size_t>> order(count);
  for (size_t i = 0; i < count; ++i) order[i] = {indices[i], i};
  std::sort(order.begin(), order.end());
  if (count && order.back().first >= matrix.rows) {
    throw std::out_of_range("index out of range in self");
  }
  if (!matrix.columns) return;
  RowReader reader(matrix, kernels);
  for (const auto& [row, i] : order) {
    decode_rows(reader, kernels, row, row + 1, out + i * matrix.columns * sizeof(uint16_t));
  }
}

}  // namespace unweight
