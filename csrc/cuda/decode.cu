// Packed tiles to dense BF16: a whole matrix, or chosen rows. `out_stride` is even, since columns
// are stored in pairs.
#include "tiles.cuh"

struct Arguments {
  PackedMatrix weights;
  const long long* indices;  // For `gather` only.
  u16* out;
  u32 columns, out_stride;
};

__device__ Fragment rebuild(const PackedMatrix& weights, u32 row_tile, u32 step, u32 thread) {
  const u32 number = row_tile * weights.steps + step;
  const FromGlobal packed{weights.tiles + u64{number} * tile::kBytes};
  const FromGlobal side{weights.side + u64{weights.side_starts[number]} * tile::kSideEntryBytes};
  const uint2 table = weights.tables[row_tile * tile::kWarps + thread / kWarpThreads];
  return PaletteTile::rebuild(packed, side, table, Place(thread));
}

// Stores the thread's share of the odd or the even row of its pair.
__device__ void store_row(const Arguments& args, const Fragment& fragment, bool is_odd, u32 step,
                          u64 out_row) {
#pragma unroll
  for (u32 i = 0; i < 2 * tile::kSlices; ++i) {
    const u32 column = step * tile::kColumns + 8 * i + threadIdx.x % 4 * 2;
    const u32(&slice)[4] = fragment.slices[i / 2];
    if (column < args.columns) {
      *reinterpret_cast<u32*>(args.out + out_row * args.out_stride + column) =
          is_odd ? slice[i % 2 * 2 + 1] : slice[i % 2 * 2];
    }
  }
}

// One block for each tile.
extern "C" __global__ void __launch_bounds__(tile::kThreads)
    decode(const __grid_constant__ Arguments args) {
  const u32 row_tile = blockIdx.x / args.weights.steps, step = blockIdx.x % args.weights.steps;
  const Fragment fragment = rebuild(args.weights, row_tile, step, threadIdx.x);
#pragma unroll
  for (u32 r = 0; r < 2; ++r) {
    const u32 row = row_tile * tile::kRows + threadIdx.x / 4 * 2 + r;
    if (row < args.weights.rows) store_row(args, fragment, r, step, row);
  }
}

// One block for each index, and four threads for each step. A bad index ends the program, as it
// does in torch: to report it would take a host synchronisation.
extern "C" __global__ void __launch_bounds__(tile::kThreads)
    gather(const __grid_constant__ Arguments args) {
  const u64 row = args.indices[blockIdx.x];
  if (row >= args.weights.rows) __trap();
  const u32 thread = row % tile::kRows / 2 * 4 + threadIdx.x % 4;
  for (u32 step = threadIdx.x / 4; step < args.weights.steps; step += tile::kThreads / 4) {
    store_row(args, rebuild(args.weights, row / tile::kRows, step, thread), row % 2, step,
              blockIdx.x);
  }
}
