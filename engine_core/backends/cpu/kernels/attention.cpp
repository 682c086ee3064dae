// Attention over paged keys and values.
//
// A query is one head of one token. Its context is cut into segments at fixed positions; each
// segment gives a partial softmax, and the partials are merged in order. That order is the same
// whether one task walks all the segments, as in a prefill, or several threads share them, as for
// a lone decoding sequence. A slot that a query may not see never reaches its result.
#include "softmax.h"

namespace {

// The queries that pass over a segment while it is in the cache.
constexpr int kBundleQueries = 48;

// Queries that read the same pages: a run of one sequence's tokens, times the heads of one KV head.
struct Bundle {
  const int32_t* block_ids;
  int head, first_row, first_position, tokens;
  int length;     // of its sequence
  Slots context;  // what any of its queries sees
  size_t first_partial;

  int first_segment() const { return context.begin / kSegment; }
  int end_segment() const { return divide_up(context.end, kSegment); }
  int segments() const { return end_segment() - first_segment(); }
};

// Some of a bundle's queries.
struct Queries {
  int first, end;
};

struct Task {
  const Bundle* bundle;
  int first_segment, end_segment;
};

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

// Adds the weighted values of some slots to the partials.
template <int Rows, class Element>
NOINLINE void add_values(const Pages<Element>& cache, const Segment<Element>& segment,
                         SegmentAhead<Element>& next, const float* weights, Slots slots,
                         Partials partials) {
  constexpr int kVectors = tile_vectors(Rows);
  const size_t stride = cache.value_stride;
  for (size_t first = 0; first < size_t(partials.dim); first += kVectors * kWidth) {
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
  Attending(const Pages<Element>& cache, const Batch& batch, Rows qkv, const Attention& attention,
            Rows out)
      : cache_(cache),
        batch_(batch),
        qkv_(qkv),
        out_(out),
        attention_(attention),
        sharing_(out.width / cache.value_dim() / cache.heads),
        bundle_tokens_(std::max(1, kBundleQueries / sharing_)) {}

  void run(Pool& pool) {
    const size_t partials = make_bundles();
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

    // Each thread has a bundle's merged partials, its newest ones and its transposed queries, and
    // for a latent cache a segment's keys. All are counted in partials.
    const size_t area = size_t(bundle_tokens_) * sharing_;
    const int dim = round_up(cache_.value_dim(), kStripWidth), size = Partials::size(dim);
    const size_t transposing = divide_up(int(area) * cache_.head_dim, size);
    const int keys = cache_.latent ? kSegmentBlocks * cache_.page_size * sizeof(Element) / 4 : 0;
    const size_t each = 2 * area + transposing + divide_up(keys, size);
    const size_t owned = each * pool.threads();
    const Partials scratch{pool.scratch.take<float>((owned + (split ? partials : 0)) * size), dim};
    const auto kept = [&](const Bundle& bundle, int segment) {
      const size_t earlier = size_t(segment - bundle.first_segment()) * queries(bundle);
      return scratch.from(owned + bundle.first_partial + earlier);
    };

    pool.for_each(int(tasks_.size()), [&](int index, int thread) {
      const Task& task = tasks_[index];
      const Task& after = tasks_[std::min<size_t>(index + 1, tasks_.size() - 1)];
      const Bundle& bundle = *task.bundle;
      const Partials merged = scratch.from(each * thread), newest = merged.from(area);
      float* const transposed = merged.values(2 * area);
      auto* const room = reinterpret_cast<Element*>(merged.values(2 * area + transposing));
      transpose_queries(bundle, transposed);
      prefetch(qkv_, cache_.head_dim, *after.bundle);
      prefetch(out_, cache_.value_dim(), bundle);
      const bool whole = task.end_segment - task.first_segment == bundle.segments();
      for (int segment = task.first_segment; segment < task.end_segment; ++segment) {
        SegmentAhead next(cache_, segment + 1 < task.end_segment
                                      ? segment_of(bundle, segment + 1)
                                      : segment_of(*after.bundle, after.first_segment));
        attend_segment(bundle, segment, next, transposed, room,
                       whole ? newest : kept(bundle, segment));
        if (whole) merge_segment(bundle, {0, queries(bundle)}, segment, newest, merged);
      }
      if (whole) write_out(bundle, {0, queries(bundle)}, merged);
    });

    if (tasks_.size() == bundles_.size()) return;
    // There may be far fewer bundles than threads, which then share a bundle's queries.
    const int pieces = std::min(divide_up(pool.threads(), int(bundles_.size())), most_queries());
    pool.for_each(int(bundles_.size()) * pieces, [&](int index, int thread) {
      const Bundle& bundle = bundles_[index / pieces];
      if (bundle.segments() == 1) return;
      const int piece = index % pieces, count = queries(bundle);
      const Queries own{count * piece / pieces, count * (piece + 1) / pieces};
      const Partials merged = scratch.from(each * thread);
      for (int segment = bundle.first_segment(); segment < bundle.end_segment(); ++segment) {
        merge_segment(bundle, own, segment, kept(bundle, segment), merged);
      }
      write_out(bundle, own, merged);
    });
  }

 private:
  int queries(const Bundle& bundle) const { return bundle.tokens * sharing_; }

  int most_queries() const {
    int most = 0;
    for (const Bundle& bundle : bundles_) most = std::max(most, queries(bundle));
    return most;
  }

  Segment<Element> segment_of(const Bundle& bundle, int index) const {
    return {cache_, bundle.block_ids, bundle.head, bundle.context.end, index};
  }

  // Both ends rise from query to query.
  Slots visible(const Bundle& bundle, int query) const {
    const int token = query / sharing_, position = bundle.first_position + token;
    const int reach = attention_.window > 0 ? attention_.window : bundle.length;
    const int begin = std::max(0, position - reach + 1);
    if (!attention_.causal) return {begin, position + std::min(reach, bundle.length - position)};
    const bool ahead = attention_.sees_ahead && batch_.last_seen;
    return {begin, (ahead ? batch_.last_seen[bundle.first_row + token] : position) + 1};
  }

  static Slots within(int segment, Slots slots) {
    return {std::clamp(slots.begin - segment * kSegment, 0, kSegment),
            std::clamp(slots.end - segment * kSegment, 0, kSegment)};
  }

  int head_of(const Bundle& bundle, int query) const {
    return bundle.head * sharing_ + query % sharing_;
  }

  // A query's place in rows whose heads are `dim` wide.
  float* place(Rows rows, int dim, const Bundle& bundle, int query) const {
    return rows[bundle.first_row + query / sharing_] + head_of(bundle, query) * dim;
  }

  // A bundle's heads are short pieces of long rows, which the processor does not foresee.
  INLINE void prefetch(Rows rows, int dim, const Bundle& bundle) const {
    const float* heads = place(rows, dim, bundle, 0);
    for (int token = 0; token < bundle.tokens; ++token, heads += rows.stride) {
      for (int i = 0; i < sharing_ * dim; i += kLanes) __builtin_prefetch(heads + i, 0, 2);
    }
  }

  // Returns the number of partials over all segments.
  size_t make_bundles() {
    const Batch& batch = batch_;
    size_t partials = 0;
    for (int sequence = 0; sequence < batch.sequences; ++sequence) {
      const int32_t* const block_ids = batch.block_ids + batch.block_starts[sequence];
      const int end = batch.row_starts[sequence + 1];
      for (int head = 0; head < cache_.heads; ++head) {
        for (int row = batch.row_starts[sequence]; row < end; row += bundle_tokens_) {
          const int tokens = std::min(bundle_tokens_, end - row);
          const int length = batch.positions[end - 1] + 1;
          Bundle bundle{block_ids, head, row, batch.positions[row], tokens, length, {}, partials};
          bundle.context = {visible(bundle, 0).begin, visible(bundle, queries(bundle) - 1).end};
          bundles_.push_back(bundle);
          partials += size_t(bundle.segments()) * queries(bundle);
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
        const float* const query = place(qkv_, cache_.head_dim, bundle, first + r);
        float* const to = transposed + first * cache_.head_dim + r;
        for (int d = 0; d < cache_.head_dim; ++d) to[d * rows] = query[d];
      }
    }
  }

  void attend_segment(const Bundle& bundle, int index, SegmentAhead<Element>& next,
                      const float* transposed, Element* room, Partials partials) const {
    const Segment segment = segment_of(bundle, index);
    const Segment keys = cache_.latent ? as_keys(cache_, segment, room) : segment;
    const EvenSplit tiles(queries(bundle), kTileRows);
    for (int tile = 0; tile < tiles.count; ++tile) {
      const int first = tiles.start(tile), rows = tiles.size(tile);
      Viewpoint from[kTileRows];
      for (int r = 0, query = first; r < rows; ++r, ++query) {
        const int slot = bundle.first_position + query / sharing_ - index * kSegment;
        from[r] = {within(index, visible(bundle, query)), head_of(bundle, query), slot};
      }
      attend_tile(keys, segment, next, transposed + first * cache_.head_dim, rows, from,
                  partials.from(first));
    }
  }

  void attend_tile(const Segment<Element>& keys, const Segment<Element>& segment,
                   SegmentAhead<Element>& next, const float* queries, int rows,
                   const Viewpoint* from, Partials partials) const {
    const Slots first = from[0].seen, last = from[rows - 1].seen;
    const Slots by_any{first.begin, last.end}, by_all{last.begin, std::max(last.begin, first.end)};
    if (by_any.empty()) return;
    alignas(kCacheLine) float scores[kTileRows * kSegment];
    with_constant_rows<kTileRows>(rows, [&](auto constant) {
      score_keys<constant()>(cache_, keys, next, queries, by_any, scores);
    });
    // What only some see goes query by query: a weight of zero would not hide another token's NaN.
    const auto add_alone = [&](int r, Slots slots) {
      if (slots.empty()) return;
      add_values<1>(cache_, segment, next, scores + r * kSegment, slots, partials.from(r));
    };
    std::fill_n(partials.data, rows * Partials::size(partials.dim), 0.0f);
    for (int r = 0; r < rows; ++r) {
      soften(scores + r * kSegment, from[r], attention_, partials.from(r));
      add_alone(r, {from[r].seen.begin, std::min(by_all.begin, from[r].seen.end)});
    }
    with_constant_rows<kTileRows>(rows, [&](auto constant) {
      add_values<constant()>(cache_, segment, next, scores, by_all, partials);
    });
    for (int r = 0; r < rows; ++r) add_alone(r, {by_all.end, from[r].seen.end});
  }

  void merge_segment(const Bundle& bundle, Queries own, int segment, Partials partials,
                     Partials merged) const {
    for (int query = own.first; query < own.end; ++query) {
      const Slots seen = visible(bundle, query);
      if (within(segment, seen).empty()) continue;
      merge(merged.from(query), partials.from(query), segment == seen.begin / kSegment);
    }
  }

  void write_out(const Bundle& bundle, Queries own, Partials merged) const {
    const int dim = cache_.value_dim();
    for (int query = own.first; query < own.end; ++query) {
      float* const to = place(out_, dim, bundle, query);
      const float* const sink =
          attention_.sinks ? attention_.sinks + head_of(bundle, query) : nullptr;
      const float scale = normalizer(merged.from(query), sink);
      for (int i = 0; i < dim; i += kWidth) {
        store_first(to + i, load(merged.values(query) + i) * scale, dim - i);
      }
    }
  }

  const Pages<Element> cache_;
  const Batch& batch_;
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
             [&](const auto& pages) { Attending(pages, batch, qkv, attention, out).run(pool); });
}
