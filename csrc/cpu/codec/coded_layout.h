// How a Huffman-resident matrix lies in the CPU's memory. It is private, and never stored.
//
// Ranked by frequency, a palette's entries have shares of about 1/2, 1/4, 1/6 and 1/25, so a unary
// code is nearly their Huffman code. Its bits lie in planes, decoded 64 weights at a time:
//
//   plane 0          for every weight, whether its rank is above 0
//   plane k, 1 to 3  for each weight that is set in plane k - 1, whether its rank is above k
//   planes 4 and 5   for each weight that is set in plane 3, the two bits of its rank - 4
//
// A run keeps its low bytes, its signs and plane 0. The other planes are streams of bits, which
// start anew with each panel of a few rows. The payload is a Header, a PanelHeader for each panel,
// all the runs, and then each panel's side block: the numbers of its verbatim runs, their high
// bytes, and its five streams.
#pragma once

#include <atomic>

#include "cpu/codec/palette_layout.h"

namespace unweight {
struct Kernels;
}

namespace unweight::coded {
using palette::kRunWeights;

// Bit 8k + j of a plane is weight 8j + k, so shifting a plane by j gives a byte to each of eight
// neighbouring weights.
constexpr size_t kSignsOffset = kRunWeights, kFirstPlaneOffset = kSignsOffset + sizeof(uint64_t);
constexpr size_t kRunBytes = kFirstPlaneOffset + sizeof(uint64_t);
constexpr size_t kUnaryPlanes = 4, kStreams = kUnaryPlanes + 1;
// What one unaligned load gives of a stream. A run that has more weights above rank 0 is verbatim.
constexpr unsigned kMaxLoadBits = 57;
// The decoders load whole words, and so read a little past the last stream.
constexpr size_t kTailBytes = kCacheLineBytes;

// The palette index that each rank has when its bits are planes 0 ^ 2 ^ 4, 1 ^ 5, and 3.
constexpr palette::Table kIndexOfRank{0, 1, 3, 2, 6, 7, 4, 5};

inline palette::Table in_index_order(const palette::Table& ranked) {
  palette::Table table;
  for (size_t rank = 0; rank < table.size(); ++rank) table[kIndexOfRank[rank]] = ranked[rank];
  return table;
}

struct Header {
  static constexpr uint64_t kMagic = 0x3173656E616C70;  // "planes1"
  uint64_t magic, rows, columns;
};

// No palette chunk begins so, as it would have too many weights.
inline bool is_coded(const uint8_t* payload, size_t payload_bytes) {
  return payload_bytes >= sizeof(Header) && read_unaligned<Header>(payload).magic == Header::kMagic;
}

struct PanelHeader {
  uint64_t side_offset;
  palette::Table ranked_table;
  uint32_t verbatim_runs;
  uint32_t unary_bytes[kUnaryPlanes - 1];  // Of planes 1 to 3.
  uint32_t plain_bytes;                    // Of plane 4, and of plane 5.
  uint32_t padding;

  size_t stream_bytes(size_t stream) const {
    return stream < kUnaryPlanes - 1 ? unary_bytes[stream] : plain_bytes;
  }
  size_t stream_offset(size_t stream) const {
    size_t offset = verbatim_runs * (sizeof(uint32_t) + kRunWeights);
    for (size_t s = 0; s < stream; ++s) offset += stream_bytes(s);
    return offset;
  }
  size_t side_bytes() const { return round_up(stream_offset(kStreams), sizeof(uint32_t)); }
};

struct Shape {
  Shape(size_t rows, size_t columns)
      : rows(rows),
        columns(columns),
        runs_per_row(ceil_div(columns, kRunWeights)),
        // Enough weights to make up for the header. Both matmuls block rows by 12.
        panel_rows(columns >= 1536  ? 12
                   : columns >= 768 ? 24
                                    : 48) {}

  size_t panels() const { return ceil_div(rows, panel_rows); }
  size_t panel_runs() const { return panel_rows * runs_per_row; }
  size_t rows_of(size_t panel) const { return std::min(panel_rows, rows - panel * panel_rows); }
  size_t header_offset(size_t panel) const { return sizeof(Header) + panel * sizeof(PanelHeader); }
  size_t row_offset(size_t row) const {
    return round_up(header_offset(panels()), kCacheLineBytes) + row * runs_per_row * kRunBytes;
  }
  // A verbatim run takes more than any other can.
  size_t max_side_bytes() const {
    return panel_runs() * (sizeof(uint32_t) + kRunWeights) + 2 * sizeof(uint64_t);
  }
  size_t max_bytes() const { return row_offset(rows) + panels() * max_side_bytes() + kTailBytes; }

  size_t rows, columns, runs_per_row, panel_rows;
};

// A panel as a chunk, whose runs are kRunBytes apart. Its decoder chooses the order of its table.
struct Panel : palette::Chunk {
  size_t run_count() const { return (end_row - first_row) * runs_per_row; }
  const uint8_t* stream(size_t number) const { return side + header.stream_offset(number); }

  PanelHeader header;
  const uint8_t* side;
};

struct Matrix : Shape {
  Matrix(const uint8_t* payload, size_t payload_bytes, size_t rows, size_t columns);

  // Throws unless the decoders can read all of the payload without leaving it.
  void check(size_t payload_bytes) const;

  PanelHeader header(size_t panel) const {
    return read_unaligned<PanelHeader>(payload + header_offset(panel));
  }

  Panel panel(size_t number) const {
    Panel panel;
    panel.header = header(number);
    panel.side = payload + panel.header.side_offset;
    panel.first_row = number * panel_rows;
    panel.end_row = panel.first_row + rows_of(number);
    panel.columns = columns;
    panel.runs_per_row = runs_per_row;
    panel.runs = payload + row_offset(panel.first_row);
    panel.verbatim_numbers = reinterpret_cast<const uint32_t*>(panel.side);
    panel.verbatim_numbers_end = panel.verbatim_numbers + panel.header.verbatim_runs;
    panel.verbatim_bytes = reinterpret_cast<const uint8_t*>(panel.verbatim_numbers_end);
    return panel;
  }

  const uint8_t* payload;
};

// The ways to expand planes, from the slowest. A set of kernels takes the best that it has, up to
// `decoder`, which starts as the best that the processor is fast at.
enum class Decoder { kShuffles, kPdep, kByteExpand };
Decoder best_decoder();
extern std::atomic<Decoder> decoder;

// For each byte of a plane, the place of each set bit among them, and 0x80 for the others.
extern const std::array<std::array<uint8_t, 8>, 256> kPlaces;
// How many are set. Not every processor has a fast count.
extern const std::array<uint8_t, 256> kOnes;

// Fills `out`, which has room for Shape::max_bytes, and returns the bytes used.
size_t pack(const palette::Matrix& matrix, const Kernels& kernels, uint8_t* out, size_t threads);

}  // namespace unweight::coded
