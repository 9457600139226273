// Turns elements into symbols and extra bits, and back. ans_lanes.h includes it.
//
// Both models work on *keys*: an element's magnitude without its zero bits, then its sign.

struct Coded {
  Lanes symbol, extra;  // Only as many low bits of `extra` count as the symbol says.
};

// What a vector of elements adds to its states.
struct Pushes {
  Lanes entry, extra;
};

UNWEIGHT_INLINE Lanes repeat(uint32_t value) { return Lanes{} + value; }
UNWEIGHT_INLINE Signed larger(Signed a, Signed b) { return a > b ? a : b; }
UNWEIGHT_INLINE Signed smaller(Signed a, Signed b) { return a < b ? a : b; }

template <class Type>
struct Keys {
  using Element = Type;
  static constexpr unsigned kSignBit = 8 * sizeof(Element) - 1;

  UNWEIGHT_INLINE explicit Keys(const Header& header)
      : zero_bits(repeat(header.zero_bits)), key_bits(kSignBit + 1 - zero_bits) {}

  UNWEIGHT_INLINE Lanes magnitude(Lanes element) const {
    return (element & ((uint32_t{1} << kSignBit) - 1)) >> zero_bits;
  }
  UNWEIGHT_INLINE Lanes key(Lanes element) const {
    return magnitude(element) << 1 | element >> kSignBit;
  }
  UNWEIGHT_INLINE Lanes element(Lanes key) const { return key >> 1 << zero_bits | key << kSignBit; }

  Lanes zero_bits, key_bits;
};

// The model of `ans` chunks. Mantissas are linear, so where the symbols' edges fall in the
// distribution depends on the scale's two mantissa bits: they are the context.
template <class Element>
struct Scaled : Keys<Element> {
  UNWEIGHT_INLINE explicit Scaled(const Header& header)
      : Keys<Element>(header), low_bits(repeat(header.low_bits() - header.zero_bits + 1)) {}

  UNWEIGHT_INLINE Lanes context(Lanes scale) const { return scale & (kScaleContexts - 1); }
  UNWEIGHT_INLINE Lanes origin(Lanes scale) const {
    return (scale & ~(kScaleContexts - 1)) - kScaleSymbol;
  }
  UNWEIGHT_INLINE Lanes extra_bits(Lanes symbol) const {
    return Signed(symbol) < int{kZeroSymbols} ? Lanes{} : low_bits;
  }

  // Looks up a round's symbols if, as nearly always, it is in one row and from 12 octaves below its
  // scale to 3 above. Then none is a zero or the escape, and they are few enough for registers.
  UNWEIGHT_INLINE bool look_up_near(const uint32_t* table, const uint8_t* values,
                                    const uint8_t* scales, Pushes* pushes) const {
    const int scale = read_unaligned<Element>(scales), context = scale % kScaleContexts;
    const int last_scale = read_unaligned<Element>(scales + (kLanes - 1) * sizeof(Element));
    if (scale != last_scale || scale == context) return false;
    const int lowest = std::max(scale - context - 48, 1);
    table += context * kSymbols + (lowest - (scale - context) + kScaleSymbol);
    Lanes seen{};
    UNWEIGHT_UNROLL
    for (size_t v = 0; v < kLanes / kVectorLanes; ++v) {
      const Lanes key = this->key(widen(values + v * kVectorLanes * sizeof(Element), Element{}));
      const Lanes at = (key >> low_bits) - uint32_t(lowest);
      pushes[v] = {gather_near(table, at), key};
      seen |= at;
    }
    return is_zero(seen & ~(kNearSymbols - 1));
  }

  UNWEIGHT_INLINE Coded split(Lanes key, Lanes scale) const {
    const Lanes symbol = (key >> low_bits) - origin(scale);
    const Lanes near = symbol - kZeroSymbols < kEscape - kZeroSymbols ? symbol : repeat(kEscape);
    return {key < kZeroSymbols ? key : near, key};
  }

  UNWEIGHT_INLINE Lanes join(Coded coded, Lanes scale) const {
    const Lanes key = (coded.symbol + origin(scale)) << low_bits | coded.extra;
    return Signed(coded.symbol) < int{kZeroSymbols} ? coded.symbol : key;
  }

  Lanes low_bits;
};

// The model of `delta` chunks. A symbol says whether the sign changed, whether the magnitude fell,
// and by about how many steps. A step's size, and so the context, is the base's exponent.
template <class Element>
struct Delta : Keys<Element> {
  using Keys<Element>::kSignBit;
  static constexpr int kFineBits = fine_bits(sizeof(Element));

  UNWEIGHT_INLINE explicit Delta(const Header& header)
      : Keys<Element>(header),
        mantissa_bits(repeat(header.mantissa_bits)),
        first_exponent(repeat(header.first_exponent)) {}

  UNWEIGHT_INLINE Lanes context(Lanes base) const {
    const Lanes signless = base & ((uint32_t{1} << kSignBit) - 1);
    const auto exponent = Signed((signless >> mantissa_bits) - first_exponent);
    return Lanes(smaller(larger(exponent, Signed{}), Signed(repeat(kDeltaContexts - 1))));
  }
  UNWEIGHT_INLINE Lanes extra_bits(Lanes symbol) const {
    return Lanes(larger(Signed((symbol & 63) >> kFineBits) - 1, Signed{}));
  }

  UNWEIGHT_INLINE bool look_up_near(const uint32_t*, const uint8_t*, const uint8_t*,
                                    Pushes*) const {
    return false;
  }

  UNWEIGHT_INLINE Coded split(Lanes key, Lanes base) const {
    const auto difference = Signed((key >> 1) - this->magnitude(base));
    const Signed has_fallen = difference >> 31, distance = difference ^ has_fallen;
    // With the bit after the leading one cleared, rounding cannot reach the next power of two.
    const Signed leading = sizeof(Element) == 4 ? distance & ~(distance >> 1) : distance;
    const Signed log2 = (Signed(__builtin_convertvector(leading, Reals)) >> 23) - 127;
    const Signed bits = larger(log2 - kFineBits, Signed{});
    const auto bucket = Lanes((bits << kFineBits) + (distance >> bits) + (has_fallen & 64));
    return {bucket | ((key ^ base >> kSignBit) & 1) << 7, Lanes(distance)};
  }

  UNWEIGHT_INLINE Lanes join(Coded coded, Lanes base) const {
    const Lanes bits = extra_bits(coded.symbol);
    const Lanes distance = ((coded.symbol & 63) - (bits << kFineBits)) << bits | coded.extra;
    const auto has_fallen = Lanes(Signed(coded.symbol << 25) >> 31);
    return (this->magnitude(base) + (distance ^ has_fallen)) << 1 |
           (coded.symbol >> 7 ^ base >> kSignBit);
  }

  Lanes mantissa_bits, first_exponent;
};
