// As bindings.h, for the kernels that read or write a cache.
#pragma once

#include "arguments.h"

// What is done to each head before it is stored or attends.
struct CheckedTurning {
  Rotation rotation{};
  HeadNorm norm{};

  // From None or (table, axes, interleaved, query_scales), and from None or (query_gain, key_gain,
  // epsilon, values).
  CheckedTurning(Arrays& arrays, PyObject* turning, PyObject* norming, int head_dim) {
    if (turning != Py_None) parse_rotation(arrays, turning, head_dim);
    if (norming == Py_None) return;
    PyObject *query, *key;
    float epsilon;
    int values;
    parse(norming, "OOfp", &query, &key, &epsilon, &values);
    norm = {arrays.vector<float>(query, head_dim), arrays.vector<float>(key, head_dim), epsilon,
            bool(values)};
  }

  void check(const CheckedBatch& batch) const {
    const bool by_axis = rotation.axes && batch.rope_positions;
    uint32_t last = by_axis ? batch.last_rope_position : batch.last_position;
    if (rotation.query_scales) last = std::max(last, batch.last_position);
    require(!rotation.table.data || last < uint32_t(rotation.table.rows),
            "a position is out of range");
  }

 private:
  void parse_rotation(Arrays& arrays, PyObject* tuple, int head_dim) {
    PyObject *angles, *columns, *scales;
    int interleaved;
    parse(tuple, "OOpO", &angles, &columns, &interleaved, &scales);
    const Rows table = arrays.table<float>(angles);
    require(table.width <= head_dim && table.width % 2 == 0,
            "the rope table does not fit the cache");
    const int32_t* axes = arrays.optional_vector<const int32_t>(columns, table.width / 2);
    for (int i = 0; axes && i < table.width / 2; ++i) {
      require(axes[i] >= 0 && axes[i] < kRopeAxes, "a rope axis is out of range");
    }
    rotation = {table, axes, bool(interleaved), arrays.optional_vector<float>(scales, table.rows)};
  }
};

inline auto bind_rope_and_store(Arrays& arrays, PyObject* args) {
  PyObject *pages, *rotation, *norm, *input;
  parse(args, "OOOO", &pages, &rotation, &norm, &input);
  const KvCache cache = arrays.kv_cache(pages);
  const CheckedTurning turning(arrays, rotation, norm, cache.head_dim);
  const Rows qkv = arrays.rows(input);
  require(qkv.width > cache.stored_width() && qkv.width % (cache.heads * cache.head_dim) == 0,
          "qkv does not fit the cache");
  return [=](Pool& pool, const CheckedBatch& batch) {
    check_rows(batch, qkv);
    const Batch own = batch.for_cache(cache);
    turning.check(batch);
    rope_and_store(pool, cache, own, turning.rotation, turning.norm, qkv);
  };
}

inline auto bind_rope_queries(Arrays& arrays, PyObject* args) {
  PyObject *pages, *rotation, *norm, *input;
  parse(args, "OOOO", &pages, &rotation, &norm, &input);
  const KvCache cache = arrays.kv_cache(pages);
  const CheckedTurning turning(arrays, rotation, norm, cache.head_dim);
  const Rows queries = arrays.rows(input);
  require(queries.width % cache.head_dim == 0, "the queries do not fit the cache");
  return [=](Pool& pool, const CheckedBatch& batch) {
    check_rows(batch, queries);
    turning.check(batch);
    rope_queries(pool, cache, batch, turning.rotation, turning.norm, queries);
  };
}

inline auto bind_attend(Arrays& arrays, PyObject* args) {
  PyObject *pages, *input, *sinks, *biases, *result;
  float scale, softcap;
  int window, causal, sees_ahead;
  parse(args, "OO(fifpp)OOO", &pages, &input, &scale, &window, &softcap, &causal, &sees_ahead,
        &sinks, &biases, &result);
  const KvCache cache = arrays.kv_cache(pages);
  const Rows qkv = arrays.rows(input), out = arrays.rows(result);
  const int heads = out.width / cache.value_dim();
  require(out.rows == qkv.rows && out.width % (cache.heads * cache.value_dim()) == 0 &&
              int64_t(heads) * cache.head_dim <= qkv.width,
          "the queries or the output do not fit the cache");
  require(scale > 0 && window >= 0 && softcap >= 0, "the scale, window and cap must be positive");
  const Rows bias = biases == Py_None ? Rows{} : arrays.rows(biases);
  require(!bias.data || (bias.rows == heads && bias.width % 2),
          "the position bias does not fit the heads");
  const float* const sunk = arrays.optional_vector<float>(sinks, heads);
  const Attention attention{scale, window, softcap, bool(causal), bool(sees_ahead), sunk, bias};
  return [=](Pool& pool, const CheckedBatch& batch) {
    check_rows(batch, qkv);
    attend(pool, cache, batch.for_cache(cache), qkv, attention, out);
  };
}

inline auto bind_convolve(Arrays& arrays, PyObject* args) {
  PyObject *place, *input, *taps, *offsets, *result;
  int activation;
  parse(args, "OOOOiO", &place, &input, &taps, &offsets, &activation, &result);
  const StateCache tails = arrays.state_cache(place);
  const Rows x = arrays.rows(input), out = arrays.rows(result, x.rows, x.width);
  const Rows weights = arrays.rows(taps);
  const int kept = tails.floats / x.width;
  require(weights.width == x.width && weights.rows > 1 && kept < kMostTaps && tails.pieces == 1 &&
              tails.floats % x.width == 0 && kept % (weights.rows - 1) == 0,
          "the convolution does not fit its input or its tail");
  require(out.data != x.data, "a convolution cannot work in place");
  const Convolution convolution{weights, arrays.optional_vector<float>(offsets, x.width),
                                known_activation(activation)};
  return [=](Pool& pool, const CheckedBatch& batch) {
    check_rows(batch, x);
    batch.check_states(tails);
    convolve(pool, tails, batch, convolution, x, out);
  };
}

// From (StatePlace, key_dim, log_rate, step_bias, step_limits). `x` holds the values, and a query
// and a key for each group of heads.
inline Recurrence parse_recurrence(Arrays& arrays, PyObject* tuple, Rows x, Rows out) {
  PyObject *place, *rates, *biases;
  int key_dim;
  float least, most;
  parse(tuple, "OiOO(ff)", &place, &key_dim, &rates, &biases, &least, &most);
  const StateCache states = arrays.state_cache(place);
  const int heads = states.pieces;
  require(key_dim > 0 && states.floats % key_dim == 0 && out.rows == x.rows &&
              out.width == int64_t(heads) * (states.floats / key_dim),
          "the output does not fit the state");
  const int shared = x.width - out.width, groups = shared / 2 / key_dim;
  require(groups > 0 && shared == 2 * groups * key_dim && heads % groups == 0,
          "the input does not fit the state");
  return {states,
          key_dim,
          {arrays.vector<float>(rates, heads), arrays.vector<float>(biases, heads), least, most}};
}

inline auto bind_delta_rule(Arrays& arrays, PyObject* args) {
  PyObject *settings, *input, *sizes, *gates, *result;
  parse(args, "OOOOO", &settings, &input, &sizes, &gates, &result);
  const Rows qkv = arrays.rows(input), out = arrays.rows(result);
  const Recurrence recurrence = parse_recurrence(arrays, settings, qkv, out);
  const Rows steps = arrays.rows(sizes, qkv.rows, recurrence.states.pieces);
  const Rows strengths = arrays.rows(gates, qkv.rows, steps.width);
  return [=](Pool& pool, const CheckedBatch& batch) {
    check_rows(batch, qkv);
    batch.check_states(recurrence.states);
    delta_rule(pool, recurrence, batch, qkv, steps, strengths, out);
  };
}

inline auto bind_mamba2(Arrays& arrays, PyObject* args) {
  PyObject *settings, *input, *sizes, *skips, *result;
  parse(args, "OOOOO", &settings, &input, &sizes, &skips, &result);
  const Rows xbc = arrays.rows(input), out = arrays.rows(result);
  const Recurrence recurrence = parse_recurrence(arrays, settings, xbc, out);
  const Rows steps = arrays.rows(sizes, xbc.rows, recurrence.states.pieces);
  const float* const skip = arrays.vector<float>(skips, steps.width);
  return [=](Pool& pool, const CheckedBatch& batch) {
    check_rows(batch, xbc);
    batch.check_states(recurrence.states);
    mamba2(pool, recurrence, batch, xbc, steps, skip, out);
  };
}
