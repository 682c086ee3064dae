// The ways of multiplying encoded weights. Each one provides
//   Input      one block of one row's activations, rounded, with the sums that the weights need
//   prepare    makes an Input
//   multiply   adds one block's products to a tile, or to one panel of it
//
// Products are summed exactly, in integers, over a *span* of inputs that share a step. The spans'
// sums then join the result in order, as floats. So the bits depend on the encoding alone: not on
// the tile, the width of a vector, or whether the codes were expanded first.
//
// Codes are unsigned, as the instructions want them. A span's sums start from minus the *centre*
// times its inputs' sum, which makes the codes signed at no cost.
#pragma once

#include "encoded_tiles.h"
#include "rounding.h"

// With 32 registers, half of a tile's can keep what its spans' sums are added to.
constexpr int kTotals = kRegisters == 32 && sizeof(ByteSums) == sizeof(Ints) ? 12 : 0;

// Weights of up to 6 bits by inputs of 8. Where the centre is 0, a span needs no start.
template <int Span, bool Centred, class Sums = ByteSums>
struct ByBytes : TileShape<Sums, kTotals> {
  static constexpr int kSpans = kEncodedBlock / Span;
  static int interval(const Scheme&) { return kUnit; }  // between turns of the prefetcher

  // Whether the sums can hold codes that lie so far from the centre.
  static constexpr bool holds(int reach) { return kIsWhole<Sums> || halves_hold(reach, Span); }

  // Gives a span's start, and returns its sum.
  static INLINE int add_up(const int8_t* values, int centre, int32_t& start) {
    constexpr uint64_t kEven = 0x00ff00ff00ff00ff;
    uint64_t sums = 0;
    UNROLL for (int i = 0; i < Span; i += 8) {
      const uint64_t raised = read<uint64_t>(values + i) ^ 0x8080808080808080;
      sums += (raised & kEven) + (raised >> 8 & kEven);
    }
    sums += sums >> 32;
    const int first = int(sums & 0xffff) - 64 * Span, last = int(sums >> 16 & 0xffff) - 64 * Span;
    start = int32_t(uint32_t(uint16_t(-centre * first)) | uint32_t(-centre * last) << 16);
    if (kIsWhole<Sums>) start = -centre * (first + last);
    return first + last;
  }

  // Calls use(a span's number, its sums).
  template <int Rows, int Vectors, class Packed, class Input, class Use>
  static INLINE void for_each_span(StripBlock& block, int lane, const Input* inputs, Use use) {
    const Words table = read<Words>(block.scheme->table);
    const size_t second = block.second, units = block.inputs / kUnit;
    const std::byte* codes = block.codes + lane / kLanes * second;
    Prefetcher prefetcher = block.prefetcher;
    size_t unit = 0;
    do {
      prefetcher.advance();
      UNROLL for (int within = 0; within < kUnit / Span; ++within) {
        const size_t span = unit * (kUnit / Span) + within;
        Sums exact[Rows][Vectors];
        if constexpr (Centred) {
          for_each_sum<Rows, Vectors>(
              [&](int r, int v, int) INLINE_LAMBDA { exact[r][v].start(inputs[r].starts[span]); });
        }
        UNROLL for (int i = 0; i < Span / 4; ++i) {
          const int q = within * Span / 4 + i;
          for_each_product(
              exact,
              [&](int r) INLINE_LAMBDA { return quad_at(inputs[r].values + unit * kUnit + 4 * q); },
              [&](int v)
                  INLINE_LAMBDA { return Packed::quad(vector_at(codes, second, v), q, table); },
              [&](Sums& sum, auto row, Words weights) INLINE_LAMBDA {
                if (!Centred && i == 0) return sum.start(weights, row);
                sum.add(weights, row);
              });
        }
        use(span, exact);
      }
      codes += Packed::kBits * kCacheLine;
    } while (++unit < units);
    block.prefetcher.next = prefetcher.next;
  }
};

// A block's inputs share one scale, so its factors are applied in integers too.
template <int Span, bool Centred, class Sums = ByteSums>
struct FactoredBytes : ByBytes<Span, Centred, Sums> {
  using Base = ByBytes<Span, Centred, Sums>;

  struct Input {
    int8_t values[kEncodedBlock];
    int32_t starts[Base::kSpans];
    int16_t run_sums[kMostRuns];
    float scale;
  };

  static void prepare(const Scheme& scheme, const float* x, Input& input) {
    input.scale = quantize<kEncodedBlock>(x, input.values);
    std::fill_n(input.run_sums, kMostRuns, 0);
    for (int span = 0; span < Base::kSpans; ++span) {
      const int sum = Base::add_up(input.values + span * Span, scheme.centre, input.starts[span]);
      const int run = span * Span >> scheme.run_bits;
      input.run_sums[run] += sum;
    }
  }

  template <int Rows, int Vectors, class Packed>
  static INLINE void multiply(StripBlock& block, int lane, const Input* inputs, float* out) {
    const Steps& steps = block.steps;
    const int run_bits = block.scheme->run_bits;
    Ints totals[Rows][Vectors] = {};
    Base::template for_each_span<Rows, Vectors, Packed>(
        block, lane, inputs, [&](size_t span, const auto& exact) INLINE_LAMBDA {
          const uint32_t* const own = steps.steps[span * Span >> run_bits] + lane;
          Ints factors;
          for_each_sum<Rows, Vectors>([&](int r, int v, int) INLINE_LAMBDA {
            if (r == 0) factors = read<Ints>(own + v * kWidth);
            add_times(totals[r][v], exact[r][v], factors);
            if (kTotals) pin(totals[r][v]);
          });
        });

    ShortSums shifts[Rows][Vectors];
    for_each_sum<Rows, Vectors>([&](int r, int v, int) INLINE_LAMBDA { shifts[r][v].start(0); });
    const int pairs = block.shift_pairs;
    if (pairs) {
      int pair = 0;
      do {
        add_words(
            shifts, [&](int r) INLINE_LAMBDA { return inputs[r].run_sums + 2 * pair; },
            [&](int v)
                INLINE_LAMBDA { return read<Ints>(steps.shifts[pair] + lane + v * kWidth); });
      } while (++pair < pairs);
    }
    for_each_sum<Rows, Vectors>([&](int r, int v, int at) INLINE_LAMBDA {
      const int own = lane + v * kWidth;
      const Floats scaled = to_floats(totals[r][v]) * load(steps.scale + own);
      const Floats sum = fused(to_floats(shifts[r][v].total()), load(steps.offset + own), scaled);
      store(out + at, fused(sum, splat(inputs[r].scale), load(out + at)));
    });
  }
};

// Each 32 inputs have a scale of their own.
struct ScaledBytes : ByBytes<kUnit, true> {
  struct Input {
    int8_t values[kEncodedBlock];
    int32_t starts[kSpans];
    float scales[kSpans], run_sums[kSpans];
  };

  static void prepare(const Scheme& scheme, const float* x, Input& input) {
    std::fill_n(input.run_sums, kSpans, 0);
    for (int span = 0; span < kSpans; ++span) {
      input.scales[span] = quantize<kUnit>(x + span * kUnit, input.values + span * kUnit);
    }
    for (int span = 0; span < kSpans; ++span) {
      const int sum = add_up(input.values + span * kUnit, scheme.centre, input.starts[span]);
      input.run_sums[span * kUnit >> scheme.run_bits] += float(sum) * input.scales[span];
      input.scales[span] *= scheme.unit;
    }
  }

  template <int Rows, int Vectors, class Packed>
  static INLINE void multiply(StripBlock& block, int lane, const Input* inputs, float* out) {
    const int run_bits = block.scheme->run_bits;
    for_each_span<Rows, Vectors, Packed>(
        block, lane, inputs, [&](size_t span, const auto& exact) INLINE_LAMBDA {
          const uint32_t* const steps = block.steps.steps[span * kUnit >> run_bits] + lane;
          for_each_sum<Rows, Vectors>([&](int r, int v, int at) INLINE_LAMBDA {
            const Floats dot = to_floats(exact[r][v].total()) * inputs[r].scales[span];
            store(out + at, fused(dot, read<Floats>(steps + v * kWidth), load(out + at)));
          });
        });
    if (block.scheme->shifted) add_shifts<Rows, Vectors>(block, lane, inputs, out);
  }
};

// The loop for inputs of 16 bits. `Own`, the arithmetic that derives from it, provides
//   Sums<count>          the type of the exact sums in a tile of so many vectors
//   start(input, span)   the value that a span's sums begin with
//   add                  adds to a tile's sums the products of 16 inputs, from `k` on
template <class Own>
struct ShortSpans {
  static int interval(const Scheme& scheme) { return scheme.span; }

  template <int Rows, int Vectors, class Packed, class Input>
  static INLINE void multiply(StripBlock& block, int lane, const Input* inputs, float* out) {
    const Scheme& scheme = *block.scheme;
    const Words table = read<Words>(scheme.table);
    const size_t second = block.second, count = block.inputs;
    const std::byte* codes = block.codes + lane / kLanes * second;
    size_t k = 0;
    do {
      block.prefetcher.advance();
      const size_t span = k / kShortestRun, end = std::min(k + scheme.span, count);
      const uint32_t* const steps = block.steps.steps[k >> scheme.run_bits] + lane;
      typename Own::template Sums<Rows * Vectors> exact[Rows][Vectors];
      for_each_sum<Rows, Vectors>([&](int r, int v, int) INLINE_LAMBDA {
        exact[r][v].start(Own::template start<Packed>(inputs[r], span));
      });
      do {
        Own::template add<Packed>(exact, inputs, k, codes, second, table);
        codes += Packed::kBits * kCacheLine / 2;
      } while ((k += kShortestRun) < end);
      for_each_sum<Rows, Vectors>([&](int r, int v, int at) INLINE_LAMBDA {
        const Floats dot = to_floats(exact[r][v].total()) * inputs[r].scales[span];
        store(out + at, fused(dot, read<Floats>(steps + v * kWidth), load(out + at)));
      });
    } while (k < count);
    if (scheme.shifted) add_shifts<Rows, Vectors>(block, lane, inputs, out);
  }
};

// Any integer levels by inputs of 16 bits, each 64 of which share a scale.
struct ByShorts : ShortSpans<ByShorts>, TileShape<ShortSums, kParts == 2 ? 2 : 0> {
  template <int Count>
  using Sums = ShortSumsFor<Count>;

  struct Input {
    int16_t values[kEncodedBlock];  // each four in the order 0, 2, 1, 3
    int32_t starts[kMostRuns];      // these two are for the span that starts at each 16
    float scales[kMostRuns], run_sums[kMostRuns];
  };

  static void prepare(const Scheme& scheme, const float* x, Input& input) {
    float scales[kEncodedBlock / kLongestSpan];
    for (int first = 0; first < kEncodedBlock; first += kLongestSpan) {
      scales[first / kLongestSpan] = quantize<kLongestSpan>(x + first, input.values + first);
    }
    std::fill_n(input.run_sums, kMostRuns, 0);
    for (int first = 0; first < kEncodedBlock; first += scheme.span) {
      int sum = 0;
      for (int16_t* v = input.values + first; v < input.values + first + scheme.span; v += 4) {
        sum += v[0] + v[1] + v[2] + v[3];
        std::swap(v[1], v[2]);
      }
      const float scale = scales[first / kLongestSpan];
      input.starts[first / kShortestRun] = -scheme.centre * sum;
      input.scales[first / kShortestRun] = scale * scheme.unit;
      input.run_sums[first >> scheme.run_bits] += float(sum) * scale;
    }
  }

  template <class Packed>
  static INLINE int32_t start(const Input& input, size_t span) {
    return input.starts[span];
  }

  template <class Packed, class Tile>
  static INLINE void add(Tile& exact, const Input* inputs, size_t k, const std::byte* codes,
                         size_t second, Words table) {
    UNROLL for (int pair = 0; pair < kShortestRun / 2; ++pair) {
      add_words(
          exact, [&](int r) INLINE_LAMBDA { return inputs[r].values + k + 2 * pair; },
          [&](int v)
              INLINE_LAMBDA { return Packed::pair(vector_at(codes, second, v), pair, table); });
    }
  }
};

// E4M3 by float32 inputs. Its values span more than 16 bits, so a span is one chain of floats.
struct ByFloats {
  static constexpr int kMostRows = std::min(kTileRows, 8);
  static constexpr int vectors(int rows) { return tile_vectors(rows); }
  static int interval(const Scheme& scheme) { return scheme.span; }

  struct Input {
    float values[kEncodedBlock];
  };

  static void prepare(const Scheme&, const float* x, Input& input) { input = read<Input>(x); }

  template <int Rows, int Vectors, class Packed>
  static INLINE void multiply(StripBlock& block, int lane, const Input* inputs, float* out) {
    const Scheme& scheme = *block.scheme;
    const size_t second = block.second, count = block.inputs;
    const std::byte* codes = block.codes + lane / kLanes * second;
    size_t k = 0;
    do {
      block.prefetcher.advance();
      const size_t end = std::min(k + scheme.span, count);
      const uint32_t* const steps = block.steps.steps[k >> scheme.run_bits] + lane;
      Floats sums[Rows][Vectors] = {};
      do {
        // Converting from memory is quicker than from the upper half of a register.
        Half halves[Vectors / kParts][kShortestRun * kLanes];
        UNROLL for (int half = 0; half < Vectors / kParts; ++half) {
          UNROLL for (int i = 0; i < kShortestRun * kLanes; i += 2 * kWidth) {
            const Ints wide =
                load_pairs(reinterpret_cast<const int8_t*>(codes + half * second + i));
            write(halves[half] + i, (Unsigned)wide << 7 & 0xbf80);  // as in load_small_e4m3
          }
        }
        asm("" : "+m"(halves));
        UNROLL for (int i = 0; i < kShortestRun; ++i) {
          add_floats(
              sums, [&](int r) INLINE_LAMBDA { return inputs[r].values[k + i]; },
              [&](int v) INLINE_LAMBDA {
                return load(halves[v / kParts] + i * kLanes + v % kParts * kWidth);
              });
        }
        codes += kShortestRun * kLanes;
      } while ((k += kShortestRun) < end);
      for_each_sum<Rows, Vectors>([&](int r, int v, int at) INLINE_LAMBDA {
        const Floats step = read<Floats>(steps + v * kWidth);
        store(out + at, fused(sums[r][v] * kE4m3Unit, step, load(out + at)));
      });
    } while (k < count);
  }
};
