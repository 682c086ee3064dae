// Attention over paged keys and values.
//
// Each segment of a query's context gives a partial softmax, and the partials are merged in order.
// That order is the same whichever tasks computed them (attention_plan.h), and whichever other
// queries shared their tiles. A slot that a query may not see never reaches its result.
#include "attention_tiles.h"
#include "rotation.h"

namespace {

// Each run of 16 lands `stride` after the one before it. The last is filled up with zeros.
INLINE void copy_scaled(const float* from, int count, float scale, float* to, int stride) {
  for (; count >= kLanes; count -= kLanes, from += kLanes, to += stride) {
    UNROLL for (int i = 0; i < kLanes; i += kWidth) store(to + i, load(from + i) * scale);
  }
  for (int i = 0; count && i < kLanes; i += kWidth) {
    store(to + i, load_first(from + i, count - i) * scale);
  }
}

struct Query {
  Slots seen;
  int head, position;
  const float* vector;
  float* result;
  float* partial;  // where its segments' partials are merged, or where a pass keeps one
};

// One thread's memory, for the queries of one task.
template <class Element>
struct Workspace {
  Query* queries;
  float *vectors, *rotated;  // the first are laid out for their tiles
  Partials merged, newest;   // of all the queries, and of one tile
  RunsAhead::Run* runs;
  Element* latent_keys;
  int count;
};

// What a task will touch after the segment that it is on.
template <class Element>
struct Upcoming {
  Segment<Element> segment;
  const Bundle *queries = nullptr, *results = nullptr;
};

template <class Element>
class Attending {
 public:
  Attending(const Pages<Element>& cache, const Batch& batch, Rows qkv, const Attention& attention,
            Rows out, int threads)
      : cache_(cache),
        batch_(batch),
        qkv_(qkv),
        out_(out),
        attention_(attention),
        sharing_(out.width / cache.value_dim() / cache.heads),
        query_size_(round_up(cache.head_dim, kLanes)),
        dim_(round_up(cache.value_dim(), kStripWidth)),
        plan_(batch, attention, cache.heads, sharing_, threads,
              Partials::size(dim_) * sizeof(float)) {}

  void run(Pool& pool) {
    const size_t each = lay_out(nullptr).second, owned = each * pool.threads();
    const size_t kept = plan_.kept_partials() * Partials::size(dim_);
    float* const scratch = pool.scratch.take<float>(owned + kept);
    const auto workspace = [&](int thread) { return lay_out(scratch + each * thread).first; };
    kept_ = {scratch + owned, dim_};
    while (const Wave* wave = plan_.next_wave()) {
      const int passes = int(wave->passes.size()), bundles = int(wave->end - wave->first);
      pool.for_each(passes, [&](int index, int thread) {
        run_pass(wave->passes[index], wave->passes[std::min(index + 1, passes - 1)],
                 workspace(thread));
      });
      // There may be far fewer bundles than threads, which then share a bundle's queries.
      const int pieces =
          passes ? std::min(divide_up(pool.threads(), bundles), plan_.most_queries()) : 1;
      pool.for_each(bundles * pieces, [&](int index, int thread) {
        finish(*wave, wave->first[index / pieces], index % pieces, pieces, workspace(thread));
      });
    }
  }

 private:
  // Also gives the number of floats that it takes.
  std::pair<Workspace<Element>, size_t> lay_out(float* memory) const {
    size_t used = 0;
    const auto take = [&](size_t floats) {
      const size_t start = std::exchange(used, used + (floats + kLanes - 1) / kLanes * kLanes);
      return memory ? memory + start : nullptr;
    };
    const size_t most = plan_.most_queries(), size = Partials::size(dim_);
    const size_t segment_bytes = kSegmentBlocks * cache_.page_size * sizeof(Element);
    const size_t runs = kSegmentBlocks + 2 * most;
    const Workspace<Element> workspace{
        reinterpret_cast<Query*>(take(most * sizeof(Query) / sizeof(float))),
        take(most * query_size_),
        take(query_size_),
        {take(most * size), dim_},
        {take(kTileRows * size), dim_},
        reinterpret_cast<RunsAhead::Run*>(take(runs * sizeof(RunsAhead::Run) / sizeof(float))),
        reinterpret_cast<Element*>(take(cache_.latent ? segment_bytes / sizeof(float) : 0)),
        0};
    return {workspace, used};
  }

  void run_pass(const Pass& pass, const Pass& after, Workspace<Element> space) const {
    for (const Bundle* bundle = pass.first; bundle != pass.end; ++bundle) {
      add_queries(*bundle, 0, bundle->queries, kept_.from(bundle->kept_partial(pass.segment)),
                  space);
    }
    gather_vectors(space);
    const Upcoming<Element> next{segment_of(*after.first, after.segment), after.first};
    attend_segment(*pass.first, pass.segment, next, true, space);
  }

  // Merges what the wave's passes kept of a bundle. Once that is all, it walks the other segments.
  void finish(const Wave& wave, const Bundle& bundle, int piece, int pieces,
              Workspace<Element> space) const {
    const int first = bundle.queries * piece / pieces, end = bundle.queries * (piece + 1) / pieces;
    const int kept_end = std::min(bundle.kept_end, wave.end_segment);
    if (first == end || !(bundle.has_kept() ? bundle.kept_first < kept_end : wave.is_first)) return;
    const Partials merged = bundle.has_kept() ? kept_.from(bundle.first_partial) : space.merged;
    add_queries(bundle, first, end, merged, space);
    for (int segment = bundle.kept_first; segment < kept_end; ++segment) {
      merge_partials(space.queries, space.count, segment,
                     kept_.from(bundle.kept_partial(segment) + first), false);
    }
    if (kept_end < bundle.kept_end) return;
    if (bundle.first_walked() < bundle.end_segment()) {
      walk(bundle, &bundle + 1 < wave.end ? (&bundle)[1] : bundle, space);
    }
    for (int i = 0; i < space.count; ++i) write_out(space.queries[i]);
  }

  void walk(const Bundle& bundle, const Bundle& after, const Workspace<Element>& space) const {
    gather_vectors(space);
    const int last = bundle.end_segment() - 1;
    for (int segment = bundle.first_walked(); segment < last; ++segment) {
      attend_segment(bundle, segment, {segment_of(bundle, segment + 1)}, false, space);
    }
    const int following = std::min(after.first_walked(), after.end_segment() - 1);
    attend_segment(bundle, last, {segment_of(after, following), &after, &bundle}, false, space);
  }

  Segment<Element> segment_of(const Bundle& bundle, int index) const {
    return {cache_, bundle.block_ids, bundle.head, bundle.context.end, index};
  }

  // Calls body(from, count) for the heads of each upcoming row. They are short pieces of long rows,
  // which the processor does not foresee.
  template <class Body>
  INLINE void for_each_piece(const Upcoming<Element>& next, Body body) const {
    const auto add = [&](Rows rows, int dim, const Bundle* bundle) INLINE_LAMBDA {
      for (int token = 0; bundle && token < bundle->tokens; ++token) {
        const float* const heads = rows[bundle->first_row + token] + bundle->head * sharing_ * dim;
        body(heads, sharing_ * dim);
      }
    };
    add(out_, cache_.value_dim(), next.results);
    add(qkv_, cache_.head_dim, next.queries);
  }

  // `partials` has one for each of the bundle's queries.
  void add_queries(const Bundle& bundle, int first, int end, Partials partials,
                   Workspace<Element>& space) const {
    int row = bundle.first_row + first / sharing_, sharer = first % sharing_;
    for (int query = first; query < end; ++query) {
      const int head = bundle.head * sharing_ + sharer;
      space.queries[space.count++] = {plan_.visible(row, bundle.length),
                                      head,
                                      batch_.positions[row],
                                      qkv_[row] + head * cache_.head_dim,
                                      out_[row] + head * cache_.value_dim(),
                                      partials.values(query)};
      if (++sharer == sharing_) sharer = 0, ++row;
    }
  }

  // Calls body(first, rows) for each tile. They are as even as they can be.
  template <class Body>
  static INLINE void for_each_tile(int queries, Body body) {
    const int tiles = divide_up(queries, kTileRows), least = queries / tiles;
    for (int tile = 0, first = 0; tile < tiles; ++tile) {
      const int rows = least + (tile < queries % tiles);
      body(first, rows);
      first += rows;
    }
  }

  void gather_vectors(const Workspace<Element>& space) const {
    const float scale = attention_.scale * kLog2E;
    const int dim = cache_.head_dim;
    for_each_tile(space.count, [&](int first, int rows) {
      float* const tile = space.vectors + first * query_size_;
      for (int r = 0; r < rows; ++r) {
        const float* vector = space.queries[first + r].vector;
        if constexpr (Pages<Element>::kScaled) {
          copy_scaled(std::exchange(vector, space.rotated), dim, 1, space.rotated, kLanes);
          rotate(space.rotated, query_size_, cache_.rotation());
        }
        copy_scaled(vector, dim, scale, tile + r * kLanes, rows * kLanes);
      }
    });
  }

  // With `keeps`, each query's partial is set to this segment's. Otherwise that is merged into it.
  void attend_segment(const Bundle& bundle, int index, const Upcoming<Element>& next, bool keeps,
                      const Workspace<Element>& space) const {
    const Segment pages = segment_of(bundle, index);
    Segment keys = pages;
    if constexpr (!Pages<Element>::kScaled) {
      if (cache_.latent) keys = as_keys(cache_, pages, space.latent_keys);
    }
    if (space.count <= kTileRows) {
      for_each_piece(next, [](const float* from, int count) {
        for (int i = 0; i < count; i += kLanes) __builtin_prefetch(from + i, 0, 2);
      });
      SegmentAhead ahead(cache_, next.segment);
      return attend_tiles(keys, pages, index, ahead, keeps, space);
    }
    RunsAhead ahead(space.runs);
    for_each_piece(next,
                   [&](const float* from, int count) { ahead.add(from, count * sizeof *from); });
    for (int block = 0; block < next.segment.count; ++block) {
      ahead.add(next.segment.pages[block], cache_.page_size * sizeof(Element));
    }
    const int tiles = divide_up(space.count, kTileRows);
    // A call comes with each square of 16 by 16 keys or values, or with a few side by side.
    const int squares = tiles * pages.count * (query_size_ + dim_) / kLanes;
    ahead.spread_over(divide_up(squares, tile_panels(divide_up(space.count, tiles))));
    attend_tiles(keys, pages, index, ahead, keeps, space);
  }

  template <class Ahead>
  void attend_tiles(const Segment<Element>& keys, const Segment<Element>& pages, int index,
                    Ahead& ahead, bool keeps, const Workspace<Element>& space) const {
    for_each_tile(space.count, [&](int first, int rows) {
      const Query* const queries = space.queries + first;
      const Sight sight = sight_of(queries, rows, index);
      if (sight.by_any.empty()) return;
      alignas(kCacheLine) float scores[kTileScores];
      with_constant_rows<kTileRows>(rows, [&](auto constant) {
        score_keys<constant()>(keys, ahead, space.vectors + first * query_size_, cache_.head_dim,
                               sight.by_any, scores);
      });
      weigh(scores, queries, rows, sight, pages, index, space.newest);
      with_constant_rows<kTileRows>(rows, [&](auto constant) {
        sum_values<constant()>(pages, ahead, scores, sight, space.newest);
      });
      merge_partials(queries, rows, index, space.newest, keeps);
    });
  }

  static Sight sight_of(const Query* queries, int count, int segment) {
    Sight sight;
    Slots any{kSegment, 0}, all{0, kSegment};
    for (int i = 0; i < count; ++i) {
      const Slots seen = queries[i].seen.within(segment);
      sight.rows[i] = seen;
      all = {std::max(all.begin, seen.begin), std::min(all.end, seen.end)};
      if (!seen.empty()) any = {std::min(any.begin, seen.begin), std::max(any.end, seen.end)};
    }
    sight.by_any = any;
    sight.by_all = all.empty() ? Slots{any.begin, any.begin} : all;
    return sight;
  }

  // Turns a tile's scores into the weights of the values, and sets each partial's peak and total.
  NOINLINE void weigh(float* scores, const Query* queries, int rows, const Sight& sight,
                      const Segment<Element>& pages, int segment, Partials partials) const {
    const int stride = rows * kLanes, first = sight.by_any.first_block();
    const auto row = [&](int r) { return ScoreRow{scores + r * kLanes, size_t(stride)}; };
    apply_scales(scores, rows, sight.by_any, pages, 0);
    if (attention_.softcap > 0) {
      softcap_row(scores + first * stride, (sight.by_any.end_block() - first) * stride, 1,
                  attention_.softcap * kLog2E);
    }
    if (const Rows biases = attention_.position_bias; biases.data) {
      for (int r = 0, reach = biases.width / 2; r < rows; ++r) {
        add_position_bias(row(r), sight.rows[r], biases[queries[r].head] + reach, reach,
                          queries[r].position - segment * kSegment);
      }
    }
    for (int r = 0; r < rows; ++r) {
      if (!sight.rows[r].empty()) partials.peak(r) = find_peak(row(r), sight.rows[r]);
    }
    for (int r = 0; r < rows; ++r) {
      if (sight.rows[r].empty()) continue;
      partials.total(r) = soften(row(r), sight.rows[r], partials.peak(r));
    }
    apply_scales(scores, rows, sight.by_any, pages, kBlockSize);
  }

  // In an 8-bit cache, multiplies each slot's column by one of its page's scales, from `first` on.
  INLINE void apply_scales(float* scores, int rows, Slots slots, const Segment<Element>& pages,
                           int first) const {
    if constexpr (Pages<Element>::kScaled) {
      float* own = scores + slots.first_block() * rows * kLanes;
      for (int block = slots.first_block(); block < slots.end_block(); ++block) {
        const auto* const from =
            reinterpret_cast<const Brain*>(pages.pages[block] + cache_.scales_offset) + first;
        Floats scales[kParts];
        UNROLL for (int i = 0; i < kParts; ++i) scales[i] = load(from + i * kWidth);
        for (int r = 0; r < rows; ++r) {
          UNROLL for (const Floats& scale : scales) store(own, load(own) * scale), own += kWidth;
        }
      }
    }
  }

  void merge_partials(const Query* queries, int count, int segment, Partials partials,
                      bool replaces) const {
    Merger merger;
    for (int i = 0; i < count; ++i) {
      const Slots seen = queries[i].seen;
      if (seen.end <= segment * kSegment || seen.begin >= (segment + 1) * kSegment) continue;
      merger.add({queries[i].partial, dim_}, partials.from(i),
                 replaces || seen.begin >= segment * kSegment);
    }
    merger.flush();
  }

  void write_out(const Query& query) const {
    const Partials merged{query.partial, dim_};
    const int dim = cache_.value_dim();
    const float scale =
        normalizer(merged, attention_.sinks ? attention_.sinks + query.head : nullptr);
    if constexpr (Pages<Element>::kScaled) rotate(merged.data, dim_, cache_.rotation());
    const int whole = dim / kLanes * kLanes;
    copy_scaled(merged.data, whole, scale, query.result, kLanes);
    for (int i = whole; i < dim; ++i) query.result[i] = merged.data[i] * scale;
  }

  const Pages<Element> cache_;
  const Batch& batch_;
  const Rows qkv_, out_;
  const Attention& attention_;
  const int sharing_;           // query heads for each KV head
  const int query_size_, dim_;  // a query's floats and a partial's values, both padded
  AttentionPlan plan_;
  Partials kept_;
};

}  // namespace

void attend(Pool& pool, const KvCache& cache, const Batch& batch, Rows qkv,
            const Attention& attention, Rows out) {
  with_pages(cache, [&](const auto& pages) {
    Attending(pages, batch, qkv, attention, out, pool.threads()).run(pool);
  });
}
