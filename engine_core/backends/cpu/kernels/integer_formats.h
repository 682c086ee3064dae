// Quantized weights, multiplied in integers. See float_formats.h for what a format provides.
//
// Activations are quantized too, each run of each row by its own scale, so a row's result still
// depends on that row alone. Sums within a run are exact, and runs are added in order as floats.
#pragma once

#include "rounding.h"
#include "tile.h"

// A weight is a signed byte times its group's scale. Activations are 16-bit.
struct Int8 {
  static constexpr int kGroup = 64;
  static constexpr int kSums = kAccumulators * int(sizeof(Ints)) / int(sizeof(PairSums));
  static constexpr int kMostRows = kSums / std::max(kParts, 2);
  // A wide tile gets fewer sums, since unpacking its weights takes registers too.
  static constexpr int vectors(int rows) { return tile_vectors(rows, kSums * 2 / 3); }
  static constexpr bool kOutrunsPrefetcher = false;
  using Source = float;

  int8_t pairs[kGroup / 2][kLanes][2];
  Brain scales[kLanes];

  struct Input {
    int16_t values[kGroup];
    float scale;
  };

  static INLINE void prepare(const float* x, Input& input) {
    input.scale = quantize<kGroup>(x, input.values);
  }

  template <int Rows, int Vectors, class Fetch>
  static INLINE void accumulate(Floats (&sums)[Rows][Vectors], const Input* inputs,
                                const Int8* group, size_t stride, Fetch fetch) {
    PairSums exact[Rows][Vectors] = {};
    UNROLL for (size_t pair = 0; pair < kGroup / 2; ++pair) {
      if (pair % 2 == 0) fetch(pair * sizeof group->pairs[0]);
      for_each_pair(
          exact,
          [&](int r) INLINE_LAMBDA { return Ints{} + read<int32_t>(&inputs[r].values[2 * pair]); },
          [&](int v) INLINE_LAMBDA {
            return load_pairs(group[v / kParts * stride].pairs[pair][v % kParts * kWidth]);
          },
          [](PairSums& sum, Ints row, Ints weights) INLINE_LAMBDA { sum.add(weights, row); });
    }
    fetch(sizeof group->pairs);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats step = load(group[v / kParts * stride].scales + v % kParts * kWidth);
      UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r][v] = fused(to_floats(exact[r][v].total()) * inputs[r].scale, step, sums[r][v]);
      }
    }
  }

  float scale(int lane) const { return load(scales + lane / kWidth * kWidth)[lane % kWidth]; }

  void pack(const float (&block)[kLanes][kGroup], int first, int end) {
    for (int lane = first; lane < end; ++lane) {
      int8_t integers[kGroup];
      const float exact = peak_of<kGroup>(block[lane]) / 127;
      // Rounded up, so that the largest weight still fits.
      scales[lane].bits = uint16_t((read<uint32_t>(&exact) + 0xffff) >> 16);
      round_all<kGroup>(block[lane], 1 / std::max(scale(lane), 1e-32f), integers);
      UNROLL for (int pair = 0; pair < kGroup / 2; ++pair) {
        std::memcpy(pairs[pair][lane], integers + 2 * pair, 2);
      }
    }
  }

  void unpack(int lane, float* to) const {
    for (int k = 0; k < kGroup; ++k) to[k] = pairs[k / 2][lane][k % 2] * scale(lane);
  }
};
