// Turns rows of the input into what the tiles read. It runs once for all sibling weights.

// One weight times one input in fp32: for unquantized and fp8 inputs, and where there is no integer dot.
// Sums of integer codes stay exact, as a block's is below 2^24.
struct FloatDot {
  using Input = float;
  using Vector = Floats;
  static constexpr int DEPTH = 1, RUN = BLOCK;
  static INLINE void store_inputs(Input* to, Floats values) { store(to, values); }
  static INLINE Ints load_weights(const uint8_t* from) { return load_bytes(from); }
  static INLINE Floats step(Floats sum, Floats weights, Floats inputs) { return fma(weights, inputs, sum); }
  static INLINE Floats finish_run(Floats sum) { return sum; }
};

using Dot = {{ layout.dot }};

// BLOCK consecutive values of one row. Their sum, times a zero point, takes that zero point out of a dot.
struct InputBlock {
  Dot::Input codes[BLOCK];
  float scale, sum;
};

// Up to BAND rows, laid out [block][row] so that the tiles read one forward stream.
struct Band {
  InputBlock* blocks;
  float* mean_products;  // each row times the weight's mean row
  int64_t first_row, rows;
};

INLINE float total(Floats values) {
  return reduce<float>(values, [](auto a, auto b) { return a + b; });
}

// Magnitudes are compared as integers, which puts NaN on top and so into the scale.
template <class T> INLINE float input_scale(const T* x, int64_t count) {
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Ints top = {};
  for (int64_t k = 0; k < count; k += LANES) top = larger(top, (Ints)magnitude(load(x + k, count - k)));
  const int32_t bits = reduce<int32_t>(top, larger);
  const float scale = read<float>(&bits) * INVERSE_OF_LARGEST_INPUT;
  return scale < SMALLEST_SCALE ? SMALLEST_SCALE : scale;
}

INLINE Floats round_input(Floats x) {
  if constexpr (!FP8_INPUTS) return round_to(x, splat(1.0f));
  // e4m3 has three bits after the point, and subnormals below 2^-6.
  const Floats power = (Floats)((Words)x & 0x7F800000);
  return round_to(x, (power < 0x1p-6f ? splat(0x1p-6f) : power) * 0.125f);
}

// `columns` holds a centred weight's column scales and then its mean row, each padded to a whole CHUNK.
template <class T> void prepare_row(const T* x, int64_t K, const float* columns, const Band& band, int64_t row) {
  const int64_t padded = ceil_div(K, CHUNK) * CHUNK, group = INPUT_GROUP ? INPUT_GROUP : padded;
  InputBlock* block = band.blocks + row;
  Floats mean_product = {};
  for (int64_t group_start = 0; group_start < K; group_start += group) {
    const int64_t group_end = least(group_start + group, padded);
    const float scale = QUANTIZED_INPUTS ? input_scale(x + group_start, least(group, K - group_start)) : 1.0f;
    const float inverse = 1.0f / scale;
    for (int64_t start = group_start; start < group_end; start += BLOCK, block += band.rows) {
      Floats sum = {};
      for (int64_t k = start; k < least(start + BLOCK, group_end); k += LANES) {
        Floats values = load(x + k, K - k);
        if constexpr (CENTRED) {
          mean_product = fma(values, load(columns + padded + k), mean_product);
          values *= load(columns + k);
        }
        if constexpr (QUANTIZED_INPUTS) values = round_input(values * inverse);
        Dot::store_inputs(block->codes + (k - start), values);
        sum += values;
      }
      block->scale = scale;
      block->sum = total(sum);
    }
  }
  band.mean_products[row] = total(mean_product);
}
