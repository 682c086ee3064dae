// Rounds runs of floats to integers that share a scale.
#pragma once

#include "vector_math.h"

// The largest magnitude. It is NaN if a value is not finite, so that a broken row stays broken.
template <int Count>
INLINE float peak_of(const float* values) {
  Ints broken = {};
  const float peak = max_over(Count, [&](int i) INLINE_LAMBDA {
    const Floats size = magnitude(load(values + i));
    broken |= ~(size < kInfinity);
    return size;
  });
  return any(broken) ? std::numeric_limits<float>::quiet_NaN() : peak;
}

template <int Count, class Integer>
INLINE void round_all(const float* values, float factor, Integer* integers) {
  typedef int16_t Middle __attribute__((vector_size(2 * kWidth)));
  typedef Integer Narrow __attribute__((vector_size(sizeof(Integer) * kWidth)));
  UNROLL for (int i = 0; i < Count; i += kWidth) {
    const Ints low_bits = (Ints)(load(values + i) * factor + kRounder);
    // In one step to bytes, GCC 12 moves the lanes one by one.
    write(integers + i, __builtin_convertvector(__builtin_convertvector(low_bits, Middle), Narrow));
  }
}

// Writes the nearest multiples of one scale that fit `Integer`, and returns that scale.
template <int Count, class Integer>
INLINE float quantize(const float* values, Integer* integers) {
  constexpr float kLargest = std::numeric_limits<Integer>::max();
  const float peak = peak_of<Count>(values);
  round_all<Count>(values, kLargest / std::max(peak, 1e-30f), integers);
  return peak * (1 / kLargest);
}
