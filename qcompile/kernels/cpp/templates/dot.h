// Float sums would lose bits to cancellation if 8-bit codes stayed unsigned.
constexpr int FLOAT_BIAS = WEIGHT_BITS == 8 ? MIDDLE_CODE : 0;

// How weights meet inputs. `step` adds the products of DEPTH values of K to each 32-bit lane of a sum.
// `codes` reads a vector of packed weights, and `operand` brings unsigned codes into the form for `step`.
//
// A dot with RUNS sums CHUNK values in 16 bits, and widening those sums applies a nested multiple for free.
// Without, the multiple goes into the codes, which then reach 240. BIAS is the code that counts as zero.
struct Dot {
{% if layout.dot.name == "vnni" %}
  // Four unsigned weights times four signed inputs.
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int DEPTH = 4, RUNS = false, BIAS = 0;
  static INLINE Ints codes(const uint8_t* from) { return read<Ints>(from); }
  static INLINE Ints operand(Ints codes) { return codes; }
  static INLINE Ints step(Ints sum, Ints weights, Ints inputs) {
    return (Ints)DOT_BYTES((Register)sum, (Register)weights, (Register)inputs);
  }
{% elif layout.dot.name == "sdot" %}
  // Four signed weights times four signed inputs.
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int DEPTH = 4, RUNS = false, BIAS = WEIGHT_BITS == 8 || NESTED ? 128 : 0;
  static INLINE Ints codes(const uint8_t* from) { return read<Ints>(from); }
  static INLINE Ints operand(Ints codes) { return (Ints)((Words)codes ^ BIAS * 0x01010101u); }
  static INLINE Ints step(Ints sum, Ints weights, Ints inputs) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
  }
{% elif layout.dot.name == "maddubs" %}
  // Four 4-bit weights times four inputs, in two 16-bit sums. A run reaches 16 * 15 * 127 < 2^15.
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int DEPTH = 4, RUNS = true, BIAS = 0;
  static INLINE Ints codes(const uint8_t* from) { return read<Ints>(from); }
  static INLINE Ints operand(Ints codes) { return codes; }
  static INLINE Ints step(Ints sum, Ints weights, Ints inputs) {
    return (Ints)((Shorts)sum + (Shorts)X86(maddubs_epi16)((Register)weights, (Register)inputs));
  }
{% elif layout.dot.name == "opposed" %}
  // Four 8-bit weights times four inputs. The byte instruction adds its products in pairs, and saturates unless a
  // pair's inputs differ in sign. Where they do not, the second is negated and meets its weight's complement:
  //
  //   w * x = (255 - w) * -x + 255 * x
  //
  // The last term belongs to the row alone.
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int DEPTH = 4, RUNS = false, BIAS = 0;
  static INLINE Ints codes(const uint8_t* from) { return read<Ints>(from); }
  static INLINE Ints operand(Ints codes) { return codes; }
  static INLINE Ints pairs(Ints weights, Ints inputs) { return (Ints)X86(maddubs_epi16)((Register)weights, (Register)inputs); }
  static INLINE Ints widened(Ints pairs) { return dot_pairs(pairs, Ints() + 0x10001); }
  static INLINE Ints step(Ints sum, Ints weights, Ints inputs) { return sum + widened(pairs(weights, inputs)); }
{% elif layout.dot.name == "bf16" %}
  // Two weights times two inputs in bf16, which holds every code and every fp8 value exactly.
  using Input = BFloat16;
  using Sum = Floats;
  static constexpr int DEPTH = 2, RUNS = false, BIAS = FLOAT_BIAS;
  static INLINE Ints codes(const uint8_t* from) { return load_bytes(from); }
  static INLINE Ints operand(Ints codes) { return (Ints)to_floats(codes - BIAS); }
  static INLINE Floats step(Floats sum, Ints weights, Ints inputs) {
    return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)weights, (__m512bh)inputs);
  }
{% else %}
  // One weight times one input in fp32. Sums of integer codes stay exact, as a block's is below 2^24.
  using Input = float;
  using Sum = Floats;
  static constexpr int DEPTH = 1, RUNS = false, BIAS = FLOAT_BIAS;
  static INLINE Ints codes(const uint8_t* from) { return load_bytes(from); }
  static INLINE Ints operand(Ints codes) { return (Ints)to_floats(codes - BIAS); }
  static INLINE Floats step(Floats sum, Ints weights, Ints inputs) { return fma((Floats)weights, (Floats)inputs, sum); }
{% endif %}
};

INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
{% if layout.dot.name == "vnni" %}
  return (Ints)DOT_SHORTS((Register)sum, (Register)a, (Register)b);
{% else %}
  return sum + dot_pairs(a, b);
{% endif %}
}

constexpr bool INTEGER_DOT = std::is_same_v<Dot::Sum, Ints>;
