// Apple's kernels over the offset layout, which offsets.py defines. metal.py launches them.
//
// A chunk is eight neighbouring weights of one row. A thread takes one chunk of each of a group's
// four rows with three 16-byte loads, and its neighbours take the next chunks.
//
// BF16 values are handled as bits. Threads share sums through threadgroup memory, so no kernel
// depends on SIMD operations or on their width, which a virtual GPU need not have.
#include <metal_stdlib>
using namespace metal;

constant constexpr uint kGroupRows = 4;
constant constexpr uint kChunkWeights = 8;
constant constexpr uint kLanes = 32;            // The threads that share a group in a product.
constant constexpr uint kSumPitch = kLanes + 1; // So that a column of sums spans the banks.
constant constexpr uint kSpareBits = 0x78007800u;
constant constexpr uint kNans = 0x7FC07FC0u;

struct Offsets {
  const device uint4* words;
  const device uint4* bases;
  const device int* starts;
  const device long* positions;
  const device ushort* values;
  uint chunks;  // In a row.
};

// The first arguments of every kernel, and the same as an Offsets.
#define OFFSETS_ARGUMENTS                                                         \
  const device uint4 *words, const device uint4 *bases, const device int *starts, \
      const device long *positions, const device ushort *values, constant long &chunks
#define OFFSETS (Offsets{words, bases, starts, positions, values, uint(chunks)})

struct Chunks {
  uint4 rows[kGroupRows];
};

// The same chunk of each row of a group, with its row's base in the place of each exception.
inline Chunks rebuild(Offsets form, uint group, uint4 bases, uint chunk) {
  const device uint4* words = form.words + ulong(group) * 3 * form.chunks + chunk;
  const uint4 first = words[0], second = words[form.chunks], third = words[2 * form.chunks];
  uint4 fourth = (first & kSpareBits) >> 11u;
  fourth |= (second & kSpareBits) >> 7u;
  fourth |= (third & kSpareBits) >> 3u;
  fourth += kSpareBits;  // A sign in bit 11 carries up to bit 15.
  Chunks out;
  out.rows[0] = (first & ~kSpareBits) + bases.x;
  out.rows[1] = (second & ~kSpareBits) + bases.y;
  out.rows[2] = (third & ~kSpareBits) + bases.z;
  out.rows[3] = (fourth & ~kSpareBits) + bases.w;
  return out;
}

// A rebuilt chunk of `row`, with its exceptions put in. Most groups have none, or one.
inline uint4 with_exceptions(Offsets form, uint row, uint chunk, uint4 bits) {
  const long first = (long(row) * form.chunks + chunk) * kChunkWeights;
  const int end = form.starts[row / kGroupRows + 1];
  int entry = form.starts[row / kGroupRows];
  for (int above = end; entry < above;) {
    const int middle = entry + (above - entry) / 2;
    if (form.positions[middle] < first) {
      entry = middle + 1;
    } else {
      above = middle;
    }
  }
  for (; entry < end && form.positions[entry] < first + kChunkWeights; ++entry) {
    const uint place = uint(form.positions[entry] - first), shift = place % 2 * 16;
    bits[place / 2] = (bits[place / 2] & ~(0xFFFFu << shift)) | uint(form.values[entry]) << shift;
  }
  return bits;
}

// The grid is chunks by groups.
kernel void decode_groups(OFFSETS_ARGUMENTS, device uint4* out, constant long& first_group,
                          uint2 place [[thread_position_in_grid]]) {
  const Offsets form = OFFSETS;
  const uint chunk = place.x, group = uint(first_group) + place.y;
  const Chunks rebuilt = rebuild(form, group, form.bases[group], chunk);
#pragma unroll
  for (uint row = 0; row < kGroupRows; ++row) {
    out[(ulong(place.y) * kGroupRows + row) * form.chunks + chunk] =
        with_exceptions(form, group * kGroupRows + row, chunk, rebuilt.rows[row]);
  }
}

// The grid is chunks by indices. A kernel cannot raise, so an index out of range gives NaNs.
kernel void gather_rows(OFFSETS_ARGUMENTS, device uint4* out, const device long* indices,
                        constant long& rows, uint2 place [[thread_position_in_grid]]) {
  const Offsets form = OFFSETS;
  const long index = indices[place.y];
  uint4 bits = uint4(kNans);
  if (index >= 0 && index < rows) {
    const uint row = uint(index), group = row / kGroupRows;
    const Chunks rebuilt = rebuild(form, group, form.bases[group], place.x);
    bits = with_exceptions(form, row, place.x, rebuilt.rows[row % kGroupRows]);
  }
  out[ulong(place.y) * form.chunks + place.x] = bits;
}

inline float widen(uint bits) { return as_type<float>(bits << 16); }
inline float4 even_values(uint4 chunk) { return as_type<float4>(chunk << 16u); }
inline float4 odd_values(uint4 chunk) { return as_type<float4>(chunk & 0xFFFF0000u); }

// To the nearest BF16, with ties to even.
inline ushort narrow(float value) {
  const uint bits = as_type<uint>(value);
  const bool is_nan = (bits & 0x7FFFFFFFu) > 0x7F800000u;
  return ushort((is_nan ? kNans : bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16);
}

// The products of a group's rows with kTokens inputs. All lanes must call it, and lane
// token * kGroupRows + row gets that product. `sums` has kSumPitch floats for each.
template <uint kTokens>
inline float multiply_group(Offsets form, uint group, const device uint4* x, uint lane,
                            threadgroup float* sums) {
  static_assert(kTokens * kGroupRows <= kLanes, "each product needs a lane to add it up");
  const uint4 bases = form.bases[group];
  float own[kTokens * kGroupRows] = {};
  for (uint chunk = lane; chunk < form.chunks; chunk += kLanes) {
    const Chunks weights = rebuild(form, group, bases, chunk);
#pragma unroll
    for (uint token = 0; token < kTokens; ++token) {
      const uint4 input = x[token * form.chunks + chunk];
#pragma unroll
      for (uint row = 0; row < kGroupRows; ++row) {
        own[token * kGroupRows + row] += dot(even_values(weights.rows[row]), even_values(input)) +
                                         dot(odd_values(weights.rows[row]), odd_values(input));
      }
    }
  }
#pragma unroll
  for (uint product = 0; product < kTokens * kGroupRows; ++product) {
    sums[product * kSumPitch + lane] = own[product];
  }

  // The loop above took each exception for its row's base. No base is larger than most of its
  // row's weights, so taking it out again loses no precision.
  const uint columns = form.chunks * kChunkWeights;
  for (int entry = form.starts[group] + int(lane); entry < form.starts[group + 1];
       entry += int(kLanes)) {
    const uint place = uint(form.positions[entry] - long(group) * kGroupRows * columns);
    const uint row = place / columns, column = place % columns;
    const float missing = widen(form.values[entry]) - widen(bases[row]);
    for (uint token = 0; token < kTokens; ++token) {
      const uint4 input = x[token * form.chunks + column / kChunkWeights];
      const uint pair = input[column % kChunkWeights / 2];
      sums[(token * kGroupRows + row) * kSumPitch + lane] += missing * widen(pair >> column % 2 * 16);
    }
  }

  threadgroup_barrier(mem_flags::mem_threadgroup);
  float total = 0.0f;
  if (lane < kTokens * kGroupRows) {
    for (uint other = 0; other < kLanes; ++other) total += sums[lane * kSumPitch + other];
  }
  return total;
}

// F.linear, with a kernel for each number of tokens so that its sums stay in registers. The grid
// is lanes by groups.
#define MULTIPLY(tokens)                                                                        \
  kernel void multiply_##tokens(OFFSETS_ARGUMENTS, device ushort* out, const device uint4* x,   \
                                const device ushort* biases, constant long& has_biases,         \
                                constant long& rows, uint2 place [[thread_position_in_grid]]) { \
    threadgroup float sums[tokens * kGroupRows * kSumPitch];                                    \
    const float total = multiply_group<tokens>(OFFSETS, place.y, x, place.x, sums);             \
    const uint token = place.x / kGroupRows, row = place.y * kGroupRows + place.x % kGroupRows; \
    if (token < tokens && row < rows) {                                                         \
      out[token * rows + row] = narrow(has_biases ? total + widen(biases[row]) : total);        \
    }                                                                                           \
  }
MULTIPLY(1)
MULTIPLY(2)
MULTIPLY(3)
MULTIPLY(4)
MULTIPLY(5)
MULTIPLY(6)
MULTIPLY(7)
MULTIPLY(8)

// For each route, the product of its expert's matrix with its input, or zeros if it has no expert.
// The grid is lanes, by an expert's groups, by routes.
kernel void multiply_routes(OFFSETS_ARGUMENTS, device ushort* out, const device uint4* x,
                            const device long* chosen, constant long& routes_per_input,
                            constant long& experts, constant long& rows,
                            uint3 place [[thread_position_in_grid]]) {
  threadgroup float sums[kGroupRows * kSumPitch];
  const uint lane = place.x, row = place.y * kGroupRows + lane, route = place.z;
  const long expert = chosen[route];
  float total = 0.0f;
  if (expert >= 0 && expert < experts) {  // All the lanes agree, as the barrier needs.
    const uint group = uint(expert) * ((uint(rows) + kGroupRows - 1) / kGroupRows) + place.y;
    const device uint4* input = x + route / uint(routes_per_input) * chunks;
    total = multiply_group<1>(OFFSETS, group, input, lane, sums);
  }
  if (lane < kGroupRows && row < rows) out[route * rows + row] = narrow(total);
}
