// A band of rows times one strip.

constexpr int CHUNK_STEPS = CHUNK / Dot::DEPTH;

// Adds one block, `length` long, of ROWS x VECTORS products to `sums`.
template <int ROWS, int VECTORS, class Weights>
INLINE void tile(Weights weights, const InputBlock* inputs, int length, float (*sums)[STRIP]) {
  // Unrolled any further, GCC spills the large tile of a shallow dot.
  constexpr int UNROLLED = (ROWS == TILE_ROWS && Dot::DEPTH < 4 ? 1 : 4) * PLANES;
  constexpr int STEPS_A_LINE = 64 * PLANES / (Dot::DEPTH * VECTORS * LANES);
  constexpr int PACE = STEPS_A_LINE < PLANES ? PLANES : STEPS_A_LINE < UNROLLED ? STEPS_A_LINE : UNROLLED;
  Dot::Sum dots[ROWS][VECTORS] = {};
  int chunk = 0;
  do {
    Dot::Sum run[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++)
      run[r][v] = Dot::RUNS ? Dot::Sum() : dots[r][v];
    _Pragma("GCC unroll 1")
    for (int turn = 0; turn < CHUNK_STEPS / UNROLLED; turn++) UNROLL for (int i = 0; i < UNROLLED; i++) {
      const int step = turn * UNROLLED + i;
      if (i % PACE == 0) weights.template prefetch<VECTORS, PACE>(chunk, step, length);
      Ints w[VECTORS];
      if constexpr (ROWS > 1) UNROLL for (int v = 0; v < VECTORS; v++) {
        w[v] = weights.at(chunk, step, v);
        IN_REGISTER(w[v]);
      }
      UNROLL for (int r = 0; r < ROWS; r++) {
        const Ints x = read<int32_t>(inputs[r].codes + chunk * CHUNK + step * Dot::DEPTH) - Ints();
        UNROLL for (int v = 0; v < VECTORS; v++) {
          run[r][v] = Dot::step(run[r][v], ROWS > 1 ? w[v] : weights.at(chunk, step, v), x);
          // Without this the compiler regroups the integer sums and runs out of registers.
          IN_REGISTER(run[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
      if constexpr (Dot::RUNS) dots[r][v] += (Dot::Sum)dot_pairs((Ints)run[r][v], weights.multiple(chunk, v));
      else dots[r][v] = run[r][v];
    }
    // Where both kinds of sum do not fit, the compiler has to be told which to keep in memory.
    if constexpr (Dot::RUNS && 2 * ROWS * VECTORS >= REGISTERS) asm volatile("" : "+m"(dots));
  } while (++chunk * CHUNK < length);

  UNROLL for (int r = 0; r < ROWS; r++) {
    const Totals totals = inputs[r].totals;
    UNROLL for (int v = 0; v < VECTORS; v++) weights.grid.add(dots[r][v], totals, weights.first + v, sums[r]);
  }
}

// The fewer the rows, the wider the tile, so that there are enough independent sums.
template <int ROWS>
INLINE void few_rows(PackedWeights weights, const InputBlock* inputs, int length, int width, float (*sums)[STRIP]) {
  // Runs and multiples take registers too.
  constexpr int FITTING = REGISTERS / ((Dot::RUNS || NESTED) && ROWS == 1 ? 4 : 2) / ROWS;
  constexpr int VECTORS = FITTING < STRIP / LANES ? FITTING : STRIP / LANES;
  _Pragma("GCC unroll 1")
  for (; weights.first * LANES < width; weights.first += VECTORS) tile<ROWS, VECTORS>(weights, inputs, length, sums);
}

// `rows` is a multiple of TILE_ROWS.
__attribute__((noinline)) void many_rows(PackedWeights packed, const InputBlock* inputs, int rows, int length,
                                         int width, float (*sums)[STRIP]) {
  alignas(64) Ints operands[BLOCK / Dot::DEPTH][TILE_VECTORS];
  for (; packed.first * LANES < width; packed.first += TILE_VECTORS) {
    for (int chunk = 0; chunk * CHUNK < length; chunk++) for (int pair = 0; pair < CHUNK_STEPS / 2; pair++) {
      packed.prefetch<TILE_VECTORS, 2>(chunk, 2 * pair, length);
      UNROLL for (int i = 0; i < 2; i++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        operands[chunk * CHUNK_STEPS + 2 * pair + i][v] = packed.at(chunk, 2 * pair + i, v);
    }
{% if layout.on_matrix_unit %}
    matrix_rows(operands, inputs, rows, length, packed.grid, sums);
{% else %}
    for (int r = 0; r < rows; r += TILE_ROWS) {
      // Hides that every tile reads the same operands, or the compiler would copy them to the stack first.
      DecodedWeights decoded{packed, operands};
      asm volatile("" : "+r"(decoded.operands));
      tile<TILE_ROWS, TILE_VECTORS>(decoded, inputs + r, length, sums + r);
    }
{% endif %}
  }
}

// Fills sums[row][column] for the band's rows and at least the strip's first `width` columns.
__attribute__((noinline)) void multiply(const uint8_t* strip, const Band& band, int64_t padded_k, int width,
                                        float (*sums)[STRIP]) {
  const int rows = band.rows, tiled_rows = rows < FEWEST_TILED_ROWS ? 0 : rows / TILE_ROWS * TILE_ROWS;
{% if layout.on_matrix_unit %}
  const MatrixUnit unit(tiled_rows);
{% endif %}
  memset(sums, 0, rows * sizeof *sums);
  Grid grid;
  const InputBlock* inputs = band.blocks;
  for (int64_t k = 0; k < padded_k; k += BLOCK, inputs += rows) {
    const int64_t within_group = k & (WEIGHT_GROUP - 1);  // groups are powers of two; with none, this is k
    if (within_group == 0) grid.read_from(strip), strip += HEADER_BYTES;
    const PackedWeights weights{strip, grid, BLOCK < WEIGHT_GROUP ? int(within_group / CHUNK) : 0, 0};
    const int length = least(BLOCK, padded_k - k);
    if (tiled_rows) many_rows(weights, inputs, tiled_rows, length, width, sums);
    int r = tiled_rows;
    for (; rows - r >= 4; r += 4) few_rows<4>(weights, inputs + r, length, width, sums + r);
    if ((rows - r) & 2) few_rows<2>(weights, inputs + r, length, width, sums + r), r += 2;
    if (r < rows) few_rows<1>(weights, inputs + r, length, width, sums + r);
    strip += length * ROW_BYTES;
  }
  if constexpr (!SCALES_BLOCKS || CENTRED) {
    for (int r = 0; r < rows; r++) UNROLL for (int n = 0; n < STRIP; n += LANES) {
      const Floats scale = SCALES_BLOCKS ? splat(1.0f) : grid.scale[n / LANES];
      store(sums[r] + n, fma(load(sums[r] + n), scale, splat(CENTRED ? band.mean_products[r] : 0.0f)));
    }
  }
}
