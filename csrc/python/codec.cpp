// The codecs, on buffers.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "cpu/codec/sparse.h"
#include "python/binding.h"

namespace unweight {
namespace {

uint32_t count_elements(size_t source_bytes, uint8_t width) {
  return source_bytes / std::max<uint8_t>(width, 1);
}

huffman::Header huffman_header(const Input& source, uint8_t width, uint8_t rotation) {
  const huffman::Header header{count_elements(source.size(), width), width, rotation, 0};
  huffman::check(header, source.size());
  return header;
}

size_t huffman_least_bytes(Input source, uint8_t width, uint8_t rotation) {
  return kernels().huffman_least_bytes(source.data(), huffman_header(source, width, rotation));
}

size_t huffman_encode(Input source, uint8_t width, uint8_t rotation, Output chunk) {
  const huffman::Header header = huffman_header(source, width, rotation);
  require(chunk.size() >= huffman::encoded_bound(source.size()), "has no room to be written");
  return kernels().huffman_encode(source.data(), header, chunk.data());
}

void huffman_decode(Input chunk, Output out) {
  kernels().huffman_decode(chunk.data(), chunk.size(), out.data(), out.size());
}

const uint8_t* base_of_size(const std::optional<Input>& base, size_t bytes) {
  require(!base || base->size() == bytes, "has a base of another size");
  return base ? base->data() : nullptr;
}

size_t ans_bound(size_t source_bytes, uint8_t width) {
  return ans::encoded_bound(count_elements(source_bytes, width), width);
}

// With a base it writes a `delta` chunk, which has no rows.
size_t ans_encode(Input source, std::optional<Input> base, uint8_t width, uint8_t mantissa_bits,
                  uint32_t columns, uint32_t first_column, Output chunk) {
  const ans::Header header{
      count_elements(source.size(), width), columns, first_column, 0, width, mantissa_bits, 0, 0};
  ans::check(header, source.size());
  require(header.is_delta() == base.has_value(), "needs either rows or a base");
  require(chunk.size() >= ans_bound(source.size(), width), "has no room to be written");
  return ans::encode(ans::lane_kernels(kernels().name), header, source.data(),
                     base_of_size(base, source.size()), chunk.data());
}

void ans_decode(Input chunk, std::optional<Input> base, Output out) {
  ans::decode(ans::lane_kernels(kernels().name), chunk.data(), chunk.size(),
              base_of_size(base, out.size()), out.data(), out.size());
}

size_t sparse_bound(size_t source_bytes, uint8_t width) {
  return sparse::encoded_bound(count_elements(source_bytes, width), width);
}

std::optional<size_t> sparse_encode(Input source, Input base, uint8_t width, uint8_t mantissa_bits,
                                    Output chunk, std::optional<Output> copy) {
  const ans::Header header{
      count_elements(source.size(), width), 0, 0, 0, width, mantissa_bits, 0, 0};
  ans::check(header, source.size());
  require(chunk.size() >= sparse_bound(source.size(), width), "has no room to be written");
  require(!copy || copy->size() == source.size(), "has a base of another size");
  return sparse::encode(ans::lane_kernels(kernels().name), header, source.data(),
                        base_of_size(base, source.size()), chunk.data(),
                        copy ? copy->data() : nullptr);
}

void sparse_decode(Input chunk, Input base, Output out) {
  sparse::decode(ans::lane_kernels(kernels().name), chunk.data(), chunk.size(),
                 base_of_size(base, out.size()), out.data(), out.size());
}

// The chunk's size with no run verbatim, and with all.
std::pair<size_t, size_t> palette_size_range(size_t rows, size_t columns) {
  palette::Header header = palette::make_header(rows, columns);
  const size_t min_bytes = header.stored_bytes();
  header.verbatim_runs = header.runs();
  return {min_bytes, header.stored_bytes()};
}

size_t palette_encode(Input source, size_t columns, Output chunk) {
  const size_t rows = source.size() / sizeof(uint16_t) / std::max<size_t>(columns, 1);
  palette::Header header = palette::make_header(rows, columns);
  require(rows * columns * sizeof(uint16_t) == source.size(), "does not hold whole rows");
  require(chunk.size() >= palette_size_range(rows, columns).second, "has no room to be written");
  header.table = palette::choose_table(kernels().count_high_bytes(source.data(), rows * columns));
  return kernels().palette_encode(source.data(), header, chunk.data());
}

palette::Chunk open_palette(const Input& stored, size_t source_bytes) {
  const palette::Chunk chunk(stored.data(), stored.size(), 0);
  require(chunk.stored_bytes == stored.size(), "has bytes left over");
  require(chunk.end_row * chunk.columns * sizeof(uint16_t) == source_bytes,
          "holds the wrong number of weights");
  chunk.check_verbatim_order();
  return chunk;
}

size_t palette_columns(Input stored, size_t source_bytes) {
  return open_palette(stored, source_bytes).columns;
}

void palette_decode(Input stored, Output out) {
  const palette::Chunk chunk = open_palette(stored, out.size());
  kernels().palette_decode(chunk, 0, chunk.end_row, out.data());
}

size_t coded_bound(size_t rows, size_t columns) { return coded::Shape(rows, columns).max_bytes(); }

size_t coded_pack(Input payload, size_t rows, size_t columns, Output out, size_t threads) {
  require(out.size() >= coded_bound(rows, columns), "has no room to be written");
  return coded::pack({payload.data(), payload.size(), rows, columns}, kernels(), out.data(),
                     std::max<size_t>(threads, 1));
}

}  // namespace

void bind_codec(nb::module_& m) {
  m.attr("MAX_CHUNK_SOURCE_BYTES") = kMaxChunkSourceBytes;
  m.def("huffman_bound", huffman::encoded_bound);
  m.def("huffman_encode", huffman_encode, "source"_a, "width"_a, "rotation"_a,
        "chunk"_a.noconvert(), no_gil);
  m.def("huffman_decode", huffman_decode, "chunk"_a, "out"_a.noconvert(), no_gil);
  m.def("huffman_least_bytes", huffman_least_bytes, no_gil);
  m.def("ans_bound", ans_bound);
  m.def("ans_encode", ans_encode, "source"_a, "base"_a.none(), "width"_a, "mantissa_bits"_a,
        "columns"_a, "first_column"_a, "chunk"_a.noconvert(), no_gil);
  m.def("ans_decode", ans_decode, "chunk"_a, "base"_a.none(), "out"_a.noconvert(), no_gil);
  m.def("sparse_bound", sparse_bound);
  m.def("sparse_encode", sparse_encode, "source"_a, "base"_a, "width"_a, "mantissa_bits"_a,
        "chunk"_a.noconvert(), "copy"_a.noconvert().none(), no_gil);
  m.def("sparse_decode", sparse_decode, "chunk"_a, "base"_a, "out"_a.noconvert(), no_gil);
  m.def("palette_size_range", palette_size_range);
  m.def("palette_encode", palette_encode, "source"_a, "columns"_a, "chunk"_a.noconvert(), no_gil);
  m.def("palette_columns", palette_columns, no_gil);
  m.def("palette_decode", palette_decode, "chunk"_a, "out"_a.noconvert(), no_gil);
  m.def("coded_bound", coded_bound);
  m.def("coded_pack", coded_pack, "payload"_a, "rows"_a, "columns"_a, "out"_a.noconvert(),
        "threads"_a, no_gil);
}

}  // namespace unweight
