// The body of avx512.cpp. Products and attention take 512-bit vectors, and the codecs 256-bit ones.
// portable.cpp says what each primitive does.

constexpr char kName[] = "avx512";

namespace narrow {
#include "cpu/isa/vector_x86.h"

#include "cpu/codec/per_isa.h"
}  // namespace narrow
using narrow::kCodecKernels;
namespace coded_decoder = narrow::coded_decoder;

constexpr size_t kVectorBytes = 64, kVectorRegisters = 32;
#include "cpu/isa/vector_types.h"

UNWEIGHT_INLINE WordPair join_words_unordered(BytePlanes planes) {
  const auto low = __m512i(planes.low), high = __m512i(planes.high);
  return {Words(_mm512_unpacklo_epi8(low, high)), Words(_mm512_unpackhi_epi8(low, high))};
}

UNWEIGHT_INLINE Floats broadcast(const float* value) { return Floats(_mm512_set1_ps(*value)); }

UNWEIGHT_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  return Floats(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(sum)));
}

UNWEIGHT_INLINE Floats add_products(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

UNWEIGHT_INLINE float sum_lanes(Floats floats) {
  const auto halves = read_unaligned<std::array<narrow::Floats, 2>>(&floats);
  return narrow::sum_lanes(halves[0] + halves[1]);
}

#include "cpu/codec/coded_expand.h"

// What the matmul needs of codec/palette_codec.h, for a vector that holds a whole run.
namespace palette_codec {
using namespace palette;

constexpr size_t kRunVectors = 1;

UNWEIGHT_INLINE Bytes load_lookup(const Chunk& chunk) {
  return Bytes(_mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(chunk.high_byte_of_code)));
}

UNWEIGHT_INLINE Bytes look_up(Bytes table, Bytes codes) {
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
}

UNWEIGHT_INLINE BytePlanes coded_part(const uint8_t* run, const uint8_t* codes, size_t,
                                      Bytes lookup) {
  // Both halves get all the codes. The lower keeps the low nibbles, and the upper the high ones.
  const auto twice = DoubleWords(_mm512_maskz_broadcast_i64x4(0xFF, load<__m256i>(codes)));
  const DoubleWords shifts{0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4};
  return {load<Bytes>(run), look_up(lookup, Bytes(twice >> shifts) & 15)};
}

#include "cpu/codec/palette_runs.h"

UNWEIGHT_INLINE Run next_run(coded_expander::Cursor& cursor, Bytes lookup) {
  const Bytes high = __builtin_expect(cursor.on_verbatim(), 0)
                         ? load<Bytes>(cursor.take_verbatim())
                         : look_up(lookup, cursor.take_codes());
  const Bytes low = load<Bytes>(cursor.run());
  cursor.advance();
  return {{{low, high}}};
}

}  // namespace palette_codec

#include "cpu/isa/per_isa.h"
