// The Huffman code of matrices that are resident on GPUs. Its symbols are pairs of palette
// indices, one in each nibble. Signs are noise and stay raw, so one look-up covers more weights.
#pragma once

#include "cpu/codec/huffman_code.h"
#include "cpu/codec/palette_layout.h"

namespace unweight {

struct Kernels;

constexpr uint8_t kPairIndexBits = 0x77;
constexpr uint8_t kPairSignBits = 0x88;

struct PairCode {
  // Fitted to a sample of the matrix, in which each group of `group_rows` has a ranked table.
  PairCode(const palette::Matrix& matrix, const Kernels& kernels, size_t group_rows);

  huffman::Lengths lengths;  // Every pair has one, sampled or not.
  huffman::Codes codes;
};

}  // namespace unweight
