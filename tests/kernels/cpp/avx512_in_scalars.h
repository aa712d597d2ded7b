// The AVX-512 intrinsics that the kernels use, lane by lane as Intel's guide defines them. It lets the
// 16-lane layout, tiles and arithmetic run on any CPU with a compiler that knows _Float16.
#ifndef AVX512_IN_SCALARS
#define AVX512_IN_SCALARS
#include <stdint.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m128i __attribute__((vector_size(16)));

template <class T, int COUNT = 16> struct Lanes {
  T at[COUNT];
  template <class Vector> static Lanes of(Vector vector) { return __builtin_bit_cast(Lanes, vector); }
};

template <class Result, class To, class From, class Vector> Result convert_lanes(Vector vector) {
  Lanes<To> to;
  for (int i = 0; i < 16; i++) to.at[i] = (To)Lanes<From>::of(vector).at[i];
  return __builtin_bit_cast(Result, to);
}

#define _mm512_cvtepu8_epi32 convert_lanes<__m512i, int32_t, uint8_t>
#define _mm256_cvtepi8_epi16 convert_lanes<__m256i, int16_t, int8_t>
#define _mm512_cvtepu16_epi32 convert_lanes<__m512i, int32_t, uint16_t>
#define _mm512_cvtepi32_epi16 convert_lanes<__m256i, int16_t, int32_t>
#define _mm512_cvtepi32_epi8 convert_lanes<__m128i, int8_t, int32_t>
#define _mm512_cvtph_ps convert_lanes<__m512, float, _Float16>
#define _mm512_cvtps_ph(values, to_nearest) convert_lanes<__m256i, _Float16, float>(values)

__attribute__((noinline)) static __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

__attribute__((noinline)) static __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
  auto result = Lanes<int32_t>::of(sums);
  const auto a = Lanes<uint8_t, 64>::of(unsigned_bytes);
  const auto b = Lanes<int8_t, 64>::of(signed_bytes);
  for (int i = 0; i < 64; i++) result.at[i / 4] += a.at[i] * b.at[i];
  return __builtin_bit_cast(__m512i, result);
}

// No register here is wide enough for the kernels' `asm volatile(...)` constraints.
#define asm
#define volatile(...)
#endif
