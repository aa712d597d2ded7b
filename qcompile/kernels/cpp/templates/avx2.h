#define X86(operation) _mm256_##operation
#define DOT_BYTES _mm256_dpbusd_avx_epi32
#define DOT_SHORTS _mm256_dpwssd_avx_epi32
#define IN_REGISTER(vector) asm volatile("" : "+x"(vector))
using Register = __m256i;

INLINE Floats fma(Floats a, Floats b, Floats c) { return (Floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c); }
INLINE Ints dot_pairs(Ints a, Ints b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE Ints load_bytes(const void* from) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }
INLINE Ints load_signed_codes(const void* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }
INLINE Shorts load_signed_byte_pairs(const void* from) { return (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
INLINE Halves load_signed_bytes(const void* from) { return (Halves)_mm_cvtepi8_epi16(_mm_loadu_si64(from)); }
INLINE Words widen(Halves values) { return (Words)_mm256_cvtepu16_epi32((__m128i)values); }
INLINE __m128i upper(__m256i values) { return _mm256_extracti128_si256(values, 1); }
INLINE __m128i lower(__m256i values) { return _mm256_castsi256_si128(values); }
INLINE Halves narrow(Words values) { return (Halves)_mm_packus_epi32(lower((__m256i)values), upper((__m256i)values)); }
INLINE void store(int8_t* to, Floats codes) {
  const __m256i ints = (__m256i)to_ints(codes);
  const __m128i shorts = _mm_packs_epi32(lower(ints), upper(ints));
  _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}
INLINE Floats from_float16(Halves values) { return (Floats)_mm256_cvtph_ps((__m128i)values); }
INLINE Halves to_float16(Floats values) { return (Halves)_mm256_cvtps_ph((__m256)values, 0); }
