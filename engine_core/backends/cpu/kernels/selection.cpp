// Scores the groups of a row's context by its index queries, and chooses the best.
//
// A score depends on the row and the group alone, and among equal scores the earliest group wins.
// So the choice is the same in any batch.
#include <functional>

#include "indexed_cache.h"
#include "key_panels.h"
#include "vector_math.h"

namespace {

constexpr int kTaskGroups = 256;

// Some rows of one sequence, and some of the groups that the last of them has completed.
struct Task {
  const int32_t* block_ids;
  int first_row, rows, first_group, end_group;
};

template <class Element>
void score_groups(const IndexedPages<Element>& pages, const Task& task, Rows queries, float* room,
                  Rows scores) {
  const int dim = pages.index_dim, heads = queries.width / dim;
  const int last_block = (task.end_group - 1) / pages.groups;
  const auto keys = [&](int block) {
    return pages.group_keys(task.block_ids[std::min(block, last_block)]);
  };
  const auto query = [&](int i) { return queries[task.first_row + i / heads] + i % heads * dim; };
  Element* const panel = reinterpret_cast<Element*>(room);
  float* const products = room + dim * kLanes;
  for (int first = task.first_group; first < task.end_group; first += kLanes) {
    const Element* runs[kLanes];
    Fetcher ahead;
    for (int i = 0, block = first / pages.groups; i < pages.group; ++i, ++block) {
      runs[i] = keys(block);
      ahead.add(keys(block + 2 * pages.group), sizeof(Element) * dim * pages.groups);
    }
    join_runs(runs, pages.groups, dim, panel);
    score_panel(query, task.rows * heads, panel, dim, ahead, products, kLanes);
    for (int row = 0; row < task.rows; ++row) {
      for (int lane = 0; lane < kLanes; lane += kWidth) {
        Floats sum = {};
        for (int head = 0; head < heads; ++head) {
          sum += relu(load(products + (row * heads + head) * kLanes + lane));
        }
        store(scores[task.first_row + row] + first + lane, sum);
      }
    }
  }
}

// Adds the best `chosen` of more than that many, in order. Returns false if a score is NaN.
bool choose(const float* scores, int count, int chosen, std::vector<int32_t>& groups) {
  // No score is negative, so their bits sort as they do. The leading ones make a histogram.
  constexpr int kShift = 19, kBins = 1 << (31 - kShift);
  const auto bits = [&](int i) { return read<uint32_t>(scores + i) & 0x7fffffff; };
  int bins[kBins] = {};
  uint32_t highest = 0;
  for (int i = 0; i < count; ++i) {
    ++bins[bits(i) >> kShift];
    highest = std::max(highest, bits(i));
  }
  if (highest > read<uint32_t>(&kInfinity)) return false;
  uint32_t bin = highest >> kShift;
  int wanted = chosen;  // from that bin
  while (bins[bin] < wanted) wanted -= bins[bin--];

  std::vector<uint32_t> close;
  for (int i = 0; i < count; ++i) {
    if (bits(i) >> kShift < bin) continue;
    groups.push_back(i);
    if (bits(i) >> kShift == bin) close.push_back(bits(i));
  }
  const auto last = close.begin() + (wanted - 1);
  std::nth_element(close.begin(), last, close.end(), std::greater());
  auto ties = std::count(close.begin(), last + 1, *last);
  int kept = 0;
  for (const int32_t i : groups) {
    if (bits(i) > *last || (bits(i) == *last && ties-- > 0)) groups[kept++] = i;
  }
  groups.resize(kept);
  return true;
}

}  // namespace

void select_groups(Pool& pool, const IndexedCache& cache, const Batch& batch, Rows index, int first,
                   int count, Selection* selections) {
  const int dim = cache.index_dim, heads = index.width / dim - 1;
  const int32_t* const positions = batch.positions + first;
  const auto complete = [&](int row) { return (positions[row] + 1) / cache.group; };
  std::vector<Task> tasks;
  int most = 0;
  for (int row = 0, end = 1; row < count; row = end++) {
    if (complete(row) <= cache.chosen) continue;
    const int32_t* const block_ids = block_ids_of(batch, first + row);
    while (end < count && positions[end] == positions[end - 1] + 1 &&
           block_ids_of(batch, first + end) == block_ids) {
      ++end;
    }
    const int groups = complete(end - 1);
    for (int group = 0; group < groups; group += kTaskGroups) {
      tasks.push_back({block_ids, row, end - row, group, std::min(groups, group + kTaskGroups)});
    }
    most = std::max(most, round_up(groups, kLanes));
  }

  const size_t each = (dim + size_t(count) * heads) * kLanes, owned = each * pool.threads();
  float* const room = pool.scratch.take<float>(owned + size_t(count) * most);
  const Rows scores{room + owned, count, most};
  const Rows queries{index[first], count, heads * dim, index.stride};
  with_pages(cache, [&](const auto& pages) {
    pool.for_each(int(tasks.size()), [&](int task, int thread) {
      score_groups(pages, tasks[task], queries, room + each * thread, scores);
    });
  });

  pool.for_each(count, [&](int row, int) {
    std::vector<int32_t>& groups = selections[row].groups;
    const int tail = (positions[row] + 1) % cache.group;
    groups.clear();
    selections[row].tokens = 0;
    if (complete(row) <= cache.chosen) {
      for (int group = 0; group < complete(row); ++group) groups.push_back(group);
    } else if (!choose(scores[row], complete(row), cache.chosen, groups)) {
      return;
    }
    selections[row].tokens = int(groups.size()) * cache.group + tail;
    if (tail) groups.push_back(complete(row));
  });
}
