// ByShorts for Arm's dotprod, which multiplies only bytes: each input is split into its two.
//
// That takes half the instructions of widening the codes to 16 bits, and gives the same sums.
#pragma once

#include "../encoded_arithmetic.h"

struct BySplitShorts : ShortSpans<BySplitShorts>, TileShape<SplitSums> {
  template <int Count>
  using Sums = SplitSums;

  // Whether codes must be lowered by 128 to meet the signed high bytes. Others are int8 already.
  template <class Packed>
  static constexpr bool kLowered = Packed::kBits == 8 || Packed::kTable;

  // In `values`, each four inputs are their low bytes and then their high bytes.
  struct Input : ByShorts::Input {
    int32_t lowered_starts[kMostRuns];  // which make up for lowered codes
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

  template <class Packed>
  static INLINE int32_t start(const Input& input, size_t span) {
    return kLowered<Packed> ? input.lowered_starts[span] : input.starts[span];
  }

  template <class Packed, class Tile>
  static INLINE void add(Tile& exact, const Input* inputs, size_t k, const std::byte* codes,
                         size_t second, Words table) {
    UNROLL for (int q = 0; q < kShortestRun / 4; ++q) {
      for_each_product(
          exact, [&](int r) INLINE_LAMBDA { return read<int8x8_t>(inputs[r].values + k + 4 * q); },
          [&](int v) INLINE_LAMBDA { return Packed::quad(vector_at(codes, second, v), q, table); },
          [](SplitSums& sum, int8x8_t row, Words weights) INLINE_LAMBDA {
            sum.add(weights, kLowered<Packed> ? weights ^ 128 * kEachByte : weights, row);
          });
    }
  }
};
