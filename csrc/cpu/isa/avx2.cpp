// The kernels for x86-64 with AVX2, FMA and BMI2.
#include "cpu/isa/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

namespace unweight::avx2 {
UNWEIGHT_BEGIN_TARGET("avx2,fma,bmi,bmi2,lzcnt,popcnt")

constexpr char kName[] = "avx2";
#include "cpu/isa/vector_x86.h"

#include "cpu/codec/per_isa.h"
#include "cpu/isa/per_isa.h"

UNWEIGHT_END_TARGET
}  // namespace unweight::avx2
#endif  // __x86_64__

const unweight::Kernels* unweight::avx2_kernels() {
#ifdef __x86_64__
  // Every processor with BMI2 has BMI1, LZCNT and POPCNT.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    return &avx2::kKernels;
  }
#endif
  return nullptr;
}
