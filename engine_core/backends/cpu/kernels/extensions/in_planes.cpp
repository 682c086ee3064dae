// Takes many rows through a strip in planes of bytes, and leaves a few rows to a lesser packing.
//
// Each block of a strip is turned into planes once, and all the tiles pass over those. The exact
// sums then take the same float steps as in integer_formats.h and encoded_arithmetic.h.
#include "plane_formats.h"

namespace {

// Asks for the lines of the next block at an even pace.
struct Lookahead {
  Streams streams;
  size_t pace, wanted = 0, asked = 0;

  INLINE void advance() {
    for (wanted += pace; asked < wanted; asked += kCacheLine) {
      UNROLL for (const std::byte* start : streams.starts) __builtin_prefetch(start + asked, 0, 2);
    }
  }
};

// What the tiles of one block share.
struct Pass {
  const WeightPlanes& weights;
  int span, run_bits;
  Lookahead ahead;
};

// As ScaledBytes, ByShorts and IntegerFormat.
template <class Tile>
INLINE void multiply_scaled(Pass& pass, int lane, const typename Tile::Inputs& inputs, float* out) {
  constexpr int kRows = Tile::kRows, kVectors = Tile::kVectors;
  const Steps& steps = pass.weights.steps;
  Floats sums[kRows][kVectors];
  for_each_sum<kRows, kVectors>([&](int r, int v, int at)
                                    INLINE_LAMBDA { sums[r][v] = load(out + at); });
  const auto add_span = [&](size_t first, const auto& exact) INLINE_LAMBDA {
    pass.ahead.advance();
    const uint32_t* const own = steps.steps[first >> pass.run_bits] + lane;
    for_each_sum<kRows, kVectors>([&](int r, int v, int) INLINE_LAMBDA {
      const Floats dot = to_floats(exact(r, v)) * inputs.notes[r].scales[first / kShortestRun];
      add_product(sums[r][v], dot, read<Floats>(own + v * kWidth));
    });
  };
  Tile::for_each_span(pass.weights, lane, inputs, pass.span, add_span);
  for (int run = 0; run < pass.weights.runs; ++run) {
    add_floats(
        sums, [&](int r) INLINE_LAMBDA { return read<float>(inputs.notes[r].run_sums + run); },
        [&](int v) INLINE_LAMBDA { return read<Floats>(steps.shifts[run] + lane + v * kWidth); });
  }
  for_each_sum<kRows, kVectors>([&](int r, int v, int at)
                                    INLINE_LAMBDA { store(out + at, sums[r][v]); });
}

// The end of FactoredBytes, given a block's totals.
template <class Tile, class Total>
INLINE void add_totals(const WeightPlanes& weights, int lane, const typename Tile::Inputs& inputs,
                       const Total& total, float* out) {
  const Steps& steps = weights.steps;
  repeat<Tile::kVectors>([&](int v) INLINE_LAMBDA {
    const int own = lane + v * kWidth;
    ShortSums shifts[Tile::kRows][1];
    repeat<Tile::kRows>([&](int r) INLINE_LAMBDA { shifts[r][0].start(0); });
    for (int pair = 0; pair < weights.shift_pairs; ++pair) {
      add_words(
          shifts, [&](int r) INLINE_LAMBDA { return inputs.notes[r].run_sums + pair; },
          [&](int) INLINE_LAMBDA { return read<Ints>(steps.shifts[pair] + own); });
    }
    const Floats scale = load(steps.scale + own), offset = load(steps.offset + own);
    repeat<Tile::kRows>([&](int r) INLINE_LAMBDA {
      float* const to = out + r * kStripWidth + v * kWidth;
      const Floats scaled = to_floats(total(r, v)) * scale;
      const Floats sum = fused(to_floats(shifts[r][0].total()), offset, scaled);
      store(to, fused(sum, splat(inputs.notes[r].scales[0]), load(to)));
    });
  });
}

template <class Tile>
INLINE void multiply_factored(Pass& pass, int lane, const typename Tile::Inputs& inputs,
                              float* out) {
  const WeightPlanes& weights = pass.weights;
  if constexpr (Tile::kFoldsFactors) {
    Tile::for_each_span(weights, lane, inputs, kEncodedBlock,
                        [&](size_t, const auto& exact) INLINE_LAMBDA {
                          pass.ahead.advance();
                          add_totals<Tile>(weights, lane, inputs, exact, out);
                        });
  } else {
    Ints totals[Tile::kRows][Tile::kVectors] = {};
    const auto add_span = [&](size_t first, const auto& exact) INLINE_LAMBDA {
      pass.ahead.advance();
      const uint32_t* const own = weights.steps.steps[first >> pass.run_bits] + lane;
      for_each_sum<Tile::kRows, Tile::kVectors>([&](int r, int v, int) INLINE_LAMBDA {
        totals[r][v] += exact(r, v) * (read<Ints>(own + v * kWidth) >> 16);
      });
    };
    Tile::for_each_span(weights, lane, inputs, pass.span, add_span);
    add_totals<Tile>(
        weights, lane, inputs, [&](int r, int v) INLINE_LAMBDA { return totals[r][v]; }, out);
  }
}

template <class Tile, bool Factored>
NOINLINE void multiply_tile(Pass& shared, const typename Tile::Inputs& inputs, float* products) {
  Pass pass = shared;  // in registers
  for (int lane = 0; lane < kStripWidth; lane += Tile::kVectors * kWidth) {
    if constexpr (Factored) {
      multiply_factored<Tile>(pass, lane, inputs, products + lane);
    } else {
      multiply_scaled<Tile>(pass, lane, inputs, products + lane);
    }
  }
  shared.ahead = pass.ahead;
}

template <class Base>
class InPlanes final : public Base {
  using Tile = typename Base::Tile;
  using Inputs = typename Tile::Inputs;
  static constexpr int kRows = Tile::kRows;
  static_assert(kMostTileRows % kRows == 0);

 public:
  template <class... Arguments>
  explicit InPlanes(SharedPacking lesser, const Arguments&... arguments)
      : Base(arguments..., *lesser), lesser_(lesser) {}

  bool pays() const { return this->span() >= Tile::kLeastSpan; }

  int tile_rows() const override { return lesser_->tile_rows(); }

  size_t prepared_bytes(int rows) const override {
    if (rows < Tile::kLeastRows) return lesser_->prepared_bytes(rows);
    return sizeof(Inputs) * blocks() * divide_up(rows, kRows);
  }

  // Inputs lie by block and then by tile. The last tile is filled up with rows of zeros.
  void prepare(const std::byte* data, const float* const* x, RowBlock rows, int first_row,
               int count) const override {
    if (rows.rows < Tile::kLeastRows) return lesser_->prepare(data, x, rows, first_row, count);
    const int tiles = divide_up(rows.rows, kRows);
    const int filled = first_row + count == rows.rows ? tiles * kRows - first_row : count;
    for (int r = 0, row = first_row; r < filled; ++r, ++row) {
      Inputs* tile = reinterpret_cast<Inputs*>(rows.inputs) + row / kRows;
      alignas(kCacheLine) RowPlanes<Base::kInputPlanes> planes = {};
      for (int block = 0; block < blocks(); ++block, tile += tiles) {
        if (r < count) this->round_row(data, x[r], block, planes);
        Tile::note(planes);
        tile->put(row % kRows, planes);
      }
    }
  }

  void multiply(const std::byte* data, int strip, const std::byte* next_data, int next_strip,
                RowBlock rows, float* products, const Receiver* receiver) const override {
    if (rows.rows < Tile::kLeastRows) {
      return lesser_->multiply(data, strip, next_data, next_strip, rows, products, receiver);
    }
    const int tiles = divide_up(rows.rows, kRows), span = this->span();
    const typename Tile::Setup setup(span);
    WeightPlanes weights;
    std::fill_n(products, tiles * kRows * kStripWidth, 0);
    const Inputs* inputs = reinterpret_cast<const Inputs*>(rows.inputs);
    for (int left = blocks(), block = 0; left; --left, ++block) {
      const Streams next = this->open(data, strip, block, weights);
      const int turns = tiles * (kStripVectors / Tile::kVectors) * divide_up(weights.count, span);
      Pass pass{weights, span, this->run_bits(), {next, next.bytes / turns + 1}};
      for (int row = 0; row < rows.rows; row += kRows) {
        const int count = std::min(kRows, rows.rows - row);
        float* const tile = products + row * kStripWidth;
        if (left == 1 && receiver) receiver->expect(row, count);
        multiply_tile<Tile, Base::kFactored>(pass, *inputs++, tile);
        if (left == 1) this->finish(data, strip, count, tile);
        if (left == 1 && receiver) receiver->take(row, count);
      }
    }
  }

 private:
  int blocks() const { return divide_up(this->inputs, kEncodedBlock); }

  const SharedPacking lesser_;
};

template <class Base, class... Arguments>
SharedPacking in_planes(SharedPacking lesser, const Arguments&... arguments) {
  const auto packing = std::make_shared<InPlanes<Base>>(lesser, arguments...);
  return packing->pays() ? packing : nullptr;
}

}  // namespace

SharedPacking plain_in_planes(Format format, SharedPacking lesser) {
  if (format == Format::kInt12) return in_planes<GroupPlanes<Int12>>(lesser);
  return format == Format::kInt8 ? in_planes<GroupPlanes<Int8>>(lesser) : nullptr;
}

#if defined(ISA_AMX) || defined(ISA_NEON_I8MM)
SharedPacking encoded_in_planes(const Encoding& encoding, SharedPacking lesser) {
  const Scheme scheme(encoding);
  if (scheme.centre > 128 || scheme.top - scheme.centre > 127) return nullptr;  // not an int8
  switch (scheme.kind) {
    case Kind::kFactoredBytes:
      return in_planes<EncodedPlanes<FactoredBytes<kShortestRun, false>>>(lesser, encoding);
    case Kind::kScaledBytes: return in_planes<EncodedPlanes<ScaledBytes>>(lesser, encoding);
    case Kind::kShorts: return in_planes<EncodedPlanes<ByShorts>>(lesser, encoding);
    default: return nullptr;
  }
}
#endif
