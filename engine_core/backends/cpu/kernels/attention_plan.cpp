#include "attention_plan.h"

#include <climits>
#include <utility>

namespace {

// The queries that pass over a segment while it is in the cache. There are more of them, up to the
// second number, if that leaves each thread enough tasks.
constexpr int kLeastBundleQueries = 48, kMostBundleQueries = 192;
constexpr int kTasksForThread = 4;

// A sequence with more queries for each KV head is bound by arithmetic, and is faster alone.
constexpr int kMostSharingQueries = 24;

// For the partials of passes, however many threads and however long the contexts.
constexpr size_t kKeptBytes = size_t(8) << 20;

// Only segments that the context fills can be compared. A table may end within the last, and may
// have let go of the blocks before a window.
int first_whole_segment(const Bundle& bundle) { return divide_up(bundle.context.begin, kSegment); }
int end_whole_segment(const Bundle& bundle) { return bundle.context.end / kSegment; }

bool share(const Bundle& a, const Bundle& b, int segment) {
  const auto fills = [&](const Bundle& bundle) {
    return bundle.first_segment() <= segment && segment < end_whole_segment(bundle);
  };
  const int first = segment * kSegmentBlocks;
  return fills(a) && fills(b) &&
         std::equal(a.block_ids + first, a.block_ids + first + kSegmentBlocks, b.block_ids + first);
}

// Orders block tables as a dictionary orders words, so the longest common prefixes are adjacent.
bool goes_before(const Bundle& a, const Bundle& b) {
  const int first = first_whole_segment(a);
  if (first != first_whole_segment(b)) return first < first_whole_segment(b);
  const auto at = [](const Bundle& bundle, int segment) {
    return bundle.block_ids + segment * kSegmentBlocks;
  };
  return std::lexicographical_compare(at(a, first), at(a, end_whole_segment(a)), at(b, first),
                                      at(b, end_whole_segment(b)));
}

// The end of the first run of segments that they share, or 0.
int shared_end(const Bundle& a, const Bundle& b) {
  const int first = std::max(first_whole_segment(a), first_whole_segment(b));
  int end = first;
  while (share(a, b, end)) ++end;
  return end > first ? end : 0;
}

size_t partials_of(const Bundle& bundle, int depth) {
  if (!bundle.has_kept()) return 0;
  return size_t(1 + std::min(depth, bundle.kept_end - bundle.first_segment())) * bundle.queries;
}

}  // namespace

AttentionPlan::AttentionPlan(const Batch& batch, const Attention& attention, int kv_heads,
                             int sharing, int threads, size_t partial_bytes)
    : batch_(batch), attention_(attention), kv_heads_(kv_heads), sharing_(sharing) {
  const int64_t tasks = threads > 1 ? kTasksForThread * threads : 1,
                all = int64_t(batch.rows) * kv_heads * sharing;
  const int64_t times = threads > 1 ? all / (2 * tasks) / kLeastBundleQueries : INT_MAX;
  const int wanted = int(std::clamp<int64_t>(times, 1, kMostBundleQueries / kLeastBundleQueries));
  bundle_tokens_ = std::max(1, wanted * kLeastBundleQueries / sharing);

  std::vector<Bundle> whole;  // the sequences that may share, each as one bundle
  for (int sequence = 0; sequence < batch.sequences; ++sequence) {
    const int first = batch.row_starts[sequence], tokens = batch.row_starts[sequence + 1] - first;
    const Bundle bundle = bundle_of(sequence, first, tokens);
    const bool is_small = tokens <= kMostSharingQueries / sharing;
    if (is_small && first_whole_segment(bundle) < end_whole_segment(bundle)) {
      whole.push_back(bundle);
    } else {
      add_bundles(sequence);
    }
  }
  add_cohorts(whole);

  // Too few bundles would leave threads idle, so then every segment is left to a pass.
  const bool split = threads > 1 && int64_t(bundles_.size()) < tasks;
  size_t partials = 0;
  for (Bundle& bundle : bundles_) {
    if (split && bundle.end_segment() > bundle.first_segment() + 1) {
      bundle.kept_end = bundle.end_segment();
    }
    partials += partials_of(bundle, INT_MAX);
    most_queries_ = std::max(most_queries_, bundle.queries);
  }
  const size_t room = kKeptBytes / partial_bytes;
  pass_queries_ = int(std::min<size_t>(std::min(partials, room) / tasks, kMostBundleQueries));
  most_queries_ = std::max(most_queries_, pass_queries_);
  kept_partials_ = std::min(partials, std::max(room, size_t(2) * most_queries_));
  wave_.first = wave_.end = bundles_.data();
  wave_.end_segment = 0;
}

Bundle AttentionPlan::bundle_of(int sequence, int first_row, int tokens) const {
  const int length = batch_.positions[batch_.row_starts[sequence + 1] - 1] + 1;
  const Slots context{visible(first_row, length).begin,
                      visible(first_row + tokens - 1, length).end};
  const int32_t* const block_ids = batch_.block_ids + batch_.block_starts[sequence];
  return {block_ids, 0, first_row, tokens, tokens * sharing_, length, context, 0, false};
}

// The last tokens go first, so that a job ends with its shortest tasks.
void AttentionPlan::add_bundles(int sequence) {
  const int first = batch_.row_starts[sequence];
  for (int head = 0; head < kv_heads_; ++head) {
    for (int end = batch_.row_starts[sequence + 1]; end > first; end -= bundle_tokens_) {
      const int tokens = std::min(bundle_tokens_, end - first);
      bundles_.emplace_back(bundle_of(sequence, end - tokens, tokens)).head = head;
    }
  }
}

// A cohort is a run of sequences of which each shares a segment with the one before it.
void AttentionPlan::add_cohorts(std::vector<Bundle>& whole) {
  std::sort(whole.begin(), whole.end(), goes_before);
  for (size_t i = 1; i < whole.size(); ++i) {
    whole[i].kept_end = shared_end(whole[i - 1], whole[i]);
    whole[i].follows = whole[i].kept_end > 0;
    whole[i - 1].kept_end = std::max(whole[i - 1].kept_end, whole[i].kept_end);
  }
  for (auto first = whole.begin(), end = first; first != whole.end(); first = end) {
    end = std::find_if(first + 1, whole.end(), [](const Bundle& each) { return !each.follows; });
    for (int head = 0; head < kv_heads_; ++head) {
      for (auto each = first; each != end; ++each) bundles_.emplace_back(*each).head = head;
    }
  }
}

const Wave* AttentionPlan::next_wave() {
  wave_.is_first = wave_.end_segment >= last_kept_end_;
  if (wave_.is_first) {
    if (wave_.end == bundles_.data() + bundles_.size()) return nullptr;
    choose_bundles();
  }
  const int first_segment = wave_.end_segment;
  wave_.end_segment = std::min(first_segment + depth_, last_kept_end_);
  add_passes(first_segment);
  return &wave_;
}

// Takes as many bundles as have room for all their partials. If that would not fill a pass, it
// takes enough for one, and they go through their segments in several waves.
void AttentionPlan::choose_bundles() {
  const auto first = bundles_.begin() + (wave_.end - bundles_.data());
  auto end = first;
  size_t partials = 0, queries = 0;
  int first_kept = INT_MAX;
  for (last_kept_end_ = 0; end != bundles_.end(); ++end) {
    if (!end->has_kept()) continue;
    const size_t own = partials_of(*end, INT_MAX);
    if (partials + own > kept_partials_ && queries + end->queries > size_t(most_queries_)) break;
    partials += own;
    queries += end->queries;
    first_kept = std::min(first_kept, end->first_segment());
    last_kept_end_ = std::max(last_kept_end_, end->kept_end);
  }
  depth_ = partials <= kept_partials_ ? last_kept_end_ : int(kept_partials_ / queries) - 1;
  partials = 0;
  for (auto each = first; each != end; ++each) {
    each->first_partial = std::exchange(partials, partials + partials_of(*each, depth_));
  }
  wave_.first = wave_.end;
  wave_.end += end - first;
  wave_.end_segment = std::min(first_kept, last_kept_end_);
}

// They go by segment, since a task fetches only as much of the next as it reads itself.
void AttentionPlan::add_passes(int first_segment) {
  std::vector<const Bundle*> keeping;
  for (auto i = wave_.first - bundles_.data(); i < wave_.end - bundles_.data(); ++i) {
    bundles_[i].kept_first = std::max(first_segment, bundles_[i].first_segment());
    if (bundles_[i].has_kept()) keeping.push_back(&bundles_[i]);
  }
  std::vector<Pass>& passes = wave_.passes;
  passes.clear();
  for (int segment = first_segment; segment < wave_.end_segment; ++segment) {
    int queries = 0;  // of the latest pass
    for (const Bundle* bundle : keeping) {
      if (segment < bundle->kept_first || segment >= bundle->kept_end) continue;
      if (queries && queries + bundle->queries <= pass_queries_ && bundle->follows &&
          passes.back().end == bundle && share(bundle[-1], *bundle, segment)) {
        ++passes.back().end;
        queries += bundle->queries;
      } else {
        passes.push_back({bundle, bundle + 1, segment});
        queries = bundle->queries;
      }
    }
  }
}
