// The AVX-512 intrinsics of simd_avx512.h, each as AVX2's on the two halves of a vector.
//
// It is included before everything else. Every mask that the kernels pass has all lanes.
#pragma once

#include <immintrin.h>

#include <cstring>

template <class Whole, class Half, class Make>
Whole in_halves(Make make) {
  const Half halves[2] = {make(0), make(1)};
  Whole whole;
  static_assert(sizeof whole == sizeof halves);
  std::memcpy(&whole, halves, sizeof whole);
  return whole;
}

template <class Half, class Whole>
Half half_of(const Whole& whole, int index) {
  Half half = {};
  std::memcpy(&half, reinterpret_cast<const char*>(&whole) + index * sizeof whole / 2,
              sizeof whole / 2);
  return half;
}

#define BINARY(name)                                                         \
  inline __m512i wide_##name(const __m512i& a, const __m512i& b) {           \
    return in_halves<__m512i, __m256i>([&](int i) {                          \
      return _mm256_##name(half_of<__m256i>(a, i), half_of<__m256i>(b, i));  \
    });                                                                      \
  }
#define WIDENING(name, From, To, Half)                                       \
  inline To wide_##name(const From& a) {                                     \
    return in_halves<To, Half>(                                              \
        [&](int i) { return _mm256_##name(half_of<__m128i>(a, i)); });       \
  }

BINARY(add_epi16)
BINARY(madd_epi16)
BINARY(maddubs_epi16)
BINARY(shuffle_epi8)
WIDENING(cvtepi8_epi16, __m256i, __m512i, __m256i)
WIDENING(cvtepu16_epi32, __m256i, __m512i, __m256i)
WIDENING(cvtepu8_epi32, __m128i, __m512i, __m256i)
WIDENING(cvtph_ps, __m256i, __m512, __m256)

inline __m512 wide_fmadd_ps(const __m512& a, const __m512& b, const __m512& c) {
  return in_halves<__m512, __m256>([&](int i) {
    return _mm256_fmadd_ps(half_of<__m256>(a, i), half_of<__m256>(b, i), half_of<__m256>(c, i));
  });
}

inline __m256i wide_cvtps_ph(const __m512& a) {
  return in_halves<__m256i, __m128i>(
      [&](int i) { return _mm256_cvtps_ph(half_of<__m256>(a, i), _MM_FROUND_TO_NEAREST_INT); });
}

inline int wide_movepi32_mask(const __m512i& a) {
  return _mm256_movemask_ps(half_of<__m256>(a, 0)) | _mm256_movemask_ps(half_of<__m256>(a, 1)) << 8;
}

#undef _mm512_maskz_cvtps_ph
#define _mm512_add_epi16 wide_add_epi16
#define _mm512_madd_epi16 wide_madd_epi16
#define _mm512_maddubs_epi16 wide_maddubs_epi16
#define _mm512_shuffle_epi8 wide_shuffle_epi8
#define _mm512_cvtepi8_epi16 wide_cvtepi8_epi16
#define _mm512_fmadd_ps wide_fmadd_ps
#define _mm512_movepi32_mask wide_movepi32_mask
#define _mm512_maskz_cvtepu16_epi32(mask, a) wide_cvtepu16_epi32(a)
#define _mm512_maskz_cvtepu8_epi32(mask, a) wide_cvtepu8_epi32(a)
#define _mm512_maskz_cvtph_ps(mask, a) wide_cvtph_ps(a)
#define _mm512_maskz_cvtps_ph(mask, a, rounding) wide_cvtps_ph(a)
