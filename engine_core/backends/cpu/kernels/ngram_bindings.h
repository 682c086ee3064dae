// As bindings.h, for n-gram embeddings.
#pragma once

#include <numeric>

#include "arguments.h"
#include "ngrams.h"

// From an NgramHashing.
inline NgramHashing parse_hashing(PyObject* tuple) {
  PyObject *multipliers, *sizes;
  int separator;
  parse(tuple, "OOi", &multipliers, &sizes, &separator);
  const auto positive = [](PyObject* number, long long most) {
    const long long value = PyLong_AsLongLong(number);
    if (PyErr_Occurred()) throw PythonError{};
    require(value > 0 && value <= most, "a multiplier or a size is out of range");
    return value;
  };
  return {parse_each(multipliers, [&](PyObject* x) { return uint64_t(positive(x, LLONG_MAX)); }),
          parse_each(sizes, [&](PyObject* x) { return int32_t(positive(x, INT_MAX)); }), separator};
}

inline auto bind_embed_ngrams(Arrays& arrays, PyObject* args) {
  PyObject *place, *settings, *packed, *result;
  parse(args, "OOOO", &place, &settings, &packed, &result);
  const StateCache histories = arrays.state_cache(place);
  const NgramHashing hashing = parse_hashing(settings);
  const Matrix table = arrays.matrix(packed);
  const Rows out = arrays.rows(result);
  const std::vector<int32_t>& sizes = hashing.sizes;
  require(histories.pieces == 1 && hashing.multipliers.size() == size_t(histories.floats) + 1 &&
              sizes.size() % histories.floats == 0,
          "the hashing does not fit the state");
  require(std::accumulate(sizes.begin(), sizes.end(), int64_t(0)) <= table.outputs &&
              size_t(out.width) == sizes.size() * table.inputs,
          "the table does not fit the hashing or the output");
  return [=](Pool& pool, const CheckedBatch& batch) {
    check_rows(batch, out);
    batch.check_states(histories);
    embed_ngrams(pool, histories, batch, hashing, table, out);
  };
}

inline auto bind_root_scores(Arrays& arrays, PyObject* args) {
  PyObject *first, *second, *result;
  parse(args, "OOO", &first, &second, &result);
  const Rows queries = arrays.rows(first), keys = arrays.rows(second, queries.rows, queries.width);
  const Rows out = arrays.rows(result);
  require(out.rows == queries.rows && queries.width % out.width == 0,
          "the output does not fit the queries");
  return [=](Pool& pool, const CheckedBatch&) { root_scores(pool, queries, keys, out); };
}
