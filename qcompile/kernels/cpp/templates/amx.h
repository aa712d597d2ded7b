// Sixteen rows times a whole strip on AMX. A lane of a decoded operand is just what its tiles hold.

constexpr int SPAN_BYTES = sizeof(InputBlock::codes) < 64 ? sizeof(InputBlock::codes) : 64;  // of a row, in one product
constexpr int SPAN = SPAN_BYTES / sizeof(Dot::Input), SPAN_STEPS = SPAN / Dot::DEPTH;

// Tiles 0 to 3 are sums, 4 holds inputs, and 5 and 6 take turns at holding weights.
class MatrixUnit {
  struct alignas(64) Shapes {
    uint8_t palette, unused[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes SHAPES = {1, {}, {64, 64, 64, 64, SPAN_BYTES, 64, 64}, {16, 16, 16, 16, 16, SPAN_STEPS, SPAN_STEPS}};
  const bool is_used;

 public:
  explicit MatrixUnit(bool is_used) : is_used(is_used) { if (is_used) _tile_loadconfig(&SHAPES); }
  ~MatrixUnit() { if (is_used) _tile_release(); }
};

#define MULTIPLY(vector, tile) \
  _tile_loadd(tile, &operands[k / Dot::DEPTH][vector], sizeof *operands); \
  {{ "_tile_dpbsud" if layout.dot.name == "vnni" else "_tile_dpbf16ps" }}(vector, 4, tile)
#define STORE(vector) _tile_stored(vector, &dots[0][vector], sizeof *dots)

INLINE void matrix_tile(Ints (*operands)[TILE_VECTORS], const InputBlock* inputs, int length, const Grid& grid,
                        float (*sums)[STRIP]) {
  static_assert(TILE_ROWS == 16 && TILE_VECTORS * LANES == STRIP);
  // A last block may end within a span, where the inputs are any integers.
  if (length % SPAN) memset(operands + length / Dot::DEPTH, 0, (SPAN - length % SPAN) / Dot::DEPTH * sizeof *operands);
  // GCC does not know that a tile load reads memory.
  asm volatile("" : : "r"(operands) : "memory");
  _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
  for (int k = 0; k < length; k += SPAN) {
    _tile_loadd(4, inputs->codes + k, sizeof(InputBlock));
    MULTIPLY(0, 5); MULTIPLY(1, 6); MULTIPLY(2, 5); MULTIPLY(3, 6);
  }
  alignas(64) Dot::Sum dots[TILE_ROWS][TILE_VECTORS];
  STORE(0); STORE(1); STORE(2); STORE(3);
  for (int r = 0; r < TILE_ROWS; r++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
    const Totals& totals = inputs[r].totals;
    grid.add(dots[r][v] + grid.start(totals, v), totals.scale, totals.sum, v, sums[r]);
  }
}
