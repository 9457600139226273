// The Python module unweight._native: argument checks and the choice of instruction set.
//
// The codec takes buffers. The matrix functions take addresses, which is far cheaper for a torch
// tensor, and their caller answers for the sizes.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "decoder.h"
#include "memory_probe.h"
#include "tile_packer.h"

namespace nb = nanobind;

namespace unweight {
namespace {

using Input = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

std::atomic<const Kernels*> active{nullptr};
const Kernels& kernels() { return *active; }

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Kernels* kernels : available_kernels()) names.push_back(kernels->name);
  return names;
}

void use_isa(const std::string& name) {
  for (const Kernels* kernels : available_kernels()) {
    if (name != kernels->name) continue;
    active = kernels;
    return;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

size_t huffman_encode(Input source, uint8_t width, uint8_t rotation, Output chunk) {
  const auto elements = static_cast<uint32_t>(source.size() / std::max<uint8_t>(width, 1));
  const huffman::Header header{elements, width, rotation, 0};
  huffman::check(header, source.size());
  require(chunk.size() >= huffman::encoded_bound(source.size()), "has no room to be written");
  return kernels().huffman_encode(source.data(), header, chunk.data());
}

void huffman_decode(Input chunk, Output out) {
  kernels().huffman_decode(chunk.data(), chunk.size(), out.data(), out.size());
}

// The chunk's size with no run verbatim, and with all.
std::pair<size_t, size_t> palette_size_range(size_t rows, size_t columns) {
  palette::Header header = palette::make_header(rows, columns);
  const size_t least_bytes = header.stored_bytes();
  header.verbatim_runs = header.runs();
  return {least_bytes, header.stored_bytes()};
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

template <class T = uint8_t>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// A payload's address and size, its rows and columns, and whether it is Huffman-coded.
using MatrixArgument = std::tuple<uintptr_t, size_t, size_t, size_t, bool>;

Resident open_matrix(const MatrixArgument& matrix) {
  const auto [payload, payload_bytes, rows, columns, is_huffman] = matrix;
  return {at(payload), payload_bytes, rows, columns, is_huffman};
}

void matrix_multiply(MatrixArgument matrix, uintptr_t input, size_t tokens, bool is_bf16,
                     uintptr_t bias, uintptr_t output, size_t threads, int matmul) {
  const Resident weights = open_matrix(matrix);
  const auto values = [&](uintptr_t address) { return Values{at(address), is_bf16}; };
  kernels().multiply({{{&weights},
                       weights.rows,
                       tokens,
                       values(input),
                       values(output),
                       values(bias),
                       static_cast<Matmul>(matmul)}},
                     threads, kernels());
}

void swiglu(std::array<MatrixArgument, 3> matrices, uintptr_t input, size_t tokens, bool is_bf16,
            uintptr_t output, size_t threads) {
  const Resident gate = open_matrix(matrices[0]), up = open_matrix(matrices[1]),
                 down = open_matrix(matrices[2]);
  if (up.rows != gate.rows || up.columns != gate.columns || down.columns != gate.rows) {
    throw std::invalid_argument("gate, up and down do not fit one another");
  }
  run_swiglu({{&gate}, {&up}, {&down}, gate.rows}, {at(input), is_bf16}, tokens,
             {at(output), is_bf16}, is_bf16, threads, kernels());
}

// The addresses of their two tables, their count, the hidden and inner sizes, and whether
// they are Huffman-coded.
using ExpertsArgument = std::tuple<uintptr_t, uintptr_t, size_t, size_t, size_t, bool>;

Experts open_experts(const ExpertsArgument& experts) {
  const auto [gate_and_up, down, count, hidden, inner, is_huffman] = experts;
  return {at<std::array<ExpertMatrix, 2>>(gate_and_up),
          at<ExpertMatrix>(down),
          count,
          hidden,
          inner,
          is_huffman};
}

void experts(ExpertsArgument experts, uintptr_t routes, uintptr_t weights, size_t per_token,
             uintptr_t input, size_t tokens, bool is_bf16, uintptr_t output, size_t threads) {
  run_experts(open_experts(experts), {at<int64_t>(routes), {at(weights)}, per_token},
              {at(input), is_bf16}, tokens, {at(output), is_bf16}, is_bf16, threads, kernels());
}

// The fields of the structs of decoder.h, in their order. All that is not compressed is BF16.
using NormArgument = std::pair<uintptr_t, float>;
using ProjectionArgument = std::tuple<MatrixArgument, uintptr_t, int>;
using RouterArgument =
    std::tuple<uintptr_t, size_t, bool, ExpertsArgument, std::array<uintptr_t, 2>>;
using LayerArgument = std::tuple<std::array<NormArgument, 4>, std::vector<ProjectionArgument>,
                                 std::optional<RouterArgument>, float, float>;

Layer open_layer(const LayerArgument& argument) {
  const auto& [norms, projections, router, attention_scale, residual_scale] = argument;
  const auto norm = [](const NormArgument& n) { return Norm{{at(n.first), true}, n.second}; };
  Layer layer{norm(norms[0]),  norm(norms[1]), norm(norms[2]), norm(norms[3]), {}, {},
              attention_scale, residual_scale};
  layer.projections.reserve(projections.size());
  for (const auto& [matrix, bias, matmul] : projections) {
    layer.projections.push_back(
        {open_matrix(matrix), {at(bias), true}, static_cast<Matmul>(matmul)});
  }
  if (router) {
    const auto& [weight, per_token, normalises, experts, is_checked] = *router;
    layer.router = Router{{at(weight), true},
                          per_token,
                          normalises,
                          open_experts(experts),
                          {at<bool>(is_checked[0]), at<bool>(is_checked[1])}};
  }
  return layer;
}

void decoder(const std::vector<LayerArgument>& arguments, std::array<size_t, 5> sizes,
             std::array<uintptr_t, 4> addresses, bool shares_positions, uintptr_t hidden,
             size_t threads, const std::function<void(size_t, size_t)>& check) {
  std::vector<Layer> layers;
  layers.reserve(arguments.size());
  for (const LayerArgument& argument : arguments) layers.push_back(open_layer(argument));
  const auto [batch, tokens, past, head_size, capacity] = sizes;
  const auto [cache, cosines, sines, mask] = addresses;
  run_decoder(layers,
              {batch,
               tokens,
               past,
               head_size,
               capacity,
               {at(cache), true},
               {at(cosines)},
               {at(sines)},
               shares_positions,
               at<bool>(mask),
               threads,
               std::cref(check)},
              at<float>(hidden), kernels());
}

// Faulting in fresh memory 4 KB at a time costs as much as decoding into it.
void prefer_huge_pages([[maybe_unused]] uintptr_t start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePageBytes = 2 << 20;
  const uintptr_t first = round_up(start, kHugePageBytes);
  const uintptr_t end = (start + bytes) / kHugePageBytes * kHugePageBytes;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

void matrix_decode(MatrixArgument matrix, size_t first_row, size_t end_row, uintptr_t output,
                   size_t threads) {
  decode_rows(open_matrix(matrix), kernels(), first_row, end_row, at(output), threads);
}

void matrix_gather(MatrixArgument matrix, uintptr_t indices, size_t count, uintptr_t output) {
  gather_rows(open_matrix(matrix), kernels(), at<int64_t>(indices), count, at(output));
}

size_t coded_bound(size_t rows, size_t columns) { return coded::Shape(rows, columns).most_bytes(); }

size_t coded_pack(Input payload, size_t rows, size_t columns, Output out, size_t threads) {
  require(out.size() >= coded_bound(rows, columns), "has no room to be written");
  return coded::pack({payload.data(), payload.size(), rows, columns}, kernels(), out.data(),
                     std::max<size_t>(threads, 1));
}

std::array<size_t, 10> tile_offsets(size_t rows, size_t columns, bool is_huffman) {
  const TileOffsets at(rows, columns, is_huffman);
  return {at.row_tiles,   at.steps, at.segments,      at.segment_steps, at.tables,
          at.side_starts, at.codes, at.stream_starts, at.side,          at.most_bytes};
}

size_t tiles_pack(Input payload, size_t rows, size_t columns, bool is_huffman, Output out,
                  size_t threads) {
  require(out.size() >= TileOffsets(rows, columns, is_huffman).most_bytes,
          "has no room to be written");
  return pack_tiles({payload.data(), payload.size(), rows, columns}, kernels(), is_huffman,
                    out.data(), std::max<size_t>(threads, 1));
}

}  // namespace
}  // namespace unweight

NB_MODULE(_native, m) {
  using namespace unweight;
  using namespace nb::literals;
  const nb::call_guard<nb::gil_scoped_release> no_gil;
  active = available_kernels().front();

  nb::exception<FormatError>(m, "FormatError", PyExc_ValueError);
  m.attr("MAX_CHUNK_SOURCE_BYTES") = kMaxChunkSourceBytes;
  m.def("available_isas", available_isas);
  m.def("active_isa", [] { return kernels().name; });
  m.def("use_isa", use_isa);
  m.def("borrow_openmp",
        [](uintptr_t address) { borrow_openmp(reinterpret_cast<OpenMpParallel>(address)); });
  m.def("prefer_huge_pages", prefer_huge_pages);

  m.def("huffman_bound", huffman::encoded_bound);
  m.def("huffman_encode", huffman_encode, "source"_a, "width"_a, "rotation"_a,
        "chunk"_a.noconvert(), no_gil);
  m.def("huffman_decode", huffman_decode, "chunk"_a, "out"_a.noconvert(), no_gil);
  m.def("palette_size_range", palette_size_range);
  m.def("palette_encode", palette_encode, "source"_a, "columns"_a, "chunk"_a.noconvert(), no_gil);
  m.def("palette_columns", palette_columns, no_gil);
  m.def("palette_decode", palette_decode, "chunk"_a, "out"_a.noconvert(), no_gil);

  m.attr("MOST_PANEL_ROWS") = kMostPanelRows;
  m.def("most_tokens_in_registers", [] { return kernels().most_bf16_tokens_in_registers; });
  m.def("matrix_multiply", matrix_multiply, no_gil);
  m.def("swiglu", swiglu, no_gil);
  m.def("experts", experts, no_gil);
  m.def("decoder", decoder, no_gil);
  m.def("matrix_decode", matrix_decode, no_gil);
  m.def("matrix_gather", matrix_gather, no_gil);
  m.def("coded_bound", coded_bound);
  m.def("coded_pack", coded_pack, "payload"_a, "rows"_a, "columns"_a, "out"_a.noconvert(),
        "threads"_a, no_gil);
  m.attr("TILE_LOW_BYTES") = tile::kLowBytes;
  m.attr("TILE_CODE_BYTES") = tile::kCodeBytes;
  m.attr("TILE_MOST_SIDE_BYTES") = tile::kMostSideBytes;
  m.def("tile_offsets", tile_offsets);
  m.def("tiles_pack", tiles_pack, "payload"_a, "rows"_a, "columns"_a, "is_huffman"_a,
        "out"_a.noconvert(), "threads"_a, no_gil);
  m.def(
      "read_memory",
      [](Input bytes, size_t threads, size_t ahead_bytes) {
        return read_memory(bytes.data(), bytes.size(), threads, ahead_bytes);
      },
      no_gil);
}
