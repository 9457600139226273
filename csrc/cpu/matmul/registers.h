// The matmul for a few tokens: weights are rebuilt in registers and used at once.
// Part of matmul.h.

namespace in_registers {
using namespace palette_codec;

// The sums of four tokens fill the registers. Such groups take turns on weights that the first has
// brought into L2.
constexpr size_t kGroupTokens = 4;
constexpr size_t kCachedBytes = 192 << 10;

// Several streams keep more reads in flight than one does, and eight measured slower than four.
// With two columns in a lane there is so little work for each byte that one stream is fastest.
constexpr size_t kMaxStreams = 4;
constexpr size_t streams_for(size_t tokens) {
  return tokens > 2 ? kMaxStreams / 2 : kLaneColumns == 2 ? 1 : kMaxStreams;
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
        UNWEIGHT_UNROLL
        for (size_t i = 0; i < kRunLanes; ++i) out[positions[i]] = natural[i];
      }
    }
  }
  return fits;
}

// Multiplies one row from each cursor. They share each load of the activations. A row's sum is made
// in one order, whichever cursor reads it and however many go side by side.
template <size_t kTokens, size_t kStreams, class AnyCursor>
UNWEIGHT_INLINE void multiply_rows(const float* x, const float* x_end,
                                   AnyCursor (&cursors)[kStreams], Bytes lookup, size_t ahead_bytes,
                                   Sums out, size_t rows_apart) {
  // The fewest tokens have too few sums to hide the latency of a multiply-add.
  constexpr size_t kSums = kTokens <= kLaneColumns ? 2 : 1;
  Floats sums[kStreams][kTokens][kSums] = {};
  for (; x < x_end; x += kTokens * kRunLanes) {
    UNWEIGHT_UNROLL
    for (size_t s = 0; s < kStreams; ++s) {
      prefetch_run(cursors[s].run(), ahead_bytes);
      const Run run = next_run(cursors[s], lookup);
      UNWEIGHT_UNROLL
      for (size_t v = 0; v < kRunOperands; ++v) {
        const Floats weights = run_operand(run, v);
        UNWEIGHT_UNROLL
        for (size_t t = 0; t < kTokens; ++t) {
          Floats& sum = sums[s][t][v % kSums];
          sum = add_products(weights, load<Floats>(x + t * kRunLanes + v * kVectorFloats), sum);
        }
      }
    }
  }
  UNWEIGHT_UNROLL
  for (size_t s = 0; s < kStreams; ++s) {
    UNWEIGHT_UNROLL
    for (size_t t = 0; t < kTokens; ++t) {
      const Floats sum = kSums == 2 ? sums[s][t][0] + sums[s][t][kSums - 1] : sums[s][t][0];
      out.data[t * out.stride + s * rows_apart] = sum_lanes(sum);
    }
  }
}

// Multiplies kStreams blocks of `block_rows` rows side by side. Each is one unbroken stream of
// memory.
template <size_t kTokens, size_t kStreams>
void multiply_blocks(const float* activations, const Chunk& chunk, size_t first_row,
                     size_t block_rows, Sums out) {
  // Enough to cross into a new page. From further ahead, Zen 4's own prefetcher loses the stream.
  constexpr size_t kPrefetchBytes = kStreams == 1 ? 256 : 384;
  const Bytes lookup = load_lookup(chunk);
  const float* const activations_end = activations + chunk.runs_per_row * kTokens * kRunLanes;
  // The loop asks only for what lies further on. These arrive while the cursors are being found.
  const size_t row_bytes = chunk.runs_per_row * kRunBytes;
  const uint8_t* const start = chunk.runs + (first_row - chunk.first_row) * row_bytes;
  for (size_t offset = 0; offset < kPrefetchBytes; offset += kCacheLineBytes) {
    UNWEIGHT_UNROLL
    for (size_t s = 0; s < kStreams; ++s) prefetch(start, s * block_rows * row_bytes + offset);
  }
  Cursor cursors[kStreams];
  UNWEIGHT_UNROLL
  for (size_t s = 0; s < kStreams; ++s) cursors[s] = Cursor(chunk, first_row + s * block_rows);

  for (size_t row = 0; row < block_rows; ++row) {
    multiply_rows<kTokens>(activations, activations_end, cursors, lookup, kPrefetchBytes,
                           {out.data + row, out.stride}, block_rows);
  }
}

#ifdef UNWEIGHT_HAS_PDEP
// Multiplies straight from a Huffman-resident matrix's planes, as one stream.
template <size_t kTokens>
void multiply_planes(const float* activations, const coded::Matrix& matrix, size_t row,
                     size_t end_row, Sums out) {
  constexpr size_t kPrefetchBytes = 1024;
  const float* const activations_end = activations + matrix.runs_per_row * kTokens * kRunLanes;
  prefetch_to_l2(
      {reinterpret_cast<uintptr_t>(matrix.payload + matrix.row_offset(row)), kPrefetchBytes});
  uintptr_t fetched = 0;  // How far the side blocks have been asked for.
  for (size_t number = row / matrix.panel_rows; row < end_row; ++number) {
    coded::Panel panel = matrix.panel(number);
    panel.use_table(coded::in_index_order(panel.header.ranked_table));
    // Each row fetches its share of the next side block, which is about as large as this one.
    const size_t side_bytes = panel.header.side_bytes();
    const size_t share_bytes = round_up(side_bytes / matrix.panel_rows + 1, kCacheLineBytes);
    const auto side = reinterpret_cast<uintptr_t>(panel.side), side_end = side + side_bytes;
    fetched = std::max(fetched, side);
    if (fetched < side_end) prefetch_to_l2({fetched, side_end - fetched});
    fetched = side_end;
    prefetch(matrix.payload, matrix.header_offset(number + 2));

    const Bytes lookup = load_lookup(panel);
    coded_decoder::Cursor cursors[] = {{panel, row}};
    for (const size_t end = std::min(end_row, panel.end_row); row < end; ++row, ++out.data) {
      if (fetched < side_end + side_bytes) {
        prefetch_to_l2({fetched, share_bytes});
        fetched += share_bytes;
      }
      multiply_rows<kTokens>(activations, activations_end, cursors, lookup, kPrefetchBytes, out, 0);
    }
  }
}
#endif

template <size_t kTokens>
void multiply_group(const float* activations, const Chunk& chunk, size_t row, size_t rows,
                    Sums out) {
  constexpr size_t kStreams = streams_for(kTokens);
  multiply_blocks<kTokens, kStreams>(activations, chunk, row, rows / kStreams, out);
  if (const size_t left = rows % kStreams) {
    multiply_blocks<kTokens, 1>(activations, chunk, row + rows - left, left,
                                {out.data + rows - left, out.stride});
  }
}

inline void multiply(const Pass& pass, const Resident& matrix, const Kernels& kernels,
                     size_t first_row, size_t rows, Sums out) {
#ifdef UNWEIGHT_HAS_PDEP
  // Several groups share the work of transcoding instead.
  if (matrix.coded && pass.tokens <= kGroupTokens && coded::uses_pdep) {
    constexpr std::array<decltype(&multiply_planes<1>), kGroupTokens> kByTokens{
        multiply_planes<1>, multiply_planes<2>, multiply_planes<3>, multiply_planes<4>};
    return kByTokens[pass.tokens - 1](pass.activations, *matrix.coded, first_row, first_row + rows,
                                      out);
  }
#endif
  RowReader reader(matrix, kernels);
  constexpr std::array<decltype(&multiply_group<1>), kGroupTokens> kByTokens{
      multiply_group<1>, multiply_group<2>, multiply_group<3>, multiply_group<4>};
  for (size_t done = 0, count; done < rows; done += count) {
    const Chunk& chunk = reader.chunk_of(first_row + done);
    count = std::min(rows, chunk.end_row - first_row) - done;
    for (size_t group = 0; group < group_count(pass); ++group) {
      const size_t token = group_start(pass, group);
      kByTokens[group_start(pass, group + 1) - token - 1](
          pass.activations + token * chunk.runs_per_row * kRunLanes, chunk, first_row + done, count,
          {out.data + token * out.stride + done, out.stride});
    }
  }
}

}  // namespace in_registers
