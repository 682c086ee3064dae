// Rotary position embedding, and the writing of keys and values into their pages.
#include "kv_layout.h"

namespace {

// A row of the rope table is head_dim / 2 cosines, then as many sines.
void rotate(float* head, const float* rope, int half) {
  for (int i = 0; i < half; i += kWidth) {
    const int count = half - i;
    const Floats cosine = load_first(rope + i, count), sine = load_first(rope + half + i, count);
    const Floats low = load_first(head + i, count), high = load_first(head + half + i, count);
    store_first(head + i, low * cosine - high * sine, count);
    store_first(head + half + i, high * cosine + low * sine, count);
  }
}

INLINE void narrow(float* to, Floats x) { store(to, x); }

// Saturates, since one infinite key would turn the rest of its sequence into NaN.
INLINE void narrow(Half* to, Floats x) {
  store(to, smaller(larger(x, splat(-65504.0f)), splat(65504.0f)));
}

template <class Element>
void store_head(const Pages<Element>& pages, Element* page, int slot, const float* key,
                const float* value) {
  for (int i = 0; i < pages.head_dim; i += kWidth) {
    Element lanes[kWidth];
    narrow(lanes, load_first(key + i, pages.head_dim - i));
    for (int lane = 0; lane < std::min(kWidth, pages.head_dim - i); ++lane) {
      page[(i + lane) * kBlockSize + slot] = lanes[lane];
    }
  }
  Element* const values = page + pages.values_offset + slot * pages.value_stride;
  for (int i = 0; i < pages.value_stride; i += kWidth) {
    narrow(values + i, load_first(value + i, pages.head_dim - i));
  }
}

}  // namespace

size_t kv_block_bytes(const KvCache& cache) {
  return with_pages(cache, [](const auto& pages) {
    return sizeof(*pages.page(0, 0)) * pages.page_size * pages.heads;
  });
}

void rope_and_store(Pool& pool, const KvCache& cache, const Batch& batch, Rows rope, Rows qkv) {
  const int dim = cache.head_dim, kv_width = cache.heads * dim;
  const EvenSplit tasks(batch.rows, 8);
  with_pages(cache, [&](const auto& pages) {
    pool.for_each(tasks.count, [&](int task, int) {
      int sequence = 0;
      for (int row = tasks.start(task); row < tasks.start(task + 1); ++row) {
        while (batch.row_starts[sequence + 1] <= row) ++sequence;
        const int position = batch.positions[row];
        const int block = batch.block_ids[batch.block_starts[sequence] + position / kBlockSize];
        float* const values = qkv[row] + qkv.width - kv_width;
        for (float* head = qkv[row]; head < values; head += dim)
          rotate(head, rope[position], dim / 2);
        for (int head = 0; head < cache.heads; ++head) {
          store_head(pages, pages.page(block, head), position % kBlockSize,
                     values - kv_width + head * dim, values + head * dim);
        }
      }
    });
  });
}
