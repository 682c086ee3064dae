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

constexpr int tile_vectors(int rows, int accumulators = kAccumulators) {
  // A tile of one vector would load an input for every product.
  return rows * kStripVectors <= accumulators ? kStripVectors : std::max(kParts, 2);
}

// Calls add(sums[r][v], row(r), column(v)) all over a tile. The shorter side is held in registers.
template <class Sum, int Rows, int Vectors, class Row, class Column, class Add>
INLINE void for_each_pair(Sum (&sums)[Rows][Vectors], Row row, Column column, Add add) {
  if constexpr (Rows < Vectors) {
    decltype(row(0)) held[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) held[r] = row(r);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const auto passing = column(v);
      UNROLL for (int r = 0; r < Rows; ++r) add(sums[r][v], held[r], passing);
    }
  } else {
    decltype(column(0)) held[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) held[v] = column(v);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const auto passing = row(r);
      UNROLL for (int v = 0; v < Vectors; ++v) add(sums[r][v], passing, held[v]);
    }
  }
}

// sums[r][v] += scalar(r) * column(v)
template <int Rows, int Vectors, class Scalar, class Column>
INLINE void add_outer_product(Floats (&sums)[Rows][Vectors], Scalar scalar, Column column) {
  for_each_pair(
      sums, [&](int r) INLINE_LAMBDA { return splat(scalar(r)); }, column,
      [](Floats& sum, Floats a, Floats b) INLINE_LAMBDA { add_product(sum, a, b); });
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
