// The matmul for up to four tokens, straight from a Huffman-resident matrix's planes.
// Part of registers.h.

template <size_t kTokens, class PlaneCursor>
void multiply_planes(const float* activations, const coded::Matrix& matrix, size_t row,
                     size_t end_row, Sums out, Extent after) {
  // The processor's own prefetcher does not keep up with this loop, so it asks from far ahead.
  constexpr size_t kAheadBytes = 8 << 10;
  const float* const activations_end = activations + matrix.runs_per_row * kTokens * kRunLanes;
  const auto address_of = [&](size_t row) {
    return reinterpret_cast<uintptr_t>(matrix.payload + matrix.row_offset(row));
  };
  const uintptr_t end = address_of(end_row);
  const Scratch<uint8_t> scratch(PlaneCursor::scratch_bytes(matrix));
  uintptr_t fetched = 0;  // How far the side blocks have been asked for.
  for (size_t number = row / matrix.panel_rows; row < end_row; ++number) {
    coded::Panel panel = matrix.panel(number);
    panel.use_table(coded::in_index_order(panel.header.ranked_table));
    // Each row fetches its share of the next side block, which is about as large as this one.
    const size_t side_bytes = panel.header.side_bytes();
    const size_t share_bytes = round_up(side_bytes / matrix.panel_rows + 1, kCacheLineBytes);
    const auto side = reinterpret_cast<uintptr_t>(panel.side), side_end = side + side_bytes;
    const bool is_first = !fetched;
    fetched = std::max(fetched, side);
    if (fetched < side_end) prefetch_to_l2({fetched, side_end - fetched});
    if (is_first) prefetch_to_l2({address_of(row), kAheadBytes});
    fetched = side_end;
    prefetch(matrix.payload, matrix.header_offset(number + 2));

    const Bytes lookup = load_lookup(panel);
    PlaneCursor cursors[] = {{panel, row, scratch.data()}};
    for (const size_t last = std::min(end_row, panel.end_row); row < last; ++row, ++out.data) {
      if (fetched < side_end + side_bytes) {
        prefetch_to_l2({fetched, share_bytes});
        fetched += share_bytes;
      }
      const bool is_near_end = reinterpret_cast<uintptr_t>(cursors[0].run()) + kAheadBytes >= end;
      const size_t ahead = kAheadBytes + (is_near_end && after.address ? after.address - end : 0);
      const auto prefetch_for = [ahead](const uint8_t* run) __attribute__((always_inline)) {
        prefetch_to_l2({reinterpret_cast<uintptr_t>(run) + ahead, coded::kRunBytes});
      };
      multiply_rows<kTokens>(activations, activations_end, cursors, lookup, prefetch_for, out, 0);
    }
  }
}

using PlanesKernel = void (*)(const float*, const coded::Matrix&, size_t, size_t, Sums, Extent);

template <class PlaneCursor>
constexpr std::array<PlanesKernel, kGroupTokens> kPlanesByTokens{
    &multiply_planes<1, PlaneCursor>, &multiply_planes<2, PlaneCursor>,
    &multiply_planes<3, PlaneCursor>, &multiply_planes<4, PlaneCursor>};

// Returns false, having done nothing, if this processor must transcode the matrix first.
inline bool try_planes(const Pass& pass, const coded::Matrix& matrix, size_t first_row, size_t rows,
                       Sums out, Extent after) {
  PlanesKernel kernel = nullptr;
#ifdef UNWEIGHT_HAS_PDEP
  if (coded::decoder >= coded::Decoder::kPdep) {
    kernel = kPlanesByTokens<coded_decoder::Cursor>[pass.tokens - 1];
  }
#endif
#ifdef UNWEIGHT_HAS_BYTE_EXPAND
  if (coded::decoder == coded::Decoder::kByteExpand) {
    kernel = kPlanesByTokens<coded_expander::Cursor>[pass.tokens - 1];
  }
#endif
  if (kernel) kernel(pass.activations, matrix, first_row, first_row + rows, out, after);
  return kernel;
}
