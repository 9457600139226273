// Where the bytes of a palette chunk lie, and a matrix as a sequence of such chunks.
#pragma once

#include "cpu/common.h"

namespace unweight::palette {

constexpr size_t kRunWeights = 64;
// The run's low bytes, then its codes: weight i in a low nibble, weight i + 32 in the high one.
constexpr size_t kCodeBytes = kRunWeights / 2, kRunBytes = kRunWeights + kCodeBytes;
constexpr size_t kTableEntries = 8;
constexpr uint8_t kSignBit = 0x80;

using Table = std::array<uint8_t, kTableEntries>;

struct Header {
  uint32_t rows;
  uint32_t columns;
  uint32_t verbatim_runs;
  uint32_t reserved;
  Table table;
  uint8_t padding[40];

  size_t runs_per_row() const { return ceil_div(columns, kRunWeights); }
  size_t runs() const { return rows * runs_per_row(); }
  size_t verbatim_bytes_offset() const { return sizeof(Header) + runs() * kRunBytes; }
  size_t verbatim_numbers_offset() const {
    return verbatim_bytes_offset() + verbatim_runs * kRunWeights;
  }
  size_t stored_bytes() const {
    return round_up(verbatim_numbers_offset() + verbatim_runs * sizeof(uint32_t), kCacheLineBytes);
  }
};
static_assert(sizeof(Header) == kCacheLineBytes);

// A header for a chunk of this shape with no verbatim runs. Throws if no chunk has that shape.
Header make_header(size_t rows, size_t columns);

// The eight commonest high bytes, signs aside, from the commonest down.
Table rank_table(const Histogram& high_bytes);

// The same in ascending order, as stored chunks have them.
Table choose_table(const Histogram& high_bytes);

// A chunk whose parts all lie inside the bytes that it was opened on.
struct Chunk {
  Chunk() = default;
  Chunk(const uint8_t* stored, size_t available_bytes, size_t first_row);

  // For bytes that the encoder has just written, which may be more than a stored chunk can hold.
  static Chunk unchecked(const uint8_t* stored, size_t first_row);

  void use_table(const Table& table);

  // The kernels are safe without this, but would rebuild wrong weights.
  void check_verbatim_order() const;

  size_t first_row = 0, end_row = 0, columns, runs_per_row, stored_bytes = 0;
  uint8_t high_byte_of_code[2 * kTableEntries];
  const uint8_t* runs;
  const uint8_t* verbatim_bytes;
  const uint32_t* verbatim_numbers;
  const uint32_t* verbatim_numbers_end;
};

// Walks a chunk's runs in order, and knows when it stands on a verbatim one.
template <size_t kStride>
class RunCursor {
 public:
  RunCursor() = default;
  RunCursor(const Chunk& chunk, size_t row) : chunk_(&chunk) {
    const size_t run = (row - chunk.first_row) * chunk.runs_per_row;
    run_ = chunk.runs + run * kStride;
    // A binary search with no branch to mispredict: panels start a cursor on every row.
    verbatim_ = chunk.verbatim_numbers;
    size_t count = chunk.verbatim_numbers_end - verbatim_;
    for (; count > 1; count -= count / 2) verbatim_ += verbatim_[count / 2] < run ? count / 2 : 0;
    verbatim_ += count && *verbatim_ < run;
    aim();
  }

  const Chunk& chunk() const { return *chunk_; }
  const uint8_t* run() const { return run_; }
  const uint8_t* codes() const { return run_ + kRunWeights; }
  bool on_verbatim() const { return reinterpret_cast<uintptr_t>(run_) == next_verbatim_; }
  bool has_verbatim_within(size_t runs) const {
    return next_verbatim_ - reinterpret_cast<uintptr_t>(run_) < runs * kStride;
  }
  // Call take_verbatim before stepping over a verbatim run.
  void advance(size_t runs = 1) { run_ += runs * kStride; }

  // The high bytes of the verbatim run that the cursor stands on.
  const uint8_t* take_verbatim() {
    const size_t index = verbatim_++ - chunk_->verbatim_numbers;
    aim();
    return chunk_->verbatim_bytes + index * kRunWeights;
  }

 private:
  void aim() {
    prefetch(chunk_->verbatim_bytes, (verbatim_ - chunk_->verbatim_numbers) * kRunWeights);
    next_verbatim_ = verbatim_ == chunk_->verbatim_numbers_end
                         ? 0
                         : reinterpret_cast<uintptr_t>(chunk_->runs) + *verbatim_ * kStride;
  }

  const uint8_t* run_;
  uintptr_t next_verbatim_;
  const uint32_t* verbatim_;
  const Chunk* chunk_;
};
using Cursor = RunCursor<kRunBytes>;

// Chunks of equal width laid end to end, as they lie in an inference bundle. Opening one reads
// only the headers, which is cheap enough to do on every call.
struct Matrix {
  Matrix(const uint8_t* payload, size_t payload_bytes, size_t rows, size_t columns);

  const Chunk& chunk_of(size_t row) const {
    return *std::partition_point(chunks.begin(), chunks.end(),
                                 [row](const Chunk& chunk) { return chunk.end_row <= row; });
  }

  size_t rows, columns, runs_per_row;
  std::vector<Chunk> chunks;
};

}  // namespace unweight::palette
