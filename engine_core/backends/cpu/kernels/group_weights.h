// Where the groups of a format that is filled from floats lie.
//
// A panel is padded with zeros to whole groups. The even groups of all first panels lie end to end,
// then their odd groups, and then the same for the second panels: a thread reads four long streams,
// which a processor prefetches far better than many short ones, and somewhat better than two.
#pragma once

#include "packing.h"
#include "tile.h"

struct Panel {
  std::byte *even, *odd;  // where those groups begin

  template <class Group>
  Group& group(int index) const {
    return reinterpret_cast<Group*>(index % 2 ? odd : even)[index / 2];
  }
  Panel past(size_t bytes) const { return {even + bytes, odd + bytes}; }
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

// Prepares the first of a row's inputs, of which `left` remain, padded with zeros.
template <class Group>
INLINE void prepare_group(const float* x, int left, typename Group::Input& input) {
  if (left >= Group::kGroup) return Group::prepare(x, input);
  float padded[Group::kGroup] = {};
  std::copy_n(x, left, padded);
  Group::prepare(padded, input);
}

// Packs and unpacks. formats.cpp adds the rest of a Packing.
template <class Group>
class GroupWeights : public Packing {
 public:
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

 protected:
  explicit GroupWeights(PartShape shape)
      : Packing(shape), groups_((inputs - 1) / Group::kGroup + 1), strips_(strips()) {}

  size_t panel_bytes() const { return sizeof(Group) * groups_; }

  Panel panel(const std::byte* data, size_t strip, int half) const {
    std::byte* const start = const_cast<std::byte*>(data) + half * strips_ * panel_bytes();
    const size_t evens = divide_up(groups_, 2), odds = groups_ / 2, size = sizeof(Group);
    return {start + strip * evens * size, start + (strips_ * evens + strip * odds) * size};
  }

  const int groups_;
  const size_t strips_;

 private:
  static constexpr bool kWidens = std::is_same_v<typename Group::Source, float>;
};
