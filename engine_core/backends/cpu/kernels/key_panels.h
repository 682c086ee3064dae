// Scores of keys that lie in short runs all over a cache, 16 keys at a time.
#pragma once

#include "tile.h"

template <int Run, class Element>
INLINE void copy_runs(const Element* const* runs, int dim, Element* panel) {
  const Element* from[kLanes / Run];
  std::copy_n(runs, kLanes / Run, from);
  for (size_t d = 0; d < size_t(dim); ++d) {
    UNROLL for (int i = 0; i < kLanes / Run; ++i) {
      std::memcpy(panel + d * kLanes + i * Run, from[i] + d * Run, Run * sizeof(Element));
    }
  }
}

// Joins 16 / `run` runs of keys, each [dim][run], into a panel, [dim][16].
template <class Element>
NOINLINE void join_runs(const Element* const* runs, int run, int dim, Element* panel) {
  switch (run) {
    case 1: return copy_runs<1>(runs, dim, panel);
    case 2: return copy_runs<2>(runs, dim, panel);
    case 4: return copy_runs<4>(runs, dim, panel);
    case 8: return copy_runs<8>(runs, dim, panel);
    default: return copy_runs<16>(runs, dim, panel);
  }
}

// Runs of memory that will be needed soon. A loop fetches a line of them at each turn.
class Fetcher {
 public:
  void add(const void* from, size_t bytes) {
    if (count_ < kMost) runs_[count_++] = {static_cast<const char*>(from), bytes};
  }

  INLINE void fetch_line() {
    if (done_ == count_) return;
    __builtin_prefetch(runs_[done_].from + offset_, 0, 2);
    offset_ += kCacheLine;
    if (offset_ >= runs_[done_].bytes) offset_ = 0, ++done_;
  }

 private:
  static constexpr int kMost = 2 * kLanes;
  struct {
    const char* from;
    size_t bytes;
  } runs_[kMost];
  int count_ = 0, done_ = 0;
  size_t offset_ = 0;
};

template <int Rows, class Element>
NOINLINE void score_tile(const float* const* queries, const Element* panel, int dim,
                         Fetcher& ahead, float* scores, int stride) {
  const float* own[Rows];
  std::copy_n(queries, Rows, own);
  Floats sums[Rows][kParts] = {};
  for (size_t d = 0; d < size_t(dim); ++d) {
    if (d % 2 == 0) ahead.fetch_line();
    add_outer_product(
        sums, [&](int r) INLINE_LAMBDA { return own[r][d]; },
        [&](int v) INLINE_LAMBDA { return load(panel + d * kLanes + v * kWidth); });
  }
  store_tile(scores, stride, sums);
}

// scores[i][key] for query(i), from 0 to `count`. Each is one chain, in the order of `dim`.
template <class Element, class Query>
void score_panel(Query query, int count, const Element* panel, int dim, Fetcher& ahead,
                 float* scores, int stride) {
  const EvenSplit tiles(count, kTileRows);
  for (int tile = 0; tile < tiles.count; ++tile) {
    const int first = tiles.start(tile), rows = tiles.size(tile);
    const float* queries[kTileRows];
    for (int r = 0; r < rows; ++r) queries[r] = query(first + r);
    with_constant_rows<kTileRows>(rows, [&](auto constant) {
      score_tile<constant()>(queries, panel, dim, ahead, scores + size_t(first) * stride, stride);
    });
  }
}
