#include "cpu/codec/sparse.h"

#include "cpu/codec/ans_numbers.h"

namespace unweight::sparse {
namespace {
using namespace ans;

constexpr size_t kMinElements = 1 << 16;   // Fewer take no time as a delta.
constexpr size_t kElementsPerChange = 32;  // The least, in a whole chunk.
// A Golomb code wastes 0.03 bits on a change, and rANS 0.00035 on every element, for the escape's
// slot. So lists are the smaller while they have this many elements for each change.
constexpr size_t kListedPerChange = 128;
constexpr size_t kLeastPerChange = 32;  // In any one list.

// Each loop runs past its limit by at most a block, and a round.
constexpr size_t kSpareElements = kSelectionBlock + kLanes;

size_t most_selected(size_t elements) { return elements / 2; }

uint8_t exponent_at(const Header& header, const uint8_t* elements, size_t index) {
  const uint32_t sign = uint32_t{1} << (8 * header.width - 1);
  return (element_at(header, elements, index) & ~sign) >> header.mantissa_bits;
}

// How many elements have each exponent in the base, and how many of those changed.
struct Sample {
  Histogram members{}, changes{};
  size_t all_members = 0, all_changes = 0;
};

// It takes scattered strips, and stops early if too many changed.
std::optional<Sample> take_sample(const SparseLoops& loops, const Header& header,
                                  const uint8_t* source, const uint8_t* base) {
  constexpr size_t kStrips = 64, kStripElements = 512, kMemberStride = 16;
  static_assert(kStrips * kStripElements <= kMinElements);
  const size_t spacing = header.elements / kStrips;
  Sample sample;
  sample.all_members = kStrips * kStripElements;
  for (size_t strip = 0; strip < kStrips; ++strip) {
    const size_t first = strip * spacing + strip * 2654435761 % (spacing - kStripElements);
    uint32_t positions[kStripElements + kLanes];
    const size_t at = first * header.width;
    const size_t found = loops.find_changes(source + at, base + at, kStripElements, positions);
    if ((sample.all_changes += found) * kElementsPerChange > sample.all_members) return {};
    for (size_t i = 0; i < found; ++i)
      ++sample.changes[exponent_at(header, base + at, positions[i])];
    for (size_t i = strip % kMemberStride; i < kStripElements; i += kMemberStride) {
      sample.members[exponent_at(header, base + at, i)] += kMemberStride;
    }
  }
  return sample;
}

// The lowest threshold at which the lists repay themselves, with its lists empty. The rare
// exponents at the top share a list, and those at the bottom need none.
std::optional<Selection> choose_lists(const Sample& sample) {
  const size_t few = sample.all_members / 64;
  size_t listed = 0, changed = 0;
  int top = UINT8_MAX;
  for (; listed + sample.members[top] <= few; --top) {
    listed += sample.members[top];
    changed += sample.changes[top];
  }
  int threshold = -1;
  for (int e = top; e >= 0 && top - e < int{kMaxLists} && listed + few < sample.all_members; --e) {
    if (sample.changes[e] * kLeastPerChange > sample.members[e]) break;
    listed += sample.members[e];
    changed += sample.changes[e];
    if (changed * kListedPerChange <= listed) threshold = e;
  }
  if (threshold < 0) return {};
  return Selection{uint8_t(threshold), std::vector<std::vector<uint32_t>>(top - threshold + 1)};
}

uint8_t* write_selection(const Selection& selection, uint8_t* out) {
  NumberWriter writer(out);
  writer.write(selection.threshold);
  writer.write(selection.lists.size() - 1);
  for (const std::vector<uint32_t>& ranks : selection.lists) {
    writer.write(ranks.size());
    if (ranks.empty()) continue;
    // The best divisor is the median gap, which is ln 2 of the mean.
    const Golomb code(std::max<uint64_t>(uint64_t{ranks.back()} * 177 / 256 / ranks.size(), 1));
    writer.write(code.divisor - 1);
    uint32_t next = 0;
    for (const uint32_t rank : ranks) writer.write(rank - std::exchange(next, rank + 1), code);
  }
  return writer.finish();
}

Selection read_selection(NumberReader& reader, size_t most_ranks) {
  const uint32_t threshold = reader.read(), lists = reader.read() + 1;
  require(threshold <= UINT8_MAX && lists <= kMaxLists, "has a damaged list");
  Selection selection{uint8_t(threshold), std::vector<std::vector<uint32_t>>(lists)};
  for (std::vector<uint32_t>& ranks : selection.lists) {
    const uint32_t count = reader.read();
    const Golomb code(count ? reader.read() + 1 : 1);
    for (uint64_t rank = 0; ranks.size() < count; ++rank) {
      rank += reader.read(code);
      require(rank < most_ranks, "has a damaged list");
      ranks.push_back(rank);
    }
    ranks.push_back(UINT32_MAX);
  }
  return selection;
}

// The memory of a `Selected`.
class SelectedMemory {
 public:
  SelectedMemory(size_t most, size_t width)
      : positions_(most + kSpareElements),
        values_((most + kSpareElements) * width),
        guides_((most + kSpareElements) * width) {}

  Selected get() const { return {positions_.data(), values_.data(), guides_.data()}; }

 private:
  Scratch<uint32_t> positions_;
  Scratch<uint8_t> values_, guides_;
};

// Writes the values that differ from their base, so that most of its cache lines stay clean.
void write_changes(const SparseLoops& loops, Selected selected, size_t count, size_t width,
                   uint8_t* out) {
  const Scratch<uint32_t> found(count + kSpareElements);
  const size_t changes = loops.find_changes(selected.values, selected.guides, count, found.data());
  const auto write_as = [&](auto element) {
    for (const uint32_t *place = found.data(), *end = place + changes; place < end; ++place) {
      std::memcpy(out + selected.positions[*place] * sizeof element,
                  selected.values + *place * sizeof element, sizeof element);
    }
  };
  width == 1 ? write_as(uint8_t{}) : width == 2 ? write_as(uint16_t{}) : write_as(uint32_t{});
}

}  // namespace

// A gap takes under three zeros on average, a one, and a remainder of under 24 bits.
size_t encoded_bound(size_t elements, size_t width) {
  const size_t list_bytes =
      (2 + 2 * kMaxLists) * kMaxNumberBytes + 4 * (elements / kElementsPerChange);
  return round_up(list_bytes, kCacheLineBytes) + ans::encoded_bound(most_selected(elements), width);
}

std::optional<size_t> encode(const LaneKernels& kernels, const Header& header,
                             const uint8_t* source, const uint8_t* base, uint8_t* chunk,
                             uint8_t* copy) {
  const size_t elements = header.elements, width = header.width;
  if (std::memcmp(source, base, elements * width) == 0) return 0;
  if (elements < kMinElements) return {};
  const SparseLoops& loops = kernels.of(header).sparse;
  const std::optional<Sample> sample = take_sample(loops, header, source, base);
  std::optional<Selection> selection = sample ? choose_lists(*sample) : std::nullopt;
  if (!selection) return {};

  const size_t most = most_selected(elements);
  const SelectedMemory memory(most, width);
  const Selected selected = memory.get();
  Header delta = header;
  delta.elements = loops.select_changed(header, source, base, *selection, selected, most);
  size_t listed = 0;
  for (const std::vector<uint32_t>& ranks : selection->lists) listed += ranks.size();
  // The sample can miss changes that lie together.
  if (!delta.elements || delta.elements > most || listed * kElementsPerChange > elements) return {};
  uint8_t* const end =
      write(kernels, delta, selected.values, selected.guides, write_selection(*selection, chunk));
  if (copy) write_changes(loops, selected, delta.elements, width, copy);
  return pad_chunk(chunk, end);
}

void decode(const LaneKernels& kernels, const uint8_t* chunk, size_t chunk_bytes,
            const uint8_t* base, uint8_t* out, size_t out_bytes) {
  NumberReader reader(chunk, chunk_bytes);
  const Selection selection = read_selection(reader, out_bytes);
  const uint8_t* const delta = chunk + reader.bytes_read();
  const size_t delta_bytes = chunk_bytes - reader.bytes_read();
  require(delta_bytes >= sizeof(Header), "is cut short");
  Header header = read_unaligned<Header>(delta);
  const size_t count = header.elements, width = header.width;
  header.elements = out_bytes / std::max<size_t>(width, 1);
  check(header, out_bytes);
  require(count <= header.elements, "holds the wrong number of weights");

  const SparseLoops& loops = kernels.of(header).sparse;
  const SelectedMemory memory(count, width);
  const Selected selected = memory.get();
  if (out != base) std::memcpy(out, base, out_bytes);
  require(loops.select_listed(header, out, selection, selected, count) == count,
          "does not fit its base");
  ans::decode(kernels, delta, delta_bytes, selected.guides, selected.values, count * width);
  write_changes(loops, selected, count, width, out);
}

}  // namespace unweight::sparse
