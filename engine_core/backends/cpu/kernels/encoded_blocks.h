// Chooses an encoding's arithmetic, and opens its records for whichever loops multiply them.
#pragma once

#include "encoded_steps.h"

// See encoded_arithmetic.h.
enum class Kind { kFactoredBytes, kScaledBytes, kShorts, kFloats };
constexpr int kLongestSpan = 64;

// Whether the int16 halves of QuadSums can hold a span of codes that lie so far from the centre.
constexpr bool halves_hold(int reach, int span) { return reach * 127 * (span / 2) <= 32767; }

// What is fixed for an encoding. It decides a result's bits, so it is the same on every processor.
struct Scheme {
  int run_bits;  // the logarithm of the run
  int span, centre;
  bool shifted;  // whether runs have shifts
  float unit;
  Kind kind;
  int top;  // the largest code or table entry
  alignas(kCacheLine) uint8_t table[kCacheLine];

  explicit Scheme(const Encoding& encoding)
      : run_bits(__builtin_ctz(encoding.run)),
        span(std::min(encoding.run, kLongestSpan)),
        centre(encoding.zero),
        shifted(encoding.offsets || encoding.zero_points),
        unit(encoding.unit),
        top((1 << encoding.bits) - 1) {
    for (int i = 0; i < kCacheLine; ++i) table[i] = encoding.table[i % 16];
    if (encoding.levels == Levels::kTable) top = *std::max_element(table, table + 16);
    const bool bytes = encoding.input_bits == 8;
    if (encoding.levels == Levels::kE4m3) {
      kind = Kind::kFloats;
    } else if (bytes && encoding.factor_bits && encoding.levels == Levels::kCodes &&
               !encoding.zero_points && halves_hold(reach(), kShortestRun)) {
      kind = Kind::kFactoredBytes;
    } else {
      if (shifted) centre = (top + 1) / 2;  // the shifts make up for it
      const bool fits = bytes && encoding.run >= kUnit && halves_hold(reach(), kUnit);
      kind = fits ? Kind::kScaledBytes : Kind::kShorts;
      if (fits) span = kUnit;
    }
  }

  int reach() const { return std::max(centre, top - centre); }
};

using Decode = decltype(&decode_scaled);

// The K-quants get loops of their own.
inline Decode factor_decoder(const Encoding& encoding, const Record& record) {
  const auto is = [&](int bits, int quads, bool offsets) {
    return encoding.scale_type == ScaleType::kFloat16 && encoding.factor_bits == bits &&
           record.factor_quads == quads && encoding.offsets == offsets;
  };
  if (is(4, 4, true)) return decode_factored<4, 4, true>;
  if (is(6, 4, false)) return decode_factored<6, 4, false>;
  if (is(6, 2, true)) return decode_factored<6, 2, true>;
  if (is(6, 1, true)) return decode_factored<6, 1, true>;
  if (is(8, 4, false)) return decode_factored<8, 4, false>;
  return decode_factored<>;
}

class EncodedBlocks : public EncodedWeights {
 protected:
  EncodedBlocks(const Encoding& encoding, PartShape shape)
      : EncodedWeights(encoding, shape), scheme_(encoding) {
    const bool factored = scheme_.kind == Kind::kFactoredBytes;
    decode_whole_ = factored ? factor_decoder(encoding, whole_) : decode_scaled;
    decode_last_ = factored ? factor_decoder(encoding, last_) : decode_scaled;
    with_one_of<1, 2, 3, 4, 5, 6, 7>(encoding.bits, [&](auto bits) {
      expand_ = encoding.levels == Levels::kTable ? expand<Codes<4, true>> : expand<Codes<bits()>>;
    });
  }

  // In these two, `first` is a record of a strip's first panel.
  INLINE void decode_steps(const std::byte* first, bool last, Steps& to) const {
    const Decode decode = last ? decode_last_ : decode_whole_;
    decode(encoding_, last ? last_ : whole_, first, second_, scheme_.centre, to);
  }

  // For codes of fewer than 8 bits.
  INLINE void expand_codes(const std::byte* first, const Record& own,
                           std::byte (&to)[2][kEncodedBlock * kLanes]) const {
    for (int half = 0; half < 2; ++half) {
      expand_(first + half * second_ + own.codes, own.inputs, scheme_.table, to[half]);
    }
  }

  void scale_outputs(const std::byte* data, int strip, int rows, float* products) const {
    if (encoding_.row_scales == RowScales::kNone) return;
    const auto* const scales = reinterpret_cast<const float*>(data + row_scale_at({strip, 0, 0}));
    const bool dividing = encoding_.row_scales == RowScales::kDivide;
    for (int i = 0; i < rows * kStripWidth; i += kWidth) {
      const Floats product = load(products + i), scale = load(scales + i % kStripWidth);
      store(products + i, dividing ? product / scale : product * scale);
    }
  }

  const Scheme scheme_;

 private:
  Decode decode_whole_, decode_last_;
  void (*expand_)(const std::byte* from, int inputs, const uint8_t* table, std::byte* to);
};
