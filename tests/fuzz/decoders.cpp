// A libFuzzer target for everything native that reads a bundle's bytes. scripts/fuzz runs it.
//
// An input is a chunk as it would be stored, with no checksum in the way. Every instruction set
// must refuse it or decode it, alike, inside its buffers.
#include <cmath>
#include <cstdlib>

#include "cpu/codec/rice.h"
#include "cpu/codec/sparse.h"
#include "gpu_pack/tile_packer.h"

namespace {
using namespace unweight;
using Buffer = std::vector<uint8_t>;

constexpr size_t kMaxDecodedBytes = 1 << 18;  // Larger ones only slow the search.

Buffer decode_huffman(const Kernels& kernels, const Buffer& stored) {
  require(stored.size() >= sizeof(huffman::Header), "is cut short");
  const auto header = read_unaligned<huffman::Header>(stored.data());
  require(size_t{header.elements} * header.width <= kMaxDecodedBytes, "is large");
  Buffer out(size_t{header.elements} * header.width);
  kernels.huffman_decode(stored.data(), stored.size(), out.data(), out.size());
  return out;
}

// A delta's base is any fixed bytes. tests/fuzz/seeds.py uses the same.
Buffer base_of(size_t bytes) {
  Buffer base(bytes);
  for (size_t i = 0; i < bytes; ++i) base[i] = i % 2 ? 0x38 + i % 7 : i * 37;
  return base;
}

ans::Header ans_header(const Buffer& stored) {
  require(stored.size() >= sizeof(ans::Header), "is cut short");
  return read_unaligned<ans::Header>(stored.data());
}

Buffer decode_ans(const Kernels& kernels, const Buffer& stored) {
  const ans::Header header = ans_header(stored);
  require(size_t{header.elements} * header.width <= kMaxDecodedBytes, "is large");
  Buffer out(size_t{header.elements} * header.width);
  const Buffer base = base_of(out.size());
  ans::decode(ans::lane_kernels(kernels.name), stored.data(), stored.size(),
              header.is_delta() ? base.data() : nullptr, out.data(), out.size());
  return out;
}

// The input's own bytes are the weights, of the type and with the rows that its header gives.
Buffer encode_ans(const Kernels& kernels, const Buffer& input) {
  ans::Header header = ans_header(input);
  header.elements = (input.size() - sizeof header) / std::max<size_t>(header.width, 1);
  const Buffer source(input.end() - header.elements * header.width, input.end());
  ans::check(header, source.size());
  const Buffer base = base_of(source.size());
  Buffer chunk(ans::encoded_bound(header.elements, header.width));
  chunk.resize(ans::encode(ans::lane_kernels(kernels.name), header, source.data(),
                           header.is_delta() ? base.data() : nullptr, chunk.data()));
  try {
    if (source.size() > kMaxDecodedBytes || decode_ans(kernels, chunk) == source) return chunk;
  } catch (const FormatError&) {
  }
  std::abort();
}

constexpr size_t kSparseBytes = kMaxDecodedBytes + 12;  // Its last round is not whole.

Buffer decode_sparse(const Kernels& kernels, const Buffer& stored) {
  static const Buffer base = base_of(kSparseBytes);
  Buffer out(base.size());
  sparse::decode(ans::lane_kernels(kernels.name), stored.data(), stored.size(), base.data(),
                 out.data(), out.size());
  return out;
}

// After a header that gives the type, each four bytes name a byte of the base and a change to it.
Buffer encode_sparse(const Kernels& kernels, const Buffer& input) {
  static const Buffer fixed = base_of(kSparseBytes);
  ans::Header header = ans_header(input);
  require(header.is_delta(), "has rows");
  header.elements = kSparseBytes / std::max<size_t>(header.width, 1);
  ans::check(header, kSparseBytes);
  Buffer base = fixed, source = fixed, chunk(sparse::encoded_bound(header.elements, header.width));
  for (size_t at = sizeof header; at + 4 <= input.size(); at += 4) {
    const auto change = read_unaligned<uint32_t>(&input[at]);
    source[(change >> 8) % source.size()] ^= change & 0xFF;
  }
  const auto size = sparse::encode(ans::lane_kernels(kernels.name), header, source.data(),
                                   base.data(), chunk.data(), base.data());
  chunk.resize(size.value_or(0));
  try {
    if (base == (size ? source : fixed) &&
        (chunk.empty() || decode_sparse(kernels, chunk) == source))
      return chunk;
  } catch (const FormatError&) {
  }
  std::abort();
}

// Seven bytes give a matrix and a range of it, and a term follows, as codec/low_rank.py reads it.
Buffer predict(const Kernels& kernels, const Buffer& input) {
  using namespace low_rank;
  require(input.size() > 9, "is cut short");
  const size_t rank = 1 + input[0], rows = 1 + 2 * input[1], columns = 1 + input[2];
  const auto type_at = [&](size_t at) { return FloatType(input[at] % 3); };
  const size_t first = read_unaligned<uint16_t>(&input[4]) % (rows * columns);
  const size_t count = ceil_div((rows * columns - first) * (1 + input[6]), 256);
  size_t at = 9 + rank;
  require(at < input.size(), "is cut short");
  std::vector<float> left(rank * rows), right(rank * columns);
  at += rice::decode(input.data() + at, input.size() - at, rank, rows, left.data());
  rice::decode(input.data() + at, input.size() - at, rank, columns, right.data());

  Buffer coded(rice::encoded_bound(rank, rows) + sizeof(uint64_t));
  coded.resize(rice::encode(left.data(), rank, rows, coded.data()));
  std::vector<float> again(left.size());
  rice::decode(coded.data(), coded.size(), rank, rows, again.data());
  if (again != left) std::abort();

  for (size_t i = 0; i < left.size(); ++i) {
    left[i] = std::ldexp(left[i], std::clamp<int>(int8_t(input[9 + i / rows]), -100, 64));
  }
  Buffer base(count * width_of(type_at(3))), out(base.size());
  for (size_t i = 0; i < base.size(); ++i) base[i] = input[i % input.size()];
  kernels.low_rank_predict({left.data(), right.data(), rank, rows, columns, type_at(7), type_at(8)},
                           {type_at(3), first, count, base.data(), out.data()});
  return out;
}

void multiply(const Kernels& kernels, const Resident& matrix) {
  constexpr size_t kTokens = 3;
  std::vector<float> x(kTokens * matrix.columns, 1), y(kTokens * matrix.rows);
  for (const Matmul matmul : {Matmul::kRegisters, Matmul::kPanels}) {
    for (const bool is_bf16 : {false, true}) {
      kernels.multiply(
          {{{&matrix}, matrix.rows, kTokens, {x.data(), is_bf16}, {y.data()}, {}, matmul}}, 1,
          kernels);
    }
  }
}

Buffer run_coded(const Kernels& kernels, const Buffer& payload, size_t rows, size_t columns) {
  const Resident matrix(payload.data(), payload.size(), rows, columns, Form::kHuffman);
  matrix.check(payload.size());
  Buffer out(2 * rows * columns);
  decode_rows(matrix, kernels, 0, rows, out.data(), 1);
  multiply(kernels, matrix);
  return out;
}

// A mapped chunk is multiplied and repacked as it lies, so those run on it too.
Buffer decode_palette(const Kernels& kernels, const Buffer& stored) {
  const palette::Chunk chunk(stored.data(), stored.size(), 0);
  const size_t rows = chunk.end_row, columns = chunk.columns;
  const Resident matrix(stored.data(), chunk.stored_bytes, rows, columns, Form::kPalette);
  Buffer out(2 * rows * columns);
  decode_rows(matrix, kernels, 0, rows, out.data(), 1);
  multiply(kernels, matrix);
  chunk.check_verbatim_order();

  for (int decoder = 0; decoder <= int(coded::best_decoder()); ++decoder) {
    coded::decoder = coded::Decoder(decoder);
    Buffer coded(coded::Shape(rows, columns).max_bytes());
    coded.resize(coded::pack(*matrix.palette, kernels, coded.data(), 1));
    coded.shrink_to_fit();
    try {
      if (run_coded(kernels, coded, rows, columns) != out) std::abort();
    } catch (const FormatError&) {
      std::abort();
    }
    // A pickle can bring such a payload too. The chunk's padding says where to damage it.
    const auto header = read_unaligned<palette::Header>(stored.data());
    for (size_t i = 0; i < sizeof header.padding; i += 4) {
      const auto damage = read_unaligned<uint32_t>(header.padding + i);
      coded[(damage >> 8) % coded.size()] ^= damage & 0xFF;
    }
    try {
      run_coded(kernels, coded, rows, columns);
    } catch (const FormatError&) {
    }
  }
  for (const Form form : {Form::kPalette, Form::kHuffman}) {
    Buffer tiles(TileOffsets(rows, columns, form).max_bytes);
    pack_tiles(*matrix.palette, kernels, form, tiles.data(), 1);
  }
  return out;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const Buffer stored(data, data + size);
  for (const auto decode : {decode_huffman, decode_palette, decode_ans, encode_ans, decode_sparse,
                            encode_sparse, predict}) {
    std::vector<Buffer> results;
    for (const Kernels* kernels : available_kernels()) {
      try {
        results.push_back(decode(*kernels, stored));
      } catch (const FormatError&) {
        results.emplace_back();
      }
      if (results.back() != results.front()) std::abort();
    }
  }
  return 0;
}
