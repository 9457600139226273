// Turns rebuilt weights into FP32, and lays activations out to meet them.
// Compiled once for each instruction set: see isa_kernels.h.

constexpr size_t kFloatVectorsPerPart = kVectorBytes / kVectorFloats;

// One of the four FP32 vectors in a part of a run. A BF16 is the top half of its FP32, so this is
// exact. Putting the lanes back in column order would cost shuffles on every weight; the
// activations are permuted instead, once.
UNWEIGHT_INLINE Floats widen(BytePlanes part, size_t quarter) {
  const WordPair words = join_words_unordered(part);
  const auto pairs = DoubleWords(quarter < 2 ? words.first : words.second);
  return Floats(quarter % 2 ? pairs & 0xFFFF0000 : pairs << 16);
}

// The column within a run of each lane that widen gives, found by widening the column numbers.
inline std::array<uint8_t, palette::kRunWeights> widened_columns() {
  std::array<uint8_t, palette::kRunWeights> columns;
  std::iota(columns.begin(), columns.end(), 0);
  for (size_t first = 0; first < columns.size(); first += kVectorBytes) {
    const BytePlanes part{load<Bytes>(&columns[first]), Bytes{}};
    for (size_t quarter = 0; quarter < kFloatVectorsPerPart; ++quarter) {
      const DoubleWords lanes = DoubleWords(widen(part, quarter)) >> 16;
      for (size_t lane = 0; lane < kVectorFloats; ++lane) {
        columns[first + quarter * kVectorFloats + lane] = lanes[lane];
      }
    }
  }
  return columns;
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

// Writes the 64 activations of a pass's token that meet run `run`, in widened order and `stride`
// floats apart. Those past the last column are zero, and the weights that pad a row are finite.
UNWEIGHT_INLINE void gather_activations(const Pass& pass, size_t token, size_t run, float* out,
                                        size_t stride) {
  static const auto kColumns = widened_columns();
  const Product& product = *pass.product;
  const size_t columns = product.columns(), first = run * palette::kRunWeights;
  const size_t count = std::min(palette::kRunWeights, columns - first);
  token += pass.first_token;
  float natural[palette::kRunWeights];
  (product.input + ((product.input_rows ? product.input_rows[token] : token) * columns + first))
      .read(count, natural);
  std::fill(natural + count, natural + palette::kRunWeights, 0.0f);
  UNWEIGHT_UNROLL
  for (size_t i = 0; i < palette::kRunWeights; ++i) out[i * stride] = natural[kColumns[i]];
}

// A run spans one and a half cache lines, so two requests for each leave no line out.
UNWEIGHT_INLINE void prefetch_run(const uint8_t* run, size_t ahead_bytes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(run) + ahead_bytes;
  __builtin_prefetch(reinterpret_cast<const void*>(address));
  __builtin_prefetch(reinterpret_cast<const void*>(address + kCacheLineBytes));
}
