// Turns rows of the input into what the tiles read. It runs once for all sibling weights.

// Whether a nest's zero points meet the sums of its chunks of inputs. Floats have them taken out of the codes.
constexpr bool CHUNK_SUMS = NESTED && INTEGER_DOT;

// A sum of codes, times a zero point, takes that zero point out of a dot.
struct Totals {
  float scale, sum;
  int16_t chunk_sums[2][2];  // of a nest's even chunks and its odd ones; zero for those outside the block
};

// BLOCK consecutive values of one row.
struct InputBlock {
  Dot::Input codes[BLOCK];
  Totals totals;
};

// Up to BAND rows, laid out [block][row] so that the tiles read one forward stream.
struct Band {
  InputBlock* blocks;
  float* mean_products;  // each row times the weight's mean row
  int64_t first_row, rows;
};

// What the weights bring for their input, at the start of the packed bytes.
struct InputFactors {
  const float *column_scale, *mean, *static_scale, *end;

  InputFactors(const uint8_t* packed, int64_t padded_k)
      : column_scale((const float*)packed),
        mean(column_scale + (COLUMN_SCALED ? padded_k : 0)),
        static_scale(mean + (CENTRED ? padded_k : 0)),
        end(static_scale + (STATIC_INPUTS ? CHUNK : 0)) {}
};

// Magnitudes are compared as integers, which puts NaN on top and so into the scale.
template <class Values> INLINE float input_scale(Values values, int64_t start, int64_t end, const InputFactors& factors) {
  if constexpr (!QUANTIZED_INPUTS) return 1.0f;
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Ints top = {};
  for (int64_t k = start; k < end; k += LANES) top = larger(top, (Ints)magnitude(values(k)));
  const int32_t bits = reduce<int32_t>(top, larger);
  const float largest = read<float>(&bits), scale = largest * INVERSE_OF_LARGEST_INPUT;
  if constexpr (STATIC_INPUTS) return bits >= 0x7F800000 ? __builtin_nanf("") : *factors.static_scale;
  return scale < SMALLEST_SCALE ? SMALLEST_SCALE : scale;
}

INLINE Floats round_input(Floats x) {
  if constexpr (STATIC_INPUTS) x = minimum(maximum(x, splat(-LARGEST_INPUT)), splat(LARGEST_INPUT));
  if constexpr (!FP8_INPUTS) return round_to(x, splat(1.0f));
  // e4m3 has three bits after the point, and subnormals below 2^-6.
  const Floats power = (Floats)((Words)x & 0x7F800000);
  return round_to(x, (power < 0x1p-6f ? splat(0x1p-6f) : power) * 0.125f);
}

template <class T> void prepare_row(const T* x, int64_t K, InputFactors factors, Band band, int64_t row) {
  const int64_t padded = ceil_div(K, CHUNK) * CHUNK, group = INPUT_GROUP ? INPUT_GROUP : padded;
  const auto scaled = [=](int64_t k) {
    return COLUMN_SCALED ? load(x + k, K - k) * load(factors.column_scale + k) : load(x + k, K - k);
  };
  InputBlock* block = band.blocks + row;
  for (int64_t group_start = 0; group_start < K; group_start += group) {
    const int64_t group_end = least(group_start + group, padded);
    const float scale = input_scale(scaled, group_start, group_end, factors), inverse = 1.0f / scale;
    for (int64_t start = group_start; start < group_end; start += BLOCK, block += band.rows) {
      Totals totals{scale};
      Floats sum = {};
      for (int64_t chunk = start; chunk < least(start + BLOCK, group_end); chunk += CHUNK) {
        UNROLL for (int64_t k = chunk; k < chunk + CHUNK; k += LANES) {
          Floats values = scaled(k);
          if constexpr (QUANTIZED_INPUTS) values = round_input(values * inverse);
          else if constexpr (COLUMN_SCALED && std::is_same_v<Dot::Input, BFloat16>) values = rounded<BFloat16>(values);
          store(block->codes + (k - start), values);
          sum += values;
        }
        if constexpr (CHUNK_SUMS) {
          totals.chunk_sums[chunk / CHUNK % 2][chunk / CHUNK / 2 % 2] = to_ints(splat(total(sum)))[0];
          sum = Floats();
        }
      }
      totals.sum = total(sum);
      block->totals = totals;
    }
  }
  if constexpr (CENTRED) {
    Floats product = {};
    for (int64_t k = 0; k < K; k += LANES) product = fma(load(x + k, K - k), load(factors.mean + k), product);
    band.mean_products[row] = total(product);
  }
}
