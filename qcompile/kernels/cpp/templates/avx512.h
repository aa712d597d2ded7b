#define X86(operation) _mm512_##operation
#define DOT_BYTES _mm512_dpbusd_epi32
#define DOT_SHORTS _mm512_dpwssd_epi32
#define IN_REGISTER(vector) asm volatile("" : "+v"(vector))
using Register = __m512i;

INLINE Floats fma(Floats a, Floats b, Floats c) { return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE Ints dot_pairs(Ints a, Ints b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE Ints load_bytes(const void* from) { return (Ints)_mm512_cvtepu8_epi32(read<__m128i>(from)); }
INLINE Ints load_signed_codes(const void* from) { return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from)); }
INLINE Shorts load_signed_byte_pairs(const void* from) { return (Shorts)_mm512_cvtepi8_epi16(read<__m256i>(from)); }
INLINE Halves load_signed_bytes(const void* from) { return (Halves)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
INLINE Words widen(Halves values) { return (Words)_mm512_cvtepu16_epi32((__m256i)values); }
INLINE Halves narrow(Words values) { return (Halves)_mm512_cvtepi32_epi16((__m512i)values); }
INLINE void store(int8_t* to, Floats codes) { write(to, _mm512_cvtepi32_epi8((__m512i)to_ints(codes))); }
INLINE Floats from_float16(Halves values) { return (Floats)_mm512_cvtph_ps((__m256i)values); }
INLINE Halves to_float16(Floats values) { return (Halves)_mm512_cvtps_ph((__m512)values, 0); }
