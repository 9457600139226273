// The codecs' kernels. It is included once for each instruction set, inside its namespace.

#include "cpu/codec/vector_histogram.h"

#include "cpu/codec/huffman_decode.h"
#include "cpu/codec/huffman_encode.h"
#include "cpu/codec/low_rank_kernels.h"
#include "cpu/codec/palette_codec.h"

#include "cpu/codec/coded_decode.h"
#include "cpu/codec/coded_encode.h"

constexpr CodecKernels kCodecKernels{huffman_encoder::encode,   huffman_encoder::min_bytes,
                                     huffman_decoder::decode,   count_high_bytes,
                                     palette_codec::encode,     palette_codec::decode_rows,
                                     coded_encoder::encode,     coded_decoder::transcode,
                                     low_rank_kernels::predict, low_rank_kernels::compare};
