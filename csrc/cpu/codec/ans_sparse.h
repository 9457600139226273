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

  // The processor's own prefetcher stops at the end of each page.
  UNWEIGHT_INLINE void prefetch_after(size_t round) const {
    constexpr size_t kAheadBytes = 2048;
    UNWEIGHT_UNROLL
    for (size_t line = 0; line < sizeof last_; line += kCacheLineBytes) {
      prefetch(elements_, round * sizeof last_ + kAheadBytes + line);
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
UNWEIGHT_INLINE uint8_t exponent_of(Element element, unsigned mantissa_bits) {
  // The mask tells the compiler that the shift fits lanes of the element's own width.
  return Element(element & Element(~Element{0}) >> 1) >> (mantissa_bits & (8 * sizeof element - 1));
}

template <class Element>
UNWEIGHT_INLINE uint64_t differing(const uint8_t* a, const uint8_t* b) {
  uint8_t differs[kLanes];
  for (size_t i = 0; i < kLanes; ++i) {
    differs[i] = element_at<Element>(a, i) != element_at<Element>(b, i);
  }
  return ~bytes_equal(differs, 0);
}

// The exponents of a round.
template <class Element>
struct Exponents {
  UNWEIGHT_INLINE Exponents(const uint8_t* elements, unsigned mantissa_bits) {
    for (size_t i = 0; i < kLanes; ++i) {
      bytes[i] = exponent_of(element_at<Element>(elements, i), mantissa_bits);
    }
  }

  UNWEIGHT_INLINE uint64_t equal(uint8_t exponent) const { return bytes_equal(bytes, exponent); }
  UNWEIGHT_INLINE uint64_t below(uint8_t exponent) const {
    uint8_t clipped[kLanes];
    for (size_t i = 0; i < kLanes; ++i) clipped[i] = bytes[i] < exponent ? bytes[i] : exponent;
    return ~bytes_equal(clipped, exponent);
  }

  uint8_t bytes[kLanes];
};

// Calls `take(place, lane)` for each lane of the set, with places from `first` on, and returns the
// next place. Whole batches spare most mispredictions, and their spare calls are for lane 63.
template <class Take>
UNWEIGHT_INLINE size_t take_each(uint64_t set, size_t first, Take take) {
  const size_t end = first + __builtin_popcountll(set);
  for (; first < end; first += kSelectionBatch) {
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < kSelectionBatch; ++i, set &= set - 1) {
      take(first + i, __builtin_ctzll(set | uint64_t{1} << 63));
    }
  }
  return end;
}

template <class Element>
size_t find_changes(const uint8_t* source, const uint8_t* base, size_t count, uint32_t* positions,
                    size_t most) {
  const Rounds<Element> ours(source, count), theirs(base, count);
  size_t found = 0;
  for (size_t round = 0; round < ours.count() && found <= most; ++round) {
    ours.prefetch_after(round);
    theirs.prefetch_after(round);
    uint64_t set = differing<Element>(ours[round], theirs[round]);
    // Few rounds have over two changes, so those are noted without a branch.
    const size_t end = found + __builtin_popcountll(set);
    UNWEIGHT_UNROLL
    for (size_t i = 0; i < 2; ++i, set &= set - 1) {
      positions[found++] = round * kLanes + __builtin_ctzll(set | uint64_t{1} << 63);
    }
    for (; set; set &= set - 1) positions[found++] = round * kLanes + __builtin_ctzll(set);
    found = end;
  }
  return found;
}

template <class Element>
size_t select_changed(const Header& header, const uint8_t* source, const uint8_t* base,
                      const uint64_t* changed, Selection& selection, Selected out, size_t most) {
  const Rounds<Element> ours(source, header.elements), theirs(base, header.elements);
  const uint8_t mantissa_bits = header.mantissa_bits, threshold = selection.threshold;
  const size_t list_count = selection.lists.size();
  uint8_t exponents_listed[kMaxLists];
  uint32_t seen[kMaxLists]{};
  for (size_t l = 0; l < list_count; ++l) exponents_listed[l] = selection.lists[l].exponent;
  size_t count = 0;
  for (size_t round = 0; round < ours.count() && count <= most; ++round) {
    ours.prefetch_after(round);
    theirs.prefetch_after(round);
    const uint8_t *const our = ours[round], *const their = theirs[round];
    const Exponents<Element> exponents(their, mantissa_bits);
    const uint64_t small = exponents.below(threshold) & ours.unpadded(round);
    uint64_t selected = small;
    for (size_t l = 0; l < list_count; ++l) {
      const uint64_t members = exponents.equal(exponents_listed[l]);
      for (uint64_t set = members & changed[round]; set; set &= set - 1) {
        const uint64_t lowest = set & -set;
        selection.lists[l].ranks.push_back(seen[l] + __builtin_popcountll(members & (lowest - 1)));
        selected |= lowest;
      }
      seen[l] += __builtin_popcountll(members);
    }
    count = take_each(selected, count, [&](size_t place, size_t lane) {
      out.positions[place] = round * kLanes + lane;
      write_unaligned(out.values + place * sizeof(Element), element_at<Element>(our, lane));
      write_unaligned(out.guides + place * sizeof(Element), element_at<Element>(their, lane));
    });
  }
  return count;
}

template <class Element>
size_t select_listed(const Header& header, const uint8_t* base, const Selection& selection,
                     Selected out, size_t most) {
  struct Cursor {
    const uint32_t* rank;
    uint32_t seen;
    uint8_t exponent;
  } cursors[kMaxLists];
  const Rounds<Element> theirs(base, header.elements);
  const uint8_t mantissa_bits = header.mantissa_bits, threshold = selection.threshold;
  const size_t list_count = selection.lists.size();
  for (size_t l = 0; l < list_count; ++l) {
    cursors[l] = {selection.lists[l].ranks.data(), 0, selection.lists[l].exponent};
  }
  size_t count = 0;
  for (size_t round = 0; round < theirs.count() && count <= most; ++round) {
    theirs.prefetch_after(round);
    const uint8_t* const their = theirs[round];
    const Exponents<Element> exponents(their, mantissa_bits);
    uint64_t selected = exponents.below(threshold);
    for (size_t l = 0; l < list_count; ++l) {
      Cursor& cursor = cursors[l];
      uint64_t members = exponents.equal(cursor.exponent);
      const uint32_t end = cursor.seen + __builtin_popcountll(members);
      for (; *cursor.rank < end; ++cursor.rank) {
        for (; cursor.seen < *cursor.rank; ++cursor.seen) members &= members - 1;
        selected |= members & -members;
      }
      cursor.seen = end;
    }
    count = take_each(selected & theirs.unpadded(round), count, [&](size_t place, size_t lane) {
      out.positions[place] = round * kLanes + lane;
      write_unaligned(out.guides + place * sizeof(Element), element_at<Element>(their, lane));
    });
  }
  return count;
}

template <class Element>
constexpr SparseLoops kSparseLoops{find_changes<Element>, select_changed<Element>,
                                   select_listed<Element>};
