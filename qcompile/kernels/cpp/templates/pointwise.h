// Loads, stores and the functions that epilogues call, on fp32 vectors.

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const BFloat16* from) { return (Floats)(widen(read<Halves>(from)) << 16); }
INLINE Floats load(const Float16* from) { return from_float16(read<Halves>(from)); }
// Moved into an fp16, an e4m3 value is 256 times too small, which its scale has to make up for.
INLINE Floats load(const Float8* from) { return from_float16(load_signed_bytes(from) << 7 & 0xBF80); }
INLINE Floats load(const int8_t* from) { return to_floats(load_signed_codes(from)); }
INLINE Floats load(const bool* from) { return to_floats(load_bytes(from)); }

INLINE void store(float* to, Floats values) { write(to, values); }
INLINE void store(Float16* to, Floats values) { write(to, to_float16(values)); }
{% if isa.has_bf16 %}
INLINE void store(BFloat16* to, Floats values) { write(to, _mm512_cvtneps_pbh((__m512)values)); }
{% else %}
INLINE Words with_bfloat16_on_top(Floats values) {
  const Words bits = (Words)values;
  return values == values ? bits + 0x7FFF + (bits >> 16 & 1) : Words() + 0x7FC00000;
}
INLINE void store(BFloat16* to, Floats values) { write(to, narrow(with_bfloat16_on_top(values) >> 16)); }
{% endif %}

// Not `memcpy`, nor a loop that the compiler turns into it: a call, however rare, keeps its caller's sums in memory.
template <class T> INLINE void copy_few(T* to, const T* from, int64_t count) {
  _Pragma("GCC unroll 1") for (int64_t i = 0; i < count; i++) {
    to[i] = from[i];
    asm volatile("" : "+r"(i));
  }
}

// Row ends: no byte past `count` values is touched, and the missing lanes read as zero.
template <class T> INLINE Floats load(const T* from, int64_t count) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
  T lanes[LANES] = {};
  copy_few(lanes, from, count);
  return load(lanes);
}
template <class T> INLINE void store(T* to, Floats values, int64_t count) {
  if (__builtin_expect(count >= LANES, 1)) return store(to, values);
  T lanes[LANES];
  store(lanes, values);
  copy_few(to, lanes, count);
}

template <class T> INLINE Floats rounded(Floats values) {
  T lanes[LANES];
  store(lanes, values);
  return load(lanes);
}
{% if not isa.has_bf16 %}
template <> INLINE Floats rounded<BFloat16>(Floats values) { return (Floats)(with_bfloat16_on_top(values) & 0xFFFF0000); }
{% endif %}

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }
INLINE Floats with_sign_of(Floats size, Floats x) { return (Floats)((Words)size | ((Words)x & 0x80000000)); }
INLINE Floats maximum(Floats a, Floats b) { return (a > b) | (a != a) ? a : b; }
INLINE Floats minimum(Floats a, Floats b) { return (a < b) | (a != a) ? a : b; }

INLINE Floats first_lanes(Floats x, int64_t count) {
  if (count < LANES) for (int lane = count; lane < LANES; lane++) x[lane] = 0;
  return x;
}

// Norms take one root a row.
INLINE Floats sqrt(Floats x) {
  for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// Rounds to the nearest multiple of `unit`, a power of two, with ties to even. Needs |x| < 2^22 * unit.
INLINE Floats round_to(Floats x, Floats unit) { return (x + unit * 0x1.8p23f) - unit * 0x1.8p23f; }

template <class... Rest> INLINE Floats polynomial(Floats x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return splat(constant);
  else return fma(polynomial(x, rest...), x, splat(constant));
}

// e^x is `mantissa` times 2^doublings. The mantissa is near 2, so that the power is finite up to the largest float.
struct Exponential {
  Floats mantissa;
  Ints doublings;

  INLINE Exponential(Floats x, float lowest) {
    x = x < lowest ? splat(lowest) : x;
    x = x > 89.0f ? splat(89.0f) : x;
    // Adding this leaves a whole number in the lowest bits.
    const Floats rounder = splat(0x1.8p23f), shifted = fma(x, splat(1.44269504f), rounder), whole = shifted - rounder;
    // ln 2 comes in two parts, of which the first has an exact product.
    const Floats rest = fma(whole, splat(-1.42860677e-6f), fma(whole, splat(-0.693145752f), x));
    mantissa = polynomial(rest, 2.0f, 2.0f, 2 / 2.0f, 2 / 6.0f, 2 / 24.0f, 2 / 120.0f, 2 / 720.0f);
    doublings = (Ints)((Words)shifted - (Words)rounder - 1);
  }
};

INLINE Floats two_to_the(Ints power) { return (Floats)(((Words)power + 127) << 23); }

// Two factors, since one would leave the exponent range before the result does.
INLINE Floats exp(Floats x) {
  const auto [mantissa, doublings] = Exponential(x, -104.0f);
  return mantissa * two_to_the(doublings >> 1) * two_to_the((Ints)((Words)doublings - (Words)(doublings >> 1)));
}

// One factor will do here, as a tiny term is lost in the sum.
INLINE Floats one_plus_exp(Floats x) {
  const auto [mantissa, doublings] = Exponential(x, -86.0f);
  return fma(mantissa, two_to_the(doublings), splat(1.0f));
}

INLINE Floats sigmoid(Floats x) { return 1.0f / one_plus_exp(-x); }

// Near zero the closed forms below cancel, so a Taylor series takes over.
INLINE Floats tanh(Floats x) {
  const Floats series = x * polynomial(x * x, 1.0f, -1 / 3.0f, 2 / 15.0f, -17 / 315.0f);
  return magnitude(x) < 0.25f ? series : 1.0f - 2.0f / one_plus_exp(x + x);
}

// Abramowitz and Stegun, formula 7.1.26: within 1.5e-7.
INLINE Floats erf(Floats x) {
  const Floats t = 1.0f / fma(magnitude(x), splat(0.3275911f), splat(1.0f));
  const Floats tail = t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const Floats series = x * 1.12837917f * polynomial(x * x, 1.0f, -1 / 3.0f, 1 / 10.0f, -1 / 42.0f);
  return magnitude(x) < 0.25f ? series : with_sign_of(magnitude(1.0f - tail * exp(-x * x)), x);
}
