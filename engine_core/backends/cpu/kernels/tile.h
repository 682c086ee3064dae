// The register tile that linear layers and attention share.
//
// Each lane of a tile is one output, built by one chain of multiply-adds in the order of the inner
// dimension. No lane reads another, so neither the tile's shape nor an output's place in it can
// change that output's bits.
#pragma once

#include <type_traits>

#include "simd.h"

// A panel is 16 adjacent outputs and a strip is two panels. A tile spans a strip or a panel.
constexpr int kStripWidth = 2 * kLanes;
constexpr int kStripVectors = 2 * kParts;
constexpr int kAccumulators = kRegisters * 3 / 4;
constexpr int kTileRows = kAccumulators / std::max(kParts, 2);

constexpr int tile_vectors(int rows) {
  return rows * kStripVectors <= kAccumulators ? kStripVectors : kParts;
}

// sums[row][vector] += scalar(row) * column(vector). The shorter side is held in registers.
template <int Rows, int Vectors, class Scalar, class Column>
INLINE void add_outer_product(Floats (&sums)[Rows][Vectors], Scalar scalar, Column column) {
  if constexpr (Rows < Vectors) {
    Floats held[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) held[r] = splat(scalar(r));
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats passing = column(v);
      UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = fused(held[r], passing, sums[r][v]);
    }
  } else {
    Floats held[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) held[v] = column(v);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats passing = splat(scalar(r));
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fused(passing, held[v], sums[r][v]);
    }
  }
}

template <int Rows, int Vectors>
INLINE void store_tile(float* to, int stride, const Floats (&sums)[Rows][Vectors]) {
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) store(to + r * stride + v * kWidth, sums[r][v]);
  }
}

// Calls `body` with `rows`, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
INLINE void with_constant_rows(int rows, Body body) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_constant_rows<Most - 1>(rows, body);
  }
  body(std::integral_constant<int, Most>{});
}

// Cuts `total` items into the fewest runs of at most `most`, as even as they can be.
struct EvenSplit {
  int total, count;
  EvenSplit(int total, int most) : total(total), count(divide_up(total, most)) {}
  int start(int run) const { return int(int64_t(run) * total / count); }
  int size(int run) const { return start(run + 1) - start(run); }
};
