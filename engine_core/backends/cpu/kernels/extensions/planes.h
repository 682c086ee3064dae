// Integers as *planes* of bytes, for the instructions that multiply only bytes.
//
// An 8-bit integer is one plane, and a 16-bit one is a low plane and a high one. The planes' sums
// of products are shifted and added, which gives exactly the integers' own sum. Every plane is
// signed but one: the low plane of 16-bit weights, or if the weights are bytes, that of the inputs.
//
// Each instruction set defines PlaneTile<the planes of its Weights, those of its Rounded inputs>:
//   kRows, kVectors   the tile's shape
//   kLeastRows        with fewer, making the planes costs more than it saves
//   kLeastSpan        with a shorter one, the vector loops are as quick
//   kFoldsFactors     whether integer factors are multiplied into the weights first
//   Inputs            an InputPlanes
//   Setup(span)       lives while a thread multiplies a strip
//   put               stores a vector of two adjacent quads of weights, in the two quads' own place
//   note              completes a row's Notes
//   for_each_span     calls use(a span's first input, exact), where exact(r, v) gives its sums
#pragma once

#include "../encoded_tiles.h"

// One block of a strip. Its inputs past `count` hold anything, since they meet zeros.
struct WeightPlanes {
  Steps steps;
  alignas(kCacheLine) std::byte bytes[2][2][kEncodedBlock * kLanes];  // by plane, then by panel
  int count, runs, shift_pairs;

  // Where a quad of some lanes lies, as in Codes<8>.
  INLINE std::byte* at(int plane, size_t lane, size_t input) {
    return bytes[plane][lane / kLanes] + input * kLanes + lane % kLanes * 4;
  }
  INLINE const std::byte* at(int plane, size_t lane, size_t input) const {
    return const_cast<WeightPlanes*>(this)->at(plane, lane, input);
  }
};

// What goes with one block of a row. The arrays are those of an arithmetic's Input.
struct Notes {
  float scales[kMostRuns];  // for the span that starts at each 16
  uint32_t run_sums[kMostRuns];
  int32_t starts[kEncodedBlock / kLongestSpan];  // if the instruction set needs any
};

template <int Planes>
struct RowPlanes {
  int8_t bytes[Planes][kEncodedBlock];
  Notes notes;
};

// One block of a tile's rows. The rows take turns, `Depth` inputs at a time.
template <int Planes, int Rows, int Depth>
struct alignas(kCacheLine) InputPlanes {
  int8_t bytes[Planes][kEncodedBlock / Depth][Rows][Depth];
  Notes notes[Rows];

  INLINE const int8_t* at(int plane, int row, size_t input) const {
    return bytes[plane][input / Depth][row] + input % Depth;
  }

  void put(int row, const RowPlanes<Planes>& from) {
    for (int plane = 0; plane < Planes; ++plane) {
      for (int i = 0; i < kEncodedBlock / Depth; ++i) {
        std::memcpy(bytes[plane][i][row], from.bytes[plane] + i * Depth, Depth);
      }
    }
    notes[row] = from.notes;
  }
};

// As `repeat`, with an index that is a constant to templates too.
template <int Count, class Body>
INLINE void for_each_constant(const Body& body) {
  if constexpr (Count > 1) for_each_constant<Count - 1>(body);
  body(std::integral_constant<int, Count - 1>{});
}

// The sum of term(i) * 256^i. It may wrap on the way.
template <int Count, class Term>
INLINE Ints by_weight(const Term& term) {
  Words total = (Words)term(Count - 1);
  if constexpr (Count > 1) {
    repeat<Count - 1>([&](int i)
                          INLINE_LAMBDA { total = total * 256 + (Words)term(Count - 2 - i); });
  }
  return (Ints)total;
}

// The same for term(a plane of the weights, a plane of the inputs).
template <int Weights, int Rounded, class Term>
INLINE Ints join_planes(const Term& term) {
  return by_weight<Weights + Rounded - 1>([&](int i) INLINE_LAMBDA {
    if (Weights == 1) return term(0, i);
    if (Rounded == 1) return term(i, 0);
    return i == 1 ? term(0, 1) + term(1, 0) : term(i / 2, i / 2);
  });
}
