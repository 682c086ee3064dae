// Weights held as floats, multiplied in float32.
//
// A format describes one group: kGroup consecutive inputs of the 16 outputs of a panel.
//   pack           stores the weights of a range of the outputs, which are the group's lanes
//   unpack         gives one lane's weights as floats
//   prepare        turns one row's activations into an Input
//   accumulate     adds the group's products to a tile, whose second panel is `stride` groups on,
//                  and calls fetch(offset) at an even pace for each cache line of the group
//   decode         if it has one, does once the unpacking that several tiles would each repeat
#pragma once

#include "tile.h"

template <class Layout, class Element>
struct FloatFormat {
  static constexpr int kGroup = 16;
  static constexpr int kMostRows = kTileRows;
  static constexpr int vectors(int rows) { return tile_vectors(rows); }
  // If so, a tile of any height asks for its weights just ahead, and for its next group of inputs.
  static constexpr bool kOutrunsPrefetcher = sizeof(Floats) == kCacheLine;
  using Source = Element;

  struct Input {
    float values[kGroup];
  };

  static INLINE void prepare(const float* x, Input& input) { input = read<Input>(x); }

  template <int Rows, int Vectors, class Fetch>
  static INLINE void accumulate(Floats (&sums)[Rows][Vectors], const Input* inputs,
                                const Layout* group, size_t stride, Fetch fetch) {
    UNROLL for (int pair = 0; pair < kGroup / 2; ++pair) {
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        const int offset = (2 * pair + odd) * kLanes * int(sizeof(Element));
        if (offset % kCacheLine == 0) fetch(offset);
        add_outer_product(
            sums, [&](int r) INLINE_LAMBDA { return inputs[r].values[2 * pair + odd]; },
            [&](int v) INLINE_LAMBDA {
              return group[v / kParts * stride].widen(pair, odd, v % kParts * kWidth);
            });
      }
    }
  }

  void unpack(int lane, float* to) const {
    for (int k = 0; k < kGroup; ++k) {
      const Layout& group = static_cast<const Layout&>(*this);
      to[k] = group.widen(k / 2, k % 2, lane / kWidth * kWidth)[lane % kWidth];
    }
  }
};

template <class Element>
struct PlainFloats : FloatFormat<PlainFloats<Element>, Element> {
  Element weights[16][kLanes];

  INLINE Floats widen(int pair, int odd, int lane) const {
    return load(&weights[2 * pair + odd][lane]);
  }
  void pack(const Element (&block)[kLanes][16], int first, int end) {
    for (int lane = first; lane < end; ++lane) {
      for (int k = 0; k < 16; ++k) weights[k][lane] = block[lane][k];
    }
  }
};

// Two consecutive weights share a word: a shift widens the first and a mask the second.
struct Bfloat16 : FloatFormat<Bfloat16, uint16_t> {
  uint32_t pairs[kGroup / 2][kLanes];

  INLINE Floats widen(int pair, int odd, int lane) const {
    const Words words = read<Words>(&pairs[pair][lane]);
    return (Floats)(odd ? words & 0xffff0000 : words << 16);
  }
  void pack(const uint16_t (&block)[kLanes][kGroup], int first, int end) {
    for (int lane = first; lane < end; ++lane) {
      UNROLL for (int pair = 0; pair < kGroup / 2; ++pair) {
        pairs[pair][lane] = read<uint32_t>(&block[lane][2 * pair]);
      }
    }
  }
};
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
