// Attention over the groups of tokens that each row has selected. It reads no other key or value.
//
// A row's selected tokens are numbered in order and cut into segments. Each segment gives a partial
// softmax, and those are merged in order, whichever threads computed them.
#include "indexed_cache.h"
#include "key_panels.h"
#include "softmax.h"

namespace {

// Rows are taken this many at a time, which bounds the memory for their scores and partials.
constexpr int kLeastWave = 16;
// The values that stay in the first-level cache while every query passes over them.
constexpr int kValueRun = 16;

struct Task {
  const int32_t* block_ids;
  const int32_t* groups;  // from the segment's first on
  int row, head, tokens;
};

template <int Rows, class Element>
NOINLINE void add_values(const Element* const* values, int count, const float* weights,
                         Partials partials) {
  constexpr int kVectors = tile_vectors(Rows);
  for (size_t first = 0; first < size_t(partials.dim); first += kVectors * kWidth) {
    Floats sums[Rows][kVectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = load(partials.values(r) + first + v * kWidth);
      }
    }
    for (size_t slot = 0; slot < size_t(count); ++slot) {
      const Element* const own = values[slot] + first;
      add_outer_product(
          sums, [&](int r) INLINE_LAMBDA { return weights[r * kSegment + slot]; },
          [&](int v) INLINE_LAMBDA { return load(own + v * kWidth); });
    }
    store_tile(partials.data + first, Partials::size(partials.dim), sums);
  }
}

// For the `sharing` queries of one row and KV head. `room` holds a panel and their scores.
template <class Element>
void attend_segment(const IndexedPages<Element>& pages, const Task& task, const float* queries,
                    int sharing, float scale, float* room, Partials partials) {
  const int dim = pages.head_dim, group = pages.group, count = divide_up(task.tokens, group);
  const Element *keys[kSegment + kLanes], *values[kSegment + kLanes];
  for (int i = 0; i < round_up(count, pages.groups); ++i) {  // the last fills its panel
    const int position = task.groups[std::min(i, count - 1)] * group;
    const int block = task.block_ids[position / kBlockSize], slot = position % kBlockSize;
    keys[i] = pages.keys(block, task.head, slot);
    for (int j = 0; j < group; ++j) {
      values[i * group + j] = pages.values(block, task.head, slot + j);
    }
  }

  Element* const panel = reinterpret_cast<Element*>(room);
  float* const scores = room + dim * kLanes;
  const auto query = [&](int i) { return queries + i * dim; };
  for (int first = 0; first < count; first += pages.groups) {
    Fetcher ahead;
    for (int i = first + pages.groups; i < std::min(count, first + 2 * pages.groups); ++i) {
      ahead.add(keys[i], sizeof(Element) * group * dim);
    }
    for (int i = first; i < first + pages.groups; ++i) {
      ahead.add(values[i * group], sizeof(Element) * group * pages.value_stride);
    }
    join_runs(keys + first, group, dim, panel);
    score_panel(query, sharing, panel, dim, ahead, scores + first * group, kSegment);
  }

  std::fill_n(partials.data, sharing * Partials::size(partials.dim), 0.0f);
  for (int i = 0; i < sharing; ++i) {
    const ScoreRow own{scores + i * kSegment, kBlockSize};
    for (int slot = 0; slot < task.tokens; slot += kWidth) {
      store(own.data + slot, load(own.data + slot) * (scale * kLog2E));
    }
    const Slots seen{0, task.tokens};
    partials.peak(i) = find_peak(own, seen);
    partials.total(i) = soften(own, seen, partials.peak(i));
  }
  const EvenSplit tiles(sharing, kTileRows);
  for (int slot = 0; slot < task.tokens; slot += kValueRun) {
    for (int tile = 0; tile < tiles.count; ++tile) {
      const int first = tiles.start(tile);
      with_constant_rows<kTileRows>(tiles.size(tile), [&](auto rows) {
        add_values<rows()>(values + slot, std::min(kValueRun, task.tokens - slot),
                           scores + first * kSegment + slot, partials.from(first));
      });
    }
  }
}

// `partials` has those of each of the row's segments, for all of its heads.
void write_out(Partials partials, int segments, int dim, int heads, float* out) {
  if (!segments) std::fill_n(out, heads * dim, std::numeric_limits<float>::quiet_NaN());
  Merger merger;
  for (int i = 1; i < segments; ++i) {
    for (int head = 0; head < heads; ++head) {
      merger.add(partials.from(head), partials.from(size_t(i) * heads + head), false);
    }
    merger.flush();
  }
  for (int head = 0; segments && head < heads; ++head, out += dim) {
    const Partials merged = partials.from(head);
    const float scale = normalizer(merged, nullptr);
    for (int i = 0; i < dim; i += kWidth) {
      store_first(out + i, load(merged.data + i) * scale, dim - i);
    }
  }
}

template <class Element>
void attend_wave(Pool& pool, const IndexedPages<Element>& pages, const Batch& batch, int first,
                 int count, const Selection* selections, Rows qkv, float scale, Rows out) {
  const int dim = pages.head_dim, heads = out.width / dim, sharing = heads / pages.heads;
  std::vector<Task> tasks;
  std::vector<size_t> first_tasks;  // by row
  for (int row = 0; row < count; ++row) {
    const auto& [groups, tokens] = selections[row];
    first_tasks.push_back(tasks.size());
    for (int done = 0; done < tokens; done += kSegment) {
      for (int head = 0; head < pages.heads; ++head) {
        tasks.push_back({block_ids_of(batch, first + row), groups.data() + done / pages.group,
                         first + row, head, std::min(kSegment, tokens - done)});
      }
    }
  }
  const size_t each = dim * kLanes + sharing * kSegment, owned = each * pool.threads();
  const size_t kept = tasks.size() * sharing * Partials::size(pages.value_stride);
  float* const room = pool.scratch.take<float>(owned + kept);
  const Partials partials{room + owned, pages.value_stride};
  pool.for_each(int(tasks.size()), [&](int index, int thread) {
    const Task& task = tasks[index];
    attend_segment(pages, task, qkv[task.row] + task.head * sharing * dim, sharing, scale,
                   room + each * thread, partials.from(size_t(index) * sharing));
  });
  pool.for_each(count, [&](int row, int) {
    write_out(partials.from(first_tasks[row] * sharing),
              divide_up(selections[row].tokens, kSegment), dim, heads, out[first + row]);
  });
}

}  // namespace

void attend_indexed(Pool& pool, const IndexedCache& cache, const Batch& batch, Rows qkv, Rows index,
                    float scale, Rows out) {
  const int wave = std::max(kLeastWave, pool.threads());
  std::vector<Selection> selections(std::min(wave, batch.rows));
  for (int first = 0; first < batch.rows; first += wave) {
    const int count = std::min(wave, batch.rows - first);
    select_groups(pool, cache, batch, index, first, count, selections.data());
    with_pages(cache, [&](const auto& pages) {
      attend_wave(pool, pages, batch, first, count, selections.data(), qkv, scale, out);
    });
  }
}
