// Sums in a fixed order, and exp and log of our own, whose bits depend on no maths library.
#pragma once

#include <limits>

#include "simd.h"

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// ln 2 in two pieces. The first has few enough bits that its product with an exponent is exact.
constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;

// Adding this leaves the nearest integer in a float's low bits.
constexpr float kRounder = 0x1.8p23f;

// Combines the upper half of the lanes with the lower until one is left: one order on any machine.
template <int Count, class Combine>
INLINE float fold(const void* lanes, Combine combine) {
  if constexpr (Count == 2) {
    return combine(read<float>(lanes), read<float>(static_cast<const float*>(lanes) + 1));
  } else {
    constexpr int kStep = std::min(Count / 2, kWidth), kSteps = Count / 2 / kStep;
    typedef float Step __attribute__((vector_size(4 * kStep)));
    Step steps[2 * kSteps];
    UNROLL for (int i = 0; i < 2 * kSteps; ++i) {
      std::memcpy(&steps[i], static_cast<const float*>(lanes) + i * kStep, sizeof(Step));
    }
    UNROLL for (int i = 0; i < kSteps; ++i) steps[i] = combine(steps[i], steps[kSteps + i]);
    return fold<Count / 2>(steps, combine);
  }
}

// The sum of term(i) for i = 0, kWidth, ... up to `count` rounded up to 16.
template <class Term>
INLINE float sum_over(int count, Term term) {
  Floats sums[kParts] = {};
  for (int i = 0; i < count; i += kLanes) {
    UNROLL for (int part = 0; part < kParts; ++part) sums[part] += term(i + part * kWidth);
  }
  return fold<kLanes>(sums, [](auto a, auto b) { return a + b; });
}

// The largest of the same terms, NaN left out.
template <class Term>
INLINE float max_over(int count, Term term) {
  Floats peaks[kParts];
  UNROLL for (Floats& peak : peaks) peak = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) {
    UNROLL for (int part = 0; part < kParts; ++part) {
      peaks[part] = larger(peaks[part], term(i + part * kWidth));
    }
  }
  return fold<kLanes>(peaks, [](auto a, auto b) { return b > a ? b : a; });
}

INLINE Floats nearest(Floats x) { return x + kRounder - kRounder; }  // for |x| < 2^22
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

constexpr float kLargestExponent = 88;

// e^x for x up to kLargestExponent. Below -64 it gives 0, which keeps slow subnormals out of
// later products.
INLINE Floats exponential(Floats x) {
  const Floats shifted = fused(x, splat(1.44269504f), splat(kRounder));
  const Floats exponent = shifted - kRounder;
  const Floats rest = fused(exponent, splat(-kLn2Low), fused(exponent, splat(-kLn2High), x));
  Floats series = splat(1.0f / 720);
  UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fused(series, rest, splat(term));
  }
  const Floats power = (Floats)(((Words)shifted << 23) + 0x3f800000);
  return x < -64.0f ? Floats{} : series * power;
}

// ln x for a positive, normal x.
INLINE Floats logarithm(Floats x) {
  // x = m 2^e with m between sqrt(1/2) and sqrt(2), and ln m = 2 atanh((m - 1) / (m + 1)).
  const Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;
  const Floats mantissa = (Floats)((Words)x - ((Words)exponent << 23));
  const Floats ratio = (mantissa - 1.0f) / (mantissa + 1.0f);
  Floats series = splat(2.0f / 9);
  UNROLL for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) {
    series = fused(series, ratio * ratio, splat(term));
  }
  return fused(to_floats(exponent), splat(kLn2High + kLn2Low), series * ratio);
}

// x / (1 + e^-gate)
INLINE Floats times_sigmoid(Floats x, Floats gate) {
  const Floats decay = exponential(-magnitude(gate));
  return (gate < 0.0f ? x * decay : x) / (1.0f + decay);
}

INLINE Floats sigmoid(Floats x) { return times_sigmoid(splat(1.0f), x); }
INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }
INLINE Floats relu(Floats x) { return larger(x, Floats{}); }

// ln(1 + e^x). With d = e^-|x|, ln(1 + d) is 2 atanh(d / (2 + d)), which keeps a small d's digits.
INLINE Floats softplus(Floats x) {
  const Floats decay = exponential(-magnitude(x)), ratio = decay / (2.0f + decay);
  Floats series = splat(2.0f / 13);
  UNROLL for (float term : {2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) {
    series = fused(series, ratio * ratio, splat(term));
  }
  return fused(series, ratio, relu(x));
}

// (1 + tanh u) / 2 is the sigmoid of 2u, and here u = sqrt(2 / pi) (x + 0.044715 x^3).
INLINE Floats gelu_tanh(Floats x) {
  return times_sigmoid(x, x * fused(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

// The normal distribution's tail is Abramowitz and Stegun's 7.1.26, good to 1e-7.
INLINE Floats gelu(Floats x) {
  const Floats t = 1.0f / fused(magnitude(x), splat(0.3275911f * 0.707106781f), splat(1.0f));
  Floats series = splat(1.061405429f / 2);
  UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = fused(series, t, splat(term / 2));
  }
  const Floats tail = series * t * exponential(x * x * -0.5f);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats size = magnitude(x), decay = exponential(size * -2.0f);
  const Floats far = (1.0f - decay) / (1.0f + decay);
  // Near 0 that subtraction loses the leading digits, so there it is the Taylor series.
  Floats series = splat(62.0f / 2835);
  UNROLL for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) {
    series = fused(series, x * x, splat(term));
  }
  return size < 0.25f ? series * x : x < 0.0f ? -far : far;
}
