// Vectors of LANES 32-bit values, in the compiler's own extension so that operators work everywhere.
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));  // two to a lane
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

struct Float8 { uint8_t bits; };
struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

#define INLINE inline __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define UNROLL _Pragma("GCC unroll 16")

template <class T> INLINE T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}
template <class T> INLINE void write(void* to, T value) { memcpy(to, &value, sizeof value); }

INLINE Floats splat(float value) { return value - Floats(); }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Ints to_ints(Floats values) { return __builtin_convertvector(values, Ints); }
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <int HALF> INLINE Ints in_both_halves(Shorts pairs) {
  Shorts result;
  _Pragma("GCC unroll 32") for (int i = 0; i < 2 * LANES; i++) result[i] = pairs[i / 2 * 2 + HALF];
  return (Ints)result;
}

// Lane by lane, since a vector whose address is taken stays in memory.
template <class Part, int FIRST, class Vector, int... I> INLINE Part part_of(Vector values, std::integer_sequence<int, I...>) {
  return Part{values[FIRST + I]...};
}

// Combines all lanes in a tree.
template <class T, int COUNT = LANES, class Vector, class Combine> INLINE T reduce(Vector values, Combine combine) {
  if constexpr (COUNT == 2) {
    return combine(values[0], values[1]);
  } else {
    typedef T Half __attribute__((vector_size(sizeof(T) * COUNT / 2)));
    const auto lanes = std::make_integer_sequence<int, COUNT / 2>();
    return reduce<T, COUNT / 2>(combine(part_of<Half, 0>(values, lanes), part_of<Half, COUNT / 2>(values, lanes)), combine);
  }
}

INLINE float total(Floats values) {
  return reduce<float>(values, [](auto a, auto b) { return a + b; });
}
