// Quantized weights, multiplied in integers. See float_formats.h for what a format provides.
//
// Activations are quantized too, each run of each row by its own scale, so a row's result still
// depends on that row alone. Sums within a run are exact, and runs are added in order as floats.
#pragma once

#include "int4_fitting.h"
#include "rounding.h"
#include "tile.h"

template <class Sums>
struct IntegerFormat {
  static constexpr int kGroup = 64;
  static constexpr int kSums = kAccumulators * int(sizeof(Ints)) / int(sizeof(Sums));
  static constexpr int kMostRows = kSums / std::max(kParts, 2);
  // A wide tile gets fewer sums, since unpacking its weights takes registers too.
  static constexpr int vectors(int rows) { return tile_vectors(rows, kSums * 2 / 3); }
  static constexpr bool kOutrunsPrefetcher = false;
  using Source = float;

  // Adds to every sum the products of one word of each row with one word of each lane.
  template <int Rows, int Vectors, class Word, class Column>
  static INLINE void add_products(Sums (&sums)[Rows][Vectors], Word word, Column column) {
    for_each_pair(
        sums, [&](int r) INLINE_LAMBDA { return Ints{} + read<int32_t>(word(r)); }, column,
        [](Sums& sum, Ints row, auto weights) INLINE_LAMBDA { sum.add(weights, row); });
  }
};

// A weight is a signed byte times its group's scale. Activations are 16-bit.
struct Int8 : IntegerFormat<PairSums> {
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
      add_products(
          exact, [&](int r) INLINE_LAMBDA { return &inputs[r].values[2 * pair]; },
          [&](int v) INLINE_LAMBDA {
            return load_pairs(group[v / kParts * stride].pairs[pair][v % kParts * kWidth]);
          });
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

// A weight is one of the 16 levels of its run's Grid. Activations are 8-bit.
struct Int4 : IntegerFormat<QuadSums> {
  static constexpr int kRuns = kGroup / kInt4Run;

  // Byte b of a word holds weight b of its eight in the low nibble and weight b + 4 in the high.
  uint32_t eights[kGroup / 8][kLanes];
  uint32_t grids[kLanes];  // the first run's code, and above it the second's

  struct Input {
    int8_t values[kGroup];
    float scales[kRuns], sums[kRuns];
  };

  static constexpr int shift(int k) { return k % 4 * 8 + k % 8 / 4 * 4; }

  INLINE Grid grid(int run, int lane) const { return Grid(read<Words>(grids + lane) >> 16 * run); }

  static INLINE void prepare(const float* x, Input& input) {
    UNROLL for (int run = 0; run < kRuns; ++run) {
      int8_t* const values = input.values + run * kInt4Run;
      input.scales[run] = quantize<kInt4Run>(x + run * kInt4Run, values);
      int sum = 0;
      for (int k = 0; k < kInt4Run; ++k) sum += values[k];
      input.sums[run] = float(sum) * input.scales[run];
    }
  }

  template <int Rows, int Vectors, class Fetch>
  static INLINE void accumulate(Floats (&sums)[Rows][Vectors], const Input* inputs,
                                const Int4* group, size_t stride, Fetch fetch) {
    UNROLL for (int run = 0; run < kRuns; ++run) {
      if (run == 1) fetch(sizeof group->eights);
      QuadSums exact[Rows][Vectors] = {};
      UNROLL for (int k = run * kInt4Run; k < (run + 1) * kInt4Run; k += 4) {
        if (k % 8 == 0) fetch(k / 8 * sizeof group->eights[0]);
        add_products(
            exact, [&](int r) INLINE_LAMBDA { return &inputs[r].values[k]; },
            [&](int v) INLINE_LAMBDA {
              const uint32_t* const words = group[v / kParts * stride].eights[k / 8];
              return read<Words>(words + v % kParts * kWidth) >> shift(k) & 0x0f0f0f0f;
            });
      }
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Grid levels = group[v / kParts * stride].grid(run, v % kParts * kWidth);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats dot = to_floats(exact[r][v].total()) * inputs[r].scales[run];
          const Floats centred = fused(levels.lowest, splat(inputs[r].sums[run]), dot);
          sums[r][v] = fused(centred, levels.step, sums[r][v]);
        }
      }
    }
  }

  void pack(const float (&block)[kLanes][kGroup], int first, int end) {
    for (int base = first / kWidth * kWidth; base < end; base += kWidth) {
      float columns[kGroup][kWidth];
      for (int lane = 0; lane < kWidth; ++lane) {
        UNROLL for (int k = 0; k < kGroup; ++k) columns[k][lane] = block[base + lane][k];
      }
      const Ints written = (lane_numbers() + base >= first) & (lane_numbers() + base < end);
      const auto update = [&](uint32_t* words, Words fresh) {
        write(words + base, written ? fresh : read<Words>(words + base));
      };
      Words codes = {};
      for (int run = 0; run < kRuns; ++run) {
        const Words code = fit_grid(columns + run * kInt4Run);
        const Grid levels(code);
        codes |= code << 16 * run;
        for (int eight = run * kInt4Run; eight < (run + 1) * kInt4Run; eight += 8) {
          Words word = {};
          UNROLL for (int k = 0; k < 8; ++k) {
            word |= (Words)to_ints(levels.level(load(columns[eight + k]))) << shift(k);
          }
          update(eights[eight / 8], word);
        }
      }
      update(grids, codes);
    }
  }

  void unpack(int lane, float* to) const {
    for (int k = 0; k < kGroup; ++k) {
      const Floats level = splat(float(eights[k / 8][lane] >> shift(k) & 15));
      to[k] = grid(k / kInt4Run, lane / kWidth * kWidth).weight(level)[lane % kWidth];
    }
  }
};
