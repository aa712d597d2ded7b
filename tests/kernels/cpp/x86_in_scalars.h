// The AVX-512, VNNI and AMX intrinsics that the kernels use, lane by lane as Intel's guide defines them. It lets
// their layouts, tiles and arithmetic run on any x86 CPU, with a compiler that knows _Float16.
#ifndef X86_IN_SCALARS
#define X86_IN_SCALARS
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define SIMULATED __attribute__((noinline)) static

template <class T, int COUNT = 16> struct Lanes {
  T at[COUNT];
  template <class Vector> static Lanes of(Vector vector) { return __builtin_bit_cast(Lanes, vector); }
};

template <class Vector> SIMULATED Vector dot_bytes(Vector sums, Vector unsigned_bytes, Vector signed_bytes) {
  constexpr int BYTES = sizeof(Vector);
  auto result = Lanes<int32_t, BYTES / 4>::of(sums);
  const auto a = Lanes<uint8_t, BYTES>::of(unsigned_bytes);
  const auto b = Lanes<int8_t, BYTES>::of(signed_bytes);
  for (int i = 0; i < BYTES; i++) result.at[i / 4] += a.at[i] * b.at[i];
  return __builtin_bit_cast(Vector, result);
}

template <class Vector> SIMULATED Vector dot_shorts(Vector sums, Vector left, Vector right) {
  constexpr int SHORTS = sizeof(Vector) / 2;
  auto result = Lanes<int32_t, SHORTS / 2>::of(sums);
  const auto a = Lanes<int16_t, SHORTS>::of(left), b = Lanes<int16_t, SHORTS>::of(right);
  for (int i = 0; i < SHORTS; i++) result.at[i / 2] += a.at[i] * b.at[i];
  return __builtin_bit_cast(Vector, result);
}

#ifdef SIMULATES_ONLY_AVX_VNNI
#include <immintrin.h>
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 dot_bytes<__m256i>
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpwssd_avx_epi32 dot_shorts<__m256i>
#else

typedef float __m512 __attribute__((vector_size(64)));
typedef short __m512bh __attribute__((vector_size(64)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m128i __attribute__((vector_size(16)));

template <class Result, class To, class From, class Vector> Result convert_lanes(Vector vector) {
  constexpr int COUNT = sizeof(Vector) / sizeof(From);
  Lanes<To, COUNT> to;
  for (int i = 0; i < COUNT; i++) to.at[i] = (To)Lanes<From, COUNT>::of(vector).at[i];
  return __builtin_bit_cast(Result, to);
}

#define _mm512_cvtepu8_epi32 convert_lanes<__m512i, int32_t, uint8_t>
#define _mm512_cvtepi8_epi32 convert_lanes<__m512i, int32_t, int8_t>
#define _mm512_cvtepi8_epi16 convert_lanes<__m512i, int16_t, int8_t>
#define _mm256_cvtepi8_epi16 convert_lanes<__m256i, int16_t, int8_t>
#define _mm512_cvtepu16_epi32 convert_lanes<__m512i, int32_t, uint16_t>
#define _mm512_cvtepi32_epi16 convert_lanes<__m256i, int16_t, int32_t>
#define _mm512_cvtepi32_epi8 convert_lanes<__m128i, int8_t, int32_t>
#define _mm512_cvtph_ps convert_lanes<__m512, float, _Float16>
#define _mm512_cvtps_ph(values, to_nearest) convert_lanes<__m256i, _Float16, float>(values)
#define _mm512_dpbusd_epi32 dot_bytes<__m512i>
#define _mm512_dpwssd_epi32 dot_shorts<__m512i>
#define _mm512_madd_epi16(left, right) dot_shorts(__m512i(), left, right)

SIMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

// To the nearest, with ties to even. Subnormals become zero, and NaN a quiet one.
SIMULATED __m256i _mm512_cvtneps_pbh(__m512 values) {
  Lanes<uint16_t> result;
  for (int i = 0; i < 16; i++) {
    const uint32_t bits = Lanes<uint32_t>::of(values).at[i];
    if (values[i] != values[i]) result.at[i] = bits >> 16 | 0x40;
    else if ((bits & 0x7F800000) == 0) result.at[i] = bits >> 16 & 0x8000;
    else result.at[i] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return __builtin_bit_cast(__m256i, result);
}

SIMULATED __m512i _mm512_maddubs_epi16(__m512i unsigned_bytes, __m512i signed_bytes) {
  const auto a = Lanes<uint8_t, 64>::of(unsigned_bytes);
  const auto b = Lanes<int8_t, 64>::of(signed_bytes);
  Lanes<int16_t, 32> result;
  for (int i = 0; i < 32; i++) {
    const int sum = a.at[2 * i] * b.at[2 * i] + a.at[2 * i + 1] * b.at[2 * i + 1];
    result.at[i] = sum > 32767 ? 32767 : sum < -32768 ? -32768 : sum;
  }
  return __builtin_bit_cast(__m512i, result);
}

SIMULATED __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  const auto widened = [](uint16_t bits) { return __builtin_bit_cast(float, uint32_t(bits) << 16); };
  for (int i = 31; i >= 0; i--) sums[i / 2] += widened(a[i]) * widened(b[i]);
  return sums;
}

// As the hardware does, these fault if the unit is not configured or the tiles' shapes do not fit each other.
struct TileShapes {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static thread_local TileShapes shapes;
static thread_local int32_t tiles[8][16][16];

static int rows_of(int tile) {
  if (shapes.palette != 1 || !shapes.rows[tile] || shapes.rows[tile] > 16 || shapes.row_bytes[tile] > 64) abort();
  return shapes.rows[tile];
}
SIMULATED void _tile_loadconfig(const void* from) { memcpy(&shapes, from, 64); }
SIMULATED void _tile_release() { shapes = {}; }
SIMULATED void _tile_zero(int tile) { memset(tiles[tile], 0, rows_of(tile) * 64); }
SIMULATED void _tile_loadd(int tile, const void* from, long stride) {
  for (int r = 0; r < rows_of(tile); r++) memcpy(tiles[tile][r], (const char*)from + r * stride, shapes.row_bytes[tile]);
}
SIMULATED void _tile_stored(int tile, void* to, long stride) {
  for (int r = 0; r < rows_of(tile); r++) memcpy((char*)to + r * stride, tiles[tile][r], shapes.row_bytes[tile]);
}

template <class Sum, class Step> void multiply_tiles(int sums, int left, int right, Step step) {
  const uint16_t* bytes = shapes.row_bytes;
  if (rows_of(sums) != rows_of(left) || bytes[left] != 4 * rows_of(right) || bytes[sums] != bytes[right]) abort();
  for (int m = 0; m < rows_of(sums); m++) for (int k = 0; k < rows_of(right); k++) {
    Lanes<int32_t> repeated;
    for (int32_t& lane : repeated.at) lane = tiles[left][m][k];
    const Sum sum = step(__builtin_bit_cast(Sum, tiles[sums][m]), __builtin_bit_cast(__m512i, repeated),
                         __builtin_bit_cast(__m512i, tiles[right][k]));
    memcpy(tiles[sums][m], &sum, 64);
  }
}
// The left tile is signed, and the right one unsigned.
SIMULATED void _tile_dpbsud(int sums, int left, int right) {
  multiply_tiles<__m512i>(sums, left, right, [](auto sum, auto a, auto b) { return dot_bytes(sum, b, a); });
}
SIMULATED void _tile_dpbf16ps(int sums, int left, int right) {
  multiply_tiles<__m512>(sums, left, right, [](auto sum, auto a, auto b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); });
}

// No register here is wide enough for the kernels' `asm volatile(...)` constraints.
#define asm
#define volatile(...)
#endif
#endif
