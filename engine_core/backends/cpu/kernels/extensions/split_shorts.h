// ByShorts for Arm's dotprod, which multiplies only bytes: each input is split into its two.
//
// That takes half the instructions of widening the codes to 16 bits, and gives the same sums.
#pragma once

#include "../encoded_arithmetic.h"

struct BySplitShorts : TileShape<SplitSums> {
  static int interval(const Scheme& scheme) { return scheme.span; }

  // In `values`, each four inputs are their low bytes and then their high bytes.
  struct Input : ByShorts::Input {
    int32_t lowered_starts[kMostRuns];  // for codes that meet the high bytes 128 lower
  };

  static void prepare(const Scheme& scheme, const float* x, Input& input) {
    ByShorts::prepare(scheme, x, input);
    const Words places = {0x06020400, 0x07030501, 0x0e0a0c08, 0x0f0b0d09};
    for (int first = 0; first < kEncodedBlock; first += scheme.span) {
      Shorts highs = {};
      for (int16_t* v = input.values + first; v < input.values + first + scheme.span; v += 8) {
        highs += read<Shorts>(v) >> 8;
        write(v, look_up(read<Words>(v), places));
      }
      const int span = first / kShortestRun;
      input.lowered_starts[span] = input.starts[span] + 128 * 256 * vaddvq_s16(highs);
    }
  }

  template <int Rows, int Vectors, class Packed>
  static INLINE void multiply(StripBlock& block, int lane, const Input* inputs, float* out) {
    constexpr bool kLowered = Packed::kBits == 8 || Packed::kTable;  // else they are int8 already
    const Scheme& scheme = *block.scheme;
    const Words table = read<Words>(scheme.table);
    const size_t second = block.second, count = block.inputs;
    const std::byte* codes = block.codes + lane / kLanes * second;
    size_t k = 0;
    do {
      block.prefetcher.advance();
      const size_t span = k / kShortestRun, end = std::min(k + scheme.span, count);
      const uint32_t* const steps = block.steps.steps[k >> scheme.run_bits] + lane;
      SplitSums exact[Rows][Vectors];
      for_each_sum<Rows, Vectors>([&](int r, int v, int) INLINE_LAMBDA {
        exact[r][v].start(kLowered ? inputs[r].lowered_starts[span] : inputs[r].starts[span]);
      });
      do {
        UNROLL for (int q = 0; q < kShortestRun / 4; ++q) {
          for_each_product(
              exact,
              [&](int r) INLINE_LAMBDA { return read<int8x8_t>(inputs[r].values + k + 4 * q); },
              [&](int v)
                  INLINE_LAMBDA { return Packed::quad(vector_at(codes, second, v), q, table); },
              [](SplitSums& sum, int8x8_t row, Words weights) INLINE_LAMBDA {
                sum.add(weights, kLowered ? weights ^ 128 * kEachByte : weights, row);
              });
        }
        codes += Packed::kBits * kCacheLine / 2;
      } while ((k += kShortestRun) < end);
      for_each_sum<Rows, Vectors>([&](int r, int v, int at) INLINE_LAMBDA {
        const Floats dot = to_floats(exact[r][v].total()) * inputs[r].scales[span];
        store(out + at, fused(dot, read<Floats>(steps + v * kWidth), load(out + at)));
      });
    } while (k < count);
    if (scheme.shifted) add_shifts<Rows, Vectors>(block, lane, inputs, out);
  }
};
