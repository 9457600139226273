// Tests every instruction set against plain loops, with no Python, so that it can be cross-compiled
// and run under an emulator. scripts/test-native builds and runs it.
#include <cmath>
#include <cstdio>
#include <random>

#include "cpu/matmul/feed_forward.h"

namespace {
using namespace unweight;
using Buffer = std::vector<uint8_t>;
using Floats = std::vector<float>;

std::mt19937 generator(0);
int checks = 0, failures = 0;

void expect(bool holds, const Kernels& kernels, const char* what) {
  ++checks;
  if (!holds) ++failures, std::printf("FAILED on %s: %s\n", kernels.name, what);
}

Floats normal(size_t count, float deviation) {
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>(0, deviation)(generator);
  return values;
}

struct Matrix {
  Matrix(size_t rows, size_t columns)
      : rows(rows),
        columns(columns),
        bytes(2 * rows * columns),
        values(normal(rows * columns, 0.02f)) {
    for (size_t i = 0; i < values.size(); i += 997) values[i] = i % 2 ? 1e-12f : 3;
    Values{bytes.data(), true}.write(values.size(), values.data());
    Values{bytes.data(), true}.read(values.size(), values.data());
  }

  Buffer huffman_chunk(const Kernels& kernels) const {
    Buffer chunk(huffman::encoded_bound(bytes.size()));
    chunk.resize(
        kernels.huffman_encode(bytes.data(), {uint32_t(rows * columns), 2, 1, 0}, chunk.data()));
    return chunk;
  }

  Buffer payload(const Kernels& kernels, Form form) const {
    palette::Header header = palette::make_header(rows, columns);
    header.table = palette::choose_table(kernels.count_high_bytes(bytes.data(), rows * columns));
    header.verbatim_runs = header.runs();
    Buffer chunk(header.stored_bytes()), coded(coded::Shape(rows, columns).max_bytes());
    chunk.resize(kernels.palette_encode(bytes.data(), header, chunk.data()));
    if (form == Form::kPalette) return chunk;
    coded.resize(
        coded::pack({chunk.data(), chunk.size(), rows, columns}, kernels, coded.data(), 2));
    return coded;
  }

  Floats times(const Floats& x) const {
    Floats y(x.size() / columns * rows);
    for (size_t i = 0; i < y.size(); ++i) {
      y[i] = std::inner_product(&values[i % rows * columns], &values[i % rows * columns] + columns,
                                &x[i / rows * columns], 0.0);
    }
    return y;
  }

  size_t rows, columns;
  Buffer bytes;
  Floats values;
};

bool is_near(const Floats& a, const Floats& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](float p, float q) { return std::abs(p - q) <= 2e-5f * (1 + std::abs(q)); });
}

void check_codecs(const Kernels& kernels, const Matrix& matrix) {
  const size_t count = matrix.values.size();
  expect(palette::rank_table(kernels.count_high_bytes(matrix.bytes.data(), count)) ==
             palette::rank_table(histogram<2>(&matrix.bytes[1], count)),
         kernels, "ranks");
  const Buffer chunk = matrix.huffman_chunk(kernels);
  expect(chunk == matrix.huffman_chunk(*portable_kernels()), kernels, "Huffman bytes");
  Buffer out(matrix.bytes.size());
  kernels.huffman_decode(chunk.data(), chunk.size(), out.data(), out.size());
  expect(out == matrix.bytes, kernels, "Huffman round trip");
  for (const Form form : {Form::kPalette, Form::kHuffman}) {
    const Buffer payload = matrix.payload(kernels, form);
    expect(payload == matrix.payload(*portable_kernels(), form), kernels, "payload bytes");
    std::fill(out.begin(), out.end(), 0);
    decode_rows({payload.data(), payload.size(), matrix.rows, matrix.columns, form}, kernels, 0,
                matrix.rows, out.data(), 2);
    expect(out == matrix.bytes, kernels, "payload round trip");
  }
}

void check_products(const Kernels& kernels, size_t rows, size_t columns, Form form) {
  const Matrix gate(rows, columns), up(rows, columns), down(columns, rows);
  std::vector<Buffer> payloads;
  std::vector<Resident> open;
  for (const Matrix* m : {&gate, &up, &down}) {
    const Buffer& payload = payloads.emplace_back(m->payload(kernels, form));
    open.emplace_back(payload.data(), payload.size(), m->rows, m->columns, form);
  }
  for (const size_t tokens : {1, 2, 3, 4, 7, 12, 13, 17, 23, 35, 48, 120}) {
    Floats x = normal(tokens * columns, 1), y(tokens * rows), z(x.size());
    kernels.multiply({{{&open[0]}, rows, tokens, {x.data()}, {y.data()}}}, 2, kernels);
    Floats gated = gate.times(x);
    expect(is_near(y, gated), kernels, "product");
    std::vector<uint16_t> narrow(x.size());
    Floats rounded(x.size());
    Values{narrow.data(), true}.write(x.size(), x.data());
    Values{narrow.data(), true}.read(x.size(), rounded.data());
    kernels.multiply({{{&open[0]}, rows, tokens, {narrow.data(), true}, {y.data()}}}, 2, kernels);
    expect(is_near(y, gate.times(rounded)), kernels, "product of BF16");
    const Floats ups = up.times(x);
    for (size_t i = 0; i < ups.size(); ++i) gated[i] *= ups[i] / (1 + std::exp(-gated[i]));
    run_swiglu({{&open[0]}, {&open[1]}, {&open[2]}, rows}, {x.data()}, tokens, {z.data()}, false, 2,
               kernels);
    expect(is_near(z, down.times(gated)), kernels, "SwiGLU");
  }
}

}  // namespace

int main() {
  Matrix every_pattern(1200, 250);
  for (size_t i = 0; i < 1 << 16; ++i) write_unaligned<uint16_t>(&every_pattern.bytes[2 * i], i);
  // Each row has a scale of its own, so runs have any number of weights of any rank.
  Matrix uneven(300, 250);
  for (size_t i = 0; i < uneven.values.size(); ++i)
    uneven.values[i] *= std::exp2(i / 250 % 37 / -3.0);
  Values{uneven.bytes.data(), true}.write(uneven.values.size(), uneven.values.data());
  for (const Kernels* kernels : available_kernels()) {
    for (int decoder = 0; decoder <= int(coded::best_decoder()); ++decoder) {
      coded::decoder = coded::Decoder(decoder);
      check_codecs(*kernels, every_pattern);
      check_codecs(*kernels, uneven);
      for (const auto& [rows, columns] : {std::pair{1, 1}, {7, 63}, {101, 333}, {26, 1601}}) {
        check_codecs(*kernels, Matrix(rows, columns));
        check_products(*kernels, rows, columns, Form::kHuffman);
        if (!decoder) check_products(*kernels, rows, columns, Form::kPalette);
      }
    }
    std::printf("%s: checked\n", kernels->name);
  }
  std::printf("%d checks, %d failed\n", checks, failures);
  return failures > 0;
}
