// Packs a matrix in the GPU's layout.
#include <nanobind/stl/array.h>

#include "gpu_pack/tile_packer.h"
#include "python/binding.h"

namespace unweight {
namespace {

std::array<size_t, 10> tile_offsets(size_t rows, size_t columns, Form form) {
  const TileOffsets at(rows, columns, form);
  return {at.row_tiles,   at.steps, at.segments,      at.segment_steps, at.tables,
          at.side_starts, at.codes, at.stream_starts, at.side,          at.max_bytes};
}

size_t tiles_pack(Input payload, size_t rows, size_t columns, Form form, Output out,
                  size_t threads) {
  require(out.size() >= TileOffsets(rows, columns, form).max_bytes, "has no room to be written");
  return pack_tiles({payload.data(), payload.size(), rows, columns}, kernels(), form, out.data(),
                    std::max<size_t>(threads, 1));
}

}  // namespace

void bind_gpu_pack(nb::module_& m) {
  m.attr("TILE_LOW_BYTES") = tile::kLowBytes;
  m.attr("TILE_CODE_BYTES") = tile::kCodeBytes;
  m.attr("TILE_MAX_SIDE_BYTES") = tile::kMaxSideBytes;
  m.def("tile_offsets", tile_offsets);
  m.def("tiles_pack", tiles_pack, "payload"_a, "rows"_a, "columns"_a, "form"_a, "out"_a.noconvert(),
        "threads"_a, no_gil);
}

}  // namespace unweight
