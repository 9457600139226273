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

// Each loop runs past its limit by at most a round, and a batch.
constexpr size_t kSpareElements = kLanes + kSelectionBatch;

size_t most_changes(size_t elements) { return elements / kElementsPerChange; }
size_t most_selected(size_t elements) { return elements / 2; }

uint8_t exponent(const Header& header, uint32_t element) {
  return (element & ~(uint32_t{1} << (8 * header.width - 1))) >> header.mantissa_bits;
}

// A sample spares a dense delta the search for its changes.
bool has_few_changes(const Header& header, const uint8_t* source, const uint8_t* base) {
  constexpr size_t kSamples = 128;
  return count_changed_samples(header, source, base, kSamples) <= 2 * most_changes(kSamples);
}

// The lowest threshold at which the lists repay themselves, with its lists empty.
Selection choose_lists(const Header& header, const uint8_t* base, const Histogram& changes) {
  constexpr size_t kSamples = 1024;
  const size_t stride = header.elements / kSamples;
  Histogram members{};
  for (size_t i = 0; i < kSamples; ++i)
    members[exponent(header, sample_at(header, base, i))] += stride;

  Selection selection{UINT8_MAX, {}};
  size_t listed = 0, changed = 0, lists = 0;
  for (int e = UINT8_MAX; e >= 0; --e) {
    lists += changes[e] > 0;
    if (lists > kMaxLists || changes[e] * kLeastPerChange > members[e] + stride) break;
    listed += members[e];
    changed += changes[e];
    if (changed * kListedPerChange <= listed) selection.threshold = e;
  }
  for (size_t e = selection.threshold; e < changes.size(); ++e) {
    if (changes[e]) selection.lists.push_back({uint8_t(e), {}});
  }
  return selection;
}

uint8_t* write_selection(const Selection& selection, uint8_t* out) {
  NumberWriter writer(out);
  writer.write(selection.threshold);
  writer.write(selection.lists.size());
  uint32_t next_exponent = selection.threshold;
  for (const auto& [exponent, ranks] : selection.lists) {
    writer.write(exponent - std::exchange(next_exponent, exponent + 1));
    writer.write(ranks.size() - 1);
    // The best divisor is the median gap, which is ln 2 of the mean.
    const Golomb code(std::max<uint64_t>(uint64_t{ranks.back()} * 177 / 256 / ranks.size(), 1));
    writer.write(code.divisor - 1);
    uint32_t next = 0;
    for (const uint32_t rank : ranks) writer.write(rank - std::exchange(next, rank + 1), code);
  }
  return writer.finish();
}

// Each list ends with a rank that is never reached.
Selection read_selection(NumberReader& reader, size_t most_ranks) {
  const uint32_t threshold = reader.read(), lists = reader.read();
  require(threshold <= UINT8_MAX && lists <= kMaxLists, "has a damaged list");
  Selection selection{uint8_t(threshold), std::vector<Selection::List>(lists)};
  uint32_t next_exponent = threshold;
  for (auto& [exponent, ranks] : selection.lists) {
    next_exponent += reader.read();
    require(next_exponent <= UINT8_MAX, "has a damaged list");
    exponent = next_exponent++;
    const uint32_t count = reader.read() + 1;
    const Golomb code(reader.read() + 1);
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
  const size_t changes =
      loops.find_changes(selected.values, selected.guides, count, found.data(), count);
  const auto write_as = [&](auto element) {
    for (const uint32_t *place = found.data(), *end = place + changes; place < end; ++place) {
      std::memcpy(out + selected.positions[*place] * sizeof element,
                  selected.values + *place * sizeof element, sizeof element);
    }
  };
  width == 1 ? write_as(uint8_t{}) : width == 2 ? write_as(uint16_t{}) : write_as(uint32_t{});
}

}  // namespace

// A gap takes a remainder's bits, a one, and on average under three zeros.
size_t encoded_bound(size_t elements, size_t width) {
  const size_t list_bytes = (2 + 3 * kMaxLists) * kMaxNumberBytes + 4 * most_changes(elements);
  return round_up(list_bytes, kCacheLineBytes) + ans::encoded_bound(most_selected(elements), width);
}

std::optional<size_t> encode(const LaneKernels& kernels, const Header& header,
                             const uint8_t* source, const uint8_t* base, uint8_t* chunk,
                             uint8_t* copy) {
  const size_t elements = header.elements, width = header.width;
  if (!has_few_changes(header, source, base)) return {};
  const SparseLoops& loops = kernels.of(header).sparse;
  const Scratch<uint32_t> found(most_changes(elements) + kSpareElements);
  uint32_t* const positions = found.data();
  const size_t changes =
      loops.find_changes(source, base, elements, positions, most_changes(elements));
  if (changes == 0) return 0;
  if (changes > most_changes(elements) || elements < kMinElements) return {};

  Histogram changes_by_exponent{};
  std::vector<uint64_t> changed(ceil_div(elements, kLanes));
  for (size_t i = 0; i < changes; ++i) {
    ++changes_by_exponent[exponent(header, element_at(header, base, positions[i]))];
    changed[positions[i] / kLanes] |= uint64_t{1} << positions[i] % kLanes;
  }
  Selection selection = choose_lists(header, base, changes_by_exponent);
  if (selection.threshold == UINT8_MAX) return {};

  const size_t most = most_selected(elements);
  const SelectedMemory memory(most, width);
  const Selected selected = memory.get();
  Header delta = header;
  delta.elements =
      loops.select_changed(header, source, base, changed.data(), selection, selected, most);
  if (delta.elements > most) return {};
  uint8_t* const end =
      write(kernels, delta, selected.values, selected.guides, write_selection(selection, chunk));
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
