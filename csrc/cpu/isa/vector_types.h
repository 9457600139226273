// Vectors of kVectorBytes. The compiler gives them arithmetic, shifts and comparisons.

using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
using Words = uint16_t __attribute__((vector_size(kVectorBytes)));
using DoubleWords = uint32_t __attribute__((vector_size(kVectorBytes)));
using QuadWords = uint64_t __attribute__((vector_size(kVectorBytes)));
using Floats = float __attribute__((vector_size(kVectorBytes)));
constexpr size_t kVectorFloats = kVectorBytes / sizeof(float);

// Two forms of kVectorBytes 16-bit words.
struct BytePlanes {
  Bytes low, high;
};
struct WordPair {
  Words first, second;
};

template <class Vector>
UNWEIGHT_INLINE Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
UNWEIGHT_INLINE void store(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}
