// The PlaneTile of planes.h for Arm's i8mm.
//
// An instruction multiplies eight inputs of two rows by those of two lanes, and gives four sums.
// Its first operand may be unsigned, and the two sums of each half of that operand are adjacent.
#pragma once

#include "planes.h"

template <int Weights, int Rounded>
struct PlaneTile {
  static constexpr bool kFoldsFactors = false;  // a second plane would cost more than the factors
  static constexpr int kRows = 4, kVectors = Weights == 2 ? 1 : 2;
  static constexpr int kLeastRows = 16 / (Weights * Rounded), kLeastSpan = kShortestRun;
  using Inputs = InputPlanes<Rounded, kRows, 8>;

  struct Setup {
    explicit Setup(int) {}
  };

  static INLINE void put(std::byte* to, int, Words first, Words second) {
    write(to, vzip1q_u32(first, second));
    write(to + kCacheLine, vzip2q_u32(first, second));
  }

  static void note(RowPlanes<Rounded>&) {}

  template <class Use>
  static INLINE void for_each_span(const WeightPlanes& weights, int lane, const Inputs& inputs,
                                   int span, const Use& use) {
    constexpr int kRowPairs = kRows / 2, kLanePairs = 2 * kVectors;
    const std::byte* own = weights.at(0, lane, 0);
    const int8_t* rows = inputs.at(0, 0, 0);
    int first = 0;
    do {
      // By plane, and then by pair.
      Ints sums[Rounded * kRowPairs][Weights * kLanePairs] = {};
      int left = span;
      do {
        repeat<kShortestRun / 8>([&](int) INLINE_LAMBDA {
          Ints held[Rounded * kRowPairs];
          repeat<Rounded * kRowPairs>([&](int r) INLINE_LAMBDA {
            const int plane = r / kRowPairs, pair = r % kRowPairs;
            held[r] = read<Ints>(rows + plane * sizeof inputs.bytes[0] + pair * sizeof(Ints));
          });
          repeat<Weights * kLanePairs>([&](int c) INLINE_LAMBDA {
            const int plane = c / kLanePairs, pair = c % kLanePairs;
            const Ints passing = read<Ints>(own + plane * sizeof weights.bytes[0] +
                                            pair % 2 * kCacheLine + pair / 2 * sizeof(Ints));
            repeat<Rounded * kRowPairs>([&](int r) INLINE_LAMBDA {
              if (Weights == 2) return add(sums[r][c], passing, plane == 1, held[r]);
              add(sums[r][c], held[r], r / kRowPairs == Rounded - 1, passing);
            });
          });
          own += 8 * kLanes;
          rows += 8 * kRows;
        });
      } while (left -= kShortestRun);
      use(first, [&](int r, int v) INLINE_LAMBDA {
        const auto joined = [&](int pair) INLINE_LAMBDA {
          return join_planes<Weights, Rounded>([&](int w, int x) INLINE_LAMBDA {
            return sums[x * kRowPairs + r / 2][w * kLanePairs + pair];
          });
        };
        return row_of(r % 2, joined(2 * v), joined(2 * v + 1));
      });
    } while ((first += span) < weights.count);
  }

 private:
  static INLINE void add(Ints& sum, Ints a, bool a_is_signed, Ints b) {
    sum = a_is_signed ? vmmlaq_s32(sum, (int8x16_t)a, (int8x16_t)b)
                      : vusmmlaq_s32(sum, (uint8x16_t)a, (int8x16_t)b);
    PIN(sum);
  }

  // One row's four lanes, from the sums of two pairs of lanes.
  static INLINE Ints row_of(int row, Ints a, Ints b) {
    if (Weights == 2) return row ? vuzp2q_s32(a, b) : vuzp1q_s32(a, b);
    return (Ints)(row ? vzip2q_s64((int64x2_t)a, (int64x2_t)b)
                      : vzip1q_s64((int64x2_t)a, (int64x2_t)b));
  }
};
