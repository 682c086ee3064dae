// The vector primitives that every kernel is written over.
//
// A vector is one machine register, in the compiler's vector types, so arithmetic, comparison and
// `?:` work lane by lane. What those cannot say comes from one header for each instruction set.
// The intrinsics' own types are kept out of the kernels: they may alias anything, which makes the
// compiler store accumulators on every iteration.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(ISA_AVX512)
constexpr int kWidth = 16, kRegisters = 32;
#elif defined(ISA_AVX2)
constexpr int kWidth = 8, kRegisters = 16;
#elif defined(ISA_NEON)
constexpr int kWidth = 4, kRegisters = 32;
#else
constexpr int kWidth = 4, kRegisters = 16;
#endif

// Layouts and sums are defined on 16 lanes, whatever the machine's width.
constexpr int kLanes = 16;
constexpr int kParts = kLanes / kWidth;
constexpr int kCacheLine = 64;

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Ints = int32_t __attribute__((vector_size(4 * kWidth)));
using Words = uint32_t __attribute__((vector_size(4 * kWidth)));
using Shorts = int16_t __attribute__((vector_size(4 * kWidth)));
using Half = uint16_t;  // the bits of an IEEE float16
struct Brain {
  uint16_t bits;  // of a bfloat16
};

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Each of these headers defines:
//   fused(a, b, c)           a * b + c
//   add_product(sum, a, b)   the same, in place, for the innermost loops
//   any(mask)
//   load, store              for Half
//   load_shorts(from)        16 bits for each lane, widened with zeros
//   load_pairs(bytes)        two signed bytes for each lane, widened to 16 bits
//   load_bytes(from)         one unsigned byte for each lane
//   load_signed_bytes(from)  the same with a sign
//   load_small_e4m3(from)    8-bit floats with their bits moved into float16, so 256 times smaller
//   PairSums                 exact sums of products, two int16 by two int16 in each lane
//   QuadSums                 the same for four values below 128 by four int8. A lane has two int16
//                            halves, for its first and last two bytes. They may wrap on the way, as
//                            long as they end in range. `times` weights each by an int16.
//   look_up(table, indices)  each byte from its own 16 bytes of the table, or 0 for index 128
#if defined(ISA_AVX512)
#include "simd_avx512.h"
#elif defined(ISA_AVX2)
#include "simd_avx2.h"
#elif defined(ISA_NEON)
#include "simd_neon.h"
#else
#include "simd_portable.h"
#endif

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const Brain* from) { return (Floats)(load_shorts(&from->bits) << 16); }
INLINE void store(float* to, Floats x) { write(to, x); }
INLINE Floats splat(float x) { return x - Floats{}; }
#if !defined(ISA_NEON)
INLINE Floats as_factor(float x) { return splat(x); }  // for `add_product`, as its `a`
#endif
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints to_ints(Floats x) { return __builtin_convertvector(x, Ints); }
INLINE Floats load(const int8_t* from) { return to_floats(load_signed_bytes(from)); }

// Both keep `a` where either is NaN.
INLINE Floats larger(Floats a, Floats b) { return b > a ? b : a; }
INLINE Floats smaller(Floats a, Floats b) { return b < a ? b : a; }

INLINE Ints lane_numbers() {
  constexpr int32_t numbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}

// Reads only the first `count` floats, which may be any number, and gives `fill` for the rest.
INLINE Floats load_first(const float* from, int count, float fill = 0) {
  if (count >= kWidth) return load(from);
  float lanes[kWidth];
  for (int lane = 0; lane < kWidth; ++lane) lanes[lane] = lane < count ? from[lane] : fill;
  return load(lanes);
}

INLINE void store_first(float* to, Floats x, int count) {
  if (count >= kWidth) return store(to, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}

// Stores the first `count` floats, or adds them to what is there.
INLINE void deliver(float* to, Floats x, int count, bool accumulate) {
  store_first(to, accumulate ? x + load_first(to, count) : x, count);
}

constexpr int divide_up(int count, int step) { return (count + step - 1) / step; }
constexpr int round_up(int count, int step) { return divide_up(count, step) * step; }
