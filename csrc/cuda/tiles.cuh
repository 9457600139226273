// Rebuilds one thread's share of a tile as BF16, in the order of wgmma's register operand.
#pragma once

#include "ptx.cuh"
#include "tile_layout.h"

// The parts of a packed matrix. Tiles are numbered along the rows of the matrix.
struct PackedMatrix {
  const u8* tiles;
  const uint2* tables;     // Eight high bytes for each slab.
  const u32* side_starts;  // For each tile, and one more: the side entries before it.
  const u8* side;
  u32 rows, steps;  // A step is one tile's worth of columns.
};

// In each slice: two columns of the even row, of the odd row, and both again 8 columns further on.
struct Fragment {
  u32 slices[tile::kSlices][4];
};

struct FromShared {
  Smem base;
  __device__ u32 word(u32 offset) const { return ptx::load_word(base + offset); }
  __device__ uint4 vector(u32 offset) const { return ptx::load_vector(base + offset); }
};

struct FromGlobal {
  const u8* base;
  __device__ u32 word(u32 offset) const { return *reinterpret_cast<const u32*>(base + offset); }
  __device__ uint4 vector(u32 offset) const {
    return *reinterpret_cast<const uint4*>(base + offset);
  }
};

__device__ inline u32 word_of(uint4 v, u32 i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

// Where a thread's share lies in every tile.
struct Place {
  u32 words, flags, pair_bit, earlier_pairs, side;

  __device__ explicit Place(u32 thread)
      : words(thread * tile::kThreadBytes),
        flags(tile::kFlagsOffset + 4 * (thread / kWarpThreads)),
        pair_bit(1u << (thread % kWarpThreads / 4)),
        earlier_pairs(pair_bit - 1),
        side(thread % 4 * tile::kThreadBytes) {}

  // ptxas would sooner work these out again on every step than keep them. It cannot see through a
  // shuffle, even one from each lane to itself.
  __device__ void keep_in_registers() {
    const auto keep = [](u32& value) { value = __shfl_xor_sync(kAllLanes, value, 0); };
    keep(words), keep(flags), keep(pair_bit), keep(earlier_pairs), keep(side);
  }
};

struct PaletteTile {
  static constexpr u32 kBytes = tile::kBytes;
  static constexpr u32 kMostSideBytes = tile::kMostSideBytes;

  template <class Memory>
  static __device__ Fragment rebuild(Memory packed, Memory side, uint2 table, const Place& place) {
    constexpr u32 kSigns = 0x80808080;
    const u32 flags = packed.word(place.flags);
    const uint4 codes = packed.vector(2 * tile::kPlaneBytes + place.words);
    const uint4 low[2] = {packed.vector(place.words),
                          packed.vector(tile::kPlaneBytes + place.words)};
    const bool is_verbatim = flags & place.pair_bit;
    // A selector's top bit asks for the chosen byte's sign, and a table has none. So for a verbatim
    // pair the first look-up gives zero, and the whole code word is kept instead of its signs.
    const u32 blank = is_verbatim ? 0x8888 : 0, kept = is_verbatim ? ~0u : kSigns;
    u32 high[tile::kSlices][2];
#pragma unroll
    for (u32 s = 0; s < tile::kSlices; ++s) {
      const u32 code = word_of(codes, s), indices = ptx::mask_and_merge(code, 0x77777777, blank);
      high[s][0] = ptx::mask_and_merge(code, kept, ptx::permute(table.x, table.y, indices));
      high[s][1] =
          ptx::mask_and_merge(code << 4, kSigns, ptx::permute(table.x, table.y, indices >> 16));
    }
    if (is_verbatim) {
      const u32 entry = (flags >> 8) + __popc(flags & place.earlier_pairs);
      const uint4 rest = side.vector(ptx::multiply_add(entry, tile::kSideEntryBytes, place.side));
#pragma unroll
      for (u32 s = 0; s < tile::kSlices; ++s) high[s][1] = word_of(rest, s);
    }

    Fragment fragment;
#pragma unroll
    for (u32 s = 0; s < tile::kSlices; ++s) {
#pragma unroll
      for (u32 r = 0; r < 4; ++r) {
        fragment.slices[s][r] =
            ptx::permute(word_of(low[r / 2], s), high[s][r / 2], r % 2 ? 0x7362 : 0x5140);
      }
    }
    return fragment;
  }
};

// The benchmark's control: one plane of plain BF16 for each slice, and nothing to rebuild.
struct DenseTile {
  static constexpr u32 kBytes = tile::kSlices * tile::kPlaneBytes;
  static constexpr u32 kMostSideBytes = 0;

  template <class Memory>
  static __device__ Fragment rebuild(Memory packed, Memory, uint2, const Place& place) {
    Fragment fragment;
#pragma unroll
    for (u32 s = 0; s < tile::kSlices; ++s) {
      const uint4 slice = packed.vector(s * tile::kPlaneBytes + place.words);
#pragma unroll
      for (u32 r = 0; r < 4; ++r) fragment.slices[s][r] = word_of(slice, r);
    }
    return fragment;
  }
};
