// The matmul for many tokens: a cache-sized panel of weights is rebuilt once and serves them all.
// Part of matmul.h.
//
// Tokens lie across the lanes of a vector and each weight is broadcast, so the panel needs no
// transposing, and each output is summed in one order whatever the blocking or the thread count.

namespace in_panels {
using namespace palette_codec;

// A tile's sums take three quarters of the registers, and hide the latency of a multiply-add.
constexpr size_t kTileSums = kVectorRegisters * 3 / 4;
constexpr size_t kTileRows = 12;
constexpr size_t kTileTokens = 2 * kVectorFloats;
// The activations of one tile over a panel's columns take half of L1 while its rows go by.
constexpr size_t kTileBytes = 16 << 10;
constexpr size_t kPanelRuns =
    std::min<size_t>(4, kTileBytes / (kRunLanes * kTileTokens * sizeof(float)));
constexpr size_t kPanelStride = kPanelRuns * kRunLanes + kCacheLineBytes / sizeof(float);
// With few tokens the panel is short enough for L1. With many it is taller and lives in L2, since
// each panel has to read all of the activations.
constexpr size_t kShortPanelRows = 24, kTallPanelRows = kMaxPanelRows;
static_assert(kShortPanelRows % kTileRows == 0 && kTallPanelRows % kTileRows == 0);

inline size_t best_rows(size_t tokens) {
  return tokens <= 2 * kTileTokens ? kShortPanelRows : kTallPanelRows;
}

// A pass's tokens lie in tiles of kTileTokens. The last tile may be half as wide.
inline size_t tiles(const Pass& pass) { return ceil_div(pass.tokens, kTileTokens); }
inline size_t tile_tokens(const Pass& pass, size_t tile) {
  return std::min(kTileTokens, pass.tokens - tile * kTileTokens);
}
inline size_t tile_lanes(const Pass& pass, size_t tile) {
  return round_up(tile_tokens(pass, tile), kVectorFloats);
}

// As [panel's columns][tile][column][token], which is the order that they are read in.
inline float* tile_activations(const Pass& pass, size_t tile, size_t run) {
  const size_t first_run = run - run % kPanelRuns;
  const size_t runs = std::min(kPanelRuns, pass.product->runs_per_row() - first_run);
  const size_t runs_before = first_run * round_up(pass.tokens, kVectorFloats) +
                             runs * tile * kTileTokens + (run - first_run) * tile_lanes(pass, tile);
  return pass.activations + runs_before * kRunLanes;
}

// Returns whether the operands can take all of these activations.
inline bool gather_tile(const Pass& pass, size_t tile) {
  const size_t tokens = tile_tokens(pass, tile), lanes = tile_lanes(pass, tile);
  const auto& positions = operand_positions();
  alignas(kCacheLineBytes) float natural[kTileTokens][kRunLanes] = {};
  bool fits = true;
  for (size_t run = 0; run < pass.product->runs_per_row(); ++run) {
    for (size_t t = 0; t < tokens; ++t) {
      fits &= read_activations(pass, tile * kTileTokens + t, run, natural[t]);
    }
    float* const out = tile_activations(pass, tile, run);
    for (size_t token = 0; token < lanes; token += kVectorFloats) {
      for (size_t column = 0; column < kRunLanes; column += kVectorFloats) {
        const Square square = load_transposed(&natural[token][column], kRunLanes);
        UNWEIGHT_UNROLL
        for (size_t i = 0; i < kVectorFloats; ++i) {
          store(out + positions[column + i] * lanes + token, square.rows[i]);
        }
      }
    }
  }
  return fits;
}

// A row's next runs are fetched twice, as many tokens push them out of L1 before their turn.
inline void rebuild_panel(Cursor* cursors, size_t rows, size_t runs, float* panel) {
  constexpr size_t kRowsAhead = 6;
  for (size_t row = 0; row < rows; ++row) {
    Cursor cursor = cursors[row];
    const Bytes lookup = load_lookup(cursor.chunk());
    float* out = panel + row * kPanelStride;
    for (size_t i = 0; i < runs; ++i) {
      prefetch_run(cursor.run(), kPanelRuns * kRunBytes);
      if (row + kRowsAhead < rows) prefetch_run(cursors[row + kRowsAhead].run(), i * kRunBytes);
      const Run run = next_run(cursor, lookup);
      UNWEIGHT_UNROLL
      for (size_t v = 0; v < kRunOperands; ++v, out += kVectorFloats) {
        store(out, run_operand(run, v));
      }
    }
    cursors[row] = cursor;
  }
}

// The next panel's weights, which are brought to L2 in small parts while this one is multiplied.
// Rebuilding reads across the rows, an order in which memory is several times slower.
struct Readahead {
  Extent left;
  size_t part_bytes;

  UNWEIGHT_INLINE void request_part() {
    const size_t bytes = std::min(part_bytes, left.bytes);
    prefetch_to_l2({left.address, bytes});
    left = {left.address + bytes, left.bytes - bytes};
  }
};

// sums[row][token] += panel[row][column] * activations[column][token], for kVectors of tokens.
template <size_t kVectors>
void multiply_tile(const float* panel, size_t rows, size_t columns, const float* activations,
                   float* sums, Readahead& next_panel) {
  constexpr size_t kRows = std::min(kTileRows, kTileSums / kVectors), kSums = kRows * kVectors;
  constexpr size_t kLanes = kVectors * kVectorFloats, kStepColumns = 4;
  // The next tile's activations follow these, and are brought to L2 a little at each step.
  const size_t step_bytes = kStepColumns * kLanes * sizeof(float) / ceil_div(rows, kRows);
  auto ahead = reinterpret_cast<uintptr_t>(activations + columns * kLanes);
  for (size_t row = 0; row < rows; row += kRows, sums += kRows * kLanes) {
    next_panel.request_part();
    Floats tile[kSums];
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < kSums; ++i) tile[i] = load<Floats>(sums + i * kVectorFloats);
    const float *weights = panel + row * kPanelStride, *x = activations;
    for (const float* const end = weights + columns; weights != end; ahead += step_bytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      UNWEIGHT_UNROLL
      for (size_t column = 0; column < kStepColumns; ++column, ++weights, x += kLanes) {
        UNWEIGHT_UNROLL
        for (size_t i = 0; i < kSums; ++i) {
          tile[i] = add_products(broadcast(weights + i / kVectors * kPanelStride),
                                 load<Floats>(x + i % kVectors * kVectorFloats), tile[i]);
        }
      }
    }
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < kSums; ++i) store(sums + i * kVectorFloats, tile[i]);
  }
}

// `next` holds the weights that this thread will want afterwards.
inline void multiply(const Pass& pass, RowReader& reader, size_t first_row, size_t rows, Sums out,
                     Extent next) {
  const size_t padded_rows = round_up(rows, kTileRows);
  const size_t tile_sums = round_up(padded_rows, kVectorFloats) * kTileTokens;
  const Scratch<float> scratch(padded_rows * kPanelStride + tiles(pass) * tile_sums);
  float *const panel = scratch.data(), *const sums = panel + padded_rows * kPanelStride;
  Cursor cursors[kTallPanelRows];
  for (size_t i = 0; i < rows; ++i) {
    cursors[i] = Cursor(reader.chunk_of(first_row + i), first_row + i);
  }
  std::fill(panel + rows * kPanelStride, sums + tiles(pass) * tile_sums, 0.0f);

  const size_t runs_per_row = pass.product->runs_per_row();
  const size_t parts = ceil_div(runs_per_row, kPanelRuns) * tiles(pass) * ceil_div(rows, kTileRows);
  Readahead next_panel{next, round_up(ceil_div(next.bytes, parts), kCacheLineBytes)};
  for (size_t run = 0; run < runs_per_row; run += kPanelRuns) {
    const size_t runs = std::min(kPanelRuns, runs_per_row - run);
    rebuild_panel(cursors, rows, runs, panel);
    for (size_t tile = 0; tile < tiles(pass); ++tile) {
      const auto kernel =
          tile_lanes(pass, tile) == kTileTokens ? multiply_tile<2> : multiply_tile<1>;
      kernel(panel, rows, runs * kRunLanes, tile_activations(pass, tile, run),
             sums + tile * tile_sums, next_panel);
    }
  }

  for (size_t token = 0; token < pass.tokens; token += kVectorFloats) {
    const size_t tile = token / kTileTokens, lanes = tile_lanes(pass, tile);
    const float* const from = sums + tile * tile_sums + token % kTileTokens;
    for (size_t row = 0; row < rows; row += kVectorFloats) {
      const Square square = load_transposed(from + row * lanes, lanes);
      UNWEIGHT_UNROLL
      for (size_t t = 0; t < kVectorFloats; ++t) {
        if (token + t >= pass.tokens) break;
        store(out.data + (token + t) * out.stride + row, square.rows[t]);
      }
    }
  }
}

}  // namespace in_panels
