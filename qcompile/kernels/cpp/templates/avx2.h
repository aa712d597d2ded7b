INLINE Floats fma(Floats a, Floats b, Floats c) { return (Floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c); }
INLINE Ints load_bytes(const void* from) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }
INLINE Halves load_signed_bytes(const void* from) { return (Halves)_mm_cvtepi8_epi16(_mm_loadu_si64(from)); }
INLINE Words widen(Halves values) { return (Words)_mm256_cvtepu16_epi32((__m128i)values); }
INLINE __m128i upper(__m256i values) { return _mm256_extracti128_si256(values, 1); }
INLINE __m128i lower(__m256i values) { return _mm256_castsi256_si128(values); }
INLINE Halves narrow(Words values) { return (Halves)_mm_packus_epi32(lower((__m256i)values), upper((__m256i)values)); }
INLINE __m128i to_shorts(Floats codes) {
  const __m256i values = (__m256i)to_ints(codes);
  return _mm_packs_epi32(lower(values), upper(values));
}
INLINE Floats from_float16(Halves values) { return (Floats)_mm256_cvtph_ps((__m128i)values); }
INLINE Halves to_float16(Floats values) { return (Halves)_mm256_cvtps_ph((__m256)values, 0); }

// Four 4-bit weights times four inputs, in two 16-bit sums. A run of 32 reaches 16 * 15 * 127 < 2^15.
struct QuadDot {
  using Input = int8_t;
  using Vector = Ints;
  static constexpr int DEPTH = 4, RUN = 32;
  static INLINE void store_inputs(Input* to, Floats codes) {
    _mm_storeu_si64(to, _mm_packs_epi16(to_shorts(codes), to_shorts(codes)));
  }
  static INLINE Ints load_weights(const uint8_t* from) { return read<Ints>(from); }
  static INLINE Ints step(Ints sum, Ints weights, Ints inputs) {
    return (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs));
  }
  static INLINE Ints finish_run(Ints sum) { return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
};

// Two weights times two inputs, all widened to 16 bits: the byte instruction saturates on 8-bit weights.
struct PairDot {
  using Input = int16_t;
  using Vector = Ints;
  static constexpr int DEPTH = 2, RUN = BLOCK;
  static INLINE void store_inputs(Input* to, Floats codes) { write(to, to_shorts(codes)); }
  static INLINE Ints load_weights(const uint8_t* from) { return (Ints)_mm256_cvtepu8_epi16(read<__m128i>(from)); }
  static INLINE Ints step(Ints sum, Ints weights, Ints inputs) {
    return sum + (Ints)_mm256_madd_epi16((__m256i)weights, (__m256i)inputs);
  }
  static INLINE Ints finish_run(Ints sum) { return sum; }
};

#define IN_REGISTER(vector) asm volatile("" : "+x"(vector))
