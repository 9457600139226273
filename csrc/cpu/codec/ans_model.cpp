#include "cpu/codec/ans_model.h"

#include "cpu/codec/ans_numbers.h"

namespace unweight::ans {

void check(const Header& header, size_t source_bytes) {
  require(header.width == 1 || header.width == 2 || header.width == 4, "has an unknown width");
  require(size_t{header.elements} * header.width == source_bytes && source_bytes > 0 &&
              source_bytes <= kMaxChunkSourceBytes,
          "holds the wrong number of weights");
  const int exponent_bits = 8 * header.width - 1 - header.mantissa_bits;
  require(1 <= exponent_bits && exponent_bits <= 8 &&
              header.zero_bits + kSymbolMantissaBits <= header.mantissa_bits,
          "has an unknown type");
  require(header.is_delta() ? header.first_column == 0
                            : header.columns >= kLanes && header.first_column < header.columns,
          "has impossible rows");
}

// A symbol costs kSlotBits and a fraction at most, so under two bytes. A spill stores a vector.
size_t encoded_bound(size_t elements, size_t width) {
  const size_t numbers = kDeltaContexts * 2 * kSymbols + elements / kLanes + 2;
  return round_up(sizeof(Header) + (elements + 2 * kLanes) * (width + 2) +
                      kLanes * sizeof(uint32_t) + numbers * kMaxNumberBytes,
                  kCacheLineBytes);
}

Frequencies normalize(const Counts& counts) {
  // A slot costs every element 1.44 / kSlots bits, and saves each of its own about 10.
  constexpr uint64_t kRarestShareOfSlot = 7;
  const uint64_t total = std::accumulate(counts.begin(), counts.end(), uint64_t{0});
  Counts kept = counts;
  for (size_t symbol = 0; symbol < kEscape; ++symbol) {
    if (uint64_t{kept[symbol]} * kSlots * kRarestShareOfSlot < total) {
      kept[kEscape] += std::exchange(kept[symbol], 0);
    }
  }
  kept[kEscape] += kept[kEscape] == 0;

  Frequencies frequencies{};
  std::vector<uint8_t> used;
  int spare = kSlots;
  for (size_t symbol = 0; symbol < kSymbols; ++symbol) {
    if (!kept[symbol]) continue;
    used.push_back(symbol);
    const uint64_t nearest = (uint64_t{kept[symbol]} * kSlots + total / 2) / (total + 1);
    spare -= frequencies[symbol] = std::max<uint64_t>(nearest, 1);
  }
  // The step between f and f + 1 slots is worth about count / (f + 1/2).
  for (const int step = spare > 0 ? 1 : -1; spare; spare -= step) {
    const auto is_worth_less = [&](uint8_t a, uint8_t b) {
      return uint64_t{kept[a]} * (2 * frequencies[b] + step) <
             uint64_t{kept[b]} * (2 * frequencies[a] + step);
    };
    if (step > 0) {
      ++frequencies[*std::max_element(used.begin(), used.end(), is_worth_less)];
    } else {
      const auto has_last_slot = [&](uint8_t symbol) { return frequencies[symbol] == 1; };
      used.erase(std::remove_if(used.begin(), used.end(), has_last_slot), used.end());
      --frequencies[*std::min_element(used.begin(), used.end(), is_worth_less)];
    }
  }
  return frequencies;
}

uint8_t* Model::write(uint8_t* out) const {
  NumberWriter writer(out);
  for (const Frequencies& table : frequencies) {
    writer.write(kEscape - std::count(table.begin(), table.begin() + kEscape, 0));
    for (uint32_t symbol = 0, next = 0, previous = 0; symbol < kEscape; ++symbol) {
      if (!table[symbol]) continue;
      writer.write(symbol - std::exchange(next, symbol + 1));
      writer.write_step(std::exchange(previous, table[symbol]), table[symbol]);
    }
  }
  int previous = 0;
  for (const int scale : scales) writer.write_step(std::exchange(previous, scale), scale);
  return writer.finish();
}

Model Model::read(const Header& header, const uint8_t* bytes, size_t size) {
  NumberReader reader(bytes, size);
  Model model{std::vector<Frequencies>(header.contexts()), std::vector<uint16_t>(header.rows())};
  for (Frequencies& table : model.frequencies) {
    int spare = kSlots, frequency = 0;
    for (uint32_t left = reader.read(), symbol = 0; left; --left) {
      symbol += reader.read();
      spare -= frequency = reader.read_step(frequency);
      require(symbol < kEscape && frequency > 0 && spare > 0, "has a damaged table");
      table[symbol++] = frequency;
    }
    table[kEscape] = spare;
  }
  int previous = 0;
  for (uint16_t& scale : model.scales) {
    scale = previous = reader.read_step(previous);
    require(uint32_t(previous) <= header.max_scale(), "has a damaged table");
  }
  return model;
}

void fill_encode_table(const Header& header, const Model& model, uint32_t* table) {
  const auto extra_bits = [&](uint32_t symbol) -> uint32_t {
    if (symbol == kEscape) return 8 * header.width - header.zero_bits;
    if (header.is_delta()) return std::max<int>((symbol % 64 >> fine_bits(header.width)) - 1, 0);
    return symbol < kZeroSymbols ? 0 : header.low_bits() - header.zero_bits + 1;
  };
  for (const Frequencies& frequencies : model.frequencies) {
    const auto entry = [&](uint32_t symbol, uint32_t slot) {
      return extra_bits(symbol) << kExtraBitsShift | frequencies[symbol] << kSlotBits | slot;
    };
    const uint32_t escape = kIsEscaped | entry(kEscape, kSlots - frequencies[kEscape]);
    for (uint32_t symbol = 0, slot = 0; symbol < kEscape; slot += frequencies[symbol++]) {
      *table++ = frequencies[symbol] ? entry(symbol, slot) : escape;
    }
    *table++ = escape;
  }
}

void fill_decode_table(const Model& model, uint32_t* table) {
  for (const Frequencies& frequencies : model.frequencies) {
    for (uint32_t symbol = 0; symbol < kSymbols; ++symbol) {
      const uint32_t frequency = frequencies[symbol];
      uint32_t entry = symbol << 2 * kSlotBits | (frequency - 1);
      for (uint32_t rank = 0; rank < frequency; ++rank, entry += kSlots) *table++ = entry;
    }
  }
}

}  // namespace unweight::ans
