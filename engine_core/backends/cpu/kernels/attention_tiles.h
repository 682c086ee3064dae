// Attention's two products, for a tile of queries and one segment.
//
// A tile's queries lie as [head_dim / 16][its rows][16], and its scores as [blocks][its rows][16].
// So a loop reads or writes one stretch of memory, at fixed offsets from one pointer.
#pragma once

#include "kv_segment.h"
#include "softmax.h"

// Fewer rows take more panels, so that they still have enough sums under way.
constexpr int tile_panels(int rows) {
  int panels = kMostPanels;
  while (panels > 1 && rows * panels * kParts > kAccumulators) panels /= 2;
  return panels;
}

constexpr int kTileScores = (kSegmentBlocks + kMostPanels - 1) * kTileRows * kLanes;

// Nearly all of a prompt's time goes to these tiles, so their loops over 16 steps are written out.
template <int Rows, class Ahead>
constexpr bool kUnrolled = Rows == kTileRows && std::is_same_v<Ahead, RunsAhead>;

using Factor = decltype(as_factor(0));

// Without the copy, GCC 12 keeps a tile in memory, because its sums are operands of an `asm`.
struct AddProduct {
  INLINE void operator()(Floats& sum, Factor a, Floats b) const {
    Floats copy = sum;
    add_product(copy, a, b);
    sum = copy;
  }
};

// With 16 registers this is faster than clearing the sums. With 32, GCC 12 would spill some.
struct FirstProduct {
  INLINE void operator()(Floats& sum, Factor a, Floats b) const {
    if constexpr (kRegisters == 16) {
      sum = a * b;
    } else {
      AddProduct()(sum = Floats{}, a, b);
    }
  }
};

// Calls add(sum, query, key) for one of head_dim's numbers, which lies at `at` in each panel.
template <int Rows, int Vectors, class Element, class Add = AddProduct>
INLINE void score_step(Floats (&sums)[Rows][Vectors], const float* queries,
                       const Element* const* panels, size_t at, Add add = {}) {
  for_each_pair(
      sums, [=](int r) INLINE_LAMBDA { return as_factor(queries[r * kLanes]); },
      [=](int v) INLINE_LAMBDA { return load(panels[v / kParts] + at + v % kParts * kWidth); },
      add);
}

// The scores of at least these slots.
template <int Rows, class Element, class Ahead>
NOINLINE void score_keys(const Segment<Element>& keys, Ahead& next, const float* queries,
                         int head_dim, Slots slots, float* scores) {
  constexpr int kPanels = tile_panels(Rows), kStep = kPanels * kLanes, kSquare = kLanes * kLanes;
  const size_t end = head_dim * kLanes;
  for (int block = slots.first_block(); block < slots.end_block(); block += kPanels) {
    const Element* panels[kPanels];
    UNROLL for (int p = 0; p < kPanels; ++p) panels[p] = keys.pages[block + p];
    auto ahead = next.take(head_dim * kStep);
    ahead.fetch(kStep);
    Floats sums[Rows][kPanels * kParts];
    score_step(sums, queries, panels, 0, FirstProduct());
    const float* own = queries + 1;
    size_t at = kLanes;
    if (kUnrolled<Rows, Ahead> && head_dim >= kLanes) {
      next.fetch_some();
      UNROLL for (int d = 1; d < kLanes; ++d) score_step(sums, queries + d, panels, d * kLanes);
      own = queries + Rows * kLanes;
      for (at = kSquare; at + kSquare <= end; at += kSquare, own += Rows * kLanes) {
        next.fetch_some();
        UNROLL for (int d = 0; d < kLanes; ++d) score_step(sums, own + d, panels, at + d * kLanes);
      }
    }
    for (; at != end; own += (Rows - 1) * kLanes) {
      next.fetch_some();
      const size_t stop = std::min(end, at / kSquare * kSquare + kSquare);
      do {
        ahead.fetch(kStep);
        score_step(sums, own++, panels, at);
      } while ((at += kLanes) != stop);
    }
    float* const to = scores + block * Rows * kLanes;
    UNROLL for (int p = 0; p < kPanels; ++p) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int i = 0; i < kParts; ++i) {
          store(to + (p * Rows + r) * kLanes + i * kWidth, sums[r][p * kParts + i]);
        }
      }
    }
  }
}

// The slots that each row of a tile sees.
struct Sight {
  Slots rows[kTileRows];
  Slots by_any, by_all;  // the second lies within the first, even if it is empty
};

template <int Rows, int Vectors, class Element>
INLINE void add_slot(Floats (&sums)[Rows][Vectors], const float* weights, const Element* row) {
  for_each_pair(
      sums, [=](int r) INLINE_LAMBDA { return as_factor(weights[r * kLanes]); },
      [=](int v) INLINE_LAMBDA { return load(row + v * kWidth); }, AddProduct());
}

// A weight of zero would not hide another token's NaN, so here a row skips what it does not see.
template <int Rows, int Vectors, class Element>
INLINE void add_where_seen(Floats (&sums)[Rows][Vectors], const Segment<Element>& segment,
                           int first, const float* weights, const Sight& sight, Slots slots) {
  for (int slot = slots.begin; slot < slots.end; ++slot) {
    const size_t block = unsigned(slot) / kBlockSize, place = unsigned(slot) % kBlockSize;
    const Element* const row = segment.values(block, place) + first;
    const float* const own = weights + block * Rows * kLanes + place;
    UNROLL for (int r = 0; r < Rows; ++r) {
      if (slot < sight.rows[r].begin || slot >= sight.rows[r].end) continue;
      const auto weight = as_factor(own[r * kLanes]);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        AddProduct()(sums[r][v], weight, load(row + v * kWidth));
      }
    }
  }
}

// The weighted sums of some panels of the values, from column `first` on.
template <int Rows, int Panels, class Element, class Ahead>
INLINE void sum_panels(const Segment<Element>& segment, Ahead& next, const float* weights,
                       const Sight& sight, int first, Partials partials) {
  const size_t stride = segment.value_stride;
  const Slots any = sight.by_any, all = sight.by_all;
  Floats sums[Rows][Panels * kParts] = {};
  if (Rows > 1) add_where_seen(sums, segment, first, weights, sight, {any.begin, all.begin});
  for (size_t slot = all.begin, end = all.end; slot < end;) {
    const size_t block = slot / kBlockSize, stop = std::min(end, (block + 1) * kBlockSize);
    const Element* row = segment.values(block, slot % kBlockSize) + first;
    const float* own = weights + block * Rows * kLanes + slot % kBlockSize;
    auto ahead = next.take((stop - slot) * Panels * kLanes);
    next.fetch_some();
    if (kUnrolled<Rows, Ahead> && stop - slot == kBlockSize) {
      UNROLL for (int i = 0; i < kBlockSize; ++i, row += stride) add_slot(sums, own + i, row);
    } else {
      for (const float* const last = own + (stop - slot); own != last; ++own, row += stride) {
        ahead.fetch(Panels * kLanes);
        add_slot(sums, own, row);
      }
    }
    slot = stop;
  }
  if (Rows > 1) add_where_seen(sums, segment, first, weights, sight, {all.end, any.end});
  store_tile(partials.data + first, Partials::size(partials.dim), sums);
}

// Sets the partials' values, whose number is a multiple of two panels.
template <int Rows, class Element, class Ahead>
NOINLINE void sum_values(const Segment<Element>& segment, Ahead& next, const float* weights,
                         const Sight& sight, Partials partials) {
  constexpr int kPanels = tile_panels(Rows);
  int first = 0;
  for (; first + kPanels * kLanes <= partials.dim; first += kPanels * kLanes) {
    sum_panels<Rows, kPanels>(segment, next, weights, sight, first, partials);
  }
  if constexpr (kPanels > 2) {
    if (first < partials.dim) sum_panels<Rows, 2>(segment, next, weights, sight, first, partials);
  }
}
