// The body of every isa/*.cpp. It is included inside that file's namespace, after the vector
// primitives of its instruction set and codec/per_isa.h, and defines kKernels from them.

#include "cpu/isa/vector_math.h"

#include "cpu/engine/per_isa.h"

// The matmul is compiled for one kind of operand: here, FP32.
namespace widened {
constexpr size_t kLaneColumns = 1;  // Weights or activations in each 32 bits.

// One of the vectors that rebuilt weights make. A BF16 is the top half of its FP32, so it is exact.
UNWEIGHT_INLINE Floats operand(WordPair words, size_t number) {
  const auto pairs = DoubleWords(number < 2 ? words.first : words.second);
  return Floats(number % 2 ? pairs & 0xFFFF0000 : pairs << 16);
}

#include "cpu/matmul/matmul.h"
}  // namespace widened

inline void multiply(const std::vector<Product>& products, size_t threads, const Kernels& kernels) {
  widened::try_multiply(products, threads, kernels);  // FP32 operands take every value.
}

constexpr Kernels kKernels{kCodecKernels, kEngineKernels, kName, multiply,
                           widened::are_panels_faster};
