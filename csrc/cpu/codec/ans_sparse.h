// The loops that select the elements of a `sparse` chunk. ans_lanes.h includes it.
//
// They take a round of 64 elements at a time, and keep a set of its elements in the bits of a word.

// A chunk's elements by rounds. The last is padded with zeros.
template <class Element>
class Rounds {
 public:
  UNWEIGHT_INLINE Rounds(const uint8_t* elements, size_t count)
      : elements_(elements), whole_(count / kLanes), rest_(count % kLanes) {
    __builtin_memcpy(last_, elements + whole_ * sizeof last_, rest_ * sizeof(Element));
  }

  UNWEIGHT_INLINE size_t count() const { return whole_ + (rest_ > 0); }
  UNWEIGHT_INLINE const uint8_t* operator[](size_t round) const {
    return round < whole_ ? elements_ + round * sizeof last_ : last_;
  }
  UNWEIGHT_INLINE uint64_t unpadded(size_t round) const {
    return round < whole_ ? ~uint64_t{0} : (uint64_t{1} << rest_) - 1;
  }

  // Asks for a half of the same round in the next block. The processor's own prefetcher stops at
  // each page, and asking from several loops keeps the memory busy during all of them.
  UNWEIGHT_INLINE void prefetch_half(size_t round, size_t half) const {
    constexpr size_t kAheadBytes = kSelectionBlock * sizeof(Element), kHalfBytes = sizeof last_ / 2;
    UNWEIGHT_UNROLL
    for (size_t line = 0; line < kHalfBytes; line += kCacheLineBytes) {
      prefetch(elements_, round * sizeof last_ + half * kHalfBytes + kAheadBytes + line);
    }
  }

 private:
  const uint8_t* elements_;
  size_t whole_, rest_;
  uint8_t last_[kLanes * sizeof(Element)]{};
};

template <class Element>
UNWEIGHT_INLINE Element element_at(const uint8_t* elements, size_t index) {
  return read_unaligned<Element>(elements + index * sizeof(Element));
}

template <class Element>
UNWEIGHT_INLINE uint64_t differing(const uint8_t* a, const uint8_t* b) {
  uint8_t differs[kLanes];
  for (size_t i = 0; i < kLanes; ++i) {
    differs[i] = element_at<Element>(a, i) != element_at<Element>(b, i);
  }
  return ~bytes_equal(differs, 0);
}

// The class of each element of a round: 0 below the threshold, and else 1 plus its list's number.
template <class Element>
class Classes {
 public:
  UNWEIGHT_INLINE Classes(const Header& header, const Selection& selection)
      : mantissa_bits_(header.mantissa_bits),
        threshold_(selection.threshold),
        lists_(selection.lists.size()) {}

  UNWEIGHT_INLINE void of(const uint8_t* elements, uint8_t* classes) const {
    constexpr Element kMagnitude = Element(~Element{0}) >> 1;
    // As a loop, the shift would be widened to 32 bits.
    typedef Element Vector __attribute__((vector_size(sizeof(Lanes))));
    Element exponents[kLanes];
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < kLanes; i += sizeof(Vector) / sizeof(Element)) {
      Vector vector;
      __builtin_memcpy(&vector, elements + i * sizeof(Element), sizeof vector);
      vector = (vector & kMagnitude) >> mantissa_bits_;
      __builtin_memcpy(exponents + i, &vector, sizeof vector);
    }
    for (size_t i = 0; i < kLanes; ++i) {
      const uint8_t exponent = exponents[i];
      const uint8_t list = std::min<uint8_t>(exponent - threshold_, lists_ - 1);
      classes[i] = exponent < threshold_ ? 0 : uint8_t(list + 1);
    }
  }

 private:
  uint8_t mantissa_bits_, threshold_, lists_;
};

UNWEIGHT_INLINE size_t append_positions(uint64_t set, size_t round, uint32_t* positions,
                                        size_t count) {
  write_positions(set, round * kLanes, positions + count);
  return count + __builtin_popcountll(set);
}

template <class Element>
size_t find_changes(const uint8_t* source, const uint8_t* base, size_t count, uint32_t* positions) {
  const Rounds<Element> ours(source, count), theirs(base, count);
  size_t found = 0;
  for (size_t round = 0; round < ours.count(); ++round) {
    found =
        append_positions(differing<Element>(ours[round], theirs[round]), round, positions, found);
  }
  return found;
}

// The selected elements are fetched a block at a time, while they are still in the nearest cache.
constexpr size_t kBlockRounds = kSelectionBlock / kLanes;

template <class Element>
size_t select_changed(const Header& header, const uint8_t* source, const uint8_t* base,
                      Selection& selection, Selected out, size_t most) {
  const Rounds<Element> ours(source, header.elements), theirs(base, header.elements);
  const Classes<Element> classifier(header, selection);
  const size_t lists = selection.lists.size(), rounds = ours.count();
  uint32_t seen[kMaxLists]{};
  size_t count = 0;
  for (size_t first = 0; first < rounds && count <= most; first += kBlockRounds) {
    const size_t block_rounds = std::min(kBlockRounds, rounds - first), done = count;
    alignas(kCacheLineBytes) uint8_t classes[kBlockRounds][kLanes];
    uint64_t changed[kBlockRounds];
    for (size_t i = 0, round = first; i < block_rounds; ++i, ++round) {
      ours.prefetch_half(round, 0);
      theirs.prefetch_half(round, 0);
      classifier.of(theirs[round], classes[i]);
      changed[i] = differing<Element>(ours[round], theirs[round]);
    }
    for (size_t i = 0, round = first; i < block_rounds; ++i, ++round) {
      ours.prefetch_half(round, 1);
      theirs.prefetch_half(round, 1);
      const uint64_t small = bytes_equal(classes[i], 0) & ours.unpadded(round);
      count = append_positions(small | changed[i], round, out.positions, count);
    }
    for (size_t list = 0; list < lists; ++list) {
      uint32_t rank = seen[list];
      for (size_t i = 0; i < block_rounds; ++i) {
        const uint64_t members = bytes_equal(classes[i], list + 1);
        for (uint64_t set = members & changed[i]; __builtin_expect(set != 0, 0); set &= set - 1) {
          selection.lists[list].push_back(rank + __builtin_popcountll(members & ~set & (set - 1)));
        }
        rank += __builtin_popcountll(members);
      }
      seen[list] = rank;
    }
    for (size_t place = done; place < count; ++place) {
      const size_t at = out.positions[place];
      write_unaligned(out.values + place * sizeof(Element), element_at<Element>(source, at));
      write_unaligned(out.guides + place * sizeof(Element), element_at<Element>(base, at));
    }
  }
  return count;
}

template <class Element>
size_t select_listed(const Header& header, const uint8_t* base, const Selection& selection,
                     Selected out, size_t most) {
  const Rounds<Element> theirs(base, header.elements);
  const Classes<Element> classifier(header, selection);
  const size_t lists = selection.lists.size(), rounds = theirs.count();
  uint32_t seen[kMaxLists]{}, taken[kMaxLists]{};
  size_t count = 0;
  for (size_t first = 0; first < rounds && count <= most; first += kBlockRounds) {
    const size_t block_rounds = std::min(kBlockRounds, rounds - first), done = count;
    alignas(kCacheLineBytes) uint8_t classes[kBlockRounds][kLanes];
    uint64_t listed[kBlockRounds]{};
    for (size_t i = 0; i < block_rounds; ++i) {
      theirs.prefetch_half(first + i, 0);
      classifier.of(theirs[first + i], classes[i]);
    }
    for (size_t list = 0; list < lists; ++list) {
      const uint32_t* next = selection.lists[list].data() + taken[list];
      uint32_t rank = seen[list];
      for (size_t i = 0; i < block_rounds && *next != UINT32_MAX; ++i) {
        uint64_t members = bytes_equal(classes[i], list + 1);
        const uint32_t end = rank + __builtin_popcountll(members);
        for (; __builtin_expect(*next < end, 0); ++next) {
          for (; rank < *next; ++rank) members &= members - 1;
          listed[i] |= members & -members;
        }
        rank = end;
      }
      seen[list] = rank;
      taken[list] = next - selection.lists[list].data();
    }
    for (size_t i = 0, round = first; i < block_rounds; ++i, ++round) {
      theirs.prefetch_half(round, 1);
      const uint64_t selected = (bytes_equal(classes[i], 0) | listed[i]) & theirs.unpadded(round);
      count = append_positions(selected, round, out.positions, count);
    }
    for (size_t place = done; place < count; ++place) {
      write_unaligned(out.guides + place * sizeof(Element),
                      element_at<Element>(base, out.positions[place]));
    }
  }
  return count;
}

template <class Element>
constexpr SparseLoops kSparseLoops{find_changes<Element>, select_changed<Element>,
                                   select_listed<Element>};
