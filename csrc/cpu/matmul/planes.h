// The matmul for up to four tokens, straight from a Huffman-resident matrix's planes.
// Part of registers.h.

// Fetches the next panel while this one is multiplied, as the processor's own prefetcher does not
// keep up with that loop.
class NextPanel {
 public:
  // The next side block follows this panel's, and is about as large.
  NextPanel(const coded::Panel& panel, uintptr_t runs)
      : runs_(runs),
        side_(reinterpret_cast<uintptr_t>(panel.side) + panel.header.side_bytes()),
        stream_bytes_(ceil_div(panel.run_count(), kRequestRuns) * kCacheLineBytes),
        side_step_bytes_(ceil_div(panel.header.side_bytes() * kRequestRuns, panel.run_count())) {}

  UNWEIGHT_INLINE void operator()(const uint8_t* run) {
    if (reinterpret_cast<uintptr_t>(run) % kCacheLineBytes >= kCacheLineBytes / kRequestRuns)
      return;
    UNWEIGHT_UNROLL
    for (size_t s = 0; s < kStreams; ++s) prefetch_to_l2({runs_ + s * stream_bytes_, 1});
    runs_ += kCacheLineBytes;
    prefetch_to_l2({side_ += side_step_bytes_, 1});
  }

 private:
  // Four runs fill five lines, so just one of them begins in a line's first quarter. That one asks
  // for a line of each of five streams, which keep more reads in flight than one stream does.
  static constexpr size_t kRequestRuns = 4, kStreams = 5;
  static_assert(kRequestRuns * coded::kRunBytes == kStreams * kCacheLineBytes);

  uintptr_t runs_, side_;
  size_t stream_bytes_, side_step_bytes_;
};

template <size_t kTokens, class PlaneCursor>
void multiply_planes(const float* activations, const coded::Matrix& matrix, size_t row,
                     size_t end_row, Sums out, Extent after) {
  const float* const activations_end = activations + matrix.runs_per_row * kTokens * kRunLanes;
  const Scratch<uint8_t> scratch(PlaneCursor::scratch_bytes(matrix));
  const size_t first_number = row / matrix.panel_rows;
  for (size_t number = first_number; row < end_row; ++number) {
    coded::Panel panel = matrix.panel(number);
    panel.use_table(coded::in_index_order(panel.header.ranked_table));
    if (number == first_number) {
      prefetch_to_l2({reinterpret_cast<uintptr_t>(panel.side), panel.header.side_bytes()});
    }
    prefetch(matrix.payload, matrix.header_offset(number + 2));
    const auto following =
        reinterpret_cast<uintptr_t>(matrix.payload + matrix.row_offset(panel.end_row));
    NextPanel next(panel, panel.end_row >= end_row && after.address ? after.address : following);

    const Bytes lookup = load_lookup(panel);
    PlaneCursor cursors[] = {{panel, row, scratch.data()}};
    for (const size_t last = std::min(end_row, panel.end_row); row < last; ++row, ++out.data) {
      multiply_rows<kTokens>(activations, activations_end, cursors, lookup, next, out, 0);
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
