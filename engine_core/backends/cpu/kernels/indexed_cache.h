// The cache of a layer that attends only to the groups of tokens that an index chooses.
//
// A block has a page for each head as in kv_layout.h, but the keys of a group lie together, as
// [head_dim][the group's slots], so that reading one group touches no other. The index follows:
//
//   | the groups' keys [index_dim][groups] | the tokens' keys [16][index_dim] | rope positions |
//
// The tokens' keys, and the rope position of each group's first token, are kept so that a group can
// be completed in a later step, and completed again after a wrong guess.
#pragma once

#include "kv_layout.h"

// See IndexedShape in the backend interface.
struct IndexedCache {
  KvCache kv;
  int index_dim, group, chosen;
};

template <class Element>
struct IndexedPages : Pages<Element> {
  int index_dim, group, chosen, groups;  // the last is of a block
  int group_keys_size, token_stride;

  IndexedPages(const Pages<Element>& pages, const IndexedCache& cache)
      : Pages<Element>(pages),
        index_dim(cache.index_dim),
        group(cache.group),
        chosen(cache.chosen),
        groups(kBlockSize / group),
        group_keys_size(round_up(index_dim * groups, kStripWidth)),
        token_stride(round_up(index_dim, kLanes)) {
    this->shelved = false;
  }

  Element* keys(int block, int head, int slot) const {
    return this->page(block, head) + slot / group * group * this->head_dim + slot % group;
  }
  Element* values(int block, int head, int slot) const {
    return this->page(block, head) + this->values_offset + slot * this->value_stride;
  }
  Element* group_keys(int block) const { return this->page(block, this->heads); }
  Element* token_key(int block, int slot) const {
    return group_keys(block) + group_keys_size + slot * token_stride;
  }
  std::byte* rope_position(int block, int slot) const {
    return reinterpret_cast<std::byte*>(token_key(block, kBlockSize)) + slot / group * kRopeBytes;
  }
  size_t block_bytes() const {
    const size_t index = group_keys_size + kBlockSize * token_stride;
    return (size_t(this->heads) * this->page_size + index) * sizeof(Element) +
           round_up(groups * kRopeBytes, kCacheLine);
  }

  static constexpr int kRopeBytes = kRopeAxes * sizeof(int32_t);
};

template <class Body>
auto with_pages(const IndexedCache& cache, Body body) {
  return with_float_pages(cache.kv,
                          [&](const auto& pages) { return body(IndexedPages(pages, cache)); });
}

// The groups that one row attends to, in order. The last may be the incomplete one that it is in.
struct Selection {
  std::vector<int32_t> groups;
  int tokens = 0;  // 0 if a score was NaN
};

// indexed_store.cpp
size_t indexed_block_bytes(const IndexedCache& cache);
void store_indexed(Pool& pool, const IndexedCache& cache, const Batch& batch,
                   const Rotation& rotation, const HeadNorm& norm, const HeadNorm& index_norm,
                   Rows qkv, Rows index);

// selection.cpp: for `count` rows from `first` on.
void select_groups(Pool& pool, const IndexedCache& cache, const Batch& batch, Rows index, int first,
                   int count, Selection* selections);

// indexed_attention.cpp
void attend_indexed(Pool& pool, const IndexedCache& cache, const Batch& batch, Rows qkv, Rows index,
                    float scale, Rows out);
