// The PlaneTile of planes.h for AMX: 16 rows by a panel or a strip.
//
// Sums leave the tile registers only through memory, and late. So spans are taken in *rounds*, as
// many as there are registers for, and the vector units use one round's sums during the next round.
#pragma once

#include "planes.h"
#include "simd_amx.h"

template <int Weights, int Rounded>
struct PlaneTile {
  static constexpr bool kFoldsFactors = true;  // so that a whole block is one span
  static constexpr int kRows = 16, kVectors = Weights > Rounded ? 2 : 1;
  static constexpr int kLeastRows = kRows, kLeastSpan = 32;
  static constexpr int kDepth = 64;  // the most inputs of one instruction
  using Inputs = InputPlanes<Rounded, kRows, kDepth>;

  // The registers hold the planes of inputs, then those of weights, and then the sums.
  static constexpr int kRegisters = 8, kFirstSums = Rounded + Weights;
  static constexpr int kPowers = Weights + Rounded - 1;  // of 256, each with sums of its own
  static constexpr int kRound = std::min((kRegisters - kFirstSums) / (kVectors * kPowers), 4);
  static constexpr int kSpanSums = kVectors * kPowers;

  // The shapes belong to a thread, which other code may use for AMX between two strips. Released,
  // the registers also cost nothing when the system switches threads.
  struct Setup {
    explicit Setup(int span) {
      struct alignas(kCacheLine) {
        uint8_t palette = 1, reserved[15] = {};
        uint16_t row_bytes[16] = {};
        uint8_t rows[16] = {};
      } shapes;
      const int depth = std::min(span, kDepth);
      for (int i = 0; i < kRegisters; ++i) {
        shapes.row_bytes[i] = uint16_t(i < Rounded ? depth : kCacheLine);
        shapes.rows[i] = uint8_t(i < Rounded || i >= kFirstSums ? kRows : depth / 4);
      }
      configure_tiles(&shapes);
    }
    ~Setup() { release_tiles(); }
  };

  static INLINE void put(std::byte* to, int, Words first, Words second) {
    write(to, first);
    write(to + kCacheLine, second);
  }

  static void note(RowPlanes<Rounded>&) {}

  template <class Use>
  static INLINE void for_each_span(const WeightPlanes& weights, int lane, const Inputs& inputs,
                                   int span, const Use& use) {
    Ints sums[kRound][kSpanSums][kRows];
    const int count = weights.count, round = kRound * span;
    for (int first = 0; first < count + round; first += round) {
      for_each_constant<kRound>([&](auto i) INLINE_LAMBDA {
        const int from = first + i() * span, to = std::min(from + span, count);
        if (from < count) multiply<kFirstSums + i() * kSpanSums>(weights, lane, inputs, from, to);
      });
      const auto* ready = sums;
      for (int k = std::max(first - round, 0); k < std::min(first, count); k += span, ++ready) {
        use(k, [&](int r, int v) INLINE_LAMBDA {
          const auto* const own = *ready + v * kPowers;
          return by_weight<kPowers>([&](int i) INLINE_LAMBDA { return own[i][r]; });
        });
      }
      for_each_constant<kRound * kSpanSums>([&](auto i) INLINE_LAMBDA {
        if (first + i() / kSpanSums * span >= count) return;
        save_tile<kFirstSums + i()>(sums[i() / kSpanSums][i() % kSpanSums]);
      });
    }
  }

 private:
  template <int Sums>
  static INLINE void multiply(const WeightPlanes& weights, int lane, const Inputs& inputs, int k,
                              int end) {
    for_each_constant<kSpanSums>([](auto i) INLINE_LAMBDA { zero_tile<Sums + i()>(); });
    do {
      for_each_constant<Rounded>([&](auto x) INLINE_LAMBDA { load_tile<x()>(inputs.at(x, 0, k)); });
      for_each_constant<kVectors * Weights>([&](auto i) INLINE_LAMBDA {
        constexpr int kVector = i() / Weights, kPlane = i() % Weights;
        load_tile<Rounded + kPlane>(weights.at(kPlane, lane + kVector * kLanes, k));
        for_each_constant<Rounded>([&](auto x) INLINE_LAMBDA {
          add_tile_product<Sums + kVector * kPowers + kPlane + x(), x(),
                           Weights == 2 || x() == Rounded - 1, Rounded + kPlane,
                           kPlane == Weights - 1>();
        });
      });
    } while (Weights > Rounded && (k += kDepth) < end);  // only folded spans are longer
  }
};
