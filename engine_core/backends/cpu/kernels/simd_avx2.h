// The primitives of simd.h for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask) != 0; }
INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE void store(Half* to, Floats x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
