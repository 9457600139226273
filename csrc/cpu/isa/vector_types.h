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

// With memcpy instead, GCC passes an array of sums through the stack on its way to the registers.
template <class Vector>
struct __attribute__((packed, may_alias)) Unaligned {
  Vector vector;
};

template <class Vector>
UNWEIGHT_INLINE Vector load(const void* from) {
  return static_cast<const Unaligned<Vector>*>(from)->vector;
}

template <class Vector>
UNWEIGHT_INLINE void store(void* to, Vector vector) {
  static_cast<Unaligned<Vector>*>(to)->vector = vector;
}
