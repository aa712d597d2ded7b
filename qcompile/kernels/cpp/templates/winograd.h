// The large tile for 16-bit dots, by Winograd's inner product (1968):
//
//   a * w + b * v = (a + v) * (b + w) - a * b - v * w
//
// The last two terms belong to a row alone and to a column alone, so half the multiplications become additions,
// which more of a core's units can do. The sums are integers, and come out the same.

struct OwnProducts {
  Ints of_columns[TILE_VECTORS] = {};

  INLINE OwnProducts(const Ints (*operands)[TILE_VECTORS], int length) {
    for (int step = 0; step < length / Dot::DEPTH; step += 2) UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      of_columns[v] += dot_pairs(operands[step][v], operands[step + 1][v]);
  }
};

INLINE void winograd_tile(const DecodedWeights& weights, const OwnProducts& own, const InputBlock* inputs, int length,
                          float (*sums)[STRIP]) {
  constexpr int DEPTH = 2 * Dot::DEPTH, PREFETCHED = TILE_ROWS * sizeof(InputBlock) * DEPTH / BLOCK;
  const auto plus = [](Ints a, Ints b) { return (Ints)((Shorts)a + (Shorts)b); };
  Ints dots[TILE_ROWS][TILE_VECTORS];
  UNROLL for (int r = 0; r < TILE_ROWS; r++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)
    dots[r][v] = weights.grid.start(inputs[r].totals, weights.first + v) - inputs[r].totals.own_products - own.of_columns[v];

  // With indices in place of these pointers, GCC spends a tenth of the loop on addresses.
  const char *codes = (const char*)inputs->codes, *later = (const char*)(inputs + 2 * TILE_ROWS);
  const auto *operands = weights.operands, *end = operands + length / Dot::DEPTH;
  _Pragma("GCC unroll 1") for (; operands < end; operands += 2, codes += DEPTH * sizeof(Dot::Input), later += PREFETCHED) {
    __builtin_prefetch(later);
    Ints w[2][TILE_VECTORS];
    UNROLL for (int step = 0; step < 2; step++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
      w[step][v] = operands[step][v];
      IN_REGISTER(w[step][v]);
    }
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
      const char* row = codes + r * sizeof(InputBlock);
      const Ints a = read<int32_t>(row) - Ints(), b = read<int32_t>(row + sizeof(int32_t)) - Ints();
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        dots[r][v] += dot_pairs(plus(a, w[1][v]), plus(b, w[0][v]));
        IN_REGISTER(dots[r][v]);
      }
    }
  }
  weights.add_to(sums, dots, inputs);
}
