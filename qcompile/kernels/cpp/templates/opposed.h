// The large tile for the dot `opposed`. A block's weights lie in L1 in all four forms that a step may need,
// so a row chooses its form by an address, which costs the vector units nothing.

INLINE void opposed_tile(const DecodedWeights& weights, const InputBlock* inputs, int length, float (*sums)[STRIP]) {
  constexpr int STEPS = 4;
  Ints dots[TILE_ROWS][TILE_VECTORS];
  UNROLL for (int r = 0; r < TILE_ROWS; r++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)
    dots[r][v] = weights.grid.start(inputs[r].totals, weights.first + v);

  const auto* operands = weights.operands;
  _Pragma("GCC unroll 1") for (int64_t turn = 0; turn < length / (STEPS * Dot::DEPTH); turn++) {
    UNROLL for (int i = 0; i < STEPS; i++, operands += FORMS) UNROLL for (int r = 0; r < TILE_ROWS; r++) {
      const int64_t step = turn * STEPS + i;
      const Ints* form = (const Ints*)((const char*)operands + inputs[r].forms[step]);
      const Ints x = read<int32_t>(inputs[r].codes + step * Dot::DEPTH) - Ints();
      // Stage by stage. Vector by vector, a core's choice of units leaves the multipliers idle 6% of the time.
      Ints parts[TILE_VECTORS];
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) parts[v] = form[v];
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        parts[v] = Dot::pairs(parts[v], x);
        IN_REGISTER(parts[v]);
      }
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        parts[v] = Dot::widened(parts[v]);
        IN_REGISTER(parts[v]);
      }
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        dots[r][v] += parts[v];
        IN_REGISTER(dots[r][v]);
      }
    }
  }
  weights.add_to(sums, dots, inputs);
}
