// What a strip's two records become just before they are multiplied: their scales in a form that
// is the same for every encoding, and for many rows, their codes as one byte each.
#pragma once

#include "encoded_layout.h"
#include "streaming.h"

// Each array holds the strip's 32 lanes, the first panel's and then the second's.
struct alignas(kCacheLine) Steps {
  // For each run, as floats. Or, where factors are multiplied as integers: each factor as two equal
  // int16, and the offset factors as pairs of int16 for runs (0, 2), (1, 3), (4, 6) and so on.
  uint32_t steps[kMostRuns][kStripWidth], shifts[kMostRuns][kStripWidth];
  float scale[kStripWidth], offset[kStripWidth];  // in the second case
};

// A quad as two pairs of int16: its bytes 0 and 2, or its bytes 1 and 3.
INLINE Ints pair_of(Words quad, int odd) {
  typedef uint16_t Unsigned __attribute__((vector_size(4 * kWidth)));
  return odd ? (Ints)((Unsigned)quad >> 8) : (Ints)(quad & 0x00ff00ff);
}

// Calls body(a record, a vector's first lane in it, that lane in the strip).
template <class Body>
INLINE void for_each_vector(const std::byte* first, size_t second, Body body) {
  UNROLL for (int v = 0; v < kStripVectors; ++v) {
    body(first + v / kParts * second, v % kParts * kWidth, v * kWidth);
  }
}

template <int Bits, bool Offsets>
INLINE void decode_factors(const std::byte* first, size_t second, int quads, Steps& to) {
  constexpr int16_t kBias = Offsets ? 0 : 1 << (Bits - 1);
  UNROLL for (int q = 0; q < quads; ++q) {
    for_each_vector(first, second, [&](const std::byte* from, int lane, int at) INLINE_LAMBDA {
      const auto quad = [&](int index) INLINE_LAMBDA {
        return read_quad<Words>(from + 4 * lane, Bits, Offsets ? 2 * quads : quads, index);
      };
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        const Words pair = (Words)((Shorts)pair_of(quad(q), odd) - kBias);
        write(to.steps[4 * q + odd] + at, (pair & 0xffff) | pair << 16);
        write(to.steps[4 * q + odd + 2] + at, (pair & 0xffff0000) | pair >> 16);
        if (Offsets) write(to.shifts[2 * q + odd] + at, pair_of(quad(quads + q), odd));
      }
    });
  }
}

// Leaves the factors as integers.
inline void decode_factored(const Encoding& encoding, const Record& record, const std::byte* first,
                            size_t second, Steps& to) {
  for_each_vector(first, second, [&](const std::byte* from, int lane, int at) INLINE_LAMBDA {
    store(to.scale + at, load_scales(encoding.scale_type, from, lane));
    if (!encoding.offsets) return;
    store(to.offset + at, load_scales(encoding.scale_type, from + record.offsets, lane));
  });
  first += record.factors;
  const int quads = record.factor_quads;
  with_one_of<4, 6, 8>(encoding.factor_bits, [&](auto bits) INLINE_LAMBDA {
    if (encoding.offsets) return decode_factors<bits(), true>(first, second, quads, to);
    decode_factors<bits(), false>(first, second, quads, to);
  });
}

// Gives each run's scale or offset, which lie at `place`, as a float.
inline void decode_floats(const Encoding& encoding, const Record& record, const std::byte* first,
                          size_t second, int place, int first_quad, uint32_t (*to)[kStripWidth]) {
  with_one_of<0, 1, 2, 3, 4, 5>(int(encoding.scale_type), [&](auto type) INLINE_LAMBDA {
    for (int run = 0; run < record.scales; ++run) {
      for_each_vector(first, second, [&](const std::byte* from, int lane, int at) INLINE_LAMBDA {
        write(to[run] + at, load_scales(ScaleType(type()), from + place, run * kLanes + lane));
      });
    }
  });
  if (!encoding.factor_bits) return;
  for (int at = 0; at < kStripWidth; at += kWidth) {
    const std::byte* const from = first + at / kLanes * second + record.factors + at % kLanes * 4;
    const Floats scale = read<Floats>(to[0] + at);
    for (int q = 0; q < record.factor_quads; ++q) {
      const Words quad = read_quad<Words>(from, encoding.factor_bits,
                                          record.all_factor_quads(encoding), first_quad + q);
      UNROLL for (int i = 0; i < 4; ++i) {
        const Ints factor = (Ints)(quad >> 8 * i & 255) - factor_bias(encoding);
        write(to[4 * q + i] + at, scale * to_floats(factor));
      }
    }
  }
}

// Gives floats, such that a weight is step * (its code or table entry - centre) + shift.
inline void decode_scaled(const Encoding& encoding, const Record& record, const std::byte* first,
                          size_t second, int centre, Steps& to) {
  decode_floats(encoding, record, first, second, 0, 0, to.steps);
  if (encoding.offsets) {
    decode_floats(encoding, record, first, second, record.offsets, record.factor_quads, to.shifts);
  } else if (!encoding.zero_points) {
    return;
  }
  for (int run = 0; run < record.runs; ++run) {
    for_each_vector(first, second, [&](const std::byte* from, int lane, int at) INLINE_LAMBDA {
      Ints zeros = Ints{} + encoding.zero;
      if (encoding.zero_points) zeros = load_bytes(from + record.zero_points + run * kLanes + lane);
      const Floats offset = encoding.offsets ? read<Floats>(to.shifts[run] + at) : Floats{};
      const Floats step = read<Floats>(to.steps[run] + at);
      write(to.shifts[run] + at, fused(to_floats(centre - zeros), step, offset));
    });
  }
}

// How a unit's lines give quads of unsigned bytes.
template <int Bits, bool Table = false>
struct Codes {
  static constexpr int kBits = Bits;
  static constexpr bool kTable = Table;
  static INLINE Words quad(const std::byte* unit, int index, Words table) {
    const Words codes = read_quad<Words>(unit, Bits, kUnitQuads, index);
    return Table ? look_up(table, codes) : codes;
  }
};

// Turns a record's codes into those of Codes<8>.
template <class Packed>
NOINLINE void expand(const std::byte* from, int inputs, const uint8_t* entries, std::byte* to) {
  const Words table = read<Words>(entries);
  for (int first = 0; first < inputs; first += kUnit) {
    UNROLL for (int v = 0; v < kParts; ++v) {
      Words quads[kUnitQuads];
      UNROLL for (int q = 0; q < kUnitQuads; ++q) {
        quads[q] = Packed::quad(from + v * sizeof(Words), q, table);
      }
      UNROLL for (int q = 0; q < kUnitQuads; ++q) {
        write(to + q * kCacheLine + v * sizeof(Words), quads[q]);
      }
    }
    from += Packed::kBits * kCacheLine;
    to += kUnit * kLanes;
  }
}

// Asks for the lines of a strip's two streams at an even pace.
struct Prefetcher {
  const std::byte *next, *due;
  size_t second;
  int pace;  // in bytes
  bool sparing;

  INLINE void advance() {
    due += pace;
    if (sparing) return catch_up<0>();
    catch_up<3>();
  }

  template <int Locality>
  INLINE void catch_up() {
    for (; next < due; next += kCacheLine) {
      __builtin_prefetch(next, 0, Locality);
      __builtin_prefetch(next + second, 0, Locality);
    }
  }
};
