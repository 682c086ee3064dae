// The formats that are filled from floats: each one's loops, from the description of its groups.
//
// A panel is padded with zeros to whole groups. The even groups of all first panels lie end to end,
// then their odd groups, and then the same for the second panels: a thread reads four long streams,
// which a processor prefetches far better than many short ones, and somewhat better than two.
#include <utility>
#include <vector>

#include "float_formats.h"
#include "integer_formats.h"
#include "packing.h"
#include "streaming.h"

namespace {

// With fewer, decoding a strip first costs more than it saves.
constexpr int kLeastDecodingTiles = 3;

struct Panel {
  std::byte *even, *odd;  // where those groups begin

  template <class Group>
  Group& group(int index) const {
    return reinterpret_cast<Group*>(index % 2 ? odd : even)[index / 2];
  }
  Panel past(size_t bytes) const { return {even + bytes, odd + bytes}; }
};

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

// Copies a group's run of one row, and widens it if its type is not the group's.
template <class Given, class Taken, int Count>
INLINE void take_run(const std::byte* from, Taken (&to)[Count]) {
  if constexpr (std::is_same_v<Given, Taken>) {
    std::memcpy(to, from, sizeof to);
  } else {
    const Given* const given = reinterpret_cast<const Given*>(from);
    UNROLL for (int i = 0; i < Count; i += kWidth) store(to + i, load(given + i));
  }
}

template <class Group, class Given = typename Group::Source>
void pack_panel(Panel panel, int first_lane, Table<const std::byte> weights) {
  typename Group::Source block[kLanes][Group::kGroup];
  constexpr int kBytes = Group::kGroup * sizeof(Given);
  for (int first = 0; first < weights.width; first += kBytes) {
    for (int i = 0; i < weights.rows; ++i) {
      if (weights.width - first >= kBytes) {
        take_run<Given>(weights[i] + first, block[first_lane + i]);
      } else {
        alignas(Given) std::byte padded[kBytes] = {};
        std::memcpy(padded, weights[i] + first, weights.width - first);
        take_run<Given>(padded, block[first_lane + i]);
      }
    }
    panel.group<Group>(first / kBytes).pack(block, first_lane, first_lane + weights.rows);
  }
}

// Lays out a tile's inputs in the order that it reads them: by group, then by row.
template <class Group>
void prepare_tile(const float* const* x, int rows, int inputs, std::byte* to) {
  auto* input = reinterpret_cast<typename Group::Input*>(to);
  for (int first = 0; first < inputs; first += Group::kGroup) {
    for (int r = 0; r < rows; ++r, ++input) {
      if (inputs - first >= Group::kGroup) {
        Group::prepare(x[r] + first, *input);
      } else {
        float padded[Group::kGroup] = {};
        std::copy(x[r] + first, x[r] + inputs, padded);
        Group::prepare(padded, *input);
      }
    }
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
          if (at < kBytes) __builtin_prefetch(next + at);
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
class GroupPacking final : public Packing {
 public:
  explicit GroupPacking(PartShape shape)
      : Packing(shape), groups_((inputs - 1) / Group::kGroup + 1), strips_(strips()) {}

  size_t bytes() const override { return 2 * strips_ * panel_bytes(); }

  bool takes(const SourceRows& source) const override {
    const size_t size = source.floats == Format::kFloat32 ? 4 : 2;
    return size_t(source.codes.width) == inputs * size &&
           (kWidens || size == sizeof(typename Group::Source));
  }

  void pack(std::byte* data, Place place, const SourceRows& source, int first,
            int count) const override {
    const Panel own = panel(data, place.strip, place.half);
    const Table<const std::byte> rows{source.codes[first], count, source.codes.width};
    if constexpr (kWidens) {
      const Format type = source.floats;
      if (type == Format::kFloat16) return pack_panel<Group, Half>(own, place.lane, rows);
      if (type == Format::kBfloat16) return pack_panel<Group, Brain>(own, place.lane, rows);
    }
    pack_panel<Group>(own, place.lane, rows);
  }

  void unpack(const std::byte* data, Place place, float* to) const override {
    const Panel own = panel(data, place.strip, place.half);
    for (int i = 0; i < groups_; ++i)
      own.group<Group>(i).unpack(place.lane, to + i * Group::kGroup);
  }

  int tile_rows() const override { return Group::kMostRows; }
  size_t prepared_row_bytes() const override { return groups_ * sizeof(typename Group::Input); }

  void prepare(const std::byte*, const float* const* x, RowBlock block, int first_row,
               int rows) const override {
    prepare_tile<Group>(x, rows, inputs, block.inputs + first_row * prepared_row_bytes());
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
  static constexpr bool kWidens = std::is_same_v<typename Group::Source, float>;

  size_t panel_bytes() const { return sizeof(Group) * groups_; }

  Panel panel(const std::byte* data, size_t strip, int half) const {
    std::byte* const start = const_cast<std::byte*>(data) + half * strips_ * panel_bytes();
    const size_t evens = divide_up(groups_, 2), odds = groups_ / 2, size = sizeof(Group);
    return {start + strip * evens * size, start + (strips_ * evens + strip * odds) * size};
  }

  const int groups_;
  const size_t strips_;
};

template <class Group>
std::shared_ptr<const Packing> in_groups(PartShape shape) {
  return std::make_shared<GroupPacking<Group>>(shape);
}

}  // namespace

std::shared_ptr<const Packing> plain_packing(Format format, PartShape shape) {
  switch (format) {
    case Format::kFloat32: return in_groups<PlainFloats<float>>(shape);
    case Format::kFloat16: return in_groups<PlainFloats<Half>>(shape);
    case Format::kBfloat16: return in_groups<Bfloat16>(shape);
    case Format::kInt8: return in_groups<Int8>(shape);
    default: return in_groups<Int12>(shape);
  }
}
