// Where the bytes of encoded weights lie.
//
// A *record* holds one panel's weights for one block of 256 inputs, or for a row's shorter last
// block. All first panels' records lie end to end, then all second panels', and then the arrays
// that belong to the whole part. Within a record, everything is interleaved across the 16 lanes:
//
//   | scales | offsets | zero points | factors, then offset factors | codes |
//
// A *quad* is four adjacent inputs, which a lane holds as one word of four bytes. Eight quads make
// a *unit*, of `bits` lines. Each byte holds as many whole codes as fit, and the last quads are cut
// up among the bits that remain. So shifts and masks alone give a quad back. With 6 bits, a lane's
// first bytes in the six lines hold the first codes of the quads a to h like this:
//
//   ggaaaaaa ggbbbbbb ggcccccc hhdddddd hheeeeee hhffffff
#pragma once

#include "packing.h"
#include "tile.h"

constexpr int kUnit = 32, kUnitQuads = kUnit / 4;
constexpr int kShortestRun = 16, kMostRuns = kEncodedBlock / kShortestRun;
constexpr uint32_t kEachByte = 0x01010101;

constexpr int quad_lines(int bits, int quads) { return divide_up(quads * bits, 8); }

// Calls use(a line, a bit in its bytes, that bit in the codes, their mask) for each piece of a
// quad.
template <class Use>
INLINE void for_each_piece(int bits, int quads, int quad, Use use) {
  const int whole = 8 / bits, spare = 8 % bits, uncut = quad_lines(bits, quads) * whole;
  if (!spare || quad < uncut) {
    return use(quad / whole, quad % whole * bits, 0, ((1u << bits) - 1) * kEachByte);
  }
  const int first = (quad - uncut) * bits;  // among all the spare bits
  UNROLL for (int i = 0; i < 7; ++i) {
    const int line = first / spare + i;
    const int low = std::max(line * spare - first, 0);
    const int high = std::min((line + 1) * spare - first, bits);
    if (low >= high) continue;
    use(line, 8 - spare + (first + low) % spare, low, ((1u << high) - (1u << low)) * kEachByte);
  }
}

// One of `quads` quads, of one lane or of a vector of them. `lines` points at that lane.
template <class Word>
INLINE Word read_quad(const std::byte* lines, int bits, int quads, int quad) {
  Word values = {};
  for_each_piece(bits, quads, quad, [&](int line, int at, int low, uint32_t mask) INLINE_LAMBDA {
    const Word word = read<Word>(lines + line * kCacheLine);
    values |= (at >= low ? word >> (at - low) : word << (low - at)) & mask;
  });
  return values;
}

// All of one lane's quads.
INLINE void write_quads(std::byte* lines, int bits, int quads, const uint32_t* values) {
  uint32_t words[kUnitQuads] = {};
  UNROLL for (int quad = 0; quad < quads; ++quad) {
    for_each_piece(bits, quads, quad, [&](int line, int at, int low, uint32_t mask) INLINE_LAMBDA {
      words[line] |= (values[quad] & mask) >> low << at;
    });
  }
  UNROLL for (int line = 0; line < quad_lines(bits, quads); ++line) {
    write(lines + line * kCacheLine, words[line]);
  }
}

constexpr int scale_bytes(ScaleType type) {
  constexpr int kBytes[] = {4, 2, 2, 1, 1, 0};
  return kBytes[int(type)];
}

struct Record {
  int inputs;  // padded to whole units
  int runs, scales, factor_quads;
  int offsets, zero_points, factors, codes, bytes;  // the first four are places

  Record(const Encoding& encoding, int unpadded)
      : inputs(round_up(unpadded, kUnit)),
        runs(divide_up(inputs, encoding.run)),
        scales(encoding.factor_bits ? 1 : runs),
        factor_quads(encoding.factor_bits ? divide_up(runs, 4) : 0),
        offsets(scales * kLanes * scale_bytes(encoding.scale_type)),
        zero_points(encoding.offsets ? 2 * offsets : offsets),
        factors(zero_points + (encoding.zero_points ? runs * kLanes : 0)),
        codes(round_up(
            factors + quad_lines(encoding.factor_bits, all_factor_quads(encoding)) * kCacheLine,
            kCacheLine / 2)),
        bytes(codes + inputs / kUnit * encoding.bits * kCacheLine) {}

  int all_factor_quads(const Encoding& encoding) const {
    return encoding.offsets ? 2 * factor_quads : factor_quads;
  }
};

// Signed factors are stored with this added.
inline int factor_bias(const Encoding& encoding) {
  return encoding.offsets ? 0 : 1 << (encoding.factor_bits - 1);
}

constexpr float kE4m3Unit = 256;  // see load_small_e4m3

// A vector of a record's scales or offsets, from the one at `index`.
INLINE Floats load_scales(ScaleType type, const std::byte* from, int index) {
  switch (type) {
    case ScaleType::kFloat32: return load(reinterpret_cast<const float*>(from) + index);
    case ScaleType::kFloat16: return load(reinterpret_cast<const Half*>(from) + index);
    case ScaleType::kBfloat16: return load(reinterpret_cast<const Brain*>(from) + index);
    case ScaleType::kE4m3: return load_small_e4m3(from + index) * kE4m3Unit;
    case ScaleType::kE8m0: {
      const Ints exponents = load_bytes(from + index);
      return (Floats)(exponents == 0 ? Ints{} + (1 << 22) : exponents << 23);
    }
    default: return splat(1);
  }
}

// Calls `body` with `value`, one of the constants, as a compile-time constant.
template <int First, int... Rest, class Body>
INLINE void with_one_of(int value, Body body) {
  if constexpr (sizeof...(Rest) > 0) {
    if (value != First) return with_one_of<Rest...>(value, body);
  }
  body(std::integral_constant<int, First>{});
}

// Packs and unpacks. encoded_products.cpp adds the rest of a Packing.
class EncodedWeights : public Packing {
 public:
  size_t bytes() const override { return end_; }
  bool takes(const SourceRows& source) const override;
  void pack_shared(std::byte* data, const SourceRows& source) const override;
  void pack(std::byte* data, Place place, const SourceRows& source, int first,
            int count) const override;
  void unpack(const std::byte* data, Place place, float* to) const override;

 protected:
  EncodedWeights(const Encoding& encoding, PartShape shape);

  const Record& record(int block) const { return block + 1 < blocks_ ? whole_ : last_; }
  size_t record_at(int strip, int half, int block) const {
    return half * second_ + strip * panel_bytes_ + size_t(block) * whole_.bytes;
  }
  size_t row_scale_at(Place place) const {
    return row_scales_ + (size_t(place.strip) * kStripWidth + place.half * kLanes + place.lane) * 4;
  }
  // One block of a row of inputs, transformed as the encoding says and padded with zeros.
  const float* block_of(const std::byte* data, const float* x, int block,
                        float (&room)[kEncodedBlock]) const;

  const Encoding encoding_;
  const int blocks_;
  const Record whole_, last_;
  const size_t panel_bytes_, second_;  // the second is from a strip's first panel to its second

 private:
  void pack_record(std::byte* to, int lane, const SourceRows& source, int row, int block) const;
  void unpack_record(const std::byte* from, int lane, const Record& record, float row_scale,
                     float* to) const;
  int input_of(const std::byte* data, int column) const;

  const size_t row_scales_, order_, column_scales_, end_;
};
