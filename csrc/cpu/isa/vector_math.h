// Elementary functions on vectors. Compiled once for each instruction set: see per_isa.h.

UNWEIGHT_INLINE Floats splat(float value) { return broadcast(&value); }

// Two neighbouring floats, repeated.
UNWEIGHT_INLINE Floats broadcast_pair(const float* pair) {
  return Floats(QuadWords{} + read_unaligned<uint64_t>(pair));
}

// Loads kVectorFloats BF16 values.
UNWEIGHT_INLINE Floats widen(const uint16_t* from) {
  using HalfWords = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
  return Floats(__builtin_convertvector(load<HalfWords>(from), DoubleWords) << 16);
}

UNWEIGHT_INLINE float max_lanes(Floats floats) {
  float largest = floats[0];
  for (size_t i = 1; i < kVectorFloats; ++i) largest = floats[i] > largest ? floats[i] : largest;
  return largest;
}

struct Square {
  Floats rows[kVectorFloats];
};

constexpr auto kLanes = std::make_integer_sequence<uint32_t, kVectorFloats>{};

// In each 2 * kSize lanes, exchanges the upper half of `a` with the lower half of `b`.
template <uint32_t kSize, uint32_t... kLane>
UNWEIGHT_INLINE void swap_lanes(Floats& a, Floats& b, std::integer_sequence<uint32_t, kLane...>) {
  constexpr uint32_t kSecond = kVectorFloats;
  const Floats lower =
      UNWEIGHT_SHUFFLE(DoubleWords, a, b, (kLane & kSize ? kSecond + kLane - kSize : kLane)...);
  b = UNWEIGHT_SHUFFLE(DoubleWords, a, b, (kLane & kSize ? kSecond + kLane : kLane + kSize)...);
  a = lower;
}

// Exchanges the two blocks off the diagonal in each square of twice kSize, and then in smaller
// ones.
template <uint32_t kSize>
UNWEIGHT_INLINE void swap_blocks(Square& square) {
  UNWEIGHT_UNROLL
  for (size_t i = 0; i < kVectorFloats; ++i) {
    if (!(i & kSize)) swap_lanes<kSize>(square.rows[i], square.rows[i + kSize], kLanes);
  }
  if constexpr (kSize > 1) swap_blocks<kSize / 2>(square);
}

// The transpose of the square whose rows begin `stride` apart.
UNWEIGHT_INLINE Square load_transposed(const float* from, size_t stride) {
  Square square;
  UNWEIGHT_UNROLL
  for (size_t i = 0; i < kVectorFloats; ++i) square.rows[i] = load<Floats>(from + i * stride);
  swap_blocks<kVectorFloats / 2>(square);
  return square;
}

// Adds the halves of each 2 * kSize lanes: those of `a` into the lower, and of `b` into the upper.
template <uint32_t kSize, uint32_t... kLane>
UNWEIGHT_INLINE Floats fold(Floats a, Floats b, std::integer_sequence<uint32_t, kLane...>) {
  constexpr uint32_t kSecond = kVectorFloats;
  return UNWEIGHT_SHUFFLE(DoubleWords, a, b, (kLane & kSize ? kSecond + kLane : kLane)...) +
         UNWEIGHT_SHUFFLE(DoubleWords, a, b,
                          (kLane & kSize ? kSecond + kLane - kSize : kLane + kSize)...);
}

template <size_t kCount, uint32_t kSize = kVectorFloats / 2>
UNWEIGHT_INLINE void fold_all(Floats* vectors) {
  UNWEIGHT_UNROLL
  for (size_t i = 0; i < kCount; i += 2) {
    vectors[i / 2] = fold<kSize>(vectors[i], vectors[std::min(i + 1, kCount - 1)], kLanes);
  }
  if constexpr (kSize > 1) fold_all<ceil_div(kCount, 2), kSize / 2>(vectors);
}

// The sum of each vector's lanes. They share shuffles, but each is added in one order at any count.
template <size_t kCount>
UNWEIGHT_INLINE std::array<float, kCount> sum_each(Floats (&vectors)[kCount]) {
  fold_all<kCount>(vectors);
  std::array<float, kCount> sums;
  UNWEIGHT_UNROLL
  for (size_t i = 0; i < kCount; ++i) {
    size_t lane = 0;  // The bits of `i`, reversed.
    UNWEIGHT_UNROLL
    for (size_t bit = 1; bit < kVectorFloats; bit *= 2)
      lane += i & bit ? kVectorFloats / 2 / bit : 0;
    sums[i] = vectors[i / kVectorFloats][lane];
  }
  return sums;
}

// Within 2 units in the last place. Beyond about 87 either way it gives zero or infinity.
UNWEIGHT_INLINE Floats exponential(Floats x) {
  // Adding this leaves an integer in the lowest bits of a float.
  constexpr float kRounder = 0x1.8p23f, kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Floats rounded = multiply_add(x, splat(kLog2E), splat(kRounder)), n = rounded - kRounder;
  const Floats r = multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), x));
  Floats series = splat(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, r, splat(term));
  }
  const Floats result = series * Floats((DoubleWords(rounded) + 127) << 23);
  return x < -87.0f ? Floats{} : x > 88.0f ? splat(__builtin_inff()) : result;
}

// gate = activation(gate) * up. Both have room for whole vectors.
UNWEIGHT_INLINE void apply_gate(float* gate, const float* up, size_t count, Activation activation) {
  // (1 + tanh(u)) / 2 is the sigmoid of 2u, so both activations are g times a sigmoid.
  constexpr float kGeluLinear = 1.5957691216f, kGeluCubic = 0.044715f * kGeluLinear;
  for (size_t i = 0; i < count; i += kVectorFloats) {
    const Floats g = load<Floats>(gate + i);
    const Floats u = activation == Activation::kSilu ? g : g * (kGeluLinear + kGeluCubic * g * g);
    store(gate + i, g / (1.0f + exponential(-u)) * load<Floats>(up + i));
  }
}
