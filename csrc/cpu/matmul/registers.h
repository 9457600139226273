// The matmul for a few tokens: weights are rebuilt in registers and used at once.
// Part of matmul.h.

namespace in_registers {
using namespace palette_codec;

// The sums of four tokens fill the registers. Such groups take turns on a block of weights, while
// the next block is fetched.
constexpr size_t kGroupTokens = 4;
constexpr size_t kBlockBytes = 48 << 10;

// Several streams keep more reads in flight than one does, and eight measured slower than four.
// With two columns in a lane there is so little work for each byte that one stream is fastest,
// until more tokens make the loads of activations the limit.
constexpr size_t kMaxStreams = 4;
// Rows that share each load of the activations. With several vectors to a run, four would spill.
constexpr size_t kMaxAbreast = kRunVectors == 1 ? 4 : 2;
constexpr size_t streams_for(size_t tokens) {
  if (kLaneColumns == 2) return tokens > 2 ? kMaxStreams : 1;
  return tokens > 2 ? kMaxAbreast : kMaxStreams;
}

// Tokens are dealt evenly to as few groups as will do.
inline size_t group_count(const Pass& pass) { return ceil_div(pass.tokens, kGroupTokens); }
inline size_t group_start(const Pass& pass, size_t group) {
  return pass.tokens * group / group_count(pass);
}

// As [group][run][token][lane]. Returns whether the operands can take all of the activations.
inline bool gather(const Pass& pass) {
  const auto& positions = operand_positions();
  float* out = pass.activations;
  bool fits = true;
  for (size_t group = 0; group < group_count(pass); ++group) {
    const size_t first = group_start(pass, group), end = group_start(pass, group + 1);
    for (size_t run = 0; run < pass.product->runs_per_row(); ++run) {
      for (size_t token = first; token < end; ++token, out += kRunLanes) {
        float natural[kRunLanes];
        fits &= read_activations(pass, token, run, natural);
        // Weights are joined 16 bytes at a time, and so four lanes always stay together.
        UNWEIGHT_UNROLL
        for (size_t i = 0; i < kRunLanes; i += 8) {
          using Four = uint32_t __attribute__((vector_size(16)));
          const auto a = load<Four>(natural + i), b = load<Four>(natural + i + 4);
          if constexpr (kLaneColumns == 2) {
            store(out + positions[i], a);
            store(out + positions[i + 4], b);
          } else {
            store(out + positions[i], UNWEIGHT_SHUFFLE(Four, a, b, 0, 2, 4, 6));
            store(out + positions[i + 1], UNWEIGHT_SHUFFLE(Four, a, b, 1, 3, 5, 7));
          }
        }
      }
    }
  }
  return fits;
}

// The fewest tokens have too few sums to hide the latency of a multiply-add, so each has two.
constexpr size_t sums_for(size_t tokens) { return tokens <= kLaneColumns ? 2 : 1; }
template <size_t kTokens>
using RowSums = Floats[kTokens][sums_for(kTokens)];

// Adds one vector of a run of each of kRows rows. They share each load of the activations.
template <size_t kTokens, size_t kRows>
UNWEIGHT_INLINE void add_parts(const BytePlanes (&parts)[kRows], size_t part, const float* x,
                               RowSums<kTokens>* sums) {
  constexpr size_t kPartOperands = kRunOperands / kRunVectors;
  // Loads the activations again, as the compiler would share them by way of the stack.
  asm("" : "+r"(x));
  WordPair words[kRows];
  UNWEIGHT_UNROLL
  for (size_t r = 0; r < kRows; ++r) words[r] = join_words_unordered(parts[r]);
  UNWEIGHT_UNROLL
  for (size_t i = 0; i < kPartOperands; ++i) {
    const size_t v = part * kPartOperands + i;
    UNWEIGHT_UNROLL
    for (size_t t = 0; t < kTokens; ++t) {
      const Floats activations = load<Floats>(x + t * kRunLanes + v * kVectorFloats);
      UNWEIGHT_UNROLL
      for (size_t r = 0; r < kRows; ++r) {
        Floats& sum = sums[r][t][v % sums_for(kTokens)];
        sum = add_products(operand(words[r], i), activations, sum);
      }
    }
  }
}

// Adds the next run of kRows rows, side by side unless one of them is verbatim.
template <size_t kTokens, size_t kRows, class AnyCursor>
UNWEIGHT_INLINE void add_runs(AnyCursor* cursors, Bytes lookup, const float* x,
                              RowSums<kTokens>* sums) {
  if constexpr (kRows == 1) {
    const Run run = next_run(*cursors, lookup);
    UNWEIGHT_UNROLL
    for (size_t v = 0; v < kRunVectors; ++v) add_parts<kTokens, 1>({run.parts[v]}, v, x, sums);
  } else {
    bool has_verbatim = false;
    UNWEIGHT_UNROLL
    for (size_t r = 0; r < kRows; ++r)
      has_verbatim = has_verbatim || __builtin_expect(cursors[r].on_verbatim(), 0);
    if (__builtin_expect(has_verbatim, 0)) {
      UNWEIGHT_UNROLL
      for (size_t r = 0; r < kRows; ++r) add_runs<kTokens, 1>(cursors + r, lookup, x, sums + r);
      return;
    }
    UNWEIGHT_UNROLL
    for (size_t v = 0; v < kRunVectors; ++v) {
      BytePlanes parts[kRows];
      UNWEIGHT_UNROLL
      for (size_t r = 0; r < kRows; ++r)
        parts[r] = coded_part(cursors[r].run(), cursors[r].codes(), v, lookup);
      add_parts<kTokens>(parts, v, x, sums);
    }
    UNWEIGHT_UNROLL
    for (size_t r = 0; r < kRows; ++r) cursors[r].advance();
  }
}

// Multiplies one row from each cursor. A row's sum is made in one order, whichever and however many
// cursors read.
template <size_t kTokens, size_t kStreams, class AnyCursor, class Prefetch>
UNWEIGHT_INLINE void multiply_rows(const float* x, const float* x_end,
                                   AnyCursor (&cursors)[kStreams], Bytes lookup,
                                   Prefetch&& prefetch_for, Sums out, size_t rows_apart) {
  constexpr size_t kSums = sums_for(kTokens), kAbreast = std::min(kStreams, kMaxAbreast);
  RowSums<kTokens> sums[kStreams] = {};
  for (; x < x_end; x += kTokens * kRunLanes) {
    UNWEIGHT_UNROLL
    for (size_t s = 0; s < kStreams; s += kAbreast) {
      UNWEIGHT_UNROLL
      for (size_t i = 0; i < kAbreast; ++i) prefetch_for(cursors[s + i].run());
      add_runs<kTokens, kAbreast>(cursors + s, lookup, x, sums + s);
    }
  }
  Floats vectors[kStreams * kTokens];
  UNWEIGHT_UNROLL
  for (size_t i = 0; i < kStreams * kTokens; ++i) {
    const Floats* const parts = sums[i / kTokens][i % kTokens];
    vectors[i] = kSums == 2 ? parts[0] + parts[kSums - 1] : parts[0];
  }
  const auto totals = sum_each(vectors);
  UNWEIGHT_UNROLL
  for (size_t i = 0; i < kStreams * kTokens; ++i) {
    out.data[i % kTokens * out.stride + i / kTokens * rows_apart] = totals[i];
  }
}

// Multiplies kStreams blocks of `block_rows` rows side by side. Each is one unbroken stream of
// memory.
template <size_t kTokens, size_t kStreams, class Prefetch>
void multiply_blocks(const float* activations, const Chunk& chunk, size_t first_row,
                     size_t block_rows, Sums out, Prefetch prefetch_for) {
  const Bytes lookup = load_lookup(chunk);
  const float* const activations_end = activations + chunk.runs_per_row * kTokens * kRunLanes;
  const size_t row_bytes = chunk.runs_per_row * kRunBytes;
  const uint8_t* const start = chunk.runs + (first_row - chunk.first_row) * row_bytes;
  for (size_t s = 0; s < kStreams; ++s) prefetch_for.begin(start + s * block_rows * row_bytes);
  Cursor cursors[kStreams];
  UNWEIGHT_UNROLL
  for (size_t s = 0; s < kStreams; ++s) cursors[s] = Cursor(chunk, first_row + s * block_rows);

  for (size_t row = 0; row < block_rows; ++row) {
    multiply_rows<kTokens>(activations, activations_end, cursors, lookup, prefetch_for,
                           {out.data + row, out.stride}, block_rows);
  }
}

// Prefetches for a lone group: enough to cross into a new page. From further ahead, Zen 4's own
// prefetcher loses the stream.
template <size_t kBytes>
struct AlongStream {
  // The loop asks only for what lies further on. These arrive while the cursors are being found.
  UNWEIGHT_INLINE void begin(const uint8_t* run) const {
    for (size_t offset = 0; offset < kBytes; offset += kCacheLineBytes) prefetch(run, offset);
  }
  UNWEIGHT_INLINE void operator()(const uint8_t* run) const { prefetch_run(run, kBytes); }
};

// Prefetches for one of several groups: its share of the next block.
struct NextBlock {
  uintptr_t address;
  size_t step_bytes;

  UNWEIGHT_INLINE void begin(const uint8_t*) const {}
  UNWEIGHT_INLINE void operator()(const uint8_t*) { prefetch_to_l2({address += step_bytes, 1}); }
};

template <size_t kTokens>
void multiply_group(const float* activations, const Chunk& chunk, size_t row, size_t rows, Sums out,
                    NextBlock next) {
  constexpr size_t kStreams = streams_for(kTokens);
  // A loop that is bound by arithmetic is not kept fed by the processor, so it looks further ahead.
  constexpr bool kIsBoundByArithmetic = kTokens > 2 && kLaneColumns == 1;
  constexpr AlongStream<kIsBoundByArithmetic ? 1024 : kStreams == 1 ? 256 : 384> along;
  if (next.address) {
    multiply_blocks<kTokens, kStreams>(activations, chunk, row, rows / kStreams, out, next);
  } else {
    multiply_blocks<kTokens, kStreams>(activations, chunk, row, rows / kStreams, out, along);
  }
  if (const size_t left = rows % kStreams) {
    multiply_blocks<kTokens, 1>(activations, chunk, row + rows - left, left,
                                {out.data + rows - left, out.stride}, along);
  }
}

#include "cpu/matmul/planes.h"

// `after` holds the weights that this thread will want afterwards.
inline void multiply(const Pass& pass, const Resident& matrix, const Kernels& kernels,
                     size_t first_row, size_t rows, Sums out, Extent after) {
  const size_t groups = group_count(pass);
  // Several groups share the work of transcoding instead.
  if (matrix.coded && groups == 1 && try_planes(pass, *matrix.coded, first_row, rows, out, after)) {
    return;
  }
  constexpr std::array<decltype(&multiply_group<1>), kGroupTokens> kByTokens{
      multiply_group<1>, multiply_group<2>, multiply_group<3>, multiply_group<4>};
  const size_t row_bytes = matrix.runs_per_row * kRunBytes, step_bytes = kRunBytes / groups;
  const size_t block_rows =
      groups == 1 ? rows : round_up(ceil_div(kBlockBytes, row_bytes), kMaxStreams);
  RowReader reader(matrix, kernels);
  for (size_t done = 0, count; done < rows; done += count) {
    const size_t row = first_row + done;
    const Chunk& chunk = reader.chunk_of(row);
    count = std::min({rows - done, chunk.end_row - row, block_rows});
    uintptr_t next = done + count < rows ? matrix.extent(row + count, 0).address : after.address;
    if (groups == 1) next = 0;
    for (size_t group = 0; group < groups; ++group) {
      const size_t token = group_start(pass, group);
      kByTokens[group_start(pass, group + 1) - token - 1](
          pass.activations + token * matrix.runs_per_row * kRunLanes, chunk, row, count,
          {out.data + token * out.stride + done, out.stride}, {next, step_bytes});
      if (next) next += count * matrix.runs_per_row * step_bytes;
    }
  }
}

}  // namespace in_registers
