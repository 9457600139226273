// The matmul for many tokens: a cache-sized panel of weights is rebuilt once and serves them all.
// Compiled once for each instruction set: see isa_kernels.h.
//
// Tokens lie across the lanes of a vector and each weight is broadcast, so the panel needs no
// transposing, and each output is summed in one order whatever the blocking or the thread count.

namespace in_panels {
using namespace palette_codec;

// Twelve sums hide the latency of two multiply-add units and leave four of 16 registers free.
constexpr size_t kTileSums = 12;
constexpr size_t kTileTokens = 2 * kVectorFloats;
// The activations of one tile over a panel's columns stay in L1 while its rows go by.
constexpr size_t kPanelRuns = 4;
constexpr size_t kPanelStride = kPanelRuns * kRunWeights + kCacheLineBytes / sizeof(float);
// With few tokens the panel is short enough for L1. With many it is taller and lives in L2, since
// each panel has to read all of the activations.
constexpr size_t kShortPanelRows = 24, kTallPanelRows = kMostPanelRows;
static_assert(kShortPanelRows % kTileSums == 0 && kTallPanelRows % kTileSums == 0);
// Tokens taken at once, which bounds the scratch memory.
constexpr size_t kPassTokens = 256;

// Up to kPassTokens tokens, in tiles of kTileTokens. The last tile may be half as wide.
struct Pass {
  size_t first_token, tokens, padded_columns;
  float* activations;

  size_t tiles() const { return ceil_div(tokens, kTileTokens); }
  size_t tile_tokens(size_t tile) const {
    return std::min(kTileTokens, tokens - tile * kTileTokens);
  }
  size_t tile_lanes(size_t tile) const { return round_up(tile_tokens(tile), kVectorFloats); }
  float* tile_activations(size_t tile, size_t run) const {
    return activations + tile * kTileTokens * padded_columns + run * kRunWeights * tile_lanes(tile);
  }
};

inline void gather_tile(const Product& product, const Pass& pass, size_t tile) {
  const size_t tokens = pass.tile_tokens(tile), lanes = pass.tile_lanes(tile);
  for (size_t run = 0; run < product.weights.runs_per_row; ++run) {
    float* const out = pass.tile_activations(tile, run);
    if (tokens < lanes) std::fill_n(out, kRunWeights * lanes, 0.0f);
    for (size_t t = 0; t < tokens; ++t) {
      gather_activations(product, pass.first_token + tile * kTileTokens + t, run, out + t, lanes);
    }
  }
}

inline void rebuild_panel(Cursor* cursors, size_t rows, size_t runs, float* panel) {
  for (size_t row = 0; row < rows; ++row) {
    Cursor cursor = cursors[row];
    const Bytes lookup = load_lookup(cursor.chunk());
    float* out = panel + row * kPanelStride;
    for (size_t i = 0; i < runs; ++i) {
      prefetch_run(cursor.run(), kPanelRuns * kRunBytes);
      const Run run = next_run(cursor, lookup);
      UNWEIGHT_UNROLL
      for (size_t v = 0; v < kRunWeights / kVectorFloats; ++v, out += kVectorFloats) {
        store(out, widen(run.parts[v / kFloatVectorsPerPart], v % kFloatVectorsPerPart));
      }
    }
    cursors[row] = cursor;
  }
}

// sums[row][token] += panel[row][column] * activations[column][token], for kVectors of tokens.
template <size_t kVectors>
void multiply_tile(const float* panel, size_t rows, size_t columns, const float* activations,
                   float* sums) {
  constexpr size_t kRows = kTileSums / kVectors, kLanes = kVectors * kVectorFloats;
  for (size_t row = 0; row < rows; row += kRows) {
    const float* const weights = panel + row * kPanelStride;
    float* const saved = sums + row * kLanes;
    Floats tile[kTileSums];
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < kTileSums; ++i) tile[i] = load<Floats>(saved + i * kVectorFloats);
    _Pragma("GCC unroll 2") for (size_t column = 0; column < columns; ++column) {
      UNWEIGHT_UNROLL
      for (size_t i = 0; i < kTileSums; ++i) {
        tile[i] = multiply_add(
            broadcast(weights + i / kVectors * kPanelStride + column),
            load<Floats>(activations + column * kLanes + i % kVectors * kVectorFloats), tile[i]);
      }
    }
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < kTileSums; ++i) store(saved + i * kVectorFloats, tile[i]);
  }
}

inline void multiply_rows(const Product& product, const Pass& pass, RowReader& reader,
                          size_t first_row, size_t rows, float* panel, float* sums) {
  const Resident& weights = product.weights;
  const size_t padded_rows = round_up(rows, kTileSums), tile_sums = padded_rows * kTileTokens;
  Cursor cursors[kTallPanelRows];
  for (size_t i = 0; i < rows; ++i) {
    cursors[i] = Cursor(reader.chunk_of(first_row + i), first_row + i);
  }
  std::fill(panel + rows * kPanelStride, panel + padded_rows * kPanelStride, 0.0f);
  std::fill_n(sums, pass.tiles() * tile_sums, 0.0f);

  for (size_t run = 0; run < weights.runs_per_row; run += kPanelRuns) {
    const size_t runs = std::min(kPanelRuns, weights.runs_per_row - run);
    rebuild_panel(cursors, rows, runs, panel);
    for (size_t tile = 0; tile < pass.tiles(); ++tile) {
      (pass.tile_lanes(tile) == kTileTokens ? multiply_tile<2>
                                            : multiply_tile<1>)(panel, rows, runs * kRunWeights,
                                                                pass.tile_activations(tile, run),
                                                                sums + tile * tile_sums);
    }
  }

  for (size_t token = 0; token < pass.tokens; ++token) {
    const size_t tile = token / kTileTokens, lanes = pass.tile_lanes(tile);
    const float* const column = sums + tile * tile_sums + token % kTileTokens;
    for (size_t i = 0; i < rows; ++i) {
      product.finish(pass.first_token + token, first_row + i, column[i * lanes]);
    }
  }
}

inline void multiply(const Product& product, const Kernels& kernels) {
  const Resident& weights = product.weights;
  const size_t pass_tokens =
      round_up(ceil_div(product.tokens, ceil_div(product.tokens, kPassTokens)), kTileTokens);
  const size_t padded_columns = weights.runs_per_row * kRunWeights;
  // A short matrix gets shorter panels, so that every thread has a few.
  const size_t panel_rows =
      round_up(std::min(pass_tokens <= 2 * kTileTokens ? kShortPanelRows : kTallPanelRows,
                        ceil_div(weights.rows, 4 * product.threads)),
               std::max(kTileSums, weights.row_unit()));
  const size_t panel_floats = panel_rows * kPanelStride;
  const size_t worker_floats = panel_floats + panel_rows * pass_tokens;
  const Scratch<float> activations(pass_tokens * padded_columns);
  const Scratch<float> workers(product.threads * worker_floats);
  std::vector<RowReader> readers;
  readers.reserve(product.threads);
  while (readers.size() < product.threads) readers.emplace_back(weights, kernels, panel_rows);

  for (size_t first = 0; first < product.tokens; first += pass_tokens) {
    const Pass pass{first, std::min(pass_tokens, product.tokens - first), padded_columns,
                    activations.data()};
    parallel_for(pass.tiles(), product.threads,
                 [&](size_t tile, size_t) { gather_tile(product, pass, tile); });
    parallel_for(
        ceil_div(weights.rows, panel_rows), product.threads, [&](size_t task, size_t worker) {
          float* const panel = workers.data() + worker * worker_floats;
          const size_t row = task * panel_rows;
          multiply_rows(product, pass, readers[worker], row,
                        std::min(panel_rows, weights.rows - row), panel, panel + panel_floats);
        });
  }
}

}  // namespace in_panels
