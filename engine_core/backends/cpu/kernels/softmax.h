// The softmax of one query, in parts: each segment of its context gives a partial one.
//
// Scores are held times log2(e), so that a weight is a power of two, which takes a third fewer
// instructions than a power of e.
#pragma once

#include "attention_plan.h"
#include "vector_math.h"

constexpr float kLog2E = 1.44269504f;

// Not a constant, since GCC 12 makes the maximum with one a comparison and a blend.
inline float least_exponent = -92;

// 2^x, within 3e-7, for an x that is not positive. From -92 down it gives 0, which keeps slow
// subnormals out of later products.
INLINE Floats power_of_two(Floats x) {
  // A bias of 92 in place of 127 makes the power 0 there. The terms make up for the other 35.
  constexpr float kShift = kRounder + 92;
  const auto term = [](float factor) INLINE_LAMBDA { return splat(factor * 0x1p35f); };
  x = larger(x, splat(least_exponent));
  const Floats shifted = x + kShift, rest = x - (shifted - kShift), square = rest * rest;
  const Floats low = fused(rest, term(0.693147f), term(1));
  const Floats middle = fused(rest, term(0.055507336f), term(0.24022242f));
  const Floats high = fused(rest, term(0.0013264727f), term(0.009671513f));
  return fused(fused(high, square, middle), square, low) * (Floats)((Words)shifted << 23);
}

// A partial softmax is the values' weighted sum, then the highest score and the sum of the weights.
struct Partials {
  float* data;
  int dim;

  static int size(int dim) { return dim + kLanes; }
  float* values(size_t query) const { return data + query * size(dim); }
  float& peak(size_t query) const { return values(query)[dim]; }
  float& total(size_t query) const { return values(query)[dim + 1]; }
  Partials from(size_t query) const { return {values(query), dim}; }
};

// Folds the first partial of `next` into the first of `merged`, each with its weight.
INLINE void merge(Partials merged, Partials next, float old_weight, float new_weight) {
  for (int i = 0; i < merged.dim; i += kWidth) {
    store(merged.data + i,
          fused(load(merged.data + i), splat(old_weight), load(next.data + i) * new_weight));
  }
  merged.peak(0) = std::max(merged.peak(0), next.peak(0));
  merged.total(0) = merged.total(0) * old_weight + next.total(0) * new_weight;
}

// Does that for the partials of several queries, whose weights are worked out side by side.
class Merger {
 public:
  // With `is_first`, `merged` holds nothing yet.
  INLINE void add(Partials merged, Partials next, bool is_first) {
    if (is_first) {
      for (int i = 0; i < next.dim + 2; i += kWidth) store(merged.data + i, load(next.data + i));
      return;
    }
    const float peak = std::max(merged.peak(0), next.peak(0));
    weights_[2 * count_] = merged.peak(0) - peak;
    weights_[2 * count_ + 1] = next.peak(0) - peak;
    pairs_[count_++] = {merged, next};
    if (count_ == kLanes) flush();
  }

  void flush() {
    for (int i = 0; i < 2 * count_; i += kWidth) {
      const Ints used = lane_numbers() < 2 * count_ - i;
      store(weights_ + i, power_of_two(used ? load(weights_ + i) : Floats{}));
    }
    for (int i = 0; i < count_; ++i) {
      merge(pairs_[i].merged, pairs_[i].next, weights_[2 * i], weights_[2 * i + 1]);
    }
    count_ = 0;
  }

 private:
  struct {
    Partials merged, next;
  } pairs_[kLanes];
  float weights_[2 * kLanes];
  int count_ = 0;
};

// What the first partial's values are multiplied by, once it is whole. `sink` may be null.
inline float normalizer(Partials merged, const float* sink) {
  if (!sink) return 1 / merged.total(0);
  const float sunk = *sink * kLog2E, peak = std::max(merged.peak(0), sunk);
  const float weight = power_of_two(splat(merged.peak(0) - peak))[0];
  return weight / (merged.total(0) * weight + power_of_two(splat(sunk - peak))[0]);
}

// One query's scores in a segment. Those of one block are adjacent.
struct ScoreRow {
  float* data;
  size_t stride;  // from block to block

  float* block(int index) const { return data + index * stride; }
};

// `centre` is the bias at a distance of 0, and `own_slot` the query's, which may lie outside.
inline void add_position_bias(ScoreRow scores, Slots seen, const float* centre, int reach,
                              int own_slot) {
  for (int slot = seen.begin / kWidth * kWidth; slot < seen.end; slot += kWidth) {
    const int distance = slot - own_slot;
    Floats bias;
    if (distance >= -reach && distance + kWidth - 1 <= reach) {
      bias = load(centre + distance);
    } else if (distance >= reach || distance + kWidth - 1 <= -reach) {
      bias = splat(centre[distance >= reach ? reach : -reach]);
    } else {
      float lanes[kWidth];
      for (int i = 0; i < kWidth; ++i) lanes[i] = centre[std::clamp(distance + i, -reach, reach)];
      bias = load(lanes);
    }
    float* const own = scores.block(slot / kBlockSize) + slot % kBlockSize;
    store(own, load(own) + bias * kLog2E);
  }
}

// Hides the slots out of sight in the first and the last block, and returns the highest score.
INLINE float find_peak(ScoreRow scores, Slots seen) {
  const auto hide = [&](int block) INLINE_LAMBDA {
    UNROLL for (int i = 0; i < kLanes; i += kWidth) {
      const Ints slots = lane_numbers() + (block * kBlockSize + i);
      float* const own = scores.block(block) + i;
      store(own, ((slots < seen.begin) | (slots >= seen.end)) ? splat(-kInfinity) : load(own));
    }
  };
  if (seen.begin % kBlockSize) hide(seen.first_block());
  if (seen.end % kBlockSize) hide(seen.end_block() - 1);
  Floats peaks[kParts];
  UNROLL for (Floats& peak : peaks) peak = splat(-kInfinity);
  const float* const end = scores.block(seen.end_block());
  for (const float* own = scores.block(seen.first_block()); own != end; own += scores.stride) {
    UNROLL for (int i = 0; i < kParts; ++i) peaks[i] = larger(peaks[i], load(own + i * kWidth));
  }
  return fold<kLanes>(peaks, [](auto a, auto b) { return b > a ? b : a; });
}

// Turns those blocks' scores into weights, in place, and returns their sum.
INLINE float soften(ScoreRow scores, Slots seen, float peak) {
  Floats sums[kParts] = {};
  const float* const end = scores.block(seen.end_block());
  for (float* own = scores.block(seen.first_block()); own != end; own += scores.stride) {
    UNROLL for (int i = 0; i < kParts; ++i) {
      const Floats weights = power_of_two(load(own + i * kWidth) - peak);
      store(own + i * kWidth, weights);
      sums[i] += weights;
    }
  }
  return fold<kLanes>(sums, [](auto a, auto b) { return a + b; });
}
