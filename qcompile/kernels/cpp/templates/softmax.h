// What both paths of the attention kernel share: reading heads and masks, shuffling, and the exponential.

constexpr float HIDDEN = -__builtin_inff();
constexpr int PADDED_DEPTH = (DEPTH + 31) / 32 * 32, PADDED_VALUE_DEPTH = (VALUE_DEPTH + 31) / 32 * 32;

struct Pair { Floats halves[2]; };

template <class T> INLINE Pair load_pair(const T* from, int64_t count) {
#ifdef X86
  // As `load`, with the moving done for both at once.
  if constexpr (std::is_same_v<T, Float8>) if (count >= 2 * LANES) {
    Shorts moved = load_signed_byte_pairs(from) << 7 & 0xBF80;
    asm volatile("" : "+m"(moved));  // through memory, taking the upper half costs no vector unit
    return {from_float16(read<Halves>(&moved)), from_float16(read<Halves>((const char*)&moved + sizeof(Halves)))};
  }
#endif
  return {load(from, count), load(from + LANES, count - LANES)};
}

template <class T> INLINE void prefetch(const T* head, int depth) {
  UNROLL for (int byte = 0; byte < depth * int(sizeof(T)); byte += 64) __builtin_prefetch((const char*)head + byte, 0, 2);
}

// What `load` leaves out of a head.
template <class T> INLINE constexpr float unit(const Strided<const T>&) { return std::is_same_v<T, Float8> ? 256 : 1; }

template <class T> INLINE float scalar(const T* from) { return load(from, 1)[0]; }
INLINE float scalar(const BFloat16* from) {
  const uint32_t bits = uint32_t(from->bits) << 16;
  return read<float>(&bits);
}

// Lane i of the result is lane `Choice::of(i)` of a and b laid end to end.
template <class Choice, int... I> INLINE Floats shuffled(Floats a, Floats b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Choice::of(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Choice::of(I)...});
#endif
}

INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// The weights of scores that are at most `top`. A NaN is passed on, and what is hidden gets exactly zero.
INLINE Floats weights_of(Floats scores, Floats top) {
  const Floats x = (scores - (top == HIDDEN ? Floats() : top)) * 1.44269504f, shifted = x + 0x1.8p23f;
  const Floats series = polynomial(x - (shifted - 0x1.8p23f), 1.0f, 0.693147181f, 0.240226507f, 0.0555041087f,
                                   0.00961812911f, 0.00133335581f, 0.000154035304f);
  return x < -100.0f ? Floats() : series * two_to_the((Ints)shifted);
}

// A query sees no key outside [first, end).
struct Sight {
  int64_t first, end;
  INLINE bool is_empty() const { return first >= end; }
  INLINE Sight with(Sight other) const {
    if (is_empty() || other.is_empty()) return is_empty() ? other : *this;
    return {least(first, other.first), end > other.end ? end : other.end};
  }
};

constexpr bool ADDS_MASK = !std::is_same_v<MaskValue, bool>;

// Narrows the keys to those that matter to one query, which is how the unused part of a cache is skipped.
INLINE Sight sight_of(const Problem& p, int64_t b, int64_t h, int64_t s, Sight keys) {
  if constexpr (CAUSAL) keys.end = least(keys.end, s + 1);
  if constexpr (MASKED) {
    const MaskValue* row = p.mask.at(b, h, s);
    const auto is_hidden = [=](int64_t t) { return ADDS_MASK ? scalar(row + t) == HIDDEN : !read<bool>(row + t); };
    if constexpr (!ADDS_MASK) {
      while (keys.end - keys.first >= 8 && !read<uint64_t>(row + keys.end - 8)) keys.end -= 8;
      while (keys.end - keys.first >= 8 && !read<uint64_t>(row + keys.first)) keys.first += 8;
    }
    while (!keys.is_empty() && is_hidden(keys.end - 1)) keys.end--;
    while (!keys.is_empty() && is_hidden(keys.first)) keys.first++;
  }
  return keys;
}

INLINE Floats masked(Floats scores, Floats mask) {
  if constexpr (ADDS_MASK) return scores + mask;
  return mask != 0.0f ? scores : splat(HIDDEN);
}

INLINE Floats lane_numbers() {
  Floats numbers;
  UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

INLINE void store_result(const Problem& p, int64_t b, int64_t h, int64_t s, const float* sums, float total) {
  const float inverse = total == 0 ? 0.0f : 1.0f / total;
  for (int d = 0; d < VALUE_DEPTH; d += LANES) store(p.result.at(b, h, s) + d, load(sums + d) * inverse, VALUE_DEPTH - d);
}
