// A band of rows times one strip.

constexpr int CHUNK_STEPS = CHUNK / Dot::DEPTH;
// The most rows in a tile that decodes its own weights. Rows cannot share complemented ones, so they go wide.
constexpr int FEW_ROWS = OPPOSED ? 2 : 4;

// Asks for the weights that come next, in the order of memory and in step with the arithmetic, so that neither
// waits for the other. All the tiles of a block together ask for one block.
struct Lookahead {
  static constexpr int DISTANCE = BLOCK * ROW_BYTES + PREFETCH_BYTES;
  const uint8_t *next, *due;
  int64_t share;

  INLINE Lookahead(const uint8_t* strip, int rows) : next(strip + DISTANCE), share(ceil_div(CHUNK * LANES / PLANES, rows)) {}
  INLINE void start_block(const uint8_t* codes) { due = codes + DISTANCE; }
  // For one chunk of that many sums, or for one of its equal parts.
  INLINE void advance(int sums, int parts = 1) {
    _Pragma("GCC unroll 1") for (due += ceil_div(sums * share, parts); next < due; next += 64) __builtin_prefetch(next);
  }
};

// A chunk's part of a later tile's inputs, which in a large product lie beyond L2.
INLINE void prefetch_inputs(const InputBlock* inputs, int chunk) {
  constexpr int PART = TILE_ROWS * sizeof(InputBlock) / (BLOCK / CHUNK);
  UNROLL for (int byte = 0; byte < PART; byte += 64) __builtin_prefetch((const char*)inputs + chunk * PART + byte);
}

// Adds one block, `length` long, of ROWS x VECTORS products to `sums`.
template <int ROWS, int VECTORS, class Weights>
INLINE void tile(Weights weights, Lookahead& ahead, const InputBlock* inputs, int length, float (*sums)[STRIP]) {
  constexpr bool IS_LARGE = ROWS > FEW_ROWS;
  // Unrolled any further, GCC spills the large tile of a shallow dot.
  constexpr int UNROLLED = (IS_LARGE && Dot::DEPTH < 4 ? 1 : 4) * PLANES;
  Dot::Sum dots[ROWS][VECTORS];
  UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++)
    dots[r][v] = weights.grid.start(inputs[r].totals, weights.first + v);
  int chunk = 0;
  do {
    if constexpr (IS_LARGE) prefetch_inputs(inputs + 2 * ROWS, chunk);
    if constexpr (ROWS > 1) ahead.advance(ROWS * VECTORS);
    Dot::Sum run[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++)
      run[r][v] = Dot::RUNS ? Dot::Sum() : dots[r][v];
    _Pragma("GCC unroll 1")
    for (int turn = 0; turn < CHUNK_STEPS / UNROLLED; turn++) UNROLL for (int i = 0; i < UNROLLED; i++) {
      const int step = turn * UNROLLED + i;
      // One row takes so many weights that a chunk's requests, made at once, would stall it.
      if (ROWS == 1 && i == 0) ahead.advance(VECTORS, CHUNK_STEPS / UNROLLED);
      Ints w[VECTORS];
      if constexpr (ROWS > 1) UNROLL for (int v = 0; v < VECTORS; v++) {
        w[v] = weights.at(chunk, step, v);
        IN_REGISTER(w[v]);
      }
      UNROLL for (int r = 0; r < ROWS; r++) {
        const Ints x = read<int32_t>(inputs[r].codes + chunk * CHUNK + step * Dot::DEPTH) - Ints();
        const Ints complements = inputs[r].complements(chunk * CHUNK_STEPS + step);
        UNROLL for (int v = 0; v < VECTORS; v++)
          run[r][v] = Dot::step(run[r][v], (ROWS > 1 ? w[v] : weights.at(chunk, step, v)) ^ complements, x);
        // Without this the compiler regroups the integer sums and runs out of registers.
        UNROLL for (int v = 0; v < VECTORS; v++) IN_REGISTER(run[r][v]);
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
      if constexpr (Dot::RUNS) dots[r][v] += (Dot::Sum)dot_pairs((Ints)run[r][v], weights.multiple(chunk, v));
      else dots[r][v] = run[r][v];
    }
    // Where both kinds of sum do not fit, the compiler has to be told which to keep in memory.
    if constexpr (Dot::RUNS && 2 * ROWS * VECTORS >= REGISTERS) asm volatile("" : "+m"(dots));
  } while (++chunk * CHUNK < length);
  weights.add_to(sums, dots, inputs);
}

// The fewer the rows, the wider the tile, so that there are enough independent sums.
template <int ROWS>
INLINE void few_rows(PackedWeights weights, Lookahead& ahead, const InputBlock* inputs, int length, int width,
                     float (*sums)[STRIP]) {
  // Runs and multiples take registers too.
  constexpr int FITTING = REGISTERS / ((Dot::RUNS || NESTED) && ROWS == 1 ? 4 : 2) / ROWS;
  constexpr int VECTORS = FITTING < STRIP / LANES ? FITTING : STRIP / LANES;
  _Pragma("GCC unroll 1")
  for (; weights.first * LANES < width; weights.first += VECTORS) tile<ROWS, VECTORS>(weights, ahead, inputs, length, sums);
}

// Any function of a run of the band's rows. As a template's argument, each would get its own copy of the tiles.
// It is copied before it runs, or its captures would be read again after every store.
class RowsFunction {
  void (*call)(const void*, int, int);
  const void* function;

 public:
  template <class Function> RowsFunction(const Function& function)
      : call([](const void* function, int first, int end) { Function{*(const Function*)function}(first, end); }),
        function(&function) {}
  void operator()(int first, int end) const { call(function, first, end); }
};

// Rows are cleared and finished tile by tile, where the dots hide the waiting for memory that both bring.
struct Block {
  PackedWeights weights;
  const InputBlock* inputs;
  int length;
  bool is_first;
  const RowsFunction* finish;  // in the last block
};

INLINE void clear(float (*sums)[STRIP], int rows) {
  for (int r = 0; r < rows; r++) UNROLL for (int n = 0; n < STRIP; n += LANES) {
    Floats zero = {};
    IN_REGISTER(zero);  // or this becomes a call of `memset`
    store(sums[r] + n, zero);
  }
}

// `rows` is a multiple of TILE_ROWS.
__attribute__((noinline)) void many_rows(const Block& block, Lookahead& shared, int rows, int width, float (*sums)[STRIP]) {
  auto [packed, inputs, length, is_first, finish] = block;
  Lookahead ahead = shared;
  alignas(64) Ints operands[BLOCK / Dot::DEPTH * FORMS][TILE_VECTORS];
  for (; packed.first * LANES < width; packed.first += TILE_VECTORS) {
    if constexpr (!READ_IN_PLACE) for (int chunk = 0; chunk * CHUNK < length; chunk++) {
      for (int pair = 0; pair < CHUNK_STEPS / 2; pair++) UNROLL for (int i = 0; i < 2; i++) {
        Ints w[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) w[v] = packed.at(chunk, 2 * pair + i, v);
        UNROLL for (int form = 0; form < FORMS; form++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)
          operands[(chunk * CHUNK_STEPS + 2 * pair + i) * FORMS + form][v] = w[v] ^ int32_t(FORM[form].complements);
      }
    }
    for (int r = 0; r < rows; r += TILE_ROWS) {
      if (is_first && packed.first == 0) clear(sums + r, TILE_ROWS);
{% if layout.large_tile == "amx" %}
      ahead.advance(TILE_ROWS * TILE_VECTORS * length / CHUNK);
      matrix_tile(operands, inputs + r, length, packed.grid, sums + r);
{% else %}
      // Hides that every tile reads the same operands, or the compiler would copy them to the stack first.
      DecodedWeights decoded{packed, operands};
      asm volatile("" : "+r"(decoded.operands), "+r"(decoded.codes));
{% if layout.large_tile == "opposed" %}
      ahead.advance(TILE_ROWS * TILE_VECTORS * length / CHUNK);
      opposed_tile(decoded, inputs + r, length, sums + r);
{% else %}
      using Weights = std::conditional_t<READ_IN_PLACE, PackedWeights, DecodedWeights>;
      tile<TILE_ROWS, TILE_VECTORS, Weights>(decoded, ahead, inputs + r, length, sums + r);
{% endif %}
{% endif %}
      if (finish && (packed.first + TILE_VECTORS) * LANES >= width) (*finish)(r, r + TILE_ROWS);
    }
  }
  shared = ahead;
}

// Fills sums[row][column] for the band's rows and at least the strip's first `width` columns. Each row goes to
// `finish` once it is complete.
__attribute__((noinline)) void multiply(const uint8_t* strip, const Band& band, int64_t padded_k, int width,
                                        float (*sums)[STRIP], RowsFunction finish) {
  const int rows = band.rows, tiled_rows = rows < FEWEST_TILED_ROWS ? 0 : rows / TILE_ROWS * TILE_ROWS;
{% if layout.large_tile == "amx" %}
  const MatrixUnit unit(tiled_rows);
{% endif %}
  Grid grid;
  clear(sums + tiled_rows, rows - tiled_rows);
  Lookahead ahead(strip, rows);
  const InputBlock* inputs = band.blocks;
  for (int64_t k = 0; k < padded_k; k += BLOCK, inputs += rows) {
    const int64_t within_group = k & (WEIGHT_GROUP - 1);  // groups are powers of two; with none, this is k
    if (within_group == 0) grid.read_from(strip), strip += HEADER_BYTES;
    const PackedWeights weights{strip, grid, BLOCK < WEIGHT_GROUP ? int(within_group / CHUNK) : 0, 0};
    const int length = least(BLOCK, padded_k - k);
    ahead.start_block(strip);
    if (tiled_rows) {
      Lookahead shared = ahead;  // Here and in `many_rows`, only a copy whose address nobody has stays in registers.
      many_rows({weights, inputs, length, k == 0, k + length == padded_k ? &finish : nullptr}, shared, tiled_rows, width, sums);
      ahead = shared;
    }
    int r = tiled_rows;
    for (; rows - r >= FEW_ROWS; r += FEW_ROWS) few_rows<FEW_ROWS>(weights, ahead, inputs + r, length, width, sums + r);
    if (FEW_ROWS > 2 && rows - r >= 2) few_rows<2>(weights, ahead, inputs + r, length, width, sums + r), r += 2;
    if (r < rows) few_rows<1>(weights, ahead, inputs + r, length, width, sums + r);
    strip += length * ROW_BYTES;
  }
  finish(tiled_rows, rows);
}

// The product that one vector of a complete row stands for.
INLINE Floats product(const uint8_t* strip, const Band& band, const float (*sums)[STRIP], int row, int column) {
  const Floats sum = load(sums[row] + column), scaled = SCALES_BLOCKS ? sum : sum * load((const float*)strip + column);
  return CENTRED ? scaled + band.mean_products[row] : scaled;
}
