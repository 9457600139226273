// Shares products among threads, and finishes their sums.
// Compiled once for each instruction set and kind of operand: see per_isa.h.
//
// Products that are asked for together run in one parallel region, so the threads meet once for
// q, k and v, or for all of a token's experts.

#include "cpu/matmul/operands.h"

#include "cpu/matmul/panels.h"
#include "cpu/matmul/registers.h"

// Tokens taken at once, and activations laid out at once. Together they bound the scratch memory.
constexpr size_t kPassTokens = 256;
constexpr size_t kWaveFloats = 512 << 10;
// A stream is slow to start and threads differ in speed, so tasks begin large and then shrink.
constexpr size_t kMinTaskBytes = 32 << 10;
constexpr size_t kMaxTaskBytes = 4 << 20;
constexpr size_t kTokensAhead = 4;  // How far outputs are prefetched.

// Panels rebuild a weight once for all the tokens, but round those up to whole vectors.
inline bool are_panels_faster(size_t tokens) {
  return tokens > (kLaneColumns == 2 ? 32 : 12) &&
         5 * round_up(tokens, kVectorFloats) <= 7 * tokens;
}

inline bool uses_panels(const Product& product) {
  if (product.matmul == Matmul::kByTokens) return are_panels_faster(product.tokens);
  return product.matmul == Matmul::kPanels;
}

inline size_t row_bytes(const Product& product) {
  return product.runs_per_row() * palette::kRunBytes * (product.up.matrix ? 2 : 1);
}

struct Task {
  const Pass* pass;
  size_t first_row, rows;

  size_t bytes() const { return rows * row_bytes(*pass->product); }
  Extent extent(const Rows& weights) const {
    return weights.matrix->extent(weights.first + first_row, rows);
  }
};

// What one thread should take next, with `bytes_left` for all of them.
inline size_t share_bytes(size_t bytes_left, size_t threads) {
  return 5 * bytes_left / (6 * threads);
}

inline size_t rows_per_task(const Pass& pass, size_t rows_left, size_t bytes_left,
                            size_t wave_bytes, size_t threads) {
  const Product& product = *pass.product;
  const size_t unit = product.weights.matrix->row_unit();
  if (uses_panels(product)) {
    // A short matrix gets shorter panels, so that every thread has a few.
    const size_t rows = std::min(in_panels::task_rows(pass),
                                 ceil_div(wave_bytes / row_bytes(product), 4 * threads));
    return round_up(std::max<size_t>(rows, 1), std::max(in_panels::kTileRows, unit));
  }
  const size_t task_bytes =
      std::clamp(share_bytes(bytes_left, threads), kMinTaskBytes, kMaxTaskBytes);
  const size_t tasks = ceil_div(rows_left * row_bytes(product), task_bytes);
  return round_up(ceil_div(rows_left, tasks), std::max(in_registers::kMaxStreams, unit));
}

// `next` holds the weights that this thread will want afterwards.
inline void run(const Task& task, Extent next, const Kernels& kernels) {
  const Pass& pass = *task.pass;
  const Product& product = *pass.product;
  const size_t stride = round_up(task.rows, kVectorFloats), count = pass.tokens * stride;
  const Scratch<float> scratch(2 * count + stride);
  float *const sums = scratch.data(), *const up = sums + count, *const bias = up + count;
  const auto sum = [&](const Rows& weights, float* out, Extent after) {
    for (size_t t = 0; t < pass.tokens; ++t)
      store(out + (t + 1) * stride - kVectorFloats, Floats{});
    const size_t row = weights.first + task.first_row;
    if (uses_panels(product)) {
      RowReader reader(*weights.matrix, kernels, task.rows);
      const auto multiply =
          in_panels::has_narrow_tiles(pass) ? in_panels::multiply<2> : in_panels::multiply<1>;
      return multiply(pass, reader, row, task.rows, {out, stride}, after);
    }
    in_registers::multiply(pass, *weights.matrix, kernels, row, task.rows, {out, stride}, after);
  };
  sum(product.weights, sums, product.up.matrix ? task.extent(product.up) : next);
  if (product.up.matrix) {
    sum(product.up, up, next);
    apply_gate(sums, up, count, product.activation);
  }

  if (product.bias.data) (product.bias + task.first_row).read(task.rows, bias);
  for (size_t t = 0; t < pass.tokens; ++t) {
    const size_t token = pass.first_token + t,
                 row = product.output_rows ? product.output_rows[token] : token;
    float* const values = sums + t * stride;
    if (product.bias.data) {
      for (size_t i = 0; i < task.rows; ++i) values[i] += bias[i];
    }
    if (product.output_scales) {
      const float scale = product.output_scales[row];
      for (size_t i = 0; i < task.rows; ++i) values[i] *= scale;
    }
    const Values out = product.output + (row * product.rows + task.first_row);
    // The tokens' outputs lie far apart, and each is short.
    if (t + kTokensAhead < pass.tokens && !product.output_rows && task.rows <= kMaxPanelRows) {
      const size_t bytes = out.value_bytes();
      prefetch_lines(out.data, kTokensAhead * product.rows * bytes, task.rows * bytes);
    }
    out.write(task.rows, values);
  }
}

// Runs consecutive tasks on one thread, so that each panel can read the next one's weights ahead.
inline void run_batch(const Task* begin, const Task* end, const Kernels& kernels) {
  for (const Task* task = begin; task < end; ++task) {
    run(*task, task + 1 < end ? task[1].extent(task[1].pass->product->weights) : Extent{}, kernels);
  }
}

inline void run_all(const std::vector<Task>& tasks, size_t bytes_left, size_t threads,
                    const Kernels& kernels) {
  std::vector<const Task*> bounds{tasks.data()};
  for (const Task *task = tasks.data(), *const end = task + tasks.size(); task < end;) {
    const size_t wanted = std::min(share_bytes(bytes_left, threads), kMaxTaskBytes);
    size_t bytes = task++->bytes();
    while (task < end && bytes + task->bytes() <= wanted) bytes += task++->bytes();
    bytes_left -= bytes;
    bounds.push_back(task);
  }
  parallel_for(bounds.size() - 1, threads,
               [&](size_t i, size_t) { run_batch(bounds[i], bounds[i + 1], kernels); });
}

inline bool share_activations(const Pass& a, const Pass& b) {
  const Product &p = *a.product, &q = *b.product;
  return a.first_token == b.first_token && p.tokens == q.tokens && p.input.data == q.input.data &&
         p.input_rows == q.input_rows && p.columns() == q.columns() &&
         uses_panels(p) == uses_panels(q);
}

inline size_t activation_floats(const Pass& pass) {
  const size_t tokens = uses_panels(*pass.product)
                            ? round_up(pass.tokens, in_panels::tile_tokens(pass))
                            : pass.tokens;
  return tokens * pass.product->runs_per_row() * kRunLanes;
}

inline bool run_wave(Pass* begin, Pass* end, size_t floats, size_t threads,
                     const Kernels& kernels) {
  const Scratch<float> activations(floats);
  float* free = activations.data();
  std::vector<std::pair<const Pass*, size_t>> tiles;
  size_t wave_bytes = 0;
  std::atomic<bool> fits{true};
  for (Pass* pass = begin; pass < end; ++pass) {
    wave_bytes += pass->product->rows * row_bytes(*pass->product);
    if (pass > begin && share_activations(pass[-1], *pass)) {
      pass->activations = pass[-1].activations;
      continue;
    }
    pass->activations = std::exchange(free, free + activation_floats(*pass));
    if (!uses_panels(*pass->product)) {
      if (!in_registers::gather(*pass)) return false;
      continue;
    }
    for (size_t tile = 0; tile < in_panels::tiles(*pass); ++tile) tiles.emplace_back(pass, tile);
  }
  parallel_for(tiles.size(), threads, [&](size_t i, size_t) {
    const auto [pass, tile] = tiles[i];
    const auto gather =
        in_panels::has_narrow_tiles(*pass) ? in_panels::gather_tile<2> : in_panels::gather_tile<1>;
    if (!gather(*pass, tile)) fits = false;
  });
  if (!fits) return false;

  std::vector<Task> tasks;
  size_t bytes_left = wave_bytes;
  for (const Pass* pass = begin; pass < end; ++pass) {
    for (size_t row = 0, left; (left = pass->product->rows - row);) {
      const size_t rows =
          std::min(left, rows_per_task(*pass, left, bytes_left, wave_bytes, threads));
      tasks.push_back({pass, row, rows});
      row += rows, bytes_left -= rows * row_bytes(*pass->product);
    }
  }
  run_all(tasks, wave_bytes, threads, kernels);
  return true;
}

// Returns false, with the outputs unfinished, at an activation that the operands cannot take.
inline bool try_multiply(const std::vector<Product>& products, size_t threads,
                         const Kernels& kernels) {
  const HotWorkers hot;
  std::vector<Pass> passes;
  for (const Product& product : products) {
    if (!product.tokens || !product.rows) continue;
    const size_t step = round_up(ceil_div(product.tokens, ceil_div(product.tokens, kPassTokens)),
                                 in_panels::kTileLanes);
    for (size_t first = 0; first < product.tokens; first += step) {
      passes.push_back({&product, first, std::min(step, product.tokens - first), nullptr});
    }
  }
  std::stable_sort(passes.begin(), passes.end(),
                   [](const Pass& a, const Pass& b) { return a.first_token < b.first_token; });
  for (Pass *begin = passes.data(), *const last = begin + passes.size(), *end; begin < last;
       begin = end) {
    size_t floats = activation_floats(*begin);
    for (end = begin + 1; end < last; ++end) {
      if (share_activations(end[-1], *end)) continue;
      if (floats + activation_floats(*end) > kWaveFloats) break;
      floats += activation_floats(*end);
    }
    if (!run_wave(begin, end, floats, threads, kernels)) return false;
  }
  return true;
}
