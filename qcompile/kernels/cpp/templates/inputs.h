// Turns rows of the input into what the tiles read. It runs once for all sibling weights.

// A sum of codes, times a zero point, takes that zero point out of a dot.
struct Totals {
  float scale, sum;
  // For integer dots. A nest has those of its even chunks and its odd ones, and zero for those outside the block.
  // Other formats have the block's in first place, and next to it that of the codes which were then negated.
  int16_t code_sums[2][2];
};

// The dot `opposed` needs a step's weights as they are, or with the second, the fourth or both complemented.
constexpr int FORMS = OPPOSED ? 4 : 1, FORM_BYTES = TILE_VECTORS * sizeof(Ints);
struct alignas(FORM_BYTES) Form { uint32_t complements; };
constexpr Form FORM[] = {0, 0xFF00, 0xFF000000, 0xFF00FF00};

// BLOCK consecutive values of one row.
struct InputBlock {
  Dot::Input codes[BLOCK];
  Totals totals;
{% if layout.dot.name == "opposed" %}
  uint16_t forms[BLOCK / Dot::DEPTH];  // each step's, as an offset in bytes

  INLINE Ints complements(int step) const { return read<int32_t>((const char*)FORM + forms[step]) - Ints(); }

  // Gives the two codes of each pair opposite signs.
  INLINE void oppose(int64_t length) {
    typedef int16_t Pairs __attribute__((vector_size(CHUNK)));
    typedef uint32_t Steps __attribute__((vector_size(CHUNK)));
    Pairs negated = {};
    for (int64_t k = 0; k < length; k += CHUNK) {
      const Pairs pairs = read<Pairs>(codes + k), alike = ~(pairs ^ (Pairs)((Steps)pairs << 8)) >> 15, second = alike & -256;
      write(codes + k, (pairs ^ second) - second);
      negated += (pairs & second) >> 8;
      const Steps bits = (Steps)alike & (2 * FORM_BYTES << 16 | FORM_BYTES), form = bits | bits >> 16;
      UNROLL for (int step = 0; step < CHUNK / Dot::DEPTH; step++) forms[k / Dot::DEPTH + step] = form[step];
    }
    totals.code_sums[0][1] = reduce<int16_t, CHUNK / 2>(negated, [](auto a, auto b) { return a + b; });
  }
{% else %}

  INLINE Ints complements(int step) const { return Ints(); }
{% endif %}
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
template <class Values> INLINE float input_scale(Values values, int64_t length, const InputFactors& factors) {
  if constexpr (!QUANTIZED_INPUTS) return 1.0f;
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Ints top = {};
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < length; k += LANES) top = larger(top, (Ints)magnitude(values(k)));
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

// Values that share a scale, from `start` in their row. `length` is a multiple of CHUNK.
template <class Values>
INLINE void prepare_group(Values values, int64_t start, int64_t length, const InputFactors& factors, InputBlock* block,
                          int64_t rows) {
  const auto scaled = [=](int64_t k) {
    return COLUMN_SCALED ? values(start + k) * load(factors.column_scale + start + k) : values(start + k);
  };
  const float scale = input_scale(scaled, length, factors), inverse = 1.0f / scale;
  for (int64_t first = 0; first < length; first += BLOCK, block += rows) {
    // The next row's. A row's blocks lie too far apart for the hardware to foresee.
    UNROLL for (size_t byte = 0; byte < sizeof *block; byte += 64) __builtin_prefetch((char*)(block + 1) + byte + 63, 1);
    Totals& totals = block->totals = {scale};
    Floats sum = {};
    for (int64_t chunk = 0; chunk < least(BLOCK, length - first); chunk += CHUNK) {
      UNROLL for (int64_t k = 0; k < CHUNK; k += LANES) {
        Floats codes = scaled(first + chunk + k);
        if constexpr (QUANTIZED_INPUTS) codes = round_input(codes * inverse);
        else if constexpr (COLUMN_SCALED && std::is_same_v<Dot::Input, BFloat16>) codes = rounded<BFloat16>(codes);
        store(block->codes + chunk + k, codes);
        sum += codes;
      }
      if constexpr (INTEGER_DOT && NESTED) {
        const uint64_t index = (start + first + chunk) / uint64_t(CHUNK);
        totals.code_sums[index % 2][index / 2 % 2] = to_ints(splat(total(sum)))[0];
        sum = Floats();
      }
    }
    totals.sum = total(sum);
{% if layout.dot.name == "opposed" %}
    block->oppose(least(BLOCK, length - first));
{% endif %}
    if constexpr (INTEGER_DOT && !NESTED) totals.code_sums[0][0] = to_ints(splat(totals.sum))[0];
  }
}

template <class T> void prepare_row(const T* x, int64_t K, InputFactors factors, Band band, int64_t row) {
  // Whole groups go three times as fast, as their length is a constant and they need no care for the row's end.
  constexpr int64_t GROUP = QUANTIZED_INPUTS ? INPUT_GROUP : BLOCK;
  InputBlock* block = band.blocks + row;
  int64_t start = 0;
  if constexpr (GROUP != 0) for (int64_t group = 0; start + GROUP <= K; start = ++group * GROUP, block += GROUP / BLOCK * band.rows)
    prepare_group([=](int64_t k) { return load(x + k); }, group * GROUP, GROUP, factors, block, band.rows);
  prepare_group([=](int64_t k) { return load(x + k, K - k); }, start, ceil_div(K, CHUNK) * CHUNK - start, factors, block, band.rows);
  if constexpr (CENTRED) {
    Floats product = {};
    for (int64_t k = 0; k < K; k += LANES) product = fma(load(x + k, K - k), load(factors.mean + k), product);
    band.mean_products[row] = total(product);
  }
}
