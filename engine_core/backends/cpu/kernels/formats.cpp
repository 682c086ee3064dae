// The formats that are filled from floats: each one's loops, from the description of its groups.
#include <utility>
#include <vector>

#include "float_formats.h"
#include "group_weights.h"
#include "integer_formats.h"
#include "streaming.h"

namespace {

// With fewer, decoding a strip first costs more than it saves.
constexpr int kLeastDecodingTiles = 3;

struct Strip {
  Panel first;
  int groups;
  size_t stride;  // in groups, from the first panel to the second
};

// Asks for some lines of each stream of a later strip.
struct Lookahead {
  Panel next;
  int lines;
};

// Lays out a tile's inputs in the order that it reads them: by group, then by row.
template <class Group>
void prepare_tile(const float* const* x, int rows, int inputs, std::byte* to) {
  auto* input = reinterpret_cast<typename Group::Input*>(to);
  for (int first = 0; first < inputs; first += Group::kGroup) {
    for (int r = 0; r < rows; ++r) prepare_group<Group>(x[r] + first, inputs - first, *input++);
  }
}

template <class Group, class = void>
constexpr bool kDecodes = false;
template <class Group>
constexpr bool kDecodes<Group, std::void_t<typename Group::Decoded>> = true;

// The first panel's groups, and then the second's. They last until the thread's next call.
template <class Group>
const typename Group::Decoded* decode_strip(Strip strip) {
  thread_local std::vector<typename Group::Decoded> memory;
  memory.resize(std::max(memory.size(), 2 * size_t(strip.groups)));
  auto* to = memory.data();
  for (const Panel panel : {strip.first, strip.first.past(strip.stride * sizeof(Group))}) {
    for (int i = 0; i < strip.groups; ++i) panel.group<Group>(i).decode(*to++);
  }
  return memory.data();
}

template <class Decoded>
struct BothPanels {
  const Decoded* first;
  int stride;
  INLINE const Decoded& operator()(int half) const { return first[half * stride]; }
};

// `decoded` is from `decode_strip`, or absent.
template <int Rows, class Group, int Locality, class... Decoded>
NOINLINE void multiply_rows(const typename Group::Input* inputs, Strip strip, Lookahead ahead,
                            float* products, const Decoded*... decoded) {
  constexpr int kVectors = Group::vectors(Rows), kPasses = kStripVectors / kVectors;
  const int pace = divide_up(2 * ahead.lines, strip.groups * kPasses);
  const std::byte *one = ahead.next.even, *another = ahead.next.odd;
  const size_t second = strip.stride * sizeof(Group);
  for (int pass = 0; pass < kPasses; ++pass) {
    const Panel panel = strip.first.past(pass * second);
    const Group *group = &panel.group<Group>(0), *other = &panel.group<Group>(1);
    size_t i = 0;
    const auto fetch = [&](int offset) INLINE_LAMBDA {
      if constexpr (Rows <= kMostStreamingRows || Group::kOutrunsPrefetcher) {
        const std::byte* const line =
            reinterpret_cast<const std::byte*>(group) + offset + kStreamingAhead;
        __builtin_prefetch(line, 0, Locality);
        if (kPasses == 1) __builtin_prefetch(line + second, 0, Locality);
      }
      if constexpr (Rows > kMostStreamingRows && Group::kOutrunsPrefetcher) {
        constexpr int kBytes = Rows * sizeof *inputs, kLines = divide_up(kBytes, sizeof(Group));
        const auto* const next = reinterpret_cast<const std::byte*>(inputs + (i + 1) * Rows);
        UNROLL for (int line = 0; line < kLines; ++line) {
          const int at = offset * kLines + line * kCacheLine;
          // In a loop that is not unrolled, a branch would make GCC spill the sums.
          if (!__builtin_constant_p(at) || at < kBytes) __builtin_prefetch(next + at);
        }
      }
    };
    Floats sums[Rows][kVectors] = {};
    // With a path that skips the loop, GCC 12 swaps two sums through memory on every turn.
    if (strip.groups < 1) __builtin_unreachable();
    for (; i < size_t(strip.groups); ++i, group = std::exchange(other, group + 1)) {
      for (int line = 0; line < pace; ++line) {
        __builtin_prefetch(one, 0, 2);
        __builtin_prefetch(one + second, 0, 2);
        one = std::exchange(another, one + kCacheLine);
      }
      Group::accumulate(sums, inputs + i * Rows, group, strip.stride, fetch,
                        BothPanels<Decoded>{decoded + pass * strip.groups + i, strip.groups}...);
    }
    store_tile(products + pass * kLanes, kStripWidth, sums);
  }
}

template <class Group, class... Decoded>
void multiply_tile(int rows, const std::byte* inputs, Strip strip, Lookahead ahead, float* products,
                   const Decoded*... decoded) {
  const auto* const x = reinterpret_cast<const typename Group::Input*>(inputs);
  with_constant_rows<Group::kMostRows>(rows, [&](auto constant) {
    if constexpr (constant() <= kMostStreamingRows && !sizeof...(decoded)) {
      if (can_spare_caches()) return multiply_rows<constant(), Group, 0>(x, strip, ahead, products);
    }
    multiply_rows<constant(), Group, 3>(x, strip, ahead, products, decoded...);
  });
}

template <class Group>
class GroupPacking final : public GroupWeights<Group> {
  using Weights = GroupWeights<Group>;

 public:
  explicit GroupPacking(PartShape shape) : Weights(shape) {}

  int tile_rows() const override { return Group::kMostRows; }
  size_t prepared_bytes(int rows) const override { return rows * prepared_row_bytes(); }

  void prepare(const std::byte*, const float* const* x, RowBlock block, int first_row,
               int rows) const override {
    prepare_tile<Group>(x, rows, this->inputs, block.inputs + first_row * prepared_row_bytes());
  }

  void multiply(const std::byte* data, int strip, const std::byte* next_data, int next_strip,
                RowBlock block, float* products, const Receiver* receiver) const override {
    const EvenSplit tiles(block.rows, Group::kMostRows);
    // The block's tiles take turns to fetch the next strip.
    const int lines = tiles.size(0) > kMostStreamingRows ? int(panel_bytes() / 2 / kCacheLine) : 0;
    Lookahead ahead{panel(next_data, next_strip, 0), divide_up(lines, tiles.count)};
    const Strip own{panel(data, strip, 0), groups_, strips_ * groups_};
    const auto multiply_tiles = [&](auto... decoded) {
      for (int i = 0; i < tiles.count; ++i) {
        const int first = tiles.start(i), rows = tiles.size(i);
        if (receiver) receiver->expect(first, rows);
        multiply_tile<Group>(rows, block.inputs + first * prepared_row_bytes(), own, ahead,
                             products + first * kStripWidth, decoded...);
        if (receiver) receiver->take(first, rows);
        ahead.next = ahead.next.past(ahead.lines * kCacheLine);
      }
    };
    if constexpr (kDecodes<Group>) {
      if (tiles.count >= kLeastDecodingTiles) return multiply_tiles(decode_strip<Group>(own));
    }
    multiply_tiles();
  }

 private:
  using Weights::groups_, Weights::strips_, Weights::panel, Weights::panel_bytes;

  size_t prepared_row_bytes() const { return groups_ * sizeof(typename Group::Input); }
};

template <class Group>
SharedPacking in_groups(PartShape shape) {
  return std::make_shared<GroupPacking<Group>>(shape);
}

}  // namespace

SharedPacking plain_packing(Format format, PartShape shape) {
  switch (format) {
#if !defined(EXTENSION)
    case Format::kFloat32: return in_groups<PlainFloats<float>>(shape);
    case Format::kFloat16: return in_groups<PlainFloats<Half>>(shape);
    case Format::kBfloat16: return in_groups<Bfloat16>(shape);
#endif
    case Format::kInt8: return in_groups<Int8>(shape);
    case Format::kInt12: return in_groups<Int12>(shape);
    default: return nullptr;
  }
}
