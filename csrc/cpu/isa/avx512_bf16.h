// What AVX-512 BF16 adds to avx512.h: a dot product that multiplies two weights in each lane.

// Operands as per_isa.h describes them, with two neighbouring columns of BF16 in a lane.
namespace paired {
constexpr size_t kLaneColumns = 2;

UNWEIGHT_INLINE Floats operand(WordPair words, size_t number) {
  return Floats(number ? words.second : words.first);
}

UNWEIGHT_INLINE Floats add_products(Floats a, Floats b, Floats sum) {
  return Floats(_mm512_dpbf16_ps(__m512(sum), __m512bh(a), __m512bh(b)));
}

#include "cpu/matmul/matmul.h"
}  // namespace paired

inline void multiply_paired(const std::vector<Product>& products, size_t threads,
                            const Kernels& kernels) {
  bool takes_bf16 = true;
  for (const Product& product : products) takes_bf16 &= product.input.is_bf16 || product.may_round;
  if (takes_bf16 && paired::try_multiply(products, threads, kernels)) return;
  multiply(products, threads, kernels);
}

#include "cpu/engine/avx512_bf16.h"

constexpr Kernels kBf16Kernels{kCodecKernels, kBf16EngineKernels, "avx512_bf16", multiply_paired,
                               paired::are_panels_faster};
