// Decoding. Keys and values stream past once, for all the queries of their group. A task takes a span of them,
// and spans are merged in order, so the result does not depend on the number of threads.

constexpr int PASSES = (GROUP + 3) / 4, ROWS = (GROUP + PASSES - 1) / PASSES;

struct Partial {
  float sums[PADDED_VALUE_DEPTH], top, total;
};

template <int BIT, int FLIP> struct ByBit {
  static constexpr int of(int lane) { return (lane & BIT ? LANES : 0) + (lane ^ FLIP); }
};
// Every other lane of a and then of b, within each four. x86 has one instruction for that, and none for `ByBit` there.
template <int FIRST> struct Alternate {
  static constexpr int of(int lane) { return (lane & 2 ? LANES : 0) + lane / 4 * 4 + lane % 2 * 2 + FIRST; }
};

// Lane i of the result is the total of vectors[i].
template <int COUNT = LANES> INLINE Floats totals(const Floats* vectors) {
  if constexpr (COUNT == 1) {
    return vectors[0];
  } else {
    constexpr int HALF = COUNT / 2;
    const Floats a = totals<HALF>(vectors), b = totals<HALF>(vectors + HALF);
    const auto lanes = std::make_integer_sequence<int, LANES>();
    if constexpr (COUNT <= 4) return shuffled<Alternate<0>>(a, b, lanes) + shuffled<Alternate<1>>(a, b, lanes);
    else return shuffled<ByBit<HALF, 0>>(a, b, lanes) + shuffled<ByBit<HALF, HALF>>(a, b, lanes);
  }
}

// The products of ROWS queries with LANES keys, of which those from `count` on repeat the last.
INLINE void dots(const Problem& p, const float (*queries)[PADDED_DEPTH], int64_t b, int64_t head, int64_t first,
                 int64_t count, Floats* results) {
  constexpr int KEYS = 5 * ROWS + 2 < REGISTERS ? 4 : 2;
  Floats products[ROWS][LANES];
  const int64_t step = p.keys.token, value_step = p.values.token;
  const auto* next = p.keys.at(b, head, first);
  const auto* value = p.values.at(b, head, first);
  _Pragma("GCC unroll 1") for (int i = 0; i < LANES; i += KEYS) {
    Floats sums[ROWS][KEYS] = {};
    decltype(p.keys.data) keys[KEYS];
    UNROLL for (int j = 0; j < KEYS; j++) {
      keys[j] = next;
      prefetch(next + 2 * LANES * step, DEPTH);
      prefetch(value, VALUE_DEPTH);
      next += i + j + 1 < count ? step : 0, value += value_step;
    }
    _Pragma("GCC unroll 4") for (int d = 0; d < DEPTH; d += 2 * LANES) UNROLL for (int j = 0; j < KEYS; j++) {
      const Pair key = load_pair(keys[j] + d, DEPTH % (2 * LANES) ? DEPTH - d : 2 * LANES);
      UNROLL for (int half = 0; half < 2; half++) UNROLL for (int r = 0; r < ROWS; r++)
        sums[r][j] = fma(key.halves[half], load(queries[r] + d + half * LANES), sums[r][j]);
    }
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int j = 0; j < KEYS; j++) products[r][i + j] = sums[r][j];
  }
  UNROLL for (int r = 0; r < ROWS; r++) results[r] = totals(products[r]);
}

// The weighted sums of the values in `keys`, as many dimensions at a time as the registers hold.
template <int START = 0>
INLINE void add_values(const Problem& p, const float (*weights)[SPAN], int64_t b, int64_t head, Sight keys,
                       Partial* const* partials) {
  constexpr int LEFT = (VALUE_DEPTH - START + 2 * LANES - 1) / (2 * LANES), FITTING = (REGISTERS - 4) / ROWS / 2;
  constexpr int TURNS = (LEFT + FITTING - 1) / FITTING, VECTORS = 2 * ((LEFT + TURNS - 1) / TURNS);
  Floats sums[ROWS][VECTORS] = {};
  const auto* values = p.values.at(b, head, keys.first) + START;
  const auto* next_keys = p.keys.at(b, head, keys.end);
  const float* weight = *weights;
  for (int64_t i = 0; i < keys.end - keys.first; i++, weight++, values += p.values.token) {
    if constexpr (START == 0) prefetch(next_keys + i * p.keys.token, DEPTH);
    UNROLL for (int v = 0; v < VECTORS; v += 2) {
      const Pair value = load_pair(values + v * LANES, VALUE_DEPTH - START - v * LANES);
      UNROLL for (int r = 0; r < ROWS; r++) {
        // Broadcast anew for each pair, as the registers would not hold them all.
        asm volatile("" : "+r"(weight));
        UNROLL for (int half = 0; half < 2; half++) sums[r][v + half] = fma(value.halves[half], splat(weight[r * SPAN]), sums[r][v + half]);
      }
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++) _Pragma("GCC unroll 32") for (int v = 0; v < VECTORS; v++)
    store(partials[r]->sums + START + v * LANES, sums[r][v]);
  if constexpr (TURNS > 1) add_values<START + VECTORS * LANES>(p, weights, b, head, keys, partials);
}

template <class T> INLINE Floats token_scales(const Strided<const T>& scales, int64_t b, int64_t head, int64_t t, int64_t count) {
  if constexpr (!QUANTIZED) return splat(1.0f);
  if (scales.token == 1) return load(scales.at(b, head, t), count);
  T lanes[LANES] = {};
  for (int lane = 0; lane < least(count, LANES); lane++) lanes[lane] = *scales.at(b, head, t + lane);
  return load(lanes);
}

// `heads` are those of ROWS queries of one group.
void attend_span(const Problem& p, int64_t b, const int64_t* heads, int64_t s, Sight span, Partial* const* partials) {
  Sight keys{};
  for (int r = 0; r < (MASKED && p.mask.head ? ROWS : 1); r++) keys = keys.with(sight_of(p, b, heads[r], s, span));
  if (keys.is_empty()) {
    for (int r = 0; r < ROWS; r++) *partials[r] = Partial(), partials[r]->top = HIDDEN;
    return;
  }
  const int64_t head = heads[0] / GROUP;
  alignas(64) float queries[ROWS][PADDED_DEPTH], scores[ROWS][SPAN];
  Floats tops[ROWS];
  for (int r = 0; r < ROWS; r++) {
    tops[r] = splat(HIDDEN);
    for (int d = 0; d < PADDED_DEPTH; d += LANES)
      store(queries[r] + d, load(p.queries.at(b, heads[r], s) + d, DEPTH - d) * (SCALE * unit(p.keys)));
  }

  for (int64_t t = keys.first; t < keys.end; t += LANES) {
    const int64_t count = keys.end - t;
    Floats products[ROWS];
    if (count >= LANES) dots(p, queries, b, head, t, LANES, products);
    else dots(p, queries, b, head, t, count, products);
    if constexpr (QUANTIZED) prefetch(p.key_scales.at(b, head, t + SPAN), 1), prefetch(p.value_scales.at(b, head, t), 1);
    const Floats scales = token_scales(p.key_scales, b, head, t, count);
    UNROLL for (int r = 0; r < ROWS; r++) {
      Floats score = products[r] * scales;
      if constexpr (MASKED) score = masked(score, load(p.mask.at(b, heads[r], s) + t, count));
      if (count < LANES) score = lane_numbers() < float(count) ? score : splat(HIDDEN);
      store(scores[r] + (t - keys.first), score);
      tops[r] = larger(score, tops[r]);
    }
  }

  for (int r = 0; r < ROWS; r++) {
    const float top = reduce<float>(tops[r], [](auto x, auto y) { return x > y ? x : y; });
    Floats sum = {};
    for (int64_t t = keys.first; t < keys.end; t += LANES) {
      float* place = scores[r] + (t - keys.first);
      const Floats weights = weights_of(load(place), splat(top));
      store(place, weights * token_scales(p.value_scales, b, head, t, keys.end - t) * unit(p.values));
      sum += weights;
    }
    partials[r]->top = top, partials[r]->total = total(sum);
  }
  add_values(p, scores, b, head, keys, partials);
}

void merge(const Problem& p, int64_t b, int64_t h, int64_t s, const Partial* partials, int64_t count) {
  float top = HIDDEN, sum = 0;
  for (int64_t i = 0; i < count; i++) top = partials[i].top > top ? partials[i].top : top;
  alignas(64) float sums[PADDED_VALUE_DEPTH] = {};
  for (int64_t i = 0; i < count; i++) {
    const Floats weight = weights_of(splat(partials[i].top), splat(top));
    sum += weight[0] * partials[i].total;
    for (int d = 0; d < VALUE_DEPTH; d += LANES) store(sums + d, fma(load(partials[i].sums + d), weight, load(sums + d)));
  }
  store_result(p, b, h, s, sums, sum);
}

void few_queries(const Problem& p) {
  Sight used{};
  for (int64_t b = 0; b < (p.mask.batch ? p.B : 1); b++) for (int64_t h = 0; h < (p.mask.head ? p.H : 1); h++)
    for (int64_t s = 0; s < p.S; s++) used = used.with(sight_of(p, b, h, s, {0, p.T}));
  const int64_t first_span = used.first / SPAN, spans = used.is_empty() ? 0 : ceil_div(used.end, SPAN) - first_span;
  const int64_t rows = p.B * p.H * p.S, groups = p.H / GROUP;
  Scratch scratch(rows * spans * sizeof(Partial));
  Partial* const all = (Partial*)scratch.bytes;

  #pragma omp parallel if (rows * (used.end - used.first) * DEPTH > SERIAL_PRODUCTS)
  {
    #pragma omp for schedule(guided)
    for (int64_t task = 0; task < p.B * groups * spans; task++) {
      const int64_t span = task % spans, group = task / spans % groups, b = task / spans / groups;
      const int64_t first = (first_span + span) * SPAN;
      for (int64_t s = 0; s < p.S; s++) for (int pass = 0; pass < PASSES; pass++) {
        int64_t heads[ROWS];
        Partial* partials[ROWS];
        for (int r = 0; r < ROWS; r++) {
          heads[r] = group * GROUP + least(pass * ROWS + r, GROUP - 1);
          partials[r] = all + ((b * p.H + heads[r]) * p.S + s) * spans + span;
        }
        attend_span(p, b, heads, s, {first, least(first + SPAN, p.T)}, partials);
      }
    }
    #pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < rows; row++)
      merge(p, row / p.S / p.H, row / p.S % p.H, row % p.S, all + row * spans, spans);
  }
}
