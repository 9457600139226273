// The kernels for x86-64 with AVX-512, with and without its BF16 instructions.
#include "cpu/isa/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

namespace unweight::avx512 {

UNWEIGHT_BEGIN_TARGET("avx2,fma,bmi,bmi2,lzcnt,popcnt,avx512f,avx512bw,avx512dq,avx512vl")
#include "cpu/isa/avx512.h"
UNWEIGHT_END_TARGET

UNWEIGHT_BEGIN_TARGET(
    "avx2,fma,bmi,bmi2,lzcnt,popcnt,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#include "cpu/isa/avx512_bf16.h"
UNWEIGHT_END_TARGET

}  // namespace unweight::avx512
#endif  // __x86_64__

const unweight::Kernels* unweight::avx512_kernels() {
#ifdef __x86_64__
  // Every processor with AVX-512 BW has F, DQ and VL.
  if (avx2_kernels() && __builtin_cpu_supports("avx512bw")) return &avx512::kKernels;
#endif
  return nullptr;
}

const unweight::Kernels* unweight::avx512_bf16_kernels() {
#ifdef __x86_64__
  if (avx512_kernels() && __builtin_cpu_supports("avx512bf16")) return &avx512::kBf16Kernels;
#endif
  return nullptr;
}
