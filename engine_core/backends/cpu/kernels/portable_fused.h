// A fused multiply-add for any processor, rounded once, as IEEE 754 defines it.
#pragma once

#include <cfloat>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

static_assert(FLT_EVAL_METHOD == 0, "floats must be rounded at each step: use -mfpmath=sse");

#if defined(ISA_SSE2)

// This build alone rounds twice, since rounding once would take seven times as long.
INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }

#elif defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)

INLINE Floats fused(Floats a, Floats b, Floats c) {
  UNROLL for (int lane = 0; lane < kWidth; ++lane) {
    c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  }
  return c;
}

#else

// A product of two floats is exact as a double. Its sum is rounded to a double and then to a float,
// and that goes wrong only if the double lies just halfway between two floats. So an inexact sum is
// given an odd last bit, which no halfway point has ("rounding to odd").
NOINLINE inline __attribute__((cold)) Floats fused_exactly(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < kWidth; ++lane) {
    const double product = double(a[lane]) * b[lane], addend = c[lane], sum = product + addend;
    const double added = sum - product, lost = (product - (sum - added)) + (addend - added);
    uint64_t bits = read<uint64_t>(&sum);
    if (lost < 0 || lost > 0) bits = (bits - ((lost < 0) != (sum < 0))) | 1;
    c[lane] = float(read<double>(&bits));
  }
  return c;
}

#if defined(__SSE2__)

INLINE Floats fused(Floats a, Floats b, Floats c) {
  const auto first = [](Floats x) INLINE_LAMBDA { return _mm_cvtps_pd(x); };
  const auto last = [](Floats x) INLINE_LAMBDA { return _mm_cvtps_pd(_mm_movehl_ps(x, x)); };
  const __m128d low = first(a) * first(b) + first(c), high = last(a) * last(b) + last(c);
  const Floats rounded = _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
  // A float drops a double's last 29 bits. It drops more if it is subnormal.
  const Words endings = (Words)_mm_shuffle_ps((__m128)low, (__m128)high, _MM_SHUFFLE(2, 0, 2, 0));
  const Ints halfway = endings << 3 == 0x80000000;
  const Ints tiny = (Ints)(((Words)rounded << 1) + 0x7fffffff) < INT32_MIN + 0x01000000;
  const bool doubtful = _mm_movemask_ps((__m128)(halfway | tiny));
  return __builtin_expect(doubtful, false) ? fused_exactly(a, b, c) : rounded;
}

#else

INLINE Floats fused(Floats a, Floats b, Floats c) { return fused_exactly(a, b, c); }

#endif
#endif
