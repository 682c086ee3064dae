// What a strip's two records become just before they are multiplied: their scales in a form that
// is the same for every encoding, and for many rows, their codes as one byte each.
#pragma once

#include "encoded_layout.h"
#include "streaming.h"

// Each array holds the strip's 32 lanes, the first panel's and then the second's.
struct alignas(kCacheLine) Steps {
  // For each run, as floats. Or, where factors are multiplied as integers: each factor as two equal
  // int16, and the offset factors as int16, two runs to a word.
  uint32_t steps[kMostRuns][kStripWidth], shifts[kMostRuns][kStripWidth];
  float scale[kStripWidth], offset[kStripWidth];  // in the second case
};

// Calls body(a record, a vector's first lane in it, that lane in the strip).
template <class Body>
INLINE void for_each_vector(const std::byte* first, size_t second, Body body) {
  UNROLL for (int v = 0; v < kStripVectors; ++v) {
    body(first + v / kParts * second, v % kParts * kWidth, v * kWidth);
  }
}

// As read_quad, with no division by a variable.
INLINE Words read_factors(const std::byte* lines, int bits, int quads, int quad) {
  if (bits == 6) return read_quad<Words>(lines, 6, quads, quad);
  return bits == 4 ? read_quad<Words>(lines, 4, quads, quad)
                   : read<Words>(lines + quad * kCacheLine);
}

// Bytes `low` and `high` of each lane, as a pair of int16.
INLINE Shorts pick_bytes(Words quad, int low, int high) {
  const Words lanes = (Words)lane_numbers() % 4 * 0x00040004;
  return (Shorts)look_up(quad, lanes + (0x80008000 + low + (high << 16)));
}

// Leaves the factors as integers. If `Quads` is 0, the arguments say how they are stored.
template <int Bits = 0, int Quads = 0, bool Offsets = false>
NOINLINE void decode_factored(const Encoding& encoding, const Record& record,
                              const std::byte* first, size_t second, int, Steps& to) {
  const int bits = Quads ? Bits : encoding.factor_bits, quads = Quads ? Quads : record.factor_quads;
  const bool offsets = Quads ? Offsets : encoding.offsets;
  const ScaleType type = Quads ? ScaleType::kFloat16 : encoding.scale_type;
  const int16_t bias = int16_t(offsets ? 0 : 1 << (bits - 1));
  const int offsets_at = record.offsets, factors_at = record.factors;
  for (int at = 0; at < kStripWidth; at += kWidth) {
    const std::byte* const from = first + at / kLanes * second;
    const int lane = at % kLanes;
    const auto quad = [&](int index) INLINE_LAMBDA {
      return read_factors(from + factors_at + 4 * lane, bits, (1 + offsets) * quads, index);
    };
    store(to.scale + at, load_scales(type, from, lane));
    if (offsets) store(to.offset + at, load_scales(type, from + offsets_at, lane));
    UNROLL for (int q = 0; q < kMostRuns / 4; ++q) {
      if (q >= quads) break;
      const Words factors = quad(q);
      UNROLL for (int i = 0; i < 4; ++i) {
        write(to.steps[4 * q + i] + at, pick_bytes(factors, i, i) - bias);
      }
      if (!offsets) continue;
      const Words offset_factors = quad(quads + q);
      write(to.shifts[2 * q] + at, pick_bytes(offset_factors, 0, 1));
      write(to.shifts[2 * q + 1] + at, pick_bytes(offset_factors, 2, 3));
    }
  }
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
      const Words quad = read_factors(from, encoding.factor_bits, record.all_factor_quads(encoding),
                                      first_quad + q);
      UNROLL for (int i = 0; i < 4; ++i) {
        const Ints factor = (Ints)(quad >> 8 * i & 255) - factor_bias(encoding);
        write(to[4 * q + i] + at, scale * to_floats(factor));
      }
    }
  }
}

// Gives floats, such that a weight is step * (its code or table entry - centre) + shift.
NOINLINE inline void decode_scaled(const Encoding& encoding, const Record& record,
                                   const std::byte* first, size_t second, int centre, Steps& to) {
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

using Unsigned = uint16_t __attribute__((vector_size(4 * kWidth)));

// How a unit's lines give quads of unsigned bytes.
template <int Bits, bool Table = false>
struct Codes {
  static constexpr int kBits = Bits;
  static constexpr bool kTable = Table;
  static INLINE Words quad(const std::byte* unit, int index, Words table) {
    const Words codes = read_quad<Words>(unit, Bits, kUnitQuads, index);
    return Table ? look_up(table, codes) : codes;
  }

  // Half a quad as int16: its bytes 0 and 2 for an even index, and its bytes 1 and 3 for an odd.
  static INLINE Ints pair(const std::byte* unit, int index, Words table) {
    static_assert(Bits == 4 || Bits == 8);
    if constexpr (Bits == 4 && !Table) {
      const Words word = read<Words>(unit + index / 4 * kCacheLine);
      return (Ints)((Unsigned)word >> (index % 2 * 8 + index % 4 / 2 * 4) & 15);
    }
    const Unsigned bytes = (Unsigned)quad(unit, index / 2, table);
    return (Ints)(index % 2 ? bytes >> 8 : bytes & 255);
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
  const std::byte* next;
  size_t second;
  size_t pace;  // the bytes by which a turn advances
  bool sparing;

  INLINE void advance() {
    sparing ? fetch<0>() : fetch<3>();
    next += pace;
  }

  template <int Locality>
  INLINE void fetch() const {
    const std::byte *line = next, *const end = next + pace;
    do {
      __builtin_prefetch(line, 0, Locality);
      __builtin_prefetch(line + second, 0, Locality);
    } while ((line += kCacheLine) < end);
  }
};
