// The softmax of one query, in parts: each segment of its context gives a partial one.
#pragma once

#include "kv_segment.h"
#include "vector_math.h"

struct Slots {
  int begin, end;
  bool empty() const { return begin >= end; }
};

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

// Folds the first partial of `next` into the first of `merged`.
inline void merge(Partials merged, Partials next, bool is_first) {
  if (is_first) {
    std::copy_n(next.data, next.dim + 2, merged.data);
    return;
  }
  const float peak = std::max(merged.peak(0), next.peak(0));
  const Floats old_weight = exponential(splat(merged.peak(0) - peak));
  const Floats new_weight = exponential(splat(next.peak(0) - peak));
  for (int i = 0; i < merged.dim; i += kWidth) {
    store(merged.data + i,
          fused(load(merged.data + i), old_weight, load(next.data + i) * new_weight));
  }
  merged.peak(0) = peak;
  merged.total(0) = merged.total(0) * old_weight[0] + next.total(0) * new_weight[0];
}

// What the first partial's values are multiplied by, once it is whole. `sink` may be null.
inline float normalizer(Partials merged, const float* sink) {
  if (!sink) return 1 / merged.total(0);
  const float peak = std::max(merged.peak(0), *sink);
  const float weight = exponential(splat(merged.peak(0) - peak))[0];
  return weight / (merged.total(0) * weight + exponential(splat(*sink - peak))[0]);
}

// Where a query stands in a segment.
struct Viewpoint {
  Slots seen;
  int head, slot;  // its own slot may lie outside the segment
};

inline void add_position_bias(float* scores, Viewpoint from, float scale, Rows biases) {
  const int reach = biases.width / 2;
  const float* const centre = biases[from.head] + reach;
  for (int slot = from.seen.begin; slot < from.seen.end; slot += kWidth) {
    const int distance = slot - from.slot, count = from.seen.end - slot;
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
    store_first(scores + slot, load_first(scores + slot, count) * scale + bias, count);
  }
}

// Turns one query's scores into weights, in place.
inline void soften(float* scores, Viewpoint from, const Attention& attention, Partials partial) {
  const Slots slots = from.seen;
  float scale = attention.scale;
  if (attention.softcap > 0) {
    softcap_row(scores + slots.begin, slots.end - slots.begin, scale, attention.softcap);
    scale = 1;
  }
  if (attention.position_bias.data) {
    add_position_bias(scores, from, scale, attention.position_bias);
    scale = 1;
  }
  const int first = slots.begin / kLanes * kLanes, count = slots.end - first;
  std::fill(scores + first, scores + slots.begin, -kInfinity);
  scores += first;
  std::fill(scores + count, scores + round_up(count, kLanes), -kInfinity);
  const float peak = max_over(count, [&](int i) { return load(scores + i); }) * scale;
  partial.peak(0) = peak;
  partial.total(0) = sum_over(count, [&](int i) {
    const Floats weights = exponential(load(scores + i) * scale - peak);
    store(scores + i, weights);
    return weights;
  });
}
