// Turns rebuilt weights into operands, and lays activations out to meet them. Part of matmul.h.

constexpr size_t kRunLanes = palette::kRunWeights / kLaneColumns;
constexpr size_t kRunOperands = kRunLanes / kVectorFloats;

// Putting the lanes back in column order would cost shuffles on every weight; the activations are
// permuted instead, once.
UNWEIGHT_INLINE Floats run_operand(const palette_codec::Run& run, size_t number) {
  constexpr size_t kPerPart = kRunOperands / palette_codec::kRunVectors;
  return operand(join_words_unordered(run.parts[number / kPerPart]), number % kPerPart);
}

// Where each lane of a run in column order lies among its operands, found from a run of column
// numbers.
inline std::array<uint8_t, kRunLanes> find_operand_positions() {
  palette_codec::Run run{};
  for (size_t i = 0; i < palette::kRunWeights; ++i) {
    run.parts[i / kVectorBytes].low[i % kVectorBytes] = i;
  }
  std::array<uint8_t, kRunLanes> positions;
  for (size_t i = 0; i < kRunLanes; ++i) {
    const DoubleWords columns = DoubleWords(run_operand(run, i / kVectorFloats)) >> 16;
    positions[columns[i % kVectorFloats] / kLaneColumns] = i;
  }
  return positions;
}

inline const std::array<uint8_t, kRunLanes>& operand_positions() {
  static const auto positions = find_operand_positions();
  return positions;
}

// Some of a product's tokens, with their activations as one of the two kernels wants them.
struct Pass {
  const Product* product;
  size_t first_token, tokens;
  float* activations;
};

// Where a kernel leaves its results: a row of `stride` for each token.
struct Sums {
  float* data;
  size_t stride;
};

// The BF16 dot product counts subnormal values as zero. That is far off if an activation is one, or
// if it is so large that a subnormal weight matters.
UNWEIGHT_INLINE bool suit_dot_product(const float* activations) {
  constexpr uint32_t kMinNormal = 1 << 23, kLarge = (127 + 64) << 23;
  uint32_t unsuited = 0;
  for (size_t i = 0; i < palette::kRunWeights; ++i) {
    const uint32_t size = read_unaligned<uint32_t>(activations + i) & 0x7FFFFFFF;
    unsuited |= (size - 1 < kMinNormal - 1) | (size >= kLarge);
  }
  return !unsuited;
}

UNWEIGHT_INLINE void prefetch_lines(const void* from, size_t ahead_bytes, size_t bytes) {
  for (size_t i = 0; i < bytes; i += kCacheLineBytes) {
    prefetch(static_cast<const uint8_t*>(from), ahead_bytes + i);
  }
}

// Writes the lanes of a pass's token that meet run `run`, in column order, and returns whether the
// operands can take them. Those past the last column are zero, and the weights there are finite.
UNWEIGHT_INLINE bool read_activations(const Pass& pass, size_t token, size_t run, float* lanes) {
  const Product& product = *pass.product;
  const size_t columns = product.columns(), first = run * palette::kRunWeights;
  token += pass.first_token;
  const Values from =
      product.input + ((product.input_rows ? product.input_rows[token] : token) * columns + first);
  float unpaired[palette::kRunWeights];
  float* const floats = kLaneColumns == 1 ? lanes : unpaired;
  // Tokens take turns, which hides each one's stream from the processor's own prefetcher.
  const size_t run_bytes = palette::kRunWeights * from.value_bytes();
  prefetch_lines(from.data, run_bytes, run_bytes);
  if (columns - first >= palette::kRunWeights) {
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < palette::kRunWeights; i += kVectorFloats) {
      const void* const at = (from + i).data;
      store(floats + i, from.is_bf16 ? widen(static_cast<const uint16_t*>(at)) : load<Floats>(at));
    }
  } else {
    std::fill_n(floats, palette::kRunWeights, 0.0f);
    from.read(columns - first, floats);
  }
  if (kLaneColumns == 1) return true;
  uint16_t pairs[palette::kRunWeights];
  Values{pairs, true}.write(palette::kRunWeights, floats);
  std::memcpy(lanes, pairs, sizeof pairs);
  return suit_dot_product(floats);
}

// A run spans one and a half cache lines, so two requests for each leave no line out.
UNWEIGHT_INLINE void prefetch_run(const uint8_t* run, size_t ahead_bytes) {
  prefetch(run, ahead_bytes);
  prefetch(run, ahead_bytes + kCacheLineBytes);
}
