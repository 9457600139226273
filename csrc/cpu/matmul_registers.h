// The matmul for a few tokens: weights are rebuilt in registers and used at once.
// Compiled once for each instruction set: see isa_kernels.h.

namespace in_registers {
using namespace palette_codec;

// The sums of four tokens fill the registers. Such groups take turns on weights that the first has
// brought into L2. Beyond three, panels are usually faster.
constexpr size_t kGroupTokens = 4;
constexpr size_t kCachedTaskBytes = 192 << 10;

// Several streams keep more reads in flight than one does. Eight measured slower than four.
constexpr size_t kMostStreams = 4;
// The hardware's own prefetcher stops at the end of each page.
constexpr size_t kPrefetchBytes = 1024;
// A stream is slow to start, so each thread gets one task unless that would exceed the most.
constexpr size_t kLeastTaskBytes = 32 << 10;
constexpr size_t kMostTaskBytes = 4 << 20;

struct Group {
  size_t first_token, tokens;
  const float* activations;  // [run][token][widened column]
};

// Multiplies kStreams blocks of `block_rows` rows side by side. They share each load of the
// activations, and each is one unbroken stream of memory.
template <size_t kTokens, size_t kStreams>
void multiply_blocks(const Product& product, const Group& group, const Chunk& chunk,
                     size_t first_row, size_t block_rows) {
  // Eight sums hide the latency of a multiply-add, and one token's streams have only four.
  constexpr size_t kSums = kTokens == 1 ? 2 : 1;
  const Bytes lookup = load_lookup(chunk);
  const float* const activations = group.activations;
  const float* const activations_end = activations + chunk.runs_per_row * kTokens * kRunWeights;
  Cursor cursors[kStreams];
  UNWEIGHT_UNROLL
  for (size_t s = 0; s < kStreams; ++s) cursors[s] = Cursor(chunk, first_row + s * block_rows);

  for (size_t row = first_row; row < first_row + block_rows; ++row) {
    Floats sums[kStreams][kTokens][kSums] = {};
    for (const float* x = activations; x < activations_end; x += kTokens * kRunWeights) {
      UNWEIGHT_UNROLL
      for (size_t s = 0; s < kStreams; ++s) {
        prefetch_run(cursors[s].run(), kPrefetchBytes);
        const Run run = next_run(cursors[s], lookup);
        UNWEIGHT_UNROLL
        for (size_t v = 0; v < kRunWeights / kVectorFloats; ++v) {
          const Floats weights =
              widen(run.parts[v / kFloatVectorsPerPart], v % kFloatVectorsPerPart);
          UNWEIGHT_UNROLL
          for (size_t t = 0; t < kTokens; ++t) {
            Floats& sum = sums[s][t][v % kSums];
            sum = multiply_add(weights, load<Floats>(x + t * kRunWeights + v * kVectorFloats), sum);
          }
        }
      }
    }
    UNWEIGHT_UNROLL
    for (size_t s = 0; s < kStreams; ++s) {
      UNWEIGHT_UNROLL
      for (size_t t = 0; t < kTokens; ++t) {
        const Floats sum = kSums == 2 ? sums[s][t][0] + sums[s][t][kSums - 1] : sums[s][t][0];
        product.finish(group.first_token + t, row + s * block_rows, sum_lanes(sum));
      }
    }
  }
}

template <size_t kTokens>
void multiply_rows(const Product& product, const Group& group, const Chunk& chunk, size_t row,
                   size_t rows) {
  constexpr size_t kStreams = kTokens <= 2 ? kMostStreams : kMostStreams / 2;
  multiply_blocks<kTokens, kStreams>(product, group, chunk, row, rows / kStreams);
  if (const size_t left = rows % kStreams) {
    multiply_blocks<kTokens, 1>(product, group, chunk, row + rows - left, left);
  }
}

inline void multiply(const Product& product, const Kernels& kernels) {
  const Resident& weights = product.weights;
  const Scratch<float> activations(weights.runs_per_row * product.tokens * kRunWeights);
  const size_t group_count = ceil_div(product.tokens, kGroupTokens);
  std::vector<Group> groups(group_count);
  float* out = activations.data();
  for (size_t g = 0; g < group_count; ++g) {
    const size_t first = product.tokens * g / group_count;
    const size_t end = product.tokens * (g + 1) / group_count;
    groups[g] = {first, end - first, out};
    for (size_t run = 0; run < weights.runs_per_row; ++run) {
      for (size_t token = first; token < end; ++token, out += kRunWeights) {
        gather_activations(product, token, run, out, 1);
      }
    }
  }

  const size_t row_bytes = weights.runs_per_row * kRunBytes;
  const size_t most_bytes = group_count > 1 ? kCachedTaskBytes : kMostTaskBytes;
  const size_t tasks = round_up(ceil_div(weights.rows * row_bytes, most_bytes), product.threads);
  const size_t task_rows =
      round_up(std::max(ceil_div(weights.rows, tasks), kLeastTaskBytes / row_bytes),
               std::max(kMostStreams, weights.row_unit()));
  constexpr std::array<decltype(&multiply_rows<1>), kGroupTokens> kByTokens{
      multiply_rows<1>, multiply_rows<2>, multiply_rows<3>, multiply_rows<4>};
  parallel_for(ceil_div(weights.rows, task_rows), product.threads, [&](size_t task, size_t) {
    RowReader reader(weights, kernels);
    const size_t end_row = std::min(weights.rows, (task + 1) * task_rows);
    for (size_t row = task * task_rows, rows; row < end_row; row += rows) {
      const Chunk& chunk = reader.chunk_of(row);
      rows = std::min(end_row, chunk.end_row) - row;
      for (const Group& group : groups)
        kByTokens[group.tokens - 1](product, group, chunk, row, rows);
    }
  });
}

}  // namespace in_registers
