// The primitives of simd.h for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask) != 0; }
INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE void store(Half* to, Floats x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

INLINE Words load_shorts(const uint16_t* from) {
  return (Words)_mm256_cvtepu16_epi32(read<__m128i>(from));
}

INLINE Ints load_pairs(const int8_t* from) {
  return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(from));
}

INLINE Ints load_bytes(const std::byte* from) {
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
}

INLINE Ints load_signed_bytes(const int8_t* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
}

INLINE Floats load_small_e4m3(const std::byte* from) {
  const __m128i codes = _mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(from)));
  return _mm256_cvtph_ps(_mm_slli_epi16(codes, 7) & _mm_set1_epi16(int16_t(0xbf80)));
}

// A tile needs all 16 registers. Left to choose the instructions, GCC moves sums between registers
// and ends up keeping some in memory, at two thirds of the speed.
INLINE void add_product(Floats& sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

struct PairSums {
  Ints sums;
  INLINE void start(int32_t sum) { sums = Ints{} + sum; }
  INLINE void add(Ints a, Ints b) {
    const Ints products = (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    asm volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
  }
  INLINE Ints total() const { return sums; }
};

struct QuadSums {
  Ints halves;
  INLINE void start(int32_t pair) { halves = Ints{} + pair; }
  INLINE void start(Words small, Ints bytes) {
    halves = (Ints)_mm256_maddubs_epi16((__m256i)small, (__m256i)bytes);
    asm volatile("" : "+x"(halves));
  }
  INLINE void add(Words small, Ints bytes) {
    const Ints products = (Ints)_mm256_maddubs_epi16((__m256i)small, (__m256i)bytes);
    asm volatile("vpaddw %1, %0, %0" : "+x"(halves) : "x"(products));
  }
  INLINE Ints times(Ints factors) const {
    return (Ints)_mm256_madd_epi16((__m256i)halves, (__m256i)factors);
  }
  INLINE Ints total() const { return times(Ints{} + 0x10001); }
};

INLINE Words look_up(Words table, Words indices) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}
