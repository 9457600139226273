// How a matrix lies in GPU memory. The host's packer and the kernels both include this, and
// unweight/cuda/triton_kernels.py repeats its numbers. It is private, and never stored.
//
// A tile is 128 rows by 64 columns, held in the order in which 256 threads want it. Warp w owns the
// slab of rows 16w to 16w + 15. Its lane 4g + q owns the pair of rows 2g and 2g + 1, and in each of
// four slices of 16 columns has one word in each of three planes:
//
//   first low    low bytes of (2g, 2q) (2g, 2q + 1) (2g + 1, 2q) (2g + 1, 2q + 1)
//   second low   the same, 8 columns further on
//   codes        nibble i has the table index of weight i of those eight; the top bit of byte i is
//                the sign of weight i, and its bit 3 that of weight 4 + i
//
// If a pair has any weight outside its slab's table it is verbatim. Its code words are then the
// high bytes that go with the first plane, and a side entry has those that go with the second.
//
// The planes are followed by one word for each warp: a bit for each verbatim pair, and above those
// 8 bits the number of side entries that earlier warps of the tile have.
#pragma once

namespace tile {

constexpr unsigned kRows = 128;
constexpr unsigned kColumns = 64;
constexpr unsigned kSlabRows = 16;
constexpr unsigned kWarps = kRows / kSlabRows;
constexpr unsigned kThreads = 32 * kWarps;
constexpr unsigned kSlices = 4;

constexpr unsigned kThreadBytes = 4 * kSlices;
constexpr unsigned kPlaneBytes = kThreads * kThreadBytes;
constexpr unsigned kFlagsOffset = 3 * kPlaneBytes;
constexpr unsigned kBytes = kFlagsOffset + 4 * kWarps;
constexpr unsigned kSideEntryBytes = 4 * kThreadBytes;
constexpr unsigned kMostSideBytes = kRows / 2 * kSideEntryBytes;
static_assert(kBytes % 32 == 0, "bulk copies need 16-byte units, and memory is read in 32s");

}  // namespace tile
