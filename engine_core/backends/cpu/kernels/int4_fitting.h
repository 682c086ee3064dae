// Chooses the 16 levels for a run of 4-bit weights. Each lane is a different run.
#pragma once

#include "vector_math.h"

constexpr int kInt4Run = 32;

// Evenly spaced levels, in a code of 16 bits. The upper ten are the step, as a float with five bits
// of exponent and five of mantissa. The lower six place the lowest level, in quarter steps.
struct Grid {
  static constexpr uint32_t kSmallestStep = (127 - 24) << 23;  // the bits of 2^-24
  static constexpr float kLargestStep = 0x1.f8p7f;

  Floats step, lowest;  // `lowest` counts steps, and is never positive

  INLINE explicit Grid(Words code)
      : step((Floats)(((code & 0xffc0) << 12) + kSmallestStep)),
        lowest(to_floats((Ints)(code & 63)) * -0.25f) {}

  // The code of the nearest grid to one that starts at the weight `low`.
  static INLINE Words encode(Floats step, Floats low) {
    const Floats bounded = smaller(larger(splat(0x1p-24f), step), splat(kLargestStep));
    const Words upper = ((Words)bounded - kSmallestStep + (1 << 17)) >> 18 << 6;
    // Rounding the step should not move the grid's middle.
    const Floats quarters = 30.0f - 4.0f * (low + 7.5f * bounded) / Grid(upper).step;
    return upper | (Words)to_ints(nearest(smaller(larger(Floats{}, quarters), splat(63))));
  }

  INLINE Floats level(Floats weight) const {
    return nearest(smaller(larger(Floats{}, fused(weight, 1.0f / step, -lowest)), splat(15)));
  }
  INLINE Floats weight(Floats level) const { return (level + lowest) * step; }
};

// Tries grids that clip each end by various amounts, and returns the code with the least squared
// error. Spanning the weights exactly would spend too much on the two extremes.
inline Words fit_grid(const float (*weights)[kWidth]) {
  Floats low = {}, high = {};
  for (int k = 0; k < kInt4Run; ++k) {
    low = smaller(low, load(weights[k]));
    high = larger(high, load(weights[k]));
  }
  const Floats span = (high - low) / 15.0f;
  Words best = {};
  Floats least = splat(kInfinity);
  for (const float below : {0.0f, -0.25f, 0.25f, 0.5f, 0.8f}) {
    for (const float above : {0.0f, -0.25f, 0.25f, 0.5f, 0.8f}) {
      const Words code = Grid::encode(span * (1 - (below + above) / 15), low + below * span);
      const Grid grid(code);
      Floats error = {};
      for (int k = 0; k < kInt4Run; ++k) {
        const Floats miss = grid.weight(grid.level(load(weights[k]))) - load(weights[k]);
        error += miss * miss;
      }
      best = error < least ? code : best;
      least = smaller(least, error);
    }
  }
  return best;
}
