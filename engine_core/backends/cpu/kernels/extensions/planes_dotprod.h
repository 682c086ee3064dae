// The PlaneTile of planes.h for Arm's dotprod, for 16-bit inputs in spans of 64.
//
// Neoverse cores multiply 16-bit integers on only half of their vector units, and bytes on all.
// The instructions do not mix signed with unsigned, so a plane of weights is moved by 128 to match
// the inputs that it meets, and a span's start makes up for that.
#pragma once

#include <numeric>

#include "planes.h"

template <int Weights, int Rounded>
struct PlaneTile {
  static_assert(Rounded == 2);
  static constexpr bool kFoldsFactors = false;
  static constexpr int kRows = 4, kVectors = 2 / Weights;
  static constexpr int kLeastRows = 7, kLeastSpan = kLongestSpan;
  using Inputs = InputPlanes<Rounded, kRows, 16>;

  struct Setup {
    explicit Setup(int) {}
  };

  static INLINE void put(std::byte* to, int plane, Words first, Words second) {
    const uint32_t lowered = plane < Weights - 1 ? 128 * kEachByte : 0;
    write(to, first ^ lowered);
    write(to + kCacheLine, second ^ lowered);
  }

  static void note(RowPlanes<Rounded>& row) {
    for (int span = 0; span < kEncodedBlock / kLongestSpan; ++span) {
      int sum = 0;
      for (int k = span * kLongestSpan; k < (span + 1) * kLongestSpan; k += 16) {
        const int8x16_t low = vld1q_s8(row.bytes[0] + k), high = vld1q_s8(row.bytes[1] + k);
        sum += Weights == 2 ? vaddlvq_s8(low) + 256 * vaddlvq_s8(high)
                            : -vaddlvq_u8((uint8x16_t)low);
      }
      row.notes.starts[span] = 128 * sum;
    }
  }

  template <class Use>
  static INLINE void for_each_span(const WeightPlanes& weights, int lane, const Inputs& inputs, int,
                                   const Use& use) {
    const std::byte* own = weights.at(0, lane, 0);
    const int8_t* rows = inputs.at(0, 0, 0);
    int first = 0;
    do {
      // By plane, and then by row or vector.
      Ints sums[Rounded * kRows][Weights * kVectors] = {};
      for_each_sum<kRows, kVectors>([&](int r, int v, int) INLINE_LAMBDA {
        sums[r][v] += inputs.notes[r].starts[size_t(first) / kLongestSpan];
      });
      for (int k = 0; k < kLongestSpan; k += 16, own += 16 * kLanes, rows += 16 * kRows) {
        int8x16_t held[Rounded * kRows];
        repeat<Rounded * kRows>([&](int r) INLINE_LAMBDA {
          held[r] = vld1q_s8(rows + r / kRows * sizeof inputs.bytes[0] + r % kRows * 16);
        });
        for_each_constant<4>([&](auto quad) INLINE_LAMBDA {
          repeat<Weights * kVectors>([&](int c) INLINE_LAMBDA {
            const Words passing = read<Words>(own + c / kVectors * sizeof weights.bytes[0] +
                                              quad * kCacheLine + c % kVectors * sizeof(Words));
            repeat<Rounded * kRows>([&](int r) INLINE_LAMBDA {
              add<decltype(quad)::value>(sums[r][c], passing, held[r], Weights == 2 || r >= kRows);
            });
          });
        });
      }
      use(first, [&](int r, int v) INLINE_LAMBDA {
        return join_planes<Weights, Rounded>(
            [&](int w, int x) INLINE_LAMBDA { return sums[x * kRows + r][w * kVectors + v]; });
      });
    } while ((first += kLongestSpan) < weights.count);
  }

 private:
  template <int Quad>
  static INLINE void add(Ints& sum, Words weights, int8x16_t row, bool row_is_signed) {
    if (row_is_signed) {
      sum = vdotq_laneq_s32(sum, (int8x16_t)weights, row, Quad);
    } else {
      const Words raised = weights ^ 128 * kEachByte;
      sum = (Ints)vdotq_laneq_u32((Words)sum, (uint8x16_t)raised, (uint8x16_t)row, Quad);
    }
    PIN(sum);
  }
};
