// Which block multiplies what. unweight/cuda/schedule.py chooses the numbers.
//
// An output tile is 128 rows by one variant's tokens, and takes `steps` steps along the columns.
// The first `whole_tiles` are dealt out whole, in turn. The steps of the rest are laid end to end
// and cut evenly among `split_blocks` blocks (stream-K), so that no SM idles in the last round.
#pragma once

#include "ptx.cuh"

struct Schedule {
  u32 steps, token_tiles, whole_tiles, split_steps, split_blocks;

  __device__ u32 first_step_of(u32 block) const { return block * split_steps / split_blocks; }
  __device__ u32 owner_of(u32 step) const { return ((step + 1) * split_blocks - 1) / split_steps; }

  // Only a block's first and last spans can be partial, so it has two slots for partial sums.
  __device__ u32 slot_of(u32 block, u32 split_tile) const {
    return 2 * block + (first_step_of(block) < split_tile * steps);
  }
};

// Consecutive steps of one output tile.
struct Span {
  u32 tile, first_step, end_step;
};

// This block's spans. The producer and the consumers each walk them, and so agree on the order.
class Spans {
 public:
  __device__ explicit Spans(const Schedule& s)
      : whole_tile_(blockIdx.x),
        step_(s.first_step_of(min(blockIdx.x, s.split_blocks))),
        end_(s.first_step_of(min(blockIdx.x + 1, s.split_blocks))) {}

  __device__ bool next(const Schedule& s, Span& span) {
    if (whole_tile_ < s.whole_tiles) {
      span = {whole_tile_, 0, s.steps};
      whole_tile_ += gridDim.x;
      return true;
    }
    if (step_ == end_) return false;
    const u32 first = step_ % s.steps, count = min(s.steps - first, end_ - step_);
    span = {s.whole_tiles + step_ / s.steps, first, first + count};
    step_ += count;
    return true;
  }

 private:
  u32 whole_tile_, step_, end_;
};
