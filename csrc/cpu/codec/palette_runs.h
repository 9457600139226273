// Reads whole runs. Its includer gives kRunVectors and coded_part for its width of vector.

// A run's weights with their two bytes apart.
struct Run {
  BytePlanes parts[kRunVectors];
};

UNWEIGHT_INLINE Run coded_run(const uint8_t* low, const uint8_t* codes, Bytes lookup) {
  Run run;
  UNWEIGHT_UNROLL
  for (size_t v = 0; v < kRunVectors; ++v) run.parts[v] = coded_part(low, codes, v, lookup);
  return run;
}

template <class AnyCursor>
UNWEIGHT_INLINE Run next_run(AnyCursor& cursor, Bytes lookup) {
  Run run = coded_run(cursor.run(), cursor.codes(), lookup);
  if (__builtin_expect(cursor.on_verbatim(), 0)) {
    const uint8_t* const high = cursor.take_verbatim();
    UNWEIGHT_UNROLL
    for (size_t v = 0; v < kRunVectors; ++v) {
      run.parts[v].high = load<Bytes>(high + v * kVectorBytes);
    }
  }
  cursor.advance();
  return run;
}
