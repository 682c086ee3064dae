// How a batch's attention is divided into tasks. No choice made here changes a bit of any result.
//
// A query is one head of one token, and its context is cut into segments at fixed positions. Each
// bundle of queries is finished by one task, which walks its segments in order. Its first segments
// may instead be left to passes, which run before: a pass takes the queries of adjacent bundles
// over one segment, and keeps their partial softmaxes for those tasks to merge. Passes let
// sequences read a common prefix together, and let threads share a lone sequence's context.
#pragma once

#include <vector>

#include "kernels.h"
#include "simd.h"

constexpr int kSegment = 256;
constexpr int kSegmentBlocks = kSegment / kBlockSize;

struct Slots {
  int begin, end;

  bool empty() const { return begin >= end; }
  int first_block() const { return unsigned(begin) / kBlockSize; }
  int end_block() const { return unsigned(end + kBlockSize - 1) / kBlockSize; }
  // Those in one segment, counted from its start.
  Slots within(int segment) const {
    return {std::clamp(begin - segment * kSegment, 0, kSegment),
            std::clamp(end - segment * kSegment, 0, kSegment)};
  }
};

// Queries that read the same pages: a run of one sequence's tokens, times the heads of one KV head.
struct Bundle {
  const int32_t* block_ids;
  int head, first_row, tokens, queries;
  int length;     // of its sequence
  Slots context;  // what any of its queries sees
  int kept_end;   // the segments before this one are left to passes
  bool follows;   // whether it shares any segment with the bundle before it
  // In the current wave: its merged partials, and then those of each kept segment from
  // `kept_first`.
  size_t first_partial = 0;
  int kept_first = 0;

  int first_segment() const { return context.begin / kSegment; }
  int end_segment() const { return divide_up(context.end, kSegment); }
  bool has_kept() const { return kept_end > first_segment(); }
  int first_walked() const { return std::max(kept_end, first_segment()); }
  size_t kept_partial(int segment) const {
    return first_partial + size_t(1 + segment - kept_first) * queries;
  }
};

struct Pass {
  const Bundle *first, *end;
  int segment;
};

// Some bundles, and those of their passes whose partials fit in memory together.
struct Wave {
  const Bundle *first, *end;
  int end_segment;  // a bundle with kept segments from here on is finished in a later wave
  bool is_first;    // of these bundles' waves
  std::vector<Pass> passes;
};

class AttentionPlan {
 public:
  // `sharing` is the number of query heads for each KV head.
  AttentionPlan(const Batch& batch, const Attention& attention, int kv_heads, int sharing,
                int threads, size_t partial_bytes);

  // Both ends rise from row to row of a sequence.
  Slots visible(int row, int length) const {
    const int position = batch_.positions[row];
    const int reach = attention_.window > 0 ? attention_.window : length;
    const int begin = std::max(0, position - reach + 1);
    if (!attention_.causal) return {begin, position + std::min(reach, length - position)};
    const bool ahead = attention_.sees_ahead && batch_.last_seen;
    return {begin, (ahead ? batch_.last_seen[row] : position) + 1};
  }

  int most_queries() const { return most_queries_; }       // of any bundle or pass
  size_t kept_partials() const { return kept_partials_; }  // of any wave

  // Null after the last. It is valid until the next call.
  const Wave* next_wave();

 private:
  Bundle bundle_of(int sequence, int first_row, int tokens) const;
  void add_bundles(int sequence);
  void add_cohorts(std::vector<Bundle>& whole);
  void choose_bundles();
  void add_passes(int first_segment);

  const Batch& batch_;
  const Attention& attention_;
  const int kv_heads_, sharing_;
  int bundle_tokens_, pass_queries_, most_queries_ = 0;
  size_t kept_partials_;
  std::vector<Bundle> bundles_;
  Wave wave_;
  int depth_ = 0, last_kept_end_ = 0;  // how many segments a wave keeps, and of how many in all
};
