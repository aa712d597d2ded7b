// A band of rows times one strip of STRIP outputs. pack.py describes the layout of a strip.

using Vector = Dot::Vector;
constexpr int PLANES = 8 / WEIGHT_BITS;         // dot operands in one load of packed weights
constexpr int STEP_BYTES = STRIP * Dot::DEPTH;  // a strip's codes for PLANES steps of the dot
constexpr int ROW_BYTES = STRIP / PLANES;       // a strip's codes for one value of K
constexpr int SCALE_BYTES = STRIP * (WEIGHT_GROUP ? 2 : 4);
constexpr int HEADER_BYTES = SCALE_BYTES + (SYMMETRIC ? 0 : STRIP);

INLINE int64_t strip_bytes(int64_t padded_k) {
  return (WEIGHT_GROUP ? ceil_div(padded_k, WEIGHT_GROUP) : 1) * HEADER_BYTES + padded_k * ROW_BYTES;
}

// With few rows, tiles decode the weights as they stream past.
struct PackedWeights {
  const uint8_t* codes;

  INLINE Vector at(int step, int plane, int vector) const {
    const uint8_t* from = codes + step * STEP_BYTES + vector * LANES * Dot::DEPTH;
    if (plane == 0 && vector * LANES * Dot::DEPTH % 64 == 0) __builtin_prefetch(from + PREFETCH_BYTES);
    // Moved into an fp16, an e4m3 value is 256 times too small, which its packed scale makes up for.
    if constexpr (FP8_WEIGHTS) return (Vector)from_float16(load_signed_bytes(from) << 7 & 0xBF80);
    Ints weights = Dot::load_weights(from);
    if constexpr (PLANES == 2) weights = weights >> 4 * plane & 0x0F0F0F0F;
    return __builtin_convertvector(weights, Vector);
  }
};

// With many rows, a block is decoded once for all the tiles of a band.
struct DecodedWeights {
  const Vector (*operands)[TILE_VECTORS];

  INLINE Vector at(int step, int plane, int vector) const { return operands[step * PLANES + plane][vector]; }
};

// The scales and zero points of the current weight group.
struct Grid {
  alignas(64) float scale[STRIP], minus_zero[STRIP];
};

// Adds one block, `length` long, of ROWS x VECTORS products to `sums`.
template <int ROWS, int VECTORS, class Weights>
INLINE void tile(Weights weights, const InputBlock* inputs, int length, const Grid& grid, int column,
                 float (*sums)[STRIP]) {
  constexpr int STEP_K = PLANES * Dot::DEPTH, CHUNK_STEPS = CHUNK / STEP_K;
  Vector dots[ROWS][VECTORS] = {}, run[ROWS][VECTORS] = {};
  int step = 0;
  do {
    _Pragma("GCC unroll 4")
    for (int i = 0; i < CHUNK_STEPS; i++, step++) {
      UNROLL for (int plane = 0; plane < PLANES; plane++) {
        Vector w[VECTORS];
        if constexpr (ROWS > 1) UNROLL for (int v = 0; v < VECTORS; v++) {
          w[v] = weights.at(step, plane, v);
          IN_REGISTER(w[v]);
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
          using Lane = std::remove_reference_t<decltype(run[0][0][0])>;
          const Vector x = read<Lane>(inputs[r].codes + step * STEP_K + plane * Dot::DEPTH) - Vector();
          UNROLL for (int v = 0; v < VECTORS; v++) {
            run[r][v] = Dot::step(run[r][v], ROWS > 1 ? w[v] : weights.at(step, plane, v), x);
            // Without this the compiler regroups the integer sums and runs out of registers.
            IN_REGISTER(run[r][v]);
          }
        }
      }
    }
    if constexpr (Dot::RUN < BLOCK) {
      static_assert(Dot::RUN == CHUNK || Dot::RUN == BLOCK);
      UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
        dots[r][v] += Dot::finish_run(run[r][v]);
        run[r][v] = Vector();
      }
    }
  } while (step * STEP_K < length);

  UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
    const int n = column + v * LANES;
    Floats dot = __builtin_convertvector(Dot::RUN < BLOCK ? dots[r][v] : Dot::finish_run(run[r][v]), Floats);
    if constexpr (!SYMMETRIC) dot = fma(load(grid.minus_zero + n), splat(inputs[r].sum), dot);
    else if constexpr (MIDDLE_CODE != 0) dot -= inputs[r].sum * float(MIDDLE_CODE);
    Floats scale = splat(QUANTIZED_INPUTS ? inputs[r].scale : 1.0f);
    if constexpr (WEIGHT_GROUP != 0) scale *= load(grid.scale + n);
    store(sums[r] + n, fma(dot, scale, load(sums[r] + n)));
  }
}

// The fewer the rows, the wider the tile, so that there are enough independent sums.
template <int ROWS>
INLINE void few_rows(const uint8_t* codes, const InputBlock* inputs, int length, const Grid& grid, int width,
                     float (*sums)[STRIP]) {
  constexpr int VECTORS = REGISTERS / 2 / ROWS < STRIP / LANES ? REGISTERS / 2 / ROWS : STRIP / LANES;
  _Pragma("GCC unroll 1")
  for (int column = 0; column < width; column += VECTORS * LANES)
    tile<ROWS, VECTORS>(PackedWeights{codes + column * Dot::DEPTH}, inputs, length, grid, column, sums);
}

// `rows` is a multiple of TILE_ROWS.
__attribute__((noinline)) void many_rows(const uint8_t* codes, const InputBlock* inputs, int rows, int length,
                                         const Grid& grid, int width, float (*sums)[STRIP]) {
  Vector operands[BLOCK / Dot::DEPTH][TILE_VECTORS];
  for (int column = 0; column < width; column += TILE_VECTORS * LANES) {
    const PackedWeights packed{codes + column * Dot::DEPTH};
    for (int step = 0; step < length / (PLANES * Dot::DEPTH); step++)
      UNROLL for (int plane = 0; plane < PLANES; plane++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) operands[step * PLANES + plane][v] = packed.at(step, plane, v);
    for (int r = 0; r < rows; r += TILE_ROWS) {
      // Hides that every tile reads the same operands, or the compiler would copy them to the stack first.
      DecodedWeights decoded{operands};
      asm volatile("" : "+r"(decoded.operands));
      tile<TILE_ROWS, TILE_VECTORS>(decoded, inputs + r, length, grid, column, sums + r);
    }
  }
}

// Fills sums[row][column] for the band's rows and at least the strip's first `width` columns.
__attribute__((noinline)) void multiply(const uint8_t* strip, const Band& band, int64_t padded_k, int width,
                                        float (*sums)[STRIP]) {
  const int rows = band.rows, tiled_rows = rows < 2 * TILE_ROWS ? 0 : rows / TILE_ROWS * TILE_ROWS;
  memset(sums, 0, rows * sizeof *sums);
  Grid grid;
  const InputBlock* inputs = band.blocks;
  for (int64_t k = 0; k < padded_k; k += BLOCK, inputs += rows) {
    if ((k & (WEIGHT_GROUP - 1)) == 0) {  // groups are powers of two; with none, only k = 0 passes
      UNROLL for (int n = 0; n < STRIP; n += LANES) {
        store(grid.scale + n, WEIGHT_GROUP ? load((const BFloat16*)strip + n) : load((const float*)strip + n));
        if constexpr (!SYMMETRIC) store(grid.minus_zero + n, -to_floats(load_bytes(strip + SCALE_BYTES + n)));
      }
      strip += HEADER_BYTES;
    }
    const int length = least(BLOCK, padded_k - k);
    if (tiled_rows) many_rows(strip, inputs, tiled_rows, length, grid, width, sums);
    int r = tiled_rows;
    for (; rows - r >= 4; r += 4) few_rows<4>(strip, inputs + r, length, grid, width, sums + r);
    if ((rows - r) & 2) few_rows<2>(strip, inputs + r, length, grid, width, sums + r), r += 2;
    if (r < rows) few_rows<1>(strip, inputs + r, length, grid, width, sums + r);
    strip += length * ROW_BYTES;
  }
  if constexpr (WEIGHT_GROUP == 0 || CENTRED) {
    for (int r = 0; r < rows; r++) UNROLL for (int n = 0; n < STRIP; n += LANES) {
      const Floats scale = WEIGHT_GROUP ? splat(1.0f) : load(grid.scale + n);
      store(sums[r] + n, fma(load(sums[r] + n), scale, splat(CENTRED ? band.mean_products[r] : 0.0f)));
    }
  }
}
