// The body of every isa_*.cpp. It is included inside that file's namespace, after the vector
// primitives of its instruction set, and defines kKernels from them.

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

#include "huffman_decode.h"
#include "huffman_encode.h"
#include "palette_codec.h"

#include "coded_panels.h"
#include "matmul_widen.h"
#include "vector_math.h"

#include "matmul_panels.h"
#include "matmul_registers.h"

#include "attention.h"
#include "matmul.h"

constexpr Kernels kKernels{kName,
                           huffman_encoder::encode,
                           huffman_decoder::decode,
                           palette_codec::encode,
                           palette_codec::decode_rows,
                           coded_panels::encode,
                           coded_panels::transcode,
                           matmul::multiply,
                           dense_multiply,
                           attention::attend};
