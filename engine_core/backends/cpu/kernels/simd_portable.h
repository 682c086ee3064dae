// The primitives of simd.h for any processor, in the compiler's vector types. Where SSE2, which
// every x86-64 has, is several times faster, it is used.
#pragma once

#include "portable_fused.h"

using Halves = uint16_t __attribute__((vector_size(2 * kWidth)));

INLINE void add_product(Floats& sum, Floats a, Floats b) { sum = fused(a, b, sum); }
INLINE bool any(Ints mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

INLINE Words load_shorts(const uint16_t* from) {
  return __builtin_convertvector(read<Halves>(from), Words);
}

INLINE Floats load(const Half* from) {
  const Words half = load_shorts(from);
  const Words magnitude = half & 0x7fff;
  const Words normal = (magnitude << 13) + (112 << 23);  // the exponents' biases differ by 112
  const Words subnormal = (Words)(__builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return (Floats)((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (half & 0x8000) << 16);
}

// Rounds to nearest, ties to even.
INLINE void store(Half* to, Floats x) {
  const Words magnitude = (Words)x & 0x7fffffff;
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // The last bit of 0.5 is worth 2^-24, so the addition does the rounding.
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) & 0x7ff;
  const Words finite = magnitude < (113 << 23) ? subnormal : normal;
  const Words number = magnitude < (143 << 23) ? finite : Words{} + 0x7c00;
  const Words half = (x == x ? number : Words{} + 0x7e00) | ((Words)x >> 16 & 0x8000);
  write(to, __builtin_convertvector(half, Halves));
}

using Bytes = int8_t __attribute__((vector_size(2 * kWidth)));

INLINE Ints load_pairs(const int8_t* from) {
  return (Ints) __builtin_convertvector(read<Bytes>(from), Shorts);
}

INLINE Ints load_bytes(const std::byte* from) {
  return Ints{int(from[0]), int(from[1]), int(from[2]), int(from[3])};
}

INLINE Ints load_signed_bytes(const int8_t* from) {
  return Ints{from[0], from[1], from[2], from[3]};
}

INLINE Floats load_small_e4m3(const std::byte* from) {
  const Ints codes = load_bytes(from);
  Half halves[kWidth];
  write(halves, __builtin_convertvector((codes & 0x7f) << 7 | (codes & 0x80) << 8, Halves));
  return load(halves);
}

INLINE Ints low_shorts(Ints x) { return (Ints)((Words)x << 16) >> 16; }

struct PairSums {
  Ints sums;
  INLINE void start(int32_t sum) { sums = Ints{} + sum; }
#if defined(__SSE2__)
  INLINE void add(Ints a, Ints b) { sums += (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b); }
#else
  INLINE void add(Ints a, Ints b) { sums += low_shorts(a) * low_shorts(b) + (a >> 16) * (b >> 16); }
#endif
  INLINE Ints total() const { return sums; }
};

struct QuadSums {
  using Wrapping = uint16_t __attribute__((vector_size(4 * kWidth)));
  Wrapping halves;
  INLINE void start(int32_t pair) { halves = (Wrapping)(Ints{} + pair); }
  INLINE void start(Words small, Ints bytes) {
    start(0);
    add(small, bytes);
  }
  INLINE void add(Words small, Ints bytes) {
    const Shorts even = (Shorts)((Words)bytes << 8 & 0xff00ff00) >> 8, odd = (Shorts)bytes >> 8;
    halves += (Wrapping)(((Shorts)small & 0xff) * even + ((Shorts)small >> 8) * odd);
  }
  INLINE Ints times(Ints factors) const {
    return low_shorts((Ints)halves) * low_shorts(factors) + ((Ints)halves >> 16) * (factors >> 16);
  }
  INLINE Ints total() const { return low_shorts((Ints)halves) + ((Ints)halves >> 16); }
};

inline Words look_up(Words table, Words indices) {
  uint8_t entries[16], bytes[16];
  write(entries, table);
  write(bytes, indices);
  for (uint8_t& byte : bytes) byte = byte < 16 ? entries[byte] : 0;
  return read<Words>(bytes);
}
