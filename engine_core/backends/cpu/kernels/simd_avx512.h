// The primitives of simd.h for AVX-512 F, BW and DQ.
#pragma once

#include <immintrin.h>

// GCC 12 warns of an uninitialized value inside the conversions that take no mask.
constexpr __mmask16 kAllLanes = 0xffff;

// Makes a sum exist in a register here. Otherwise GCC regroups a tile's additions and spills.
#define PIN(sum) asm volatile("" : "+v"(sum))

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE void add_product(Floats& sum, Floats a, Floats b) {
  sum = fused(a, b, sum);
  PIN(sum);
}
INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }

INLINE Floats load(const Half* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, read<__m256i>(from));
}

INLINE void store(Half* to, Floats x) {
  write(to, _mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Words load_shorts(const uint16_t* from) {
  return (Words)_mm512_maskz_cvtepu16_epi32(kAllLanes, read<__m256i>(from));
}

INLINE Ints load_pairs(const int8_t* from) {
  return (Ints)_mm512_cvtepi8_epi16(read<__m256i>(from));
}

INLINE Ints load_bytes(const std::byte* from) {
  return (Ints)_mm512_maskz_cvtepu8_epi32(kAllLanes, read<__m128i>(from));
}

INLINE Ints load_signed_bytes(const int8_t* from) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(kAllLanes, read<__m128i>(from));
}

INLINE Floats load_small_e4m3(const std::byte* from) {
  const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(from)), 7);
  return _mm512_maskz_cvtph_ps(kAllLanes, moved & _mm256_set1_epi16(int16_t(0xbf80)));
}

struct PairSums {
  Ints sums;
  INLINE void start(int32_t sum) { sums = Ints{} + sum; }
  INLINE void add(Ints a, Ints b) {
    sums += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
    PIN(sums);
  }
  INLINE Ints total() const { return sums; }
};

struct QuadSums {
  Ints halves;
  INLINE void start(int32_t pair) { halves = Ints{} + pair; }
  INLINE void start(Words small, Ints bytes) {
    halves = (Ints)_mm512_maddubs_epi16((__m512i)small, (__m512i)bytes);
    PIN(halves);
  }
  INLINE void add(Words small, Ints bytes) {
    const __m512i products = _mm512_maddubs_epi16((__m512i)small, (__m512i)bytes);
    halves = (Ints)_mm512_add_epi16((__m512i)halves, products);
    PIN(halves);
  }
  INLINE Ints times(Ints factors) const {
    return (Ints)_mm512_madd_epi16((__m512i)halves, (__m512i)factors);
  }
  INLINE Ints total() const { return times(Ints{} + 0x10001); }
};

INLINE Words look_up(Words table, Words indices) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}
