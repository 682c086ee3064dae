// What the ways of multiplying encoded weights share: their arguments, and loops over a tile.
#pragma once

#include "encoded_blocks.h"
#include "sums.h"

// One block of a strip, ready for its tiles.
struct StripBlock {
  Steps steps;
  const Scheme* scheme;
  const std::byte* codes;
  size_t second;  // from the first panel's codes to the second's
  unsigned inputs;
  int runs, shift_pairs;
  Prefetcher prefetcher;
};

// `Spared` sums are given up, for their registers.
template <class Sums, int Spared = 0>
struct TileShape {
  static constexpr int kSums = kAccumulators * int(sizeof(Ints)) / int(sizeof(Sums));
  static constexpr int kMostRows = std::min((kSums - Spared) / std::max(kParts, 2), 8);
  // A wide tile gets fewer sums, since unpacking its weights takes registers too.
  static constexpr int vectors(int rows) {
    return tile_vectors(rows, std::min(kSums * 2 / 3, kSums - Spared));
  }
};

// A loop that the front end unrolls. With one that is unrolled later, as by UNROLL, GCC 12 leaves
// an array of sums in memory wherever another loop encloses it.
template <int Count, class Body>
INLINE void repeat(const Body& body) {
  if constexpr (Count > 1) repeat<Count - 1>(body);
  body(Count - 1);
}

// Calls body(r, v, where that vector lies in an array of [rows][32]).
template <int Rows, int Vectors, class Body>
INLINE void for_each_sum(const Body& body) {
  repeat<Rows * Vectors>([&](int i) INLINE_LAMBDA {
    body(i % Rows, i / Rows, i % Rows * kStripWidth + i / Rows * kWidth);
  });
}

// As for_each_pair.
template <class Sum, int Rows, int Vectors, class Row, class Column, class Add>
INLINE void for_each_product(Sum (&sums)[Rows][Vectors], Row row, Column column, Add add) {
  if constexpr (Rows < Vectors) {
    decltype(row(0)) held[Rows];
    repeat<Rows>([&](int r) INLINE_LAMBDA { held[r] = row(r); });
    repeat<Vectors>([&](int v) INLINE_LAMBDA {
      const auto passing = column(v);
      repeat<Rows>([&](int r) INLINE_LAMBDA { add(sums[r][v], held[r], passing); });
    });
  } else {
    decltype(column(0)) held[Vectors];
    repeat<Vectors>([&](int v) INLINE_LAMBDA { held[v] = column(v); });
    repeat<Rows>([&](int r) INLINE_LAMBDA {
      const auto passing = row(r);
      repeat<Vectors>([&](int v) INLINE_LAMBDA { add(sums[r][v], passing, held[v]); });
    });
  }
}

template <int Rows, int Vectors, class Scalar, class Column>
INLINE void add_floats(Floats (&sums)[Rows][Vectors], Scalar scalar, Column column) {
  for_each_product(
      sums, [&](int r) INLINE_LAMBDA { return splat(scalar(r)); }, column,
      [](Floats& sum, Floats a, Floats b) INLINE_LAMBDA { add_product(sum, a, b); });
}

// Adds to every sum the products of one word of each row with one word of each lane.
template <class Sums, int Rows, int Vectors, class Word, class Column>
INLINE void add_words(Sums (&sums)[Rows][Vectors], Word word, Column column) {
  for_each_product(
      sums, [&](int r) INLINE_LAMBDA { return splat_word(word(r)); }, column,
      [](Sums& sum, Ints row, auto weights) INLINE_LAMBDA { sum.add(weights, row); });
}

INLINE const std::byte* vector_at(const std::byte* codes, size_t second, int v) {
  return codes + v / kParts * second + v % kParts * sizeof(Words);
}

// Adds each run's shift times the sum of its inputs.
template <int Rows, int Vectors, class Input>
INLINE void add_shifts(const StripBlock& block, int lane, const Input* inputs, float* out) {
  Floats sums[Rows][Vectors];
  for_each_sum<Rows, Vectors>([&](int r, int v, int at)
                                  INLINE_LAMBDA { sums[r][v] = load(out + at); });
  int run = 0;
  do {
    add_floats(
        sums, [&](int r) INLINE_LAMBDA { return inputs[r].run_sums[run]; },
        [&](int v)
            INLINE_LAMBDA { return read<Floats>(block.steps.shifts[run] + lane + v * kWidth); });
  } while (++run < block.runs);
  for_each_sum<Rows, Vectors>([&](int r, int v, int at)
                                  INLINE_LAMBDA { store(out + at, sums[r][v]); });
}
