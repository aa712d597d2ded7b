INLINE Floats fma(Floats a, Floats b, Floats c) { return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE Ints load_bytes(const void* from) { return (Ints)_mm512_cvtepu8_epi32(read<__m128i>(from)); }
INLINE Halves load_signed_bytes(const void* from) { return (Halves)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
INLINE Words widen(Halves values) { return (Words)_mm512_cvtepu16_epi32((__m256i)values); }
INLINE Halves narrow(Words values) { return (Halves)_mm512_cvtepi32_epi16((__m512i)values); }
INLINE Floats from_float16(Halves values) { return (Floats)_mm512_cvtph_ps((__m256i)values); }
INLINE Halves to_float16(Floats values) { return (Halves)_mm512_cvtps_ph((__m512)values, 0); }

// Four unsigned weights times four signed inputs, added to 32 bits.
struct QuadDot {
  using Input = int8_t;
  using Vector = Ints;
  static constexpr int DEPTH = 4, RUN = BLOCK;
  static INLINE void store_inputs(Input* to, Floats codes) { write(to, _mm512_cvtepi32_epi8((__m512i)to_ints(codes))); }
  static INLINE Ints load_weights(const uint8_t* from) { return read<Ints>(from); }
  static INLINE Ints step(Ints sum, Ints weights, Ints inputs) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
  }
  static INLINE Ints finish_run(Ints sum) { return sum; }
};

#define IN_REGISTER(vector) asm volatile("" : "+v"(vector))
