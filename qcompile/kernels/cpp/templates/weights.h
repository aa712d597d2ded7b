// Reading a strip of STRIP outputs. pack.py describes its layout.

constexpr int PLANES = 8 / WEIGHT_BITS;    // runs of PACKED_DEPTH codes in one load
constexpr int ROW_BYTES = STRIP / PLANES;  // a strip's codes for one value of K
constexpr int SCALE_BYTES = STRIP * (FLOAT_SCALES ? 4 : 2);
constexpr int HEADER_BYTES = SCALE_BYTES + STRIP * (NESTED ? 4 : OFFSETS ? 2 : ZERO_POINTS);
constexpr bool SCALES_BLOCKS = WEIGHT_GROUP != 0;  // or else the whole sum is scaled at the end

INLINE int64_t strip_bytes(int64_t padded_k) {
  return (WEIGHT_GROUP ? ceil_div(padded_k, WEIGHT_GROUP) : 1) * HEADER_BYTES + padded_k * ROW_BYTES;
}

// What a block's two `code_sums` are multiplied by, given the zero points.
INLINE Ints sum_factors(Ints zeros) { return OPPOSED ? (Dot::BIAS - zeros & 0xFFFF) | 255 << 16 : Dot::BIAS - zeros; }

// What the codes of the current group stand for.
struct Grid {
  static constexpr int CHUNKS = NESTED ? WEIGHT_GROUP / CHUNK : 1;
  Floats scale[STRIP / LANES], offset[STRIP / LANES];
  // For a nest, floats by chunk. An integer dot has a multiple in both halves of a lane, and the zero points,
  // already multiplied, in pairs like `code_sums`.
  Ints multiple[CHUNKS][STRIP / LANES], minus_zero[CHUNKS][STRIP / LANES];

  INLINE void read_from(const uint8_t* header) {
    const uint8_t* rest = header + SCALE_BYTES;
    // As a constant, these ones would take a register that the large tile needs.
    if constexpr (Dot::RUNS && !NESTED) multiple[0][0] = Ints() + 0x10001;
    UNROLL for (int v = 0; v < STRIP / LANES; v++) {
      const int n = v * LANES;
      scale[v] = FLOAT_SCALES ? load((const float*)header + n) : load((const BFloat16*)header + n);
      if constexpr (OFFSETS) offset[v] = load((const BFloat16*)rest + n);
      if constexpr (NESTED) read_nest(read<Shorts>(rest + 4 * n), v);
      else if constexpr (ZERO_POINTS && INTEGER_DOT) minus_zero[0][v] = sum_factors(load_bytes(rest + n));
      else if constexpr (ZERO_POINTS) minus_zero[0][v] = (Ints)to_floats(Dot::BIAS - load_bytes(rest + n));
    }
  }

  INLINE void read_nest(Shorts entries, int v) {
    UNROLL for (int odd = 0; odd < CHUNKS / 2; odd++) {
      const Shorts times = (odd ? entries >> 12 : entries >> 4 & 15) + 1;
      const Ints zeros = (Ints)(uint16_t(Dot::BIAS) - ((odd ? entries >> 8 : entries) & 15) * times);
      if constexpr (INTEGER_DOT) {
        minus_zero[odd][v] = zeros;
        multiple[odd][v] = in_both_halves<0>(times);
        multiple[odd + 2][v] = in_both_halves<1>(times);
      } else {
        minus_zero[odd][v] = (Ints)to_floats((Ints)((Words)zeros << 16) >> 16);
        minus_zero[odd + 2][v] = (Ints)to_floats(zeros >> 16);
        multiple[odd][v] = (Ints)to_floats((Ints)times & 0xFFFF);
        multiple[odd + 2][v] = (Ints)to_floats((Ints)times >> 16);
      }
    }
  }

  // What an integer dot starts from, which takes the zero points out of it. Clearing it would cost as much.
  INLINE Dot::Sum start(const Totals& inputs, int v) const {
    if constexpr (!INTEGER_DOT) return Dot::Sum();
    const auto sums = [&](int odd) { return read<int32_t>(inputs.code_sums[odd]) - Ints(); };
    const Ints first = dot_pairs(ZERO_POINTS || NESTED ? minus_zero[0][v] : sum_factors(Ints() + MIDDLE_CODE), sums(0));
    return (Dot::Sum)(NESTED ? add_pairs(first, minus_zero[1][v], sums(1)) : first);
  }

  // Adds what the dot of a block of codes stands for to `sums`.
  INLINE void add(Dot::Sum codes_dot, float input_scale, float input_sum, int v, float* sums) const {
    Floats dot = __builtin_convertvector(codes_dot, Floats);
    if constexpr (!INTEGER_DOT && !NESTED) {
      if constexpr (ZERO_POINTS) dot = fma((Floats)minus_zero[0][v], splat(input_sum), dot);
      else if constexpr (MIDDLE_CODE != Dot::BIAS) dot -= input_sum * float(MIDDLE_CODE - Dot::BIAS);
    }
    if constexpr (!QUANTIZED_INPUTS) input_scale = 1.0f;
    Floats sum = load(sums + v * LANES);
    if constexpr (OFFSETS) sum = fma(offset[v], splat(input_sum * input_scale), sum);
    store(sums + v * LANES, fma(dot, SCALES_BLOCKS ? scale[v] * input_scale : splat(input_scale), sum));
  }
};

// A block's weights, from the strip's vector `first` on. With few rows, tiles decode them as they stream past.
struct PackedWeights {
  const uint8_t* codes;
  const Grid& grid;
  int first_chunk, first;

  INLINE Ints multiple(int chunk, int v) const {
    return NESTED ? grid.multiple[first_chunk + chunk][first + v] : grid.multiple[0][0];
  }

  template <int ROWS, int VECTORS>
  INLINE void add_to(float (*sums)[STRIP], const Dot::Sum (&dots)[ROWS][VECTORS], const InputBlock* inputs) const {
    UNROLL for (int r = 0; r < ROWS; r++) {
      const float scale = inputs[r].totals.scale, sum = inputs[r].totals.sum;
      UNROLL for (int v = 0; v < VECTORS; v++) grid.add(dots[r][v], scale, sum, first + v, sums[r]);
    }
  }

  // `step` counts within the chunk.
  INLINE Ints at(int chunk, int step, int v) const {
    if constexpr (Dot::DEPTH == PACKED_DEPTH) return decoded(chunk, step, v);
    return (Ints)((Words)decoded(chunk, 2 * step, v) >> 16) | decoded(chunk, 2 * step + 1, v);  // as two bf16
  }

  INLINE Ints decoded(int chunk, unsigned step, int v) const {
    const uint8_t* row = codes + chunk * CHUNK * ROW_BYTES + first * LANES * PACKED_DEPTH;
    const uint8_t* from = row + (size_t(step / PLANES) * STRIP + v * LANES) * PACKED_DEPTH;
    if constexpr (FP8_WEIGHTS) return (Ints)load((const Float8*)from);  // over 256
    Ints values = Dot::codes(from);
    if constexpr (PLANES == 2) values = values >> 4 * (step % 2) & 0x0F0F0F0F;
    if constexpr (!NESTED || Dot::RUNS) return Dot::operand(values);
    if constexpr (INTEGER_DOT) return Dot::operand((Ints)((Shorts)values * (Shorts)multiple(chunk, v)));
    const Ints minus_zero = grid.minus_zero[first_chunk + chunk][first + v];
    return (Ints)fma(to_floats(values), (Floats)multiple(chunk, v), (Floats)minus_zero);
  }
};

// With many rows, a block is decoded once for all the tiles of a band.
struct DecodedWeights : PackedWeights {
  const Ints (*operands)[TILE_VECTORS];

  INLINE Ints at(int chunk, int step, int v) const { return operands[chunk * (CHUNK / Dot::DEPTH) + step][v]; }
};
