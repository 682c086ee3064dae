// Writes keys and values into an indexed cache, and the key of each group that a batch completes.
#include "indexed_cache.h"

namespace {

void norm_and_rotate(Pool& pool, const Batch& batch, const Rotation& rotation, const float* gain,
                     float epsilon, int dim, Rows heads) {
  KvCache shape{};
  shape.head_dim = dim;
  rope_queries(pool, shape, batch, rotation, {gain, nullptr, epsilon, false}, heads);
}

template <class Element>
void store_row(const float* from, int count, Element* to, int padded) {
  for (int i = 0; i < padded; i += kWidth) narrow(to + i, load_first(from + i, count - i));
}

template <class Element>
void store_tokens(Pool& pool, const IndexedPages<Element>& pages, const Batch& batch, Rows keys,
                  Rows values, Rows index_keys) {
  const int dim = pages.head_dim;
  for_each_row(pool, batch.rows, [&](int row) {
    const int32_t position = batch.positions[row], plain[] = {position, position, position};
    const int block = block_ids_of(batch, row)[position / kBlockSize], slot = position % kBlockSize;
    for (int head = 0; head < pages.heads; ++head) {
      store_column(keys[row] + head * dim, dim, pages.keys(block, head, slot), pages.group);
      store_row(values[row] + head * dim, dim, pages.values(block, head, slot), pages.value_stride);
    }
    store_row(index_keys[row], pages.index_dim, pages.token_key(block, slot), pages.token_stride);
    if (slot % pages.group) return;
    const int32_t* const rope = batch.rope_positions;
    std::memcpy(pages.rope_position(block, slot), rope ? rope + row * kRopeAxes : plain,
                pages.kRopeBytes);
  });
}

// A group's key comes from its tokens' keys as they were stored, even those of this batch.
template <class Element>
void store_groups(Pool& pool, const IndexedPages<Element>& pages, const Batch& batch,
                  const Rotation& rotation, const HeadNorm& norm) {
  std::vector<int32_t> blocks, positions;  // of each one's first token
  for (int row = 0; row < batch.rows; ++row) {
    if ((batch.positions[row] + 1) % pages.group) continue;
    blocks.push_back(block_ids_of(batch, row)[batch.positions[row] / kBlockSize]);
    positions.push_back(batch.positions[row] + 1 - pages.group);
  }
  const int count = int(blocks.size()), dim = pages.index_dim, stride = pages.token_stride;
  if (!count) return;
  const Rows means{pool.between_products.take<float>(size_t(count) * stride), count, dim, stride};
  std::vector<int32_t> rope_positions(size_t(count) * kRopeAxes);
  for_each_row(pool, count, [&](int index) {
    const int block = blocks[index], first = positions[index] % kBlockSize;
    for (int i = 0; i < stride; i += kWidth) {
      Floats sum = {};
      for (int slot = first; slot < first + pages.group; ++slot) {
        sum += load(pages.token_key(block, slot) + i);
      }
      store(means[index] + i, sum / float(pages.group));
    }
    std::memcpy(&rope_positions[size_t(index) * kRopeAxes], pages.rope_position(block, first),
                pages.kRopeBytes);
  });
  // A page holds rubbish if the caller never stored the group's first token.
  for (int32_t& each : rope_positions) each = std::clamp(each, 0, rotation.table.rows - 1);

  Batch firsts{};
  firsts.rows = count;
  firsts.positions = positions.data();
  firsts.rope_positions = rope_positions.data();
  norm_and_rotate(pool, firsts, rotation, norm.key_gain, norm.epsilon, dim, means);
  for_each_row(pool, count, [&](int index) {
    const int column = positions[index] % kBlockSize / pages.group;
    store_column(means[index], dim, pages.group_keys(blocks[index]) + column, pages.groups);
  });
}

}  // namespace

size_t indexed_block_bytes(const IndexedCache& cache) {
  return with_pages(cache, [](const auto& pages) { return pages.block_bytes(); });
}

void store_indexed(Pool& pool, const IndexedCache& cache, const Batch& batch,
                   const Rotation& rotation, const HeadNorm& norm, const HeadNorm& index_norm,
                   Rows qkv, Rows index) {
  const int dim = cache.kv.head_dim, width = cache.kv.heads * dim, queries = qkv.width - 2 * width;
  const int index_queries = index.width - cache.index_dim;
  const Rows keys = qkv.columns(queries, width), values = qkv.columns(queries + width, width);
  norm_and_rotate(pool, batch, rotation, norm.query_gain, norm.epsilon, dim,
                  qkv.columns(0, queries));
  norm_and_rotate(pool, batch, rotation, norm.key_gain, norm.epsilon, dim, keys);
  norm_and_rotate(pool, batch, rotation, index_norm.query_gain, index_norm.epsilon, cache.index_dim,
                  index.columns(0, index_queries));
  with_pages(cache, [&](const auto& pages) {
    store_tokens(pool, pages, batch, keys, values, index.columns(index_queries, cache.index_dim));
    store_groups(pool, pages, batch, rotation, index_norm);
  });
}
