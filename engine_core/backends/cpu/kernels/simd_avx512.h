// The primitives of simd.h for AVX-512 F, BW and DQ.
#pragma once

#include <immintrin.h>

// GCC 12 warns of an uninitialized value inside the conversions that take no mask.
constexpr __mmask16 kAllLanes = 0xffff;

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }

INLINE Floats load(const Half* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, read<__m256i>(from));
}

INLINE void store(Half* to, Floats x) {
  write(to, _mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}
