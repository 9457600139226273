#include "gpu_pack/pair_code.h"

#include "cpu/isa/kernels.h"

namespace unweight {

PairCode::PairCode(const palette::Matrix& matrix, const Kernels& kernels, size_t group_rows) {
  constexpr size_t kMaxGroups = 16;
  Histogram counts{};
  for (size_t pair = 0; pair < counts.size(); ++pair) counts[pair] = !(pair & kPairSignBits);

  const Scratch<uint8_t> group(group_rows * matrix.columns * sizeof(uint16_t));
  const size_t stride = group_rows * ceil_div(ceil_div(matrix.rows, group_rows), kMaxGroups);
  for (size_t first = 0; first < matrix.rows; first += stride) {
    const size_t end = std::min(matrix.rows, first + group_rows);
    const size_t weights = (end - first) * matrix.columns;
    decode_rows(matrix, kernels, first, end, group.data());
    const palette::Table table =
        palette::rank_table(kernels.count_high_bytes(group.data(), weights));
    uint8_t index_of[256] = {};
    for (uint8_t i = 0; i < table.size(); ++i) {
      index_of[table[i]] = index_of[table[i] | palette::kSignBit] = i;
    }
    const uint8_t* const high = group.data() + 1;
    for (size_t i = 0; i + 1 < weights; i += 2) {
      ++counts[index_of[high[2 * i]] | index_of[high[2 * i + 2]] << 4];
    }
  }
  lengths = huffman::optimal_lengths(counts);
  codes = huffman::canonical_codes(lengths);
}

}  // namespace unweight
