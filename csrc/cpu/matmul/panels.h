// The matmul for many tokens: a cache-sized panel of weights is rebuilt once and serves them all.
// Part of matmul.h.
//
// Tokens lie across the lanes of a vector and each weight is broadcast, so the panel needs no
// transposing, and each output is summed in one order whatever the blocking or the thread count.

namespace in_panels {
using namespace palette_codec;

// A tile has two vectors of sums for each row. They take three quarters of the registers, and hide
// the latency of a multiply-add.
constexpr size_t kTileLanes = 2 * kVectorFloats, kTileRows = kVectorRegisters * 3 / 4 / 2;
static_assert(kMaxPanelRows / 4 % kTileRows == 0);
// The activations of one tile over a panel's columns take half of L1 while its rows go by.
constexpr size_t kTileBytes = 16 << 10;
constexpr size_t kMaxTilesNear = 6;  // Their activations take a small part of any L2.
constexpr size_t kTurns = 4;         // Of the inner loop, between prefetches.

// A token has kWays lanes of a tile, which take the columns in turn. With two, a narrow tile needs
// no more loads for each multiply-add than a wide one.
template <size_t kWays>
struct Tiling {
  static constexpr size_t kTokens = kTileLanes / kWays;
  static constexpr size_t kRuns =
      std::min<size_t>(4, kTileBytes / (kRunLanes * kTokens * sizeof(float)));
  static constexpr size_t kRowStride = kRuns * kRunLanes + kCacheLineBytes / sizeof(float);
};

// Narrow tiles spare a pass its padding. All of a product's tokens have one kind, so that equal
// tokens get equal sums.
inline bool has_narrow_tiles(const Pass& pass) {
  return pass.tokens == pass.product->tokens && ceil_div(pass.tokens, kVectorFloats) % 2;
}

inline size_t tile_tokens(const Pass& pass) {
  return has_narrow_tiles(pass) ? Tiling<2>::kTokens : Tiling<1>::kTokens;
}
inline size_t tiles(const Pass& pass) { return ceil_div(pass.tokens, tile_tokens(pass)); }

// Each task reads all of the activations, so with many tokens it is tall. With few it is short, as
// threads then end together, and less is read before any readahead has begun.
inline size_t task_rows(const Pass& pass) {
  return pass.tokens <= 2 * kTileLanes ? kMaxPanelRows / 4 : kMaxPanelRows;
}

// As [panel's columns][tile][turn][lane], which is the order that they are read in.
template <size_t kWays>
float* tile_activations(const Pass& pass, size_t tile, size_t run) {
  using T = Tiling<kWays>;
  const size_t first_run = run - run % T::kRuns;
  const size_t runs = std::min(T::kRuns, pass.product->runs_per_row() - first_run);
  const size_t runs_before =
      first_run * ceil_div(pass.tokens, T::kTokens) + runs * tile + (run - first_run);
  return pass.activations + runs_before * kRunLanes * T::kTokens;
}

// Returns whether the operands can take all of these activations.
template <size_t kWays>
bool gather_tile(const Pass& pass, size_t tile) {
  constexpr size_t kTokens = Tiling<kWays>::kTokens;
  const size_t first = tile * kTokens, tokens = std::min(kTokens, pass.tokens - first);
  const auto& positions = operand_positions();
  alignas(kCacheLineBytes) float natural[kTokens][kRunLanes] = {};
  bool fits = true;
  for (size_t run = 0; run < pass.product->runs_per_row(); ++run) {
    for (size_t t = 0; t < tokens; ++t) fits &= read_activations(pass, first + t, run, natural[t]);
    float* const out = tile_activations<kWays>(pass, tile, run);
    for (size_t token = 0; token < kTokens; token += kVectorFloats) {
      for (size_t column = 0; column < kRunLanes; column += kVectorFloats) {
        const Square square = load_transposed(&natural[token][column], kRunLanes);
        UNWEIGHT_UNROLL
        for (size_t i = 0; i < kVectorFloats; ++i) {
          store(out + positions[column + i] * kTokens + token, square.rows[i]);
        }
      }
    }
    // Two columns become the even tokens' pairs, and then the odd ones'.
    for (float* at = out; kWays == 2 && at < out + kRunLanes * kTokens; at += kTileLanes) {
      Floats first = load<Floats>(at), second = load<Floats>(at + kVectorFloats);
      swap_lanes<1>(first, second, kLanes);
      store(at, first);
      store(at + kVectorFloats, second);
    }
  }
  return fits;
}

// Rebuilds the next `runs` runs of each row, and asks for those of the rows that come next.
template <size_t kWays>
void rebuild_panel(Cursor* cursors, size_t rows, size_t runs, float* panel) {
  using T = Tiling<kWays>;
  for (Cursor* cursor = cursors; cursor < cursors + rows; ++cursor, panel += T::kRowStride) {
    // A run may begin halfway through a line.
    prefetch_lines(cursor[kTileRows].run(), 0, T::kRuns * kRunBytes + kCacheLineBytes / 2);
    const Bytes lookup = load_lookup(cursor->chunk());
    const auto put = [panel](const Run& run, size_t i) __attribute__((always_inline)) {
      UNWEIGHT_UNROLL
      for (size_t v = 0; v < kRunOperands; ++v) {
        store(panel + i * kRunLanes + v * kVectorFloats, run_operand(run, v));
      }
    };
    if (__builtin_expect(cursor->has_verbatim_within(runs), 0)) {
      for (size_t i = 0; i < runs; ++i) put(next_run(*cursor, lookup), i);
      continue;
    }
    const uint8_t* run = cursor->run();
    cursor->advance(runs);
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < T::kRuns; ++i, run += kRunBytes) {
      if (i < runs) put(coded_run(run, run + kRunWeights, lookup), i);
    }
  }
}

// Memory that is brought to L2 a little at each step of the inner loop.
struct Readahead {
  uintptr_t address;
  size_t step_bytes;

  UNWEIGHT_INLINE void step() { prefetch_to_l2({address += step_bytes, 1}); }
};

// sums[row][lane] += panel[row][column] * activations[column][token]
template <size_t kWays>
void multiply_tile(const float* panel, size_t rows, size_t columns, const float* activations,
                   float* sums, bool is_first, Readahead (&readaheads)[2]) {
  constexpr size_t kRowStride = Tiling<kWays>::kRowStride, kSums = 2 * kTileRows;
  auto [first, second] = readaheads;
  for (size_t row = 0; row < rows; row += kTileRows, sums += kTileRows * kTileLanes) {
    Floats tile[kSums];
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < kSums; ++i) {
      tile[i] = is_first ? Floats{} : load<Floats>(sums + i * kVectorFloats);
    }
    const float *weights = panel + row * kRowStride, *x = activations;
    for (const float* const end = weights + columns; weights != end; weights += kTurns * kWays) {
      first.step();
      second.step();
      UNWEIGHT_UNROLL
      for (size_t turn = 0; turn < kTurns; ++turn, x += kTileLanes) {
        UNWEIGHT_UNROLL
        for (size_t i = 0; i < kSums; ++i) {
          const float* const weight = weights + turn * kWays + i / 2 * kRowStride;
          tile[i] = add_products(kWays == 2 ? broadcast_pair(weight) : broadcast(weight),
                                 load<Floats>(x + i % 2 * kVectorFloats), tile[i]);
        }
      }
    }
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < kSums; ++i) store(sums + i * kVectorFloats, tile[i]);
  }
  readaheads[0] = first, readaheads[1] = second;
}

// Turns one tile's sums into a row for each token.
template <size_t kWays>
void write_sums(float* sums, size_t rows, size_t tokens, Sums out) {
  for (float* at = sums; kWays == 2 && at < sums + rows * kTileLanes; at += kTileLanes) {
    store(at, fold<1>(load<Floats>(at), load<Floats>(at + kVectorFloats), kLanes));
  }
  std::fill(sums + rows * kTileLanes, sums + round_up(rows, kVectorFloats) * kTileLanes, 0.0f);
  for (size_t token = 0; token < tokens; token += kVectorFloats) {
    for (size_t row = 0; row < rows; row += kVectorFloats) {
      const Square square = load_transposed(sums + row * kTileLanes + token, kTileLanes);
      UNWEIGHT_UNROLL
      for (size_t t = 0; t < kVectorFloats; ++t) {
        if (token + t >= tokens) break;
        store(out.data + (token + t) * out.stride + row, square.rows[t]);
      }
    }
  }
}

// `next` holds the weights that this thread will want afterwards.
template <size_t kWays>
void multiply(const Pass& pass, RowReader& reader, size_t first_row, size_t rows, Sums out,
              Extent next) {
  using T = Tiling<kWays>;
  const size_t tiles = ceil_div(pass.tokens, T::kTokens),
               runs_per_row = pass.product->runs_per_row();
  // The activations of a few tiles stay near, so a panel is one tile tall, and never leaves L1.
  // Many come from further off, so it is as tall as the task, and lives in L2.
  const size_t padded_rows = round_up(rows, kTileRows);
  const bool is_short = tiles <= kMaxTilesNear;
  const size_t panel_rows = is_short ? kTileRows : padded_rows;
  const size_t tile_sums = round_up(padded_rows, kVectorFloats) * kTileLanes;
  const Scratch<float> scratch(panel_rows * T::kRowStride + tiles * tile_sums);
  float *const panel = scratch.data(), *const sums = panel + panel_rows * T::kRowStride;
  std::fill(panel + std::min(rows, panel_rows) * T::kRowStride, sums, 0.0f);
  // The cursors after the last row only say what to prefetch.
  Cursor cursors[kMaxPanelRows + kTileRows];
  for (size_t i = 0; i < rows; ++i) {
    cursors[i] = Cursor(reader.chunk_of(first_row + i), first_row + i);
  }

  // Rebuilding reads across the rows, an order in which memory is several times slower. So the next
  // task's weights are fetched in address order. The second readahead halves the steps, unless the
  // next tile's activations need it.
  const size_t row_steps = tiles * runs_per_row * kRunLanes / (kWays * kTurns);
  const size_t step_bytes = ceil_div(next.bytes, row_steps * padded_rows / kTileRows);
  const uintptr_t start = next.address ? next.address : reinterpret_cast<uintptr_t>(panel);
  Readahead readaheads[] = {{start - step_bytes, step_bytes}, {start - step_bytes / 2, step_bytes}};
  for (size_t run = 0; run < runs_per_row; run += T::kRuns) {
    const size_t runs = std::min(T::kRuns, runs_per_row - run), columns = runs * kRunLanes;
    for (size_t i = 0; i < kTileRows; ++i) (cursors[rows + i] = cursors[i]).advance(runs);
    for (size_t row = 0; row < rows; row += panel_rows) {
      const size_t count = std::min(panel_rows, rows - row);
      rebuild_panel<kWays>(cursors + row, count, runs, panel);
      for (size_t tile = 0; tile < tiles; ++tile) {
        const float* const x = tile_activations<kWays>(pass, tile, run);
        if (!is_short) {
          readaheads[1] = {reinterpret_cast<uintptr_t>(x + columns * T::kTokens),
                           kTurns * kTileLanes * sizeof(float) * kTileRows / padded_rows};
        }
        multiply_tile<kWays>(panel, count, columns, x, sums + tile * tile_sums + row * kTileLanes,
                             run == 0, readaheads);
      }
    }
  }
  for (size_t tile = 0, token = 0; tile < tiles; ++tile, token += T::kTokens) {
    write_sums<kWays>(sums + tile * tile_sums, rows, std::min(T::kTokens, pass.tokens - token),
                      {out.data + token * out.stride, out.stride});
  }
}

}  // namespace in_panels
