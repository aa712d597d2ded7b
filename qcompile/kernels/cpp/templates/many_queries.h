// Prompts. A vector is a run of queries, so the softmax sums across no lanes and no key has to be transposed.
// A task takes a block of the queries that share a head of keys, and keeps a running softmax over blocks of keys.

constexpr int WIDE_VECTORS = 3, WIDE = WIDE_VECTORS * LANES, TALL = REGISTERS / 4;
typedef Floats Wide[WIDE_VECTORS];

// sums[i] += the sum over j of factors[i * APART + j * ALONG] * terms[j], for TALL values of i.
template <int APART, int ALONG> INLINE void add_products(const float* factors, const Wide* terms, int count, Wide* sums) {
  _Pragma("GCC unroll 16") for (int j = 0; j < count; j++) {
    Wide term;
    UNROLL for (int v = 0; v < WIDE_VECTORS; v++) {
      term[v] = terms[j][v];
      IN_REGISTER(term[v]);
    }
    UNROLL for (int i = 0; i < TALL; i++) UNROLL for (int v = 0; v < WIDE_VECTORS; v++)
      sums[i][v] = fma(splat(factors[i * APART + j * ALONG]), term[v], sums[i][v]);
  }
}

// Of two rows that are BIT apart, the lower or the upper once their blocks off the diagonal have changed places.
template <int BIT, int UPPER> struct Exchanged {
  static constexpr int of(int lane) { return (lane & BIT ? LANES : 0) + (lane & ~BIT) + UPPER * BIT; }
};

template <int BIT = LANES / 2> INLINE void transpose(Floats (&rows)[LANES]) {
  const auto lanes = std::make_integer_sequence<int, LANES>();
  UNROLL for (int i = 0; i < LANES; i++) if (!(i & BIT)) {
    const Floats a = rows[i], b = rows[i | BIT];
    rows[i] = shuffled<Exchanged<BIT, 0>>(a, b, lanes), rows[i | BIT] = shuffled<Exchanged<BIT, 1>>(a, b, lanes);
  }
  if constexpr (BIT > 1) transpose<BIT / 2>(rows);
}

// Turns each square of LANES vectors from a vector for each query into one for each dimension, or back.
INLINE void transpose_squares(Wide* vectors, int depth) {
  for (int d = 0; d < depth; d += LANES) for (int v = 0; v < WIDE_VECTORS; v++) {
    Floats square[LANES];
    UNROLL for (int i = 0; i < LANES; i++) square[i] = vectors[d + i][v];
    transpose(square);
    UNROLL for (int i = 0; i < LANES; i++) vectors[d + i][v] = square[i];
  }
}

// WIDE queries, and their state.
struct Queries {
  Wide scaled[PADDED_DEPTH], sums[PADDED_VALUE_DEPTH], top, total;
  const MaskValue* masks[WIDE];
  Sight sights[WIDE], any, all;  // what each sees, what some see, and what all see with no mask to apply
  bool has_holes;
  int count;

  // A row is a token and a head within the group, the head changing faster. Spare lanes repeat the last row.
  void start(const Problem& p, int64_t b, int64_t group, int64_t first_row) {
    count = least(WIDE, p.S * GROUP - first_row), any = {}, all = {0, p.T}, has_holes = ADDS_MASK;
    for (int lane = 0; lane < WIDE; lane++) {
      const int64_t row = first_row + least(lane, count - 1), h = group * GROUP + row % GROUP, s = row / GROUP;
      prefetch(p.result.at(b, h, s), VALUE_DEPTH);
      for (int d = 0; d < DEPTH; d += LANES)
        scaled[d + lane % LANES][lane / LANES] = load(p.queries.at(b, h, s) + d, DEPTH - d) * SCALE;
      masks[lane] = p.mask.at(b, h, s);
      const bool repeats = MASKED && lane && masks[lane] == masks[lane - 1];
      const Sight sight = sights[lane] = repeats ? sights[lane - 1] : sight_of(p, b, h, s, {0, p.T});
      if (MASKED && !has_holes && !repeats && !sight.is_empty())
        has_holes = memchr(masks[lane] + sight.first, 0, sight.end - sight.first);
      any = any.with(sight);
      all = {sight.first > all.first ? sight.first : all.first, least(sight.end, all.end)};
    }
    transpose_squares(scaled, DEPTH);
    if (has_holes) all = {};
    memset(sums, 0, sizeof sums);
    for (int v = 0; v < WIDE_VECTORS; v++) top[v] = splat(HIDDEN), total[v] = Floats();
  }

  // Hides the scores of the `length` keys from `first` on that a query may not see.
  void hide(Wide* scores, int64_t first, int length) const {
    for (int v = 0; v < WIDE_VECTORS; v++) {
      Floats from, to;
      for (int lane = 0; lane < LANES; lane++)
        from[lane] = sights[v * LANES + lane].first - first, to[lane] = sights[v * LANES + lane].end - first;
      for (int t = 0; t < length; t++) {
        if (MASKED && has_holes) {
          MaskValue column[LANES];
          UNROLL for (int lane = 0; lane < LANES; lane++) column[lane] = masks[v * LANES + lane][first + t];
          scores[t][v] = masked(scores[t][v], load(column));
        } else {
          scores[t][v] = (from <= float(t)) & (to > float(t)) ? scores[t][v] : splat(HIDDEN);
        }
      }
    }
  }

  __attribute__((noinline)) void attend(const float* keys, const float* values, int64_t first, int length) {
    Wide scores[KEY_BLOCK], shrink;
    for (int t = 0; t < length; t += TALL) {
      Wide tile[TALL] = {};
      add_products<PADDED_DEPTH, 1>(keys + t * PADDED_DEPTH, scaled, DEPTH, tile);
      UNROLL for (int i = 0; i < TALL; i++) UNROLL for (int v = 0; v < WIDE_VECTORS; v++) scores[t + i][v] = tile[i][v];
    }
    // All the queries see the keys from `open` up to `shut`.
    const auto within = [=](int64_t lowest, int64_t t) { return int(t < lowest ? lowest : least(t, length)); };
    const int open = within(0, all.first - first), shut = within(open, all.end - first);
    if (open > 0) hide(scores, first, open);
    if (shut < length) hide(scores + shut, first + shut, length - shut);

    Wide highest, sum = {};
    UNROLL for (int v = 0; v < WIDE_VECTORS; v++) highest[v] = top[v];
    for (int t = 0; t < length; t++) UNROLL for (int v = 0; v < WIDE_VECTORS; v++) highest[v] = larger(scores[t][v], highest[v]);
    for (int t = 0; t < length; t++) UNROLL for (int v = 0; v < WIDE_VECTORS; v++)
      sum[v] += scores[t][v] = weights_of(scores[t][v], highest[v]);
    UNROLL for (int v = 0; v < WIDE_VECTORS; v++) {
      shrink[v] = weights_of(top[v], highest[v]);
      top[v] = highest[v], total[v] = fma(total[v], shrink[v], sum[v]);
    }

    for (int d = 0; d < VALUE_DEPTH; d += TALL) {
      Wide tile[TALL];
      UNROLL for (int i = 0; i < TALL; i++) UNROLL for (int v = 0; v < WIDE_VECTORS; v++) tile[i][v] = sums[d + i][v] * shrink[v];
      add_products<1, PADDED_VALUE_DEPTH>(values + d, scores, length, tile);
      UNROLL for (int i = 0; i < TALL; i++) UNROLL for (int v = 0; v < WIDE_VECTORS; v++) sums[d + i][v] = tile[i][v];
    }
  }

  void finish(const Problem& p, int64_t b, int64_t group, int64_t first_row) {
    transpose_squares(sums, VALUE_DEPTH);
    for (int lane = 0; lane < count; lane++) {
      alignas(64) float result[PADDED_VALUE_DEPTH];
      for (int d = 0; d < VALUE_DEPTH; d += LANES) store(result + d, sums[d + lane % LANES][lane / LANES]);
      const int64_t row = first_row + lane;
      store_result(p, b, group * GROUP + row % GROUP, row / GROUP, result, read<float>((const float*)total + lane));
    }
  }
};

// Heads from `first` on, as floats. Zeros follow them, up to a whole tile.
template <int USED, int PADDED, class Heads, class Scales>
INLINE void to_block(const Heads& heads, const Scales& scales, int64_t b, int64_t group, int64_t first, int length,
                     float (*block)[PADDED]) {
  for (int t = 0; t < length; t++) {
    const float scale = QUANTIZED ? scalar(scales.at(b, group, first + t)) * unit(heads) : 1.0f;
    const auto* head = heads.at(b, group, first + t);
    UNROLL for (int d = 0; d < PADDED; d += LANES) store(block[t] + d, load(head + d, USED - d) * scale);
  }
  memset(block + length, 0, -length % unsigned(TALL) * sizeof *block);
}

void many_queries(const Problem& p) {
  const int64_t groups = p.H / GROUP, rows = p.S * GROUP, blocks = ceil_div(rows, QUERY_BLOCK);
  #pragma omp parallel for schedule(dynamic) if (p.B * p.H * p.S * p.T * DEPTH > SERIAL_PRODUCTS)
  for (int64_t task = 0; task < p.B * groups * blocks; task++) {
    // Under a causal mask the last queries take longest, so they go first.
    const int64_t first_row = (blocks - 1 - task % blocks) * QUERY_BLOCK, group = task / blocks % groups;
    const int64_t b = task / blocks / groups, count = ceil_div(least(QUERY_BLOCK, rows - first_row), WIDE);
    Queries runs[QUERY_BLOCK / WIDE];
    Sight seen{};
    for (int i = 0; i < count; i++) runs[i].start(p, b, group, first_row + i * WIDE), seen = seen.with(runs[i].any);

    alignas(64) float keys[KEY_BLOCK][PADDED_DEPTH], values[KEY_BLOCK][PADDED_VALUE_DEPTH];
    for (int64_t first = seen.first; first < seen.end; first += KEY_BLOCK) {
      const int length = least(KEY_BLOCK, seen.end - first);
      to_block<DEPTH>(p.keys, p.key_scales, b, group, first, length, keys);
      to_block<VALUE_DEPTH>(p.values, p.value_scales, b, group, first, length, values);
      for (int i = 0; i < count; i++) {
        const Sight any = runs[i].any;
        if (!any.is_empty() && any.first < first + length && any.end > first)
          runs[i].attend(*keys, *values, first, least(length, any.end - first));
      }
    }
    for (int i = 0; i < count; i++) runs[i].finish(p, b, group, first_row + i * WIDE);
  }
}
