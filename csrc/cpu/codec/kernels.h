// The hot loops of the codecs, which per_isa.h defines for each instruction set.
#pragma once

#include "cpu/codec/coded_layout.h"
#include "cpu/codec/huffman_code.h"
#include "cpu/codec/low_rank.h"

namespace unweight {

struct CodecKernels {
  size_t (*huffman_encode)(const uint8_t* source, huffman::Header header, uint8_t* chunk);
  size_t (*huffman_least_bytes)(const uint8_t* source, huffman::Header header);
  void (*huffman_decode)(const uint8_t* chunk, size_t chunk_bytes, uint8_t* out, size_t out_bytes);
  Histogram (*count_high_bytes)(const uint8_t* weights, size_t count);
  size_t (*palette_encode)(const uint8_t* weights, palette::Header header, uint8_t* chunk);
  void (*palette_decode)(const palette::Chunk& chunk, size_t first_row, size_t end_row,
                         uint8_t* out);
  coded::PanelHeader (*panel_encode)(const uint8_t* weights, size_t rows, size_t columns,
                                     uint8_t* runs, uint8_t* side);
  palette::Chunk (*panel_transcode)(const coded::Matrix& matrix, size_t panel, uint8_t* scratch);
  void (*low_rank_predict)(const low_rank::Term& term, const low_rank::Range& range);
  void (*low_rank_compare)(const low_rank::Block& block, const low_rank::Loss& loss,
                           float* residuals, float* weights);
};

}  // namespace unweight
