#define IN_REGISTER(vector)

typedef int8_t SignedBytes __attribute__((vector_size(LANES)));

#ifdef __FP_FAST_FMAF
INLINE Floats fma(Floats a, Floats b, Floats c) {
  return Floats{__builtin_fmaf(a[0], b[0], c[0]), __builtin_fmaf(a[1], b[1], c[1]),
                __builtin_fmaf(a[2], b[2], c[2]), __builtin_fmaf(a[3], b[3], c[3])};
}
#else
INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

INLINE Ints dot_pairs(Ints a, Ints b) { return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16); }

// GCC turns a conversion from bytes into scalar code, but not a shift per lane.
INLINE Ints load_bytes(const void* from) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  return (Ints)((read<uint32_t>(from) - Words()) >> Words{0, 8, 16, 24} & 255);
}
INLINE Ints load_signed_codes(const void* from) { return (load_bytes(from) ^ 128) - 128; }
INLINE Halves load_signed_bytes(const void* from) { return __builtin_convertvector(read<SignedBytes>(from), Halves); }
INLINE Words widen(Halves values) { return __builtin_convertvector(values, Words); }
INLINE Halves narrow(Words values) { return __builtin_convertvector(values, Halves); }

INLINE Floats from_float16(Halves values) {
  const Words bits = widen(values), size = bits & 0x7FFF;
  const Words normal = (size << 13) + (size >= 0x7C00 ? Words() + (224 << 23) : Words() + (112 << 23));
  const Words subnormal = (Words)(to_floats((Ints)size) * 0x1p-24f);
  return (Floats)((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

INLINE Halves to_float16(Floats values) {
  const Words bits = (Words)values, size = bits & 0x7FFFFFFF;
  // Adding one half leaves a subnormal's units in the low bits, rounded to even.
  const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3F000000;
  const Words normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const Words special = size > 0x7F800000 ? Words() + 0x7E00 : Words() + 0x7C00;
  const Words result = size < (113 << 23) ? subnormal : size < (143 << 23) ? normal : special;
  return narrow(result | (bits >> 16 & 0x8000));
}
