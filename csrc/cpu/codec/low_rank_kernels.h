// Predicts a matrix from its base and a low-rank term, and prepares one for fitting such a term.
//
// A prediction is the same everywhere. Two factors have 24 bits each, so their product is exact in
// FP64, fused or not. No sum is subnormal, and a subnormal base is too small to move one, so it
// does not matter whether the thread flushes those to zero.

namespace low_rank_kernels {
using namespace low_rank;

using Doubles = double __attribute__((vector_size(kVectorBytes)));
using HalfFloats = float __attribute__((vector_size(kVectorBytes / 2)));
using HalfWords = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
using Integers = int32_t __attribute__((vector_size(kVectorBytes)));
constexpr size_t kVectorDoubles = kVectorBytes / sizeof(double);

constexpr int32_t kMagnitude = 0x7FFFFFFF, kExponent = 0x7F800000;
// As FP32: F16's least normal value, the first power of two above its range, and its change of
// bias.
constexpr int32_t kF16Normal = 113 << 23, kF16Overflow = 143 << 23, kF16Rebias = 112 << 23;

UNWEIGHT_INLINE Integers is_finite(Floats values) {
  return (Integers(values) & kExponent) != kExponent;
}

// To the nearest value of `type`, with ties to even. A NaN gives any value.
UNWEIGHT_INLINE Floats round_to(FloatType type, Floats values) {
  const auto bits = DoubleWords(values);
  if (type == FloatType::kF32) return values;
  if (type == FloatType::kBf16) return Floats((bits + (bits >> 16 & 1) + 0x7FFF) & 0xFFFF0000);
  const auto magnitude = bits & kMagnitude;
  const auto normal = Integers((magnitude + (magnitude >> 13 & 1) + 0xFFF) & 0xFFFFE000);
  // Next to 0.5, FP32 has the spacing of F16's subnormals.
  const auto subnormal = Integers(Floats(magnitude) + 0.5f - 0.5f);
  const Integers rounded = Integers(magnitude) < kF16Normal ? subnormal : normal;
  return Floats((rounded < kF16Overflow ? rounded : kExponent) | Integers(bits ^ magnitude));
}

template <FloatType kType>
UNWEIGHT_INLINE Integers load_elements(const uint8_t* from) {
  if (kType == FloatType::kF32) return load<Integers>(from);
  return __builtin_convertvector(load<HalfWords>(from), Integers);
}

template <FloatType kType>
UNWEIGHT_INLINE void store_elements(uint8_t* to, Integers elements) {
  if (kType == FloatType::kF32) return store(to, elements);
  store(to, __builtin_convertvector(elements, HalfWords));
}

template <FloatType kType>
UNWEIGHT_INLINE Floats value_of(Integers elements) {
  if (kType == FloatType::kF32) return Floats(elements);
  const DoubleWords high = DoubleWords(elements) << 16;
  if (kType == FloatType::kBf16) return Floats(high);
  const Integers magnitude = elements & 0x7FFF, normal = (magnitude << 13) + kF16Rebias;
  const auto subnormal = Integers(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Integers finite = normal < kF16Normal ? subnormal : normal;
  return Floats((normal < kF16Overflow ? finite : kExponent) | Integers(high & 0x80000000));
}

// The inverse of value_of, for finite values of that type.
template <FloatType kType>
UNWEIGHT_INLINE Integers element_of(Floats values) {
  if (kType == FloatType::kF32) return Integers(values);
  const auto high = Integers(DoubleWords(values) >> 16);
  if (kType == FloatType::kBf16) return high;
  const Integers magnitude = Integers(values) & kMagnitude;
  const Integers subnormal = Integers(Floats(magnitude) + 0.5f) & 0x3FF;
  return (magnitude < kF16Normal ? subnormal : (magnitude - kF16Rebias) >> 13) | (high & 0x8000);
}

template <FloatType kType>
UNWEIGHT_INLINE void add_vector(FloatType product_type, FloatType sum_type, const float* products,
                                const uint8_t* base, uint8_t* predicted) {
  const Integers elements = load_elements<kType>(base);
  const Floats before = value_of<kType>(elements);
  const Floats product = round_to(product_type, load<Floats>(products));
  Floats sum = round_to(sum_type, before + product);
  if (sum_type != kType) sum = round_to(kType, sum);
  const Integers is_moved = (product != 0) & is_finite(before) & is_finite(sum);
  store_elements<kType>(predicted, is_moved ? element_of<kType>(sum) : elements);
}

// `products` can be read to the end of a vector.
template <FloatType kType>
void add_to_base(FloatType product_type, FloatType sum_type, const float* products, size_t count,
                 const uint8_t* base, uint8_t* predicted) {
  constexpr size_t kWidth = width_of(kType);
  size_t i = 0;
  for (; i + kVectorFloats <= count; i += kVectorFloats) {
    add_vector<kType>(product_type, sum_type, products + i, base + i * kWidth,
                      predicted + i * kWidth);
  }
  if (i == count) return;
  uint8_t last[kVectorBytes] = {};
  std::memcpy(last, base + i * kWidth, (count - i) * kWidth);
  add_vector<kType>(product_type, sum_type, products + i, last, last);
  std::memcpy(predicted + i * kWidth, last, (count - i) * kWidth);
}

// A tile's sums stay in registers. The right factor is widened a strip of tiles at a time.
constexpr size_t kTileRows = 4, kTileVectors = 3, kTileColumns = kTileVectors * kVectorDoubles;
constexpr size_t kStripColumns = 16 * kTileColumns;
static_assert(kTileRows * kTileVectors + kTileVectors < kVectorRegisters);
using Products = float[kTileRows][kStripColumns + kVectorFloats];

// Copies `count` places of each component in groups of kGroup, with zeros after the last.
template <size_t kGroup>
void widen_groups(const float* factor, size_t length, size_t rank, size_t count, double* out) {
  for (size_t first = 0; first < count; first += kGroup) {
    const size_t size = std::min(kGroup, count - first);
    for (size_t k = 0; k < rank; ++k, out += kGroup) {
      const float* const from = factor + k * length + first;
      if (size == kGroup) {
        std::copy_n(from, kGroup, out);
      } else {
        std::fill(std::copy_n(from, size, out), out + kGroup, 0.0);
      }
    }
  }
}

UNWEIGHT_INLINE void multiply_tile(const double* left, const double* right, size_t rank,
                                   Products& products, size_t column) {
  Doubles sums[kTileRows][kTileVectors]{};
  for (size_t k = 0; k < rank; ++k, left += kTileRows, right += kTileColumns) {
    UNWEIGHT_UNROLL
    for (size_t r = 0; r < kTileRows; ++r) {
      UNWEIGHT_UNROLL
      for (size_t v = 0; v < kTileVectors; ++v) {
        sums[r][v] += left[r] * load<Doubles>(right + v * kVectorDoubles);
      }
    }
  }
  UNWEIGHT_UNROLL
  for (size_t r = 0; r < kTileRows; ++r) {
    UNWEIGHT_UNROLL
    for (size_t v = 0; v < kTileVectors; ++v) {
      store(&products[r][column + v * kVectorDoubles],
            __builtin_convertvector(sums[r][v], HalfFloats));
    }
  }
}

template <FloatType kType>
void predict_as(const Term& term, const Range& range) {
  constexpr size_t kMaxRows = 256;  // Of the left factor, widened at once.
  const size_t end = range.first + range.count, end_row = ceil_div(end, term.columns);
  const Scratch<double> left(kMaxRows * term.rank), right(kStripColumns * term.rank);
  Products products{};
  for (size_t top = range.first / term.columns; top < end_row; top += kMaxRows) {
    const size_t rows = std::min(kMaxRows, end_row - top);
    widen_groups<kTileRows>(term.left + top, term.rows, term.rank, rows, left.data());
    for (size_t strip = 0; strip < term.columns; strip += kStripColumns) {
      const size_t columns = std::min(kStripColumns, term.columns - strip),
                   corner = top * term.columns + strip;
      // A range may be a small part of a long row.
      if (corner >= end || corner + (rows - 1) * term.columns + columns <= range.first) continue;
      widen_groups<kTileColumns>(term.right + strip, term.columns, term.rank, columns,
                                 right.data());
      for (size_t row = 0; row < rows; row += kTileRows) {
        for (size_t column = 0; column < columns; column += kTileColumns) {
          multiply_tile(left.data() + row * term.rank, right.data() + column * term.rank, term.rank,
                        products, column);
        }
        for (size_t r = 0; r < kTileRows; ++r) {
          const size_t start = corner + (row + r) * term.columns;
          const size_t from = std::max(start, range.first), to = std::min(start + columns, end);
          if (from >= to) continue;
          const size_t offset = (from - range.first) * width_of(kType);
          add_to_base<kType>(term.product_type, term.sum_type, products[r] + (from - start),
                             to - from, range.base + offset, range.predicted + offset);
        }
      }
    }
  }
}

inline void predict(const Term& term, const Range& range) {
  (range.type == FloatType::kBf16  ? predict_as<FloatType::kBf16>
   : range.type == FloatType::kF16 ? predict_as<FloatType::kF16>
                                   : predict_as<FloatType::kF32>)(term, range);
}

UNWEIGHT_INLINE Floats at_least(Floats values, float least) {
  return values > least ? values : least;
}

// The slope and the curvature of a loss that is flat far below 0, and x^2 / 2 far above. Its
// curvature rises evenly from -softness to softness.
struct Derivatives {
  Floats slope, curvature;
};

UNWEIGHT_INLINE Derivatives soft_hinge(Floats x, float softness) {
  const Floats past = at_least(x + softness, 0), ramp = past < 2 * softness ? past : 2 * softness;
  const Floats curvature = ramp * (0.5f / softness);
  return {past - ramp + 0.5f * ramp * curvature, curvature};
}

template <FloatType kType>
UNWEIGHT_INLINE void compare_vector(const Loss& loss, const uint8_t* source, const uint8_t* base,
                                    float* residuals, float* weights) {
  const Floats after = value_of<kType>(load_elements<kType>(source));
  const Floats before = value_of<kType>(load_elements<kType>(base));
  const Floats error = after - before - load<Floats>(residuals);
  const auto power_of_two = Floats(Integers(after) & kExponent);
  const Floats slack = at_least(power_of_two * loss.relative_slack, loss.least_slack);
  Derivatives found;
  if (loss.is_hinged) {
    const Derivatives above = soft_hinge(error - slack, loss.softness);
    const Derivatives below = soft_hinge(-error - slack, loss.softness);
    found = {above.slope - below.slope, above.curvature + below.curvature};
  } else {
    const Floats ratio = slack * (1 / loss.softness), weight = 1 / (1 + ratio * ratio);
    found = {error * weight, weight};
  }
  // A NaN fails the comparison too.
  const Integers counts = Floats(Integers(error) & kMagnitude) < loss.max_error;
  store(residuals, Integers(found.slope) & counts);
  store(weights, Integers(found.curvature) & counts);
}

template <FloatType kType>
void compare_as(const Block block, const Loss loss, float* residuals, float* weights) {
  constexpr size_t kWidth = width_of(kType), kRowsAhead = 8;
  const size_t columns = block.columns, rest = columns % kVectorFloats, whole = columns - rest;
  for (size_t row = 0; row < block.rows; ++row, residuals += columns, weights += columns) {
    const uint8_t* const source = block.source + row * block.row_bytes;
    const uint8_t* const base = block.base + row * block.row_bytes;
    for (size_t i = 0; i < whole; i += kVectorFloats) {
      // The processor does not foresee the rows of a narrow block.
      prefetch(source, kRowsAhead * block.row_bytes + i * kWidth);
      prefetch(base, kRowsAhead * block.row_bytes + i * kWidth);
      compare_vector<kType>(loss, source + i * kWidth, base + i * kWidth, residuals + i,
                            weights + i);
    }
    if (!rest) continue;
    uint8_t in[2][kVectorBytes] = {};
    float out[2][kVectorFloats] = {};
    std::memcpy(in[0], source + whole * kWidth, rest * kWidth);
    std::memcpy(in[1], base + whole * kWidth, rest * kWidth);
    std::copy_n(residuals + whole, rest, out[0]);
    compare_vector<kType>(loss, in[0], in[1], out[0], out[1]);
    std::copy_n(out[0], rest, residuals + whole);
    std::copy_n(out[1], rest, weights + whole);
  }
}

// Replaces each element's product, in `residuals`, with the loss's downhill slope there, and writes
// its curvature to `weights`. Both are zero where the error is too large, or is not finite.
inline void compare(const Block& block, const Loss& loss, float* residuals, float* weights) {
  (block.type == FloatType::kBf16  ? compare_as<FloatType::kBf16>
   : block.type == FloatType::kF16 ? compare_as<FloatType::kF16>
                                   : compare_as<FloatType::kF32>)(block, loss, residuals, weights);
}

}  // namespace low_rank_kernels
