// Turns each format's weights and inputs into planes. Each class here provides
//   Tile, kFactored, kInputPlanes
//   span(), run_bits()   the inputs that are summed exactly, and the logarithm of a step's
//   round_row            one block of a row, rounded by the very code that the vector loops use
//   open                 one block of a strip; it returns where the next lies
//   finish               what is left to do to a tile's products
#pragma once

#include "../encoded_arithmetic.h"
#include "../group_weights.h"
#include "../integer_formats.h"

#if defined(ISA_AMX)
#include "planes_amx.h"
#elif defined(ISA_NEON_I8MM)
#include "planes_i8mm.h"
#else
#include "planes_dotprod.h"
#endif

// Four runs of memory that are read side by side.
struct Streams {
  const std::byte* starts[4];
  size_t bytes;  // of each
};

// Stores two adjacent quads of int16. half(i) gives weights 0 and 2 of the first for i = 0, its
// weights 1 and 3 for i = 1, and then the same of the second.
template <class Tile, int Planes, class Halves>
INLINE void put_shorts(WeightPlanes& to, int lane, int input, const Halves& half) {
  const Unsigned a = (Unsigned)half(0), b = (Unsigned)half(1);
  const Unsigned c = (Unsigned)half(2), d = (Unsigned)half(3);
  Tile::put(to.at(0, lane, input), 0, (Words)((a & 255) | b << 8), (Words)((c & 255) | d << 8));
  if (Planes == 1) return;
  Tile::put(to.at(1, lane, input), 1, (Words)(a >> 8 | (b & 0xff00)),
            (Words)(c >> 8 | (d & 0xff00)));
}

// Splits inputs, and swaps the middle two of each four. With a signed low plane they must be below
// 32,640.
template <bool SignedLow>
INLINE void split_inputs(const int16_t* values, int count, int8_t* low, int8_t* high) {
  using Narrow = int8_t __attribute__((vector_size(2 * kWidth)));
  const Words lanes = (Words)lane_numbers();
  const Words places = 0x05040100 + (lanes & 1) * 0x02020202 + (lanes & 2) * 0x04040404;
  for (int k = 0; k < count; k += 2 * kWidth) {
    const Shorts x = (Shorts)look_up(read<Words>(values + k), places);
    write(low + k, __builtin_convertvector(x, Narrow));
    write(high + k, __builtin_convertvector((SignedLow ? x + 128 : x) >> 8, Narrow));
  }
}

// Int8 and Int12. A quad of their planes is two pairs, as inputs 0, 2, 1 and 3.
template <class Group>
class GroupPlanes : public GroupWeights<Group> {
 protected:
  static constexpr int kWeightPlanes = sizeof(typename Group::Integer), kInputPlanes = 2;
  static constexpr bool kFactored = false;
  using Tile = PlaneTile<kWeightPlanes, kInputPlanes>;

  explicit GroupPlanes(PartShape shape) : GroupWeights<Group>(shape) {}

  int span() const { return kGroup; }
  int run_bits() const { return __builtin_ctz(kGroup); }

  void round_row(const std::byte*, const float* x, int block, RowPlanes<2>& to) const {
    to = {};
    x += block * kEncodedBlock;
    const int count = std::min(kEncodedBlock, this->inputs - block * kEncodedBlock);
    for (int k = 0; k < count; k += kGroup) {
      typename Group::Input input;
      prepare_group<Group>(x + k, count - k, input);
      split_inputs<kWeightPlanes == 2>(input.values, kGroup, to.bytes[0] + k, to.bytes[1] + k);
      to.notes.scales[k / kShortestRun] = input.scale;
    }
  }

  Streams open(const std::byte* data, int strip, int block, WeightPlanes& to) const {
    const int first = block * kBlockGroups, groups = std::min(kBlockGroups, this->groups_ - first);
    to.count = groups * kGroup;
    to.runs = to.shift_pairs = 0;
    Streams next{{}, kBlockGroups / 2 * sizeof(Group)};
    for (int half = 0; half < 2; ++half) {
      const Panel panel = this->panel(data, strip, half);
      for (int i = 0; i < groups; ++i) open_group(panel.group<Group>(first + i), half, i, to);
      for (int i = 0; i < 2; ++i) {
        const Group& following = panel.group<Group>(first + groups + i);
        next.starts[2 * half + i] = reinterpret_cast<const std::byte*>(&following);
      }
    }
    return next;
  }

  void finish(const std::byte*, int, int, float*) const {}

 private:
  static constexpr int kGroup = Group::kGroup, kBlockGroups = kEncodedBlock / kGroup;

  static INLINE void open_group(const Group& group, int half, int index, WeightPlanes& to) {
    for (int lane = 0; lane < kLanes; lane += kWidth) {
      const int at = half * kLanes + lane;
      write(to.steps.steps[index] + at, load(group.scales + lane));
      repeat<kGroup / 8>([&](int i) INLINE_LAMBDA {
        put_shorts<Tile, kWeightPlanes>(to, at, index * kGroup + 8 * i, [&](int j) INLINE_LAMBDA {
          const auto [octet, pair] = Group::pair_of(8 * i + 2 * j);
          return group.pair(octet, pair, lane);
        });
      });
    }
  }
};

// A weight becomes its code less the centre, times its factor if that is folded in.
template <class Arithmetic>
class EncodedPlanes : public EncodedBlocks {
 protected:
  static constexpr int kInputPlanes = sizeof(typename Arithmetic::Input{}.values[0]);
  static constexpr bool kFactored = kInputPlanes == 1 && !std::is_same_v<Arithmetic, ScaledBytes>;
  static constexpr bool kFolded = kFactored && PlaneTile<1, kInputPlanes>::kFoldsFactors;
  using Tile = PlaneTile<kFolded ? 2 : 1, kInputPlanes>;

  EncodedPlanes(const Encoding& encoding, PartShape shape) : EncodedBlocks(encoding, shape) {}

  int span() const { return kFolded ? kEncodedBlock : scheme_.span; }
  int run_bits() const { return scheme_.run_bits; }

  void round_row(const std::byte* data, const float* x, int block,
                 RowPlanes<kInputPlanes>& to) const {
    alignas(kCacheLine) float room[kEncodedBlock];
    typename Arithmetic::Input input;
    Arithmetic::prepare(scheme_, block_of(data, x, block, room), input);
    to.notes = {};
    std::memcpy(to.notes.run_sums, input.run_sums, sizeof input.run_sums);
    if constexpr (kInputPlanes == 2) {
      split_inputs<false>(input.values, kEncodedBlock, to.bytes[0], to.bytes[1]);
    } else {
      std::memcpy(to.bytes, input.values, kEncodedBlock);
    }
    if constexpr (kFactored) {
      to.notes.scales[0] = input.scale;
    } else {
      for (int k = 0; k < kEncodedBlock; k += scheme_.span) {
        constexpr int kApart = kEncodedBlock / std::extent_v<decltype(input.scales)>;
        to.notes.scales[k / kShortestRun] = input.scales[k / kApart];
      }
    }
  }

  Streams open(const std::byte* data, int strip, int block, WeightPlanes& to) const {
    const Record& own = record(block);
    const std::byte* const first = data + record_at(strip, 0, block);
    to.count = own.inputs;
    to.runs = scheme_.shifted ? own.runs : 0;
    to.shift_pairs = scheme_.shifted ? 2 * own.factor_quads : 0;
    std::fill_n(to.steps.offset, kStripWidth, 0);
    decode_steps(first, block + 1 == blocks_, to.steps);
    if (encoding_.bits == 8) {
      put_codes(first + own.codes, second_, to);
    } else {
      expand_codes(first, own, to.bytes[0]);
      put_codes(to.bytes[0][0], sizeof to.bytes[0][0], to);
    }
    const std::byte* const next = first + own.bytes;
    const size_t bytes = whole_.bytes / 2;
    return {{next, next + bytes, next + second_, next + second_ + bytes}, bytes};
  }

  void finish(const std::byte* data, int strip, int rows, float* products) const {
    scale_outputs(data, strip, rows, products);
  }

 private:
  // The codes may lie in the first plane itself.
  INLINE void put_codes(const std::byte* codes, size_t second, WeightPlanes& to) const {
    using Bytes = uint8_t __attribute__((vector_size(4 * kWidth)));
    const int count = to.count, run_bits = scheme_.run_bits;
    const uint8_t centre = uint8_t(scheme_.centre);
    for (int k = 0; k < count; k += 8) {
      for_each_vector(codes, second, [&](const std::byte* from, int lane, int at) INLINE_LAMBDA {
        const auto quad = [&](int i) INLINE_LAMBDA {
          return read<Words>(from + k * kLanes + i * kCacheLine + 4 * lane);
        };
        if constexpr (kFolded) {
          const Shorts factors = read<Shorts>(to.steps.steps[k >> run_bits] + at);
          put_shorts<Tile, 2>(to, at, k, [&](int i) INLINE_LAMBDA {
            const Unsigned both = (Unsigned)quad(i / 2);
            return ((Shorts)(i % 2 ? both >> 8 : both & 255) - int16_t(centre)) * factors;
          });
        } else {
          Tile::put(to.at(0, at, k), 0, (Words)((Bytes)quad(0) - centre),
                    (Words)((Bytes)quad(1) - centre));
        }
      });
    }
  }
};
