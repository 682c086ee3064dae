// As bindings.h, for indexed attention.
#pragma once

#include "cache_bindings.h"
#include "indexed_cache.h"

// From a format and an IndexedShape.
inline IndexedCache describe_indexed_cache(int format, PyObject* shape) {
  int heads, head_dim, index_dim, group, chosen;
  parse(shape, "iiiii", &heads, &head_dim, &index_dim, &group, &chosen);
  require(index_dim > 0 && chosen > 0 && group > 0 && kBlockSize % group == 0,
          "an index has an impossible shape");
  require(Format(format) != Format::kInt8, "an indexed cache must hold floats");
  return {Arrays::describe_kv_cache(format, heads, head_dim, 0), index_dim, group, chosen};
}

// From (what Arrays::kv_cache takes, IndexedShape).
inline IndexedCache parse_indexed_cache(Arrays& arrays, PyObject* tuple) {
  PyObject *pages, *shape;
  parse(tuple, "OO", &pages, &shape);
  const KvCache kv = arrays.kv_cache(pages);
  IndexedCache cache = describe_indexed_cache(int(kv.format), shape);
  cache.kv = kv;
  const auto memory = arrays.table<std::byte>(PyTuple_GetItem(PyTuple_GetItem(pages, 0), 0));
  require(!kv.latent && kv.data - memory.data + indexed_block_bytes(cache) <= kv.block_stride,
          "an indexed cache does not fit its pages");
  return cache;
}

inline Rows parse_index(Arrays& arrays, PyObject* array, const IndexedCache& cache, int rows) {
  const Rows index = arrays.rows(array);
  require(index.rows == rows && index.width > cache.index_dim && index.width % cache.index_dim == 0,
          "the index does not fit the cache");
  return index;
}

inline auto bind_store_indexed(Arrays& arrays, PyObject* args) {
  PyObject *pages, *rotation, *norm, *index_norm, *input, *index_input;
  parse(args, "OO!OOOO", &pages, &PyTuple_Type, &rotation, &norm, &index_norm, &input,
        &index_input);
  const IndexedCache cache = parse_indexed_cache(arrays, pages);
  const CheckedTurning turning(arrays, rotation, norm, cache.kv.head_dim);
  const CheckedTurning indexing(arrays, rotation, index_norm, cache.index_dim);
  require(!turning.rotation.query_scales, "an indexed cache does not scale queries");
  const Rows qkv = arrays.rows(input), index = parse_index(arrays, index_input, cache, qkv.rows);
  require(qkv.width > cache.kv.stored_width() && qkv.width % cache.kv.head_dim == 0,
          "qkv does not fit the cache");
  return [=](Pool& pool, const CheckedBatch& batch) {
    check_rows(batch, qkv);
    const Batch own = batch.for_cache(cache.kv);
    turning.check(batch);
    store_indexed(pool, cache, own, turning.rotation, turning.norm, indexing.norm, qkv, index);
  };
}

inline auto bind_attend_indexed(Arrays& arrays, PyObject* args) {
  PyObject *pages, *input, *index_input, *result;
  float scale;
  parse(args, "OOOfO", &pages, &input, &index_input, &scale, &result);
  const IndexedCache cache = parse_indexed_cache(arrays, pages);
  const Rows qkv = arrays.rows(input), out = arrays.rows(result);
  const Rows index = parse_index(arrays, index_input, cache, qkv.rows);
  require(out.rows == qkv.rows && out.width <= qkv.width &&
              out.width % (cache.kv.heads * cache.kv.head_dim) == 0,
          "the queries or the output do not fit the cache");
  require(scale > 0, "the scale must be positive");
  return [=](Pool& pool, const CheckedBatch& batch) {
    check_rows(batch, qkv);
    attend_indexed(pool, cache, batch.for_cache(cache.kv), qkv, index, scale, out);
  };
}
