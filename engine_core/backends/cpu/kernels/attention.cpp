// Attention over paged keys and values.
//
// A query is one head of one token. Its context is cut into segments at fixed positions; each
// segment gives a partial softmax, and the partials are merged in order. That order is the same
// whether one task walks all the segments, as in a prefill, or several threads share them, as for
// a lone decoding sequence. A slot that a query may not see never reaches its result.
#include "kv_segment.h"
#include "vector_math.h"

namespace {

// The queries that pass over a segment while it is in the cache.
constexpr int kBundleQueries = 48;

struct Slots {
  int begin, end;
  bool empty() const { return begin >= end; }
};

// Queries that read the same pages: a run of one sequence's tokens, times the heads of one KV head.
struct Bundle {
  const int32_t* block_ids;
  int head, first_row, first_position, tokens;
  Slots context;  // what any of its queries sees
  size_t first_partial;

  int first_segment() const { return context.begin / kSegment; }
  int end_segment() const { return divide_up(context.end, kSegment); }
  int segments() const { return end_segment() - first_segment(); }
};

struct Task {
  const Bundle* bundle;
  int first_segment, end_segment;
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
void merge(Partials merged, Partials next, bool is_first) {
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

// scores[query][slot] for at least these slots.
template <int Rows, class Element>
NOINLINE void score_keys(const Pages<Element>& cache, const Segment<Element>& segment,
                         SegmentAhead<Element>& next, const float* queries, Slots slots,
                         float* scores) {
  constexpr int kVectors = tile_vectors(Rows), kPages = kVectors / kParts;
  const int first = slots.begin / kBlockSize / kPages * kPages;
  for (int block = first; block * kBlockSize < slots.end; block += kPages) {
    const Element* const* const pages = segment.pages + block;
    Floats sums[Rows][kVectors] = {};
    Streams<Element> ahead = next.take(cache.head_dim * kVectors * kWidth);
    for (size_t d = 0; d < size_t(cache.head_dim); ++d) {
      ahead.fetch(kVectors * kWidth);
      add_outer_product(
          sums, [&](int r) INLINE_LAMBDA { return queries[d * Rows + r]; },
          [&](int v) INLINE_LAMBDA {
            return load(pages[v / kParts] + d * kBlockSize + v % kParts * kWidth);
          });
    }
    store_tile(scores + block * kBlockSize, kSegment, sums);
  }
}

// Turns one query's scores into weights, in place.
void soften(float* scores, Slots slots, const Attention& attention, Partials partial) {
  float scale = attention.scale;
  if (attention.softcap > 0) {
    softcap_row(scores + slots.begin, slots.end - slots.begin, scale, attention.softcap);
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

// Adds the weighted values of some slots to the partials.
template <int Rows, class Element>
NOINLINE void add_values(const Pages<Element>& cache, const Segment<Element>& segment,
                         SegmentAhead<Element>& next, const float* weights, Slots slots,
                         Partials partials) {
  constexpr int kVectors = tile_vectors(Rows);
  const size_t stride = cache.value_stride;
  for (size_t first = 0; first < stride; first += kVectors * kWidth) {
    Floats sums[Rows][kVectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = load(partials.values(r) + first + v * kWidth);
      }
    }
    for (size_t slot = slots.begin; slot < size_t(slots.end);) {
      const size_t block = slot / kBlockSize;
      const size_t stop = std::min<size_t>(slots.end, (block + 1) * kBlockSize);
      const Element* values =
          segment.pages[block] + cache.values_offset + slot % kBlockSize * stride + first;
      Streams<Element> ahead = next.take(int(stop - slot) * kVectors * kWidth);
      for (; slot < stop; ++slot, values += stride) {
        ahead.fetch(kVectors * kWidth);
        add_outer_product(
            sums, [&](int r) INLINE_LAMBDA { return weights[r * kSegment + slot]; },
            [&](int v) INLINE_LAMBDA { return load(values + v * kWidth); });
      }
    }
    store_tile(partials.data + first, Partials::size(partials.dim), sums);
  }
}

template <class Element>
class Attending {
 public:
  Attending(const Pages<Element>& cache, Rows qkv, const Attention& attention, Rows out)
      : cache_(cache),
        qkv_(qkv),
        out_(out),
        attention_(attention),
        sharing_(out.width / cache.head_dim / cache.heads),
        bundle_tokens_(std::max(1, kBundleQueries / sharing_)) {}

  void run(Pool& pool, const Batch& batch) {
    const size_t partials = make_bundles(batch);
    // Too few bundles would leave threads idle, so then each segment is a task of its own.
    const bool split = pool.threads() > 1 && int(bundles_.size()) < 4 * pool.threads() &&
                       partials <= size_t(16384) * pool.threads();
    for (const Bundle& bundle : bundles_) {
      const int step = split ? 1 : bundle.segments();
      for (int first = bundle.first_segment(); first < bundle.end_segment(); first += step) {
        tasks_.push_back({&bundle, first, first + step});
      }
    }
    // A task fetches only as much of the next as it reads itself, so the short ones go together.
    const auto by_segment = [](Task a, Task b) { return a.first_segment < b.first_segment; };
    if (split) std::stable_sort(tasks_.begin(), tasks_.end(), by_segment);

    // Each thread has a bundle's transposed queries, its merged partials and its newest ones.
    const size_t area = size_t(bundle_tokens_) * sharing_, dim = cache_.value_stride;
    const size_t owned = 3 * area * pool.threads();
    const Partials scratch{
        pool.scratch.take<float>((owned + (split ? partials : 0)) * Partials::size(dim)), int(dim)};
    const auto kept = [&](const Bundle& bundle, int segment) {
      const size_t earlier = size_t(segment - bundle.first_segment()) * queries(bundle);
      return scratch.from(owned + bundle.first_partial + earlier);
    };

    pool.for_each(int(tasks_.size()), [&](int index, int thread) {
      const Task& task = tasks_[index];
      const Task& after = tasks_[std::min<size_t>(index + 1, tasks_.size() - 1)];
      const Bundle& bundle = *task.bundle;
      const Partials merged = scratch.from(3 * area * thread), newest = merged.from(area);
      float* const transposed = merged.values(2 * area);
      transpose_queries(bundle, transposed);
      prefetch(qkv_, *after.bundle);
      prefetch(out_, bundle);
      const bool whole = task.end_segment - task.first_segment == bundle.segments();
      for (int segment = task.first_segment; segment < task.end_segment; ++segment) {
        SegmentAhead next(cache_, segment + 1 < task.end_segment
                                      ? segment_of(bundle, segment + 1)
                                      : segment_of(*after.bundle, after.first_segment));
        attend_segment(bundle, segment, next, transposed, whole ? newest : kept(bundle, segment));
        if (whole) merge_segment(bundle, segment, newest, merged);
      }
      if (whole) write_out(bundle, merged);
    });

    if (tasks_.size() == bundles_.size()) return;
    pool.for_each(int(bundles_.size()), [&](int index, int thread) {
      const Bundle& bundle = bundles_[index];
      if (bundle.segments() == 1) return;
      const Partials merged = scratch.from(3 * area * thread);
      for (int segment = bundle.first_segment(); segment < bundle.end_segment(); ++segment) {
        merge_segment(bundle, segment, kept(bundle, segment), merged);
      }
      write_out(bundle, merged);
    });
  }

 private:
  int queries(const Bundle& bundle) const { return bundle.tokens * sharing_; }

  Segment<Element> segment_of(const Bundle& bundle, int index) const {
    return {cache_, bundle.block_ids, bundle.head, bundle.context.end, index};
  }

  int earliest(int position) const {
    return attention_.window > 0 ? std::max(0, position - attention_.window + 1) : 0;
  }

  Slots visible(const Bundle& bundle, int query) const {
    const int position = bundle.first_position + query / sharing_;
    return {earliest(position), attention_.causal ? position + 1 : bundle.context.end};
  }

  static Slots within(int segment, Slots slots) {
    return {std::clamp(slots.begin - segment * kSegment, 0, kSegment),
            std::clamp(slots.end - segment * kSegment, 0, kSegment)};
  }

  float* head_of(Rows rows, const Bundle& bundle, int query) const {
    const int head = bundle.head * sharing_ + query % sharing_;
    return rows[bundle.first_row + query / sharing_] + head * cache_.head_dim;
  }

  // A bundle's heads are short pieces of long rows, which the processor does not foresee.
  INLINE void prefetch(Rows rows, const Bundle& bundle) const {
    const float* heads = head_of(rows, bundle, 0);
    for (int token = 0; token < bundle.tokens; ++token, heads += rows.width) {
      for (int i = 0; i < sharing_ * cache_.head_dim; i += kLanes) {
        __builtin_prefetch(heads + i, 0, 2);
      }
    }
  }

  // Returns the number of partials over all segments.
  size_t make_bundles(const Batch& batch) {
    size_t partials = 0;
    for (int sequence = 0; sequence < batch.sequences; ++sequence) {
      const int32_t* const block_ids = batch.block_ids + batch.block_starts[sequence];
      const int end = batch.row_starts[sequence + 1];
      for (int head = 0; head < cache_.heads; ++head) {
        for (int row = batch.row_starts[sequence]; row < end; row += bundle_tokens_) {
          const int tokens = std::min(bundle_tokens_, end - row);
          const int position = batch.positions[row];
          const int last = batch.positions[attention_.causal ? row + tokens - 1 : end - 1];
          const Slots context{earliest(position), last + 1};
          bundles_.push_back({block_ids, head, row, position, tokens, context, partials});
          partials += size_t(bundles_.back().segments()) * queries(bundles_.back());
        }
      }
    }
    return partials;
  }

  // Lays each tile's queries out as [head_dim][the tile's rows].
  void transpose_queries(const Bundle& bundle, float* transposed) const {
    const EvenSplit tiles(queries(bundle), kTileRows);
    for (int tile = 0; tile < tiles.count; ++tile) {
      const int first = tiles.start(tile), rows = tiles.size(tile);
      for (int r = 0; r < rows; ++r) {
        const float* const query = head_of(qkv_, bundle, first + r);
        float* const to = transposed + first * cache_.head_dim + r;
        for (int d = 0; d < cache_.head_dim; ++d) to[d * rows] = query[d];
      }
    }
  }

  void attend_segment(const Bundle& bundle, int index, SegmentAhead<Element>& next,
                      const float* transposed, Partials partials) const {
    const Segment segment = segment_of(bundle, index);
    const EvenSplit tiles(queries(bundle), kTileRows);
    for (int tile = 0; tile < tiles.count; ++tile) {
      const int first = tiles.start(tile), rows = tiles.size(tile);
      Slots seen[kTileRows] = {};
      for (int r = 0; r < rows; ++r) seen[r] = within(index, visible(bundle, first + r));
      attend_tile(segment, next, transposed + first * cache_.head_dim, rows, seen,
                  partials.from(first));
    }
  }

  // Both ends of `seen` rise from row to row.
  void attend_tile(const Segment<Element>& segment, SegmentAhead<Element>& next,
                   const float* queries, int rows, const Slots* seen, Partials partials) const {
    const Slots by_any{seen[0].begin, seen[rows - 1].end};
    const Slots by_all{seen[rows - 1].begin, std::max(seen[rows - 1].begin, seen[0].end)};
    if (by_any.empty()) return;
    alignas(kCacheLine) float scores[kTileRows * kSegment];
    with_constant_rows<kTileRows>(rows, [&](auto constant) {
      score_keys<constant()>(cache_, segment, next, queries, by_any, scores);
    });
    // What only some see goes query by query: a weight of zero would not hide another token's NaN.
    const auto add_alone = [&](int r, Slots slots) {
      if (slots.empty()) return;
      add_values<1>(cache_, segment, next, scores + r * kSegment, slots, partials.from(r));
    };
    std::fill_n(partials.data, rows * Partials::size(partials.dim), 0.0f);
    for (int r = 0; r < rows; ++r) {
      soften(scores + r * kSegment, seen[r], attention_, partials.from(r));
      add_alone(r, {seen[r].begin, std::min(by_all.begin, seen[r].end)});
    }
    with_constant_rows<kTileRows>(rows, [&](auto constant) {
      add_values<constant()>(cache_, segment, next, scores, by_all, partials);
    });
    for (int r = 0; r < rows; ++r) add_alone(r, {by_all.end, seen[r].end});
  }

  void merge_segment(const Bundle& bundle, int segment, Partials partials, Partials merged) const {
    for (int query = 0; query < queries(bundle); ++query) {
      const Slots seen = visible(bundle, query);
      if (within(segment, seen).empty()) continue;
      merge(merged.from(query), partials.from(query), segment == seen.begin / kSegment);
    }
  }

  void write_out(const Bundle& bundle, Partials merged) const {
    for (int query = 0; query < queries(bundle); ++query) {
      float* const to = head_of(out_, bundle, query);
      const float scale = 1 / merged.total(query);
      for (int i = 0; i < cache_.head_dim; i += kWidth) {
        store_first(to + i, load(merged.values(query) + i) * scale, cache_.head_dim - i);
      }
    }
  }

  const Pages<Element> cache_;
  const Rows qkv_, out_;
  const Attention attention_;
  const int sharing_;  // query heads for each KV head
  const int bundle_tokens_;
  std::vector<Bundle> bundles_;
  std::vector<Task> tasks_;
};

}  // namespace

void attend(Pool& pool, const KvCache& cache, const Batch& batch, Rows qkv,
            const Attention& attention, Rows out) {
  with_pages(cache,
             [&](const auto& pages) { Attending(pages, qkv, attention, out).run(pool, batch); });
}
