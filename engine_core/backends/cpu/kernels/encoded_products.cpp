// Takes a block of rows through a strip of encoded weights.
//
// A strip is multiplied one block of inputs at a time. For one or two rows, a loop made for the
// common encodings reads the packed codes. Otherwise the codes are expanded to bytes, which stay in
// the first-level cache while all the tiles pass over them with a loop that every encoding shares.
#include "encoded_arithmetic.h"
#if defined(ISA_NEON_DOTPROD)
#include "extensions/split_shorts.h"
#endif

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

// Longer spans are quicker. The totals of a block are exact, so the length changes no bit.
Loops factored_loops(const Encoding& encoding, const Scheme& scheme) {
  using Long = FactoredBytes<32, false>;
  if (!scheme.centre && scheme.span >= kUnit && Long::holds(scheme.top)) {
    if constexpr (kIsWhole<ByteSums>) return loops_of<Long, Codes<4>, Codes<5>>(encoding, scheme);
    return loops_of<Long, Codes<4>>(encoding, scheme);
  }
#if defined(HAS_SHORT_DOTS)
  if (halves_hold(scheme.reach(), 2 * 16)) {
    return loops_of<FactoredBytes<16, true, SmallByteSums>, Codes<2>, Codes<3>>(encoding, scheme);
  }
  // A product of int32 for every 16 inputs would take back what vpdpbusd saves.
  return loops_of<FactoredBytes<16, true, QuadSums>, Codes<6>>(encoding, scheme);
#else
  if (scheme.centre) return loops_of<FactoredBytes<16, true>, Codes<3>, Codes<6>>(encoding, scheme);
  return loops_of<FactoredBytes<16, false>, Codes<2>, Codes<5>>(encoding, scheme);
#endif
}

Loops choose_loops(const Encoding& encoding, const Scheme& scheme) {
  using Table4 = Codes<4, true>;
#if !defined(EXTENSION)
  if (scheme.kind == Kind::kFloats) return loops_of<ByFloats>(encoding, scheme);
#endif
  if (scheme.kind == Kind::kFactoredBytes) return factored_loops(encoding, scheme);
  if (scheme.kind == Kind::kScaledBytes) {
    return loops_of<ScaledBytes, Codes<4>, Codes<5>, Table4>(encoding, scheme);
  }
#if defined(ISA_NEON_DOTPROD)
  return loops_of<BySplitShorts, Codes<4>, Table4>(encoding, scheme);
#else
  return loops_of<ByShorts, Codes<4>, Table4>(encoding, scheme);
#endif
}

class EncodedPacking final : public EncodedBlocks {
 public:
  EncodedPacking(const Encoding& encoding, PartShape shape)
      : EncodedBlocks(encoding, shape), loops_(choose_loops(encoding, scheme_)) {}

  int tile_rows() const override { return loops_.most_rows; }
  size_t prepared_bytes(int rows) const override { return loops_.input_bytes * blocks_ * rows; }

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
      decode_steps(first, last, block.steps);
      if (expanding) expand_codes(first, own, expanded);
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

  const Loops loops_;
};

}  // namespace

SharedPacking encoded_packing(const Encoding& encoding, PartShape shape) {
#if defined(EXTENSION)
  if (encoding.levels == Levels::kE4m3) return nullptr;
#endif
  return std::make_shared<EncodedPacking>(encoding, shape);
}
