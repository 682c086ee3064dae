// The exact sums in which integer products are added up: those of simd.h, or an extension's.
//
//   ShortSums       as PairSums
//   ByteSums        as QuadSums, with a row's operand from `quad_at`
//   kIsWhole        whether a lane of such sums is one int32, and not two int16 halves
//   add_times       adds them to a total, times a factor that comes as two equal int16
//   kLeastChains    how many ShortSums must be under way to keep the multipliers busy
#pragma once

#include <type_traits>

#include "simd.h"

INLINE Ints splat_word(const void* from) { return Ints{} + read<int32_t>(from); }

#if defined(ISA_AVX_VNNI) || defined(ISA_AVX512_VNNI)
#include "simd_vnni.h"
#define HAS_SHORT_DOTS
#define HAS_BYTE_DOTS
#elif defined(ISA_NEON_DOTPROD)
#include "simd_dotprod.h"
#define HAS_BYTE_DOTS
#endif

#if !defined(ISA_NEON_DOTPROD)
INLINE Ints quad_at(const int8_t* from) { return splat_word(from); }
#endif

#if defined(HAS_SHORT_DOTS)
constexpr int kLeastChains = 8;  // two begin in a cycle, and each takes four or five

struct ShortSums {
  Ints sums;
  INLINE void start(int32_t sum) { sums = Ints{} + sum; }
  INLINE void add(Ints a, Ints b) { add_pairs(sums, a, b); }
  INLINE Ints total() const { return sums; }
};
#else
constexpr int kLeastChains = 1;
using ShortSums = PairSums;
#endif

template <class Sums>
constexpr bool kIsWhole = !std::is_same_v<Sums, QuadSums>;

#if defined(HAS_BYTE_DOTS)
struct ByteSums {
  using Quad = decltype(quad_at(nullptr));
  Ints sums;
  INLINE void start(int32_t sum) { sums = Ints{} + sum; }
  INLINE void start(Words small, Quad bytes) {
    start(0);
    add(small, bytes);
  }
  INLINE void add(Words small, Quad bytes) { add_quads(sums, small, bytes); }
  INLINE Ints total() const { return sums; }
};

INLINE void add_times(Ints& total, const ByteSums& exact, Ints factors) {
  total += exact.sums * (factors >> 16);
}
#else
using ByteSums = QuadSums;
#endif

#if defined(HAS_SHORT_DOTS)
// Sums that end within an int16. A product of int32 costs Intel's processors twice as much.
struct SmallByteSums : ByteSums {};

INLINE void add_times(Ints& total, const SmallByteSums& exact, Ints factors) {
  add_pairs(total, exact.sums, factors & 0xffff);
}

INLINE void add_times(Ints& total, const QuadSums& exact, Ints factors) {
  add_pairs(total, exact.halves, factors);
}
#else
INLINE void add_times(Ints& total, const QuadSums& exact, Ints factors) {
  total += exact.times(factors);
}
#endif

// Finishes a sum here, where the instruction set has the registers to keep it.
INLINE void pin([[maybe_unused]] Ints& sum) {
#if defined(PIN)
  PIN(sum);
#endif
}

// Two sums that take turns, so that neither waits for its own last product.
template <class Sums>
struct Alternating {
  Sums next, other;
  INLINE void start(int32_t sum) {
    next.start(sum);
    other.start(0);
  }
  INLINE void add(Ints a, Ints b) {
    Sums added = next;
    added.add(a, b);
    next = other;
    other = added;
  }
  INLINE Ints total() const { return next.total() + other.total(); }
};

// The sums for a tile of `Count` vectors. A loop must add to them a multiple of four times.
template <int Count>
using ShortSumsFor =
    std::conditional_t<Count >= kLeastChains, ShortSums,
                       std::conditional_t<2 * Count >= kLeastChains, Alternating<ShortSums>,
                                          Alternating<Alternating<ShortSums>>>>;
