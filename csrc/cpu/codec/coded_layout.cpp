#include "cpu/codec/coded_layout.h"

#include "cpu/isa/kernels.h"

namespace unweight::coded {
namespace {

constexpr auto find_places() {
  std::array<std::array<uint8_t, 8>, 256> places{};
  for (size_t byte = 0; byte < places.size(); ++byte) {
    for (uint8_t bit = 0, place = 0; bit < 8; ++bit) {
      places[byte][bit] = byte >> bit & 1 ? place++ : 0x80;
    }
  }
  return places;
}

constexpr auto find_ones() {
  std::array<uint8_t, 256> ones{};
  for (size_t byte = 1; byte < ones.size(); ++byte) ones[byte] = ones[byte / 2] + byte % 2;
  return ones;
}

size_t count_ones(const uint8_t* bytes, size_t count) {
  size_t ones = 0, i = 0;
  for (; i + 8 <= count; i += 8) ones += __builtin_popcountll(read_unaligned<uint64_t>(bytes + i));
  for (; i < count; ++i) ones += __builtin_popcount(bytes[i]);
  return ones;
}

// The decoders do not look where a stream ends, so each must have a bit for all that can ask.
void check_streams(const Panel& panel) {
  size_t wanted_bits = 0;
  for (size_t run = 0; run < panel.run_count(); ++run) {
    wanted_bits += count_ones(panel.runs + run * kRunBytes + kFirstPlaneOffset, sizeof(uint64_t));
  }
  for (size_t s = 0; s < kUnaryPlanes; ++s) {
    const size_t bytes = panel.header.stream_bytes(s);
    require(bytes == ceil_div(wanted_bits, 8), "has a stream of the wrong length");
    wanted_bits = count_ones(panel.stream(s), bytes);
  }
}

}  // namespace

Decoder best_decoder() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512vbmi2")) return Decoder::kByteExpand;
  // Up to Zen 2, pdep is microcoded.
  if (!__builtin_cpu_is("amdfam15h") && !__builtin_cpu_is("amdfam17h")) return Decoder::kPdep;
#endif
  return Decoder::kShuffles;
}

std::atomic<Decoder> decoder{best_decoder()};
const std::array<std::array<uint8_t, 8>, 256> kPlaces = find_places();
const std::array<uint8_t, 256> kOnes = find_ones();

Matrix::Matrix(const uint8_t* payload, size_t payload_bytes, size_t rows, size_t columns)
    : Shape(rows, columns), payload(payload) {
  require(payload_bytes >= row_offset(rows) + kTailBytes, "is cut short");
  const auto header = read_unaligned<Header>(payload);
  require(header.rows == rows && header.columns == columns, "has another shape");
}

void Matrix::check(size_t payload_bytes) const {
  require(reinterpret_cast<uintptr_t>(payload) % alignof(uint32_t) == 0, "is not aligned");
  size_t end = row_offset(rows);
  for (size_t number = 0; number < panels(); ++number) {
    require(header(number).side_offset == end, "has a panel out of place");
    end += header(number).side_bytes();
    require(end + kTailBytes <= payload_bytes, "is cut short");
    Panel checked = panel(number);
    checked.use_table(checked.header.ranked_table);
    checked.check_verbatim_order();
    check_streams(checked);
  }
}

size_t pack(const palette::Matrix& matrix, const Kernels& kernels, uint8_t* out, size_t threads) {
  const Shape shape(matrix.rows, matrix.columns);
  std::fill_n(out, shape.row_offset(0), 0);
  write_unaligned(out, Header{Header::kMagic, shape.rows, shape.columns});

  // Side blocks are written a batch at a time, each to a place of its own, and then moved together.
  const size_t batch = std::min(shape.panels(), 32 * threads), stride = shape.max_side_bytes();
  const size_t dense_bytes = shape.panel_rows * shape.columns * sizeof(uint16_t);
  const Scratch<uint8_t> dense(threads * dense_bytes), sides(batch * stride);
  std::vector<PanelHeader> headers(batch);
  size_t end = shape.row_offset(shape.rows);
  for (size_t first = 0; first < shape.panels(); first += batch) {
    const size_t count = std::min(batch, shape.panels() - first);
    parallel_for(count, threads, [&](size_t task, size_t worker) {
      const size_t row = (first + task) * shape.panel_rows, rows = shape.rows_of(first + task);
      uint8_t* const weights = dense.data() + worker * dense_bytes;
      decode_rows(matrix, kernels, row, row + rows, weights);
      headers[task] = kernels.panel_encode(
          weights, rows, shape.columns, out + shape.row_offset(row), sides.data() + task * stride);
    });
    for (size_t i = 0; i < count; end += headers[i++].side_bytes()) {
      headers[i].side_offset = end;
      write_unaligned(out + shape.header_offset(first + i), headers[i]);
      std::copy_n(sides.data() + i * stride, headers[i].side_bytes(), out + end);
    }
  }
  std::fill_n(out + end, kTailBytes, 0);
  return end + kTailBytes;
}

}  // namespace unweight::coded
