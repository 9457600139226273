// The reconstructive matmul for Hopper: out = x * transpose(weights) + bias.
//
// Weights are wgmma's 64-row register operand and tokens are its N, so 8 tokens waste nothing and a
// rebuilt tile serves up to 256. variant.h gives TOKENS, STAGES, TILE, OVERLAPS and wgmma's
// operands. One launch takes up to three matrices that share x, such as q, k and v, each with its
// own output. With MATRICES as 2 they are gate and up, and out = silu(x * gate) * (x * up). With
// IS_GROUPED each is concatenated experts, and groups.cuh says which tokens meet which.
#include "variant.h"

#include "groups.cuh"
#include "ring.cuh"
#include "schedule.cuh"
#include "tiles.cuh"

using Tile = TILE;
constexpr u32 kTokens = TOKENS;
constexpr u32 kMatrices = MATRICES;
constexpr u32 kMatrixSums = kTokens / 2, kSums = kMatrices * kMatrixSums;
constexpr u32 kActivationBytes = kTokens * tile::kColumns * sizeof(u16);
// Two consumer warpgroups, then the producer. The widest variants need more than an even share of
// the registers, and only a whole warpgroup can give its own away.
constexpr bool kMovesRegisters = kSums == 128;
constexpr u32 kBlockThreads = tile::kThreads + (kMovesRegisters ? 4 : 1) * kWarpThreads;
constexpr u32 kTileBytes = tile::kLowBytes + Tile::kHighPartBytes;
using Stages = Ring<STAGES, kActivationBytes, kTileBytes + Tile::kMaxSideBytes, tile::kWarps>;
static_assert(kBlockThreads == THREADS && Stages::kSharedBytes <= SHARED_BYTES,
              "the launcher gives this variant too little");

using Sums = float[kMatrices][kMatrixSums];
using Tables = uint2[kMatrices];

constexpr u32 kMaxOperands = 3;

// A matrix and its output. The row tiles of all operands are numbered end to end.
struct Operand {
  PackedMatrix weights;
  const u16* bias;  // May be null.
  u32 rows;         // Of one expert, if it is grouped.
  u32 first_row_tile;
};

struct Arguments {
  float4* partial_sums;  // Two output tiles for each block.
  u32* counters;         // For each warp of each split tile. Zero before and after the kernel.
  u16* outs[kMaxOperands];
  Operand operands[kMaxOperands];
  Groups groups;
  u32 tokens;
  u32 wait_limit_ms;  // Set by the self-check, so that it runs the very code that models do.
  Schedule schedule;
};

// What an output tile is made of. A grouped one may have no tokens, and is then skipped.
struct Work {
  u32 operand = 0, weight_row_tile, row_tile, x_row, first_token, tokens;

  __device__ Work(const Arguments& args, const Span& span) {
    const Schedule& s = args.schedule;
    if (IS_GROUPED) {  // Groups change slowest, so that the empty ones come last.
      const u32 row_tiles = (args.operands[0].rows + tile::kRows - 1) / tile::kRows;
      const Group group = args.groups[span.tile / row_tiles];
      row_tile = span.tile % row_tiles, weight_row_tile = group.expert * row_tiles + row_tile;
      first_token = group.first, x_row = group.first * args.groups.x_rows_per_route,
      tokens = group.count;
    } else {  // Neighbouring tiles share their weights, and so meet in L2.
      row_tile = span.tile / s.token_tiles;
      if (kMatrices == 1) {
#pragma unroll
        for (u32 i = 1; i < kMaxOperands; ++i)
          operand += row_tile >= args.operands[i].first_row_tile;
        row_tile -= args.operands[operand].first_row_tile;
      }
      weight_row_tile = row_tile;
      x_row = first_token = span.tile % s.token_tiles * kTokens, tokens = args.tokens - first_token;
    }
  }

  // `matrix` is 1 for up, and otherwise 0.
  __device__ const PackedMatrix& weights(const Arguments& args, u32 matrix) const {
    return args.operands[operand + matrix].weights;
  }
};

// Copies a tile into the ring's stage, once `wait` has returned.
template <class Wait>
__device__ void request_weights(const PackedMatrix& weights, u32 number, const Stages& ring,
                                Wait wait) {
  if (Tile::kMaxSideBytes) ptx::prefetch_to_l1(weights.side_starts + number + 1);
  wait();
  ptx::barrier_expect(ring.filled(), kActivationBytes + kTileBytes);
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    ptx::copy_bulk(ring.weights() + half * tile::kPlaneBytes, weights.low_plane(number, half),
                   tile::kPlaneBytes, ring.filled());
  }
  ptx::copy_bulk(ring.weights() + tile::kLowBytes,
                 weights.high_parts + u64{number} * Tile::kHighPartBytes, Tile::kHighPartBytes,
                 ring.filled());

  // Loaded before the wait, these would be used before the copies above, and hold them up.
  u32 side_start = 0, side_end = 0;
  if (Tile::kMaxSideBytes) {
    side_start = weights.side_starts[number];
    side_end = weights.side_starts[number + 1];
  }
  const u32 side_bytes = (side_end - side_start) * tile::kSideEntryBytes;
  ptx::barrier_arrive_expecting(ring.filled(), side_bytes);
  if (side_bytes) {
    ptx::copy_bulk(ring.weights() + kTileBytes,
                   weights.side + u64{side_start} * tile::kSideEntryBytes, side_bytes,
                   ring.filled());
  }
}

// Calls visit(matrix, weight tile, column, row of x, ring) for the block's stages until it returns
// false.
template <class Visit>
__device__ void for_each_stage(const Arguments& args, Stages ring, Visit visit) {
  Spans spans(args.schedule);
  for (Span span; spans.next(args.schedule, span);) {
    const Work work(args, span);
    if (IS_GROUPED && !work.tokens) continue;
#pragma unroll 1
    for (u32 i = kMatrices * span.first_step; i < kMatrices * span.end_step; ++i, ring.advance()) {
      const u32 step = i / kMatrices, number = work.weight_row_tile * args.schedule.steps + step;
      if (!visit(work.weights(args, i % kMatrices), number, step * tile::kColumns, work.x_row,
                 ring))
        return;
    }
  }
}

__device__ void produce(const Arguments& args, const TensorMap& x, const Stages& start) {
  // Only weights that do not depend on the previous kernel get an early launch, so the ring can
  // fill while that still runs.
  ptx::prefetch_tensor_map(x);
  u32 ahead = 0;
  for_each_stage(args, start,
                 [&](const PackedMatrix& weights, u32 number, u32, u32, const Stages& ring) {
                   request_weights(weights, number, ring, [] {});
                   return ++ahead < STAGES;
                 });
  ptx::wait_for_previous_kernel();
  for_each_stage(
      args, start,
      [&](const PackedMatrix& weights, u32 number, u32 column, u32 row, const Stages& ring) {
        if (ahead) {
          --ahead;
        } else {
          request_weights(weights, number, ring, [&] { ring.wait_free(args.wait_limit_ms); });
        }
        ptx::copy_box(ring.activations(), x, column, row, ring.filled());
        return true;
      });
  start.watch_consumers(args.wait_limit_ms);
}

// Keeps the compiler from moving accesses of the sums across a wgmma's fence or wait.
__device__ void pin(Sums& sums) {
#pragma unroll
  for (u32 i = 0; i < kSums; ++i) ptx::pin(sums[i / kMatrixSums][i % kMatrixSums]);
}

// Rebuilds the stage's weights once they have landed, and starts to multiply them.
__device__ void start_multiply(float (&sums)[kMatrixSums], const Stages& ring, uint2 table,
                               const ThreadOffsets& offsets) {
  constexpr u32 kSliceBytes = 16 * sizeof(u16);
  ring.wait_filled();
  Fragment weights = Tile::rebuild({ring.weights()}, table, offsets);
  const u64 activations = ring.activations_descriptor();
#pragma unroll
  for (auto& slice : weights.slices) {
#pragma unroll
    for (u32& word : slice) ptx::pin(word);
  }
  ptx::wgmma_fence();
#pragma unroll
  for (u32 s = 0; s < tile::kSlices; ++s) {
    ptx::wgmma(sums, weights.slices[s], ptx::advance_descriptor(activations, s * kSliceBytes));
  }
  ptx::wgmma_commit();
}

// While this warpgroup rebuilds, only the other's multiply keeps the tensor cores busy.
__device__ void multiply_in_turn(Sums& sums, Stages& ring, u32 steps, const Tables& tables,
                                 const ThreadOffsets& offsets) {
#pragma unroll 1
  do {
#pragma unroll
    for (u32 m = 0; m < kMatrices; ++m, ring.advance()) {
      start_multiply(sums[m], ring, tables[m], offsets);
      ptx::wgmma_wait<0>();  // wgmma reads the stage until here.
      ring.release();
    }
  } while (--steps);
}

// Each stage is rebuilt while the one before is multiplied. A wgmma reads its registers until it
// ends, so the loop is unrolled to give two stages in a row different ones.
__device__ void multiply_overlapped(Sums& sums, Stages& ring, u32 steps, const Tables& tables,
                                    const ThreadOffsets& offsets) {
  Stages previous = ring;
  const auto start = [&](u32 matrix, bool is_first) {
    start_multiply(sums[matrix], ring, tables[matrix], offsets);
    ptx::wgmma_wait<1>();  // The stage before has been read.
    if (!is_first) previous.release();
    previous = ring;
    ring.advance();
  };
  const u32 stages = kMatrices * steps;
#pragma unroll 1
  for (u32 pair = 0; pair < stages / 2; ++pair) {
    start(0, pair == 0);
    start(kMatrices - 1, false);
  }
  if (stages % 2) start(0, stages == 1);
  ptx::wgmma_wait<0>();
  previous.release();
}

// Stores this warp's partial sums. The last warp to arrive adds everyone's in the order of the
// blocks, so the result repeats, and returns true. No block ever waits for another.
__device__ bool combine(const Arguments& args, u32 split_tile, Sums& all) {
  const auto sum = [&](u32 i) -> float& { return all[i / kMatrixSums][i % kMatrixSums]; };
  constexpr u32 kVectors = kSums / 4, kSlotsInFlight = kTokens <= 16 ? 4 : 1;
  const Schedule& schedule = args.schedule;
  const u32 first = schedule.owner_of(split_tile * schedule.steps);
  const u32 last = schedule.owner_of((split_tile + 1) * schedule.steps - 1);
  const auto slot = [&](u32 block) {
    return args.partial_sums + schedule.slot_of(block, split_tile) * (kVectors * tile::kThreads) +
           threadIdx.x;
  };
  float4* const mine = slot(blockIdx.x);
#pragma unroll
  for (u32 v = 0; v < kVectors; ++v) {
    mine[v * tile::kThreads] = {sum(4 * v), sum(4 * v + 1), sum(4 * v + 2), sum(4 * v + 3)};
  }

  __syncwarp();  // So that the first lane releases every lane's stores.
  u32 earlier = 0;
  if (threadIdx.x % kWarpThreads == 0) {
    // It wraps to zero on the last arrival, ready for the next launch.
    earlier = ptx::count_arrival(
        args.counters + split_tile * tile::kWarps + threadIdx.x / kWarpThreads, last - first);
  }
  __syncwarp();  // So that every lane has acquired what the first has.
  if (__shfl_sync(kAllLanes, earlier, 0) != last - first) return false;

#pragma unroll
  for (u32 i = 0; i < kSums; ++i) sum(i) = 0;
#pragma unroll kSlotsInFlight
  for (u32 block = first; block <= last; ++block) {
    const float4* const theirs = slot(block);
#pragma unroll
    for (u32 v = 0; v < kVectors; ++v) {
      const float4 part = ptx::load_past_l1(theirs + v * tile::kThreads);
      sum(4 * v) += part.x, sum(4 * v + 1) += part.y;
      sum(4 * v + 2) += part.z, sum(4 * v + 3) += part.w;
    }
  }
  return true;
}

// Sum 4j + 2r + t is of row r of the thread's pair and token 8j + 2q + t. The pair is adjacent in
// the output, so it goes out as one word and a warp's stores fill whole sectors.
__device__ void store(const Arguments& args, const Work& work, const Sums& sums) {
  const u32 row = work.row_tile * tile::kRows + threadIdx.x / 4 * 2;
  const Operand& operand = args.operands[work.operand];
  if (row >= operand.rows) return;
  u16* const out = args.outs[work.operand] + row;
  const u32 out_stride = (operand.rows + 1) / 2 * 2;
  float bias[2] = {};
#pragma unroll
  for (u32 r = 0; r < 2; ++r) {
    if (operand.bias && row + r < operand.rows)
      bias[r] = __uint_as_float(u32{operand.bias[row + r]} << 16);
  }
#pragma unroll
  for (u32 i = 0; i < kMatrixSums / 2; ++i) {
    const u32 token = threadIdx.x % 4 * 2 + i / 2 * 8 + i % 2;
    if (token < work.tokens) {
      u32 out_row = work.first_token + token;
      float scale = 1, values[2];
      if (IS_GROUPED && kMatrices == 1)
        out_row = args.groups.route(out_row), scale = args.groups.scales[out_row];
#pragma unroll
      for (u32 r = 0; r < 2; ++r) {
        const u32 sum = i / 2 * 4 + i % 2 + 2 * r;
        values[r] = kMatrices == 2 ? ptx::silu(sums[0][sum]) * sums[kMatrices - 1][sum]
                                   : (sums[0][sum] + bias[r]) * scale;
      }
      *reinterpret_cast<u32*>(out + u64{out_row} * out_stride) =
          ptx::round_to_bf16_pair(values[0], values[1]);
    }
  }
}

__device__ void consume(const Arguments& args, Stages ring) {
  const Schedule& schedule = args.schedule;
  const u32 thread = threadIdx.x;
  ThreadOffsets offsets(thread);
  offsets.keep_in_registers();
  Spans spans(schedule);
  for (Span span; spans.next(schedule, span);) {
    const Work work(args, span);
    if (IS_GROUPED && !__shfl_sync(kAllLanes, work.tokens, 0)) continue;
    Tables tables = {};
#pragma unroll
    for (u32 m = 0; m < kMatrices && Tile::kMaxSideBytes; ++m) {
      tables[m] =
          work.weights(args, m).tables[work.weight_row_tile * tile::kWarps + thread / kWarpThreads];
    }
    Sums sums = {};
    const u32 steps = span.end_step - span.first_step;
    pin(sums);
    if (OVERLAPS) {
      multiply_overlapped(sums, ring, steps, tables, offsets);
    } else {
      multiply_in_turn(sums, ring, steps, tables, offsets);
    }
    pin(sums);

    ptx::wait_for_previous_kernel();  // It has ended by now, but only this call says so to us.
    const bool is_whole = steps == schedule.steps;
    if (is_whole || combine(args, span.tile - schedule.whole_tiles, sums)) store(args, work, sums);
    __syncwarp();
  }
  ring.finish();
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, BLOCKS_PER_SM)
    matmul(const __grid_constant__ TensorMap x, const __grid_constant__ Arguments args) {
  extern __shared__ u8 shared[];
  const Stages ring(shared);
  if (threadIdx.x == 0) ring.initialize();
  __syncthreads();
  ptx::let_next_kernel_start();
  // The shuffle shows the compiler that a warp does not diverge here.
  const u32 warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpThreads, 0);
  if (warp < tile::kWarps) {
    if (kMovesRegisters) ptx::grow_registers<232>();
    consume(args, ring);
  } else {
    if (kMovesRegisters) ptx::shrink_registers<40>();
    if (warp == tile::kWarps && ptx::elect_one()) produce(args, x, ring);
  }
}
