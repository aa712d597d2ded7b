#define IN_REGISTER(vector) asm volatile("" : "+w"(vector))

INLINE Floats fma(Floats a, Floats b, Floats c) { return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE Ints dot_pairs(Ints a, Ints b) {
  const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
  return (Ints)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
}
INLINE uint8x8_t four_bytes(const void* from) { return (uint8x8_t)vdup_n_u32(read<uint32_t>(from)); }
INLINE Ints load_bytes(const void* from) { return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(four_bytes(from)))); }
INLINE Halves load_signed_bytes(const void* from) { return (Halves)vget_low_s16(vmovl_s8((int8x8_t)four_bytes(from))); }
INLINE Ints load_signed_codes(const void* from) { return (Ints)vmovl_s16((int16x4_t)load_signed_bytes(from)); }
INLINE Words widen(Halves values) { return (Words)vmovl_u16((uint16x4_t)values); }
INLINE Halves narrow(Words values) { return (Halves)vmovn_u32((uint32x4_t)values); }
INLINE void store(int8_t* to, Floats codes) {
  const int16x4_t shorts = vmovn_s32((int32x4_t)to_ints(codes));
  write(to, vget_lane_s32((int32x2_t)vmovn_s16(vcombine_s16(shorts, shorts)), 0));
}
INLINE Floats from_float16(Halves values) { return (Floats)vcvt_f32_f16((float16x4_t)values); }
INLINE Halves to_float16(Floats values) { return (Halves)vcvt_f16_f32((float32x4_t)values); }
