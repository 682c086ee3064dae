// Chooses an encoding's arithmetic, and takes a block of rows through a strip.
//
// A strip is multiplied one block of inputs at a time. For one or two rows, a loop made for the
// common encodings reads the packed codes. Otherwise the codes are expanded to bytes, which stay in
// the first-level cache while all the tiles pass over them with a loop that every encoding shares.
#include "encoded_arithmetic.h"

namespace {

// How far ahead each of the two streams is fetched for one or two rows. It covers a record's
// scales, which are read all at once.
constexpr int kAhead = 2 * kStreamingAhead + 256;

template <class Arithmetic, int Rows, class Packed>
NOINLINE void multiply_tile(StripBlock& block, const std::byte* inputs, float* products) {
  constexpr int kVectors = Arithmetic::vectors(Rows);
  const auto* const x = reinterpret_cast<const typename Arithmetic::Input*>(inputs);
  for (int lane = 0; lane < kStripWidth; lane += kVectors * kWidth) {
    if (kVectors < kStripVectors) asm("" : "+r"(lane));  // or each pass is compiled apart
    Arithmetic::template multiply<Rows, kVectors, Packed>(block, lane, x, products + lane);
  }
}

using TileLoop = void (*)(StripBlock&, const std::byte* inputs, float* products);

// An arithmetic, with its types erased.
struct Loops {
  size_t input_bytes;
  int most_rows, interval;
  bool integer_factors;
  void (*prepare)(const Scheme&, const float* x, std::byte* input);
  int passes[kTileRows + 1];  // these three are by a tile's rows
  TileLoop on_bytes[kTileRows + 1], on_packed[kMostStreamingRows + 1];
};

// `Packed` are the codes that get loops of their own.
template <class Arithmetic, class... Packed>
Loops loops_of(const Encoding& encoding, const Scheme& scheme) {
  using Input = typename Arithmetic::Input;
  Loops loops{};
  loops.input_bytes = sizeof(Input);
  loops.most_rows = Arithmetic::kMostRows;
  loops.interval = Arithmetic::interval(scheme);
  loops.integer_factors = Arithmetic::kIntegerFactors;
  loops.prepare = [](const Scheme& scheme, const float* x, std::byte* input) {
    Arithmetic::prepare(scheme, x, *reinterpret_cast<Input*>(input));
  };
  for (int rows = 1; rows <= Arithmetic::kMostRows; ++rows) {
    loops.passes[rows] = kStripVectors / Arithmetic::vectors(rows);
    with_constant_rows<Arithmetic::kMostRows>(rows, [&](auto constant) {
      loops.on_bytes[rows] = multiply_tile<Arithmetic, constant(), Codes<8>>;
    });
  }
  [[maybe_unused]] const auto offer = [&](auto codes) {
    using Own = decltype(codes);
    if (encoding.bits != Own::kBits || (encoding.levels == Levels::kTable) != Own::kTable) return;
    static_assert(kMostStreamingRows == 2);
    loops.on_packed[1] = multiply_tile<Arithmetic, 1, Own>;
    loops.on_packed[2] = multiply_tile<Arithmetic, 2, Own>;
  };
  (offer(Packed{}), ...);
  return loops;
}

// Completes the scheme. The choice decides a result's bits, so it is the same on every processor.
Loops choose_loops(const Encoding& encoding, Scheme& scheme) {
  using Table4 = Codes<4, true>;
  scheme.span = std::min(encoding.run, ByShorts::kLongestSpan);
  if (encoding.levels == Levels::kE4m3) return loops_of<ByFloats>(encoding, scheme);

  const bool table = encoding.levels == Levels::kTable;
  const int top =
      table ? *std::max_element(encoding.table, encoding.table + 16) : (1 << encoding.bits) - 1;
  const auto reach = [&] { return std::max(scheme.centre, top - scheme.centre); };
  const bool bytes = encoding.input_bits == 8, long_runs = encoding.run >= kUnit;
  if (bytes && encoding.factor_bits && !table && !encoding.zero_points) {
    using Long = FactoredBytes<32, false>;
    using Short = FactoredBytes<16, false>;
    using Centred = FactoredBytes<16, true>;
    if (!scheme.centre && long_runs && Long::holds(top)) {
      return loops_of<Long, Codes<4>>(encoding, scheme);
    }
    if (!scheme.centre && Short::holds(top)) {
      return loops_of<Short, Codes<2>, Codes<5>>(encoding, scheme);
    }
    if (Centred::holds(reach())) return loops_of<Centred, Codes<3>, Codes<6>>(encoding, scheme);
  }
  if (scheme.shifted) scheme.centre = (top + 1) / 2;  // the shifts make up for it
  if (bytes && long_runs && ScaledBytes::holds(reach())) {
    return loops_of<ScaledBytes, Codes<4>, Codes<5>, Table4>(encoding, scheme);
  }
  return loops_of<ByShorts, Codes<4>, Table4>(encoding, scheme);
}

using Decode = decltype(&decode_scaled);

// The K-quants get loops of their own.
Decode factor_decoder(const Encoding& encoding, const Record& record) {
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

class EncodedPacking final : public EncodedWeights {
 public:
  EncodedPacking(const Encoding& encoding, PartShape shape) : EncodedWeights(encoding, shape) {
    scheme_.run_bits = __builtin_ctz(encoding.run);
    scheme_.centre = encoding.zero;
    scheme_.shifted = encoding.offsets || encoding.zero_points;
    scheme_.unit = encoding.unit;
    for (int i = 0; i < kCacheLine; ++i) scheme_.table[i] = encoding.table[i % 16];
    loops_ = choose_loops(encoding, scheme_);
    decode_whole_ = loops_.integer_factors ? factor_decoder(encoding, whole_) : decode_scaled;
    decode_last_ = loops_.integer_factors ? factor_decoder(encoding, last_) : decode_scaled;
    with_one_of<1, 2, 3, 4, 5, 6, 7>(encoding.bits, [&](auto bits) {
      expand_ = encoding.levels == Levels::kTable ? expand<Codes<4, true>> : expand<Codes<bits()>>;
    });
  }

  int tile_rows() const override { return loops_.most_rows; }
  size_t prepared_row_bytes() const override { return blocks_ * loops_.input_bytes; }

  void prepare(const std::byte* data, const float* const* x, RowBlock rows, int first_row,
               int count) const override {
    alignas(kCacheLine) float room[kEncodedBlock];
    for (int r = 0; r < count; ++r) {
      for (int block = 0; block < blocks_; ++block) {
        loops_.prepare(scheme_, block_of(data, x[r], block, room),
                       input(rows, block, first_row + r));
      }
    }
  }

  // A panel's records run on into the next strip's, so those need no pointer of their own.
  void multiply(const std::byte* data, int strip, const std::byte*, int, RowBlock rows,
                float* products, const Receiver* receiver) const override {
    const EvenSplit tiles(rows.rows, loops_.most_rows);
    const bool streaming = rows.rows <= kMostStreamingRows;
    const TileLoop on_packed = streaming ? loops_.on_packed[rows.rows] : nullptr;
    const bool expanding = !on_packed && encoding_.bits < 8;
    const int passes = tiles.count * loops_.passes[tiles.size(0)];
    const int ahead = streaming && !expanding ? kAhead : whole_.bytes;

    alignas(kCacheLine) std::byte expanded[2][kEncodedBlock * kLanes];
    StripBlock block;
    block.scheme = &scheme_;
    block.second = expanding ? sizeof expanded[0] : second_;
    block.prefetcher.second = second_;
    block.prefetcher.sparing = streaming && can_spare_caches();
    std::fill_n(block.steps.offset, kStripWidth, 0);
    std::fill_n(products, rows.rows * kStripWidth, 0);
    const std::byte *first = data + record_at(strip, 0, 0), *inputs = rows.inputs;
    for (int left = blocks_; left; --left, first += whole_.bytes) {
      const bool last = left == 1;
      const Record& own = last ? last_ : whole_;
      if (last || left == blocks_) measure(own, passes, block);
      (last ? decode_last_ : decode_whole_)(encoding_, own, first, second_, scheme_.centre,
                                            block.steps);
      for (int half = 0; expanding && half < 2; ++half) {
        expand_(first + half * second_ + own.codes, own.inputs, scheme_.table, expanded[half]);
      }
      block.codes = expanding ? expanded[0] : first + own.codes;
      block.prefetcher.next = first + ahead;
      for (int i = 0, row = 0, end; i < tiles.count; ++i, row = end) {
        end = i + 1 == tiles.count ? rows.rows : tiles.start(i + 1);
        const int count = end - row;
        float* const tile = products + row * kStripWidth;
        if (last && receiver) receiver->expect(row, count);
        (on_packed ? on_packed : loops_.on_bytes[count])(block, inputs, tile);
        inputs += count * loops_.input_bytes;
        if (last) scale_outputs(data, strip, count, tile);
        if (last && receiver) receiver->take(row, count);
      }
    }
  }

 private:
  // Inputs lie by block and then by row, which is the order in which they are read.
  std::byte* input(RowBlock rows, size_t block, int row) const {
    return rows.inputs + (block * rows.rows + row) * loops_.input_bytes;
  }

  // Sets what follows from a record's length. Its passes together prefetch one record.
  void measure(const Record& own, int passes, StripBlock& block) const {
    block.inputs = own.inputs;
    block.runs = own.runs;
    block.shift_pairs = scheme_.shifted ? 2 * own.factor_quads : 0;
    block.prefetcher.pace = divide_up(own.bytes, passes * divide_up(own.inputs, loops_.interval));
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

  Scheme scheme_;
  Loops loops_;
  Decode decode_whole_, decode_last_;
  void (*expand_)(const std::byte* from, int inputs, const uint8_t* table, std::byte* to);
};

}  // namespace

std::shared_ptr<const Packing> encoded_packing(const Encoding& encoding, PartShape shape) {
  return std::make_shared<EncodedPacking>(encoding, shape);
}
