// Each function checks one kernel's Python arguments, and gives a closure that runs it on a batch.
#pragma once

#include <cfloat>

#include "arguments.h"

inline auto bind_pack(Arrays& arrays, PyObject* args) {
  PyObject *packed, *source;
  int first;
  parse(args, "OiO", &packed, &first, &source);
  const Matrix matrix = arrays.matrix(packed);
  const auto weights = arrays.table<const std::byte>(source);
  const int item = matrix.format == Format::kFloat16 || matrix.format == Format::kBfloat16 ? 2 : 4;
  require(first >= 0 && weights.rows <= matrix.outputs - first &&
              weights.width == int64_t(item) * matrix.inputs,
          "the weights do not fit the matrix");
  return [=](Pool& pool, const CheckedBatch&) { pack(pool, matrix, first, weights); };
}

inline void check_rows(const CheckedBatch& batch, Rows rows) {
  require(batch.rows <= rows.rows, "the batch has too many rows");
}

inline auto bind_embed(Arrays& arrays, PyObject* args) {
  PyObject *packed, *result;
  float scale;
  int accumulate;
  parse(args, "OfpO", &packed, &scale, &accumulate, &result);
  const Matrix matrix = arrays.matrix(packed);
  const Rows out = arrays.table<float>(result);
  require(out.width == matrix.inputs, "the output does not fit the matrix");
  return [=](Pool& pool, const CheckedBatch& batch) {
    check_rows(batch, out);
    require(batch.last_token_id < uint32_t(matrix.outputs), "a token id is out of range");
    embed(pool, matrix, batch, scale, accumulate, out);
  };
}

// From (first_panel, down, up, scale).
inline Update parse_update(Arrays& arrays, PyObject* tuple, const Matrix& matrix) {
  PyObject *down, *up;
  Update update;
  parse(tuple, "iOOf", &update.first_panel, &down, &up, &update.scale);
  update.down = arrays.panels(down);
  update.up = arrays.panels(up);
  require(update.first_panel >= 0 && update.down.depth == matrix.inputs &&
              update.up.depth <= int64_t(update.down.count) * 16,
          "an update does not fit the matrix");
  return update;
}

inline auto bind_linear(Arrays& arrays, PyObject* args) {
  PyObject *packed, *input, *offsets, *slots, *result;
  int accumulate;
  parse(args, "OOOpOO", &packed, &input, &offsets, &accumulate, &slots, &result);
  const Matrix matrix = arrays.matrix(packed);
  const Rows x = arrays.table<float>(input), out = arrays.rows(result, x.rows, matrix.width());
  require(x.width == matrix.inputs, "the input does not fit the matrix");
  const float* bias = arrays.optional_vector<float>(offsets, matrix.outputs);
  const std::vector<Adapter> adapters = parse_each(slots, [&](PyObject* updates) {
    return parse_each(updates, [&](PyObject* one) { return parse_update(arrays, one, matrix); });
  });
  return [=](Pool& pool, const CheckedBatch& batch) {
    const Batch* const adapted = adapters.empty() ? nullptr : &batch;
    if (adapted) check_rows(batch, x);
    linear(pool, matrix, x, {bias, bool(accumulate), adapted, &adapters}, out);
  };
}

inline std::vector<Matrix> parse_alike(Arrays& arrays, PyObject* tuple, int count) {
  const auto matrices = parse_each(tuple, [&](PyObject* one) { return arrays.matrix(one); });
  require(count > 0 && int(matrices.size()) == count, "the router does not fit the experts");
  for (const Matrix& one : matrices) {
    const Matrix& first = matrices[0];
    require(one.format == first.format && one.outputs == first.outputs &&
                one.inputs == first.inputs && one.gated == first.gated,
            "the experts are not alike");
  }
  return matrices;
}

inline auto bind_mix(Arrays& arrays, PyObject* args) {
  PyObject *gate_and_up, *down, *input, *router, *result;
  int chosen, normalize;
  parse(args, "OOipOOO", &gate_and_up, &down, &chosen, &normalize, &input, &router, &result);
  const Rows x = arrays.table<float>(input), logits = arrays.table<float>(router);
  const Experts experts{parse_alike(arrays, gate_and_up, logits.width),
                        parse_alike(arrays, down, logits.width), chosen, bool(normalize)};
  const Rows out = arrays.rows(result, x.rows, experts.down[0].width());
  require(logits.rows == x.rows && x.width == experts.gate_and_up[0].inputs &&
              experts.gate_and_up[0].width() == experts.down[0].inputs,
          "the input does not fit the experts");
  require(chosen > 0 && chosen <= logits.width && x.rows <= INT_MAX / chosen,
          "the number of chosen experts is out of range");
  return [=](Pool& pool, const CheckedBatch&) { mix(pool, experts, x, logits, out); };
}

inline auto bind_rms_norm(Arrays& arrays, PyObject* args) {
  PyObject *input, *gains, *result;
  float epsilon;
  int accumulate;
  parse(args, "OOfpO", &input, &gains, &epsilon, &accumulate, &result);
  const Rows x = arrays.table<float>(input), out = arrays.rows(result, x.rows, x.width);
  const float* gain = arrays.vector<float>(gains, x.width);
  return
      [=](Pool& pool, const CheckedBatch&) { rms_norm(pool, x, gain, epsilon, accumulate, out); };
}

inline auto bind_layer_norm(Arrays& arrays, PyObject* args) {
  PyObject *input, *gains, *offsets, *result;
  float epsilon;
  parse(args, "OOOfO", &input, &gains, &offsets, &epsilon, &result);
  const Rows x = arrays.table<float>(input), out = arrays.rows(result, x.rows, x.width);
  const float* gain = arrays.vector<float>(gains, x.width);
  const float* bias = arrays.vector<float>(offsets, x.width);
  return [=](Pool& pool, const CheckedBatch&) { layer_norm(pool, x, gain, bias, epsilon, out); };
}

inline auto bind_softcap(Arrays& arrays, PyObject* args) {
  PyObject* input;
  float cap;
  parse(args, "Of", &input, &cap);
  const Rows x = arrays.table<float>(input);
  require(cap > 0, "the cap must be positive");
  return [=](Pool& pool, const CheckedBatch&) { softcap(pool, x, cap); };
}

// The width of the queries, which come before the keys and the values in a row.
inline int query_width(const KvCache& cache, Rows qkv) {
  const int kv_width = cache.heads * cache.head_dim;
  require(qkv.width > 2 * kv_width && qkv.width % kv_width == 0, "qkv does not fit the cache");
  return qkv.width - 2 * kv_width;
}

// From None or (table, axes).
inline Rotation parse_rotation(Arrays& arrays, PyObject* tuple, int head_dim) {
  if (tuple == Py_None) return {};
  PyObject *angles, *columns;
  parse(tuple, "OO", &angles, &columns);
  const Rows table = arrays.table<float>(angles);
  require(table.width <= head_dim && table.width % 2 == 0, "the rope table does not fit the cache");
  const int32_t* axes = arrays.optional_vector<const int32_t>(columns, table.width / 2);
  for (int i = 0; axes && i < table.width / 2; ++i) {
    require(axes[i] >= 0 && axes[i] < kRopeAxes, "a rope axis is out of range");
  }
  return {table, axes};
}

// From None or (query_gain, key_gain, epsilon).
inline HeadNorm parse_norm(Arrays& arrays, PyObject* tuple, int head_dim) {
  if (tuple == Py_None) return {};
  PyObject *query, *key;
  float epsilon;
  parse(tuple, "OOf", &query, &key, &epsilon);
  return {arrays.vector<float>(query, head_dim), arrays.vector<float>(key, head_dim), epsilon};
}

inline auto bind_rope_and_store(Arrays& arrays, PyObject* args) {
  PyObject *pages, *turning, *norming, *input;
  parse(args, "OOOO", &pages, &turning, &norming, &input);
  const KvCache cache = arrays.kv_cache(pages);
  const Rotation rotation = parse_rotation(arrays, turning, cache.head_dim);
  const HeadNorm norm = parse_norm(arrays, norming, cache.head_dim);
  const Rows qkv = arrays.table<float>(input);
  query_width(cache, qkv);
  return [=](Pool& pool, const CheckedBatch& batch) {
    check_rows(batch, qkv);
    const Batch own = batch.for_cache(cache);
    const bool by_axis = rotation.axes && batch.rope_positions;
    const uint32_t last = by_axis ? batch.last_rope_position : batch.last_position;
    require(rotation.table.width == 0 || last < uint32_t(rotation.table.rows),
            "a position is out of range");
    rope_and_store(pool, cache, own, rotation, norm, qkv);
  };
}

inline auto bind_attend(Arrays& arrays, PyObject* args) {
  PyObject *pages, *input, *result;
  float scale, softcap;
  int window, causal;
  parse(args, "OO(fifp)O", &pages, &input, &scale, &window, &softcap, &causal, &result);
  const KvCache cache = arrays.kv_cache(pages);
  const Rows qkv = arrays.table<float>(input);
  const Rows out = arrays.rows(result, qkv.rows, query_width(cache, qkv));
  require(scale > 0 && window >= 0 && softcap >= 0, "the scale, window and cap must be positive");
  require(causal || window == 0, "only causal attention has a window");
  return [=](Pool& pool, const CheckedBatch& batch) {
    check_rows(batch, qkv);
    attend(pool, cache, batch.for_cache(cache), qkv, {scale, window, softcap, bool(causal)}, out);
  };
}

inline auto bind_sample(Arrays& arrays, PyObject* args) {
  PyObject *input, *settings, *result;
  parse(args, "OOO", &input, &settings, &result);
  const Rows logits = arrays.table<float>(input);
  const Draw* draws = arrays.vector<const Draw>(settings, logits.rows);
  int32_t* token_ids = arrays.vector<int32_t>(result, logits.rows);
  for (int row = 0; row < logits.rows; ++row) {
    const Draw& draw = draws[row];
    require(draw.temperature >= 0 && draw.temperature <= FLT_MAX && draw.min_p <= 1,
            "a draw is out of range");
  }
  return [=](Pool& pool, const CheckedBatch&) { sample(pool, logits, draws, token_ids); };
}

inline auto bind_score(Arrays& arrays, PyObject* args) {
  PyObject *input, *chosen, *logprobs, *ranks, *top_ids, *top_logprobs;
  parse(args, "OO(OOOO)", &input, &chosen, &logprobs, &ranks, &top_ids, &top_logprobs);
  const Rows logits = arrays.table<float>(input);
  const int32_t* token_ids = arrays.vector<const int32_t>(chosen, logits.rows);
  const auto top = arrays.table<int32_t>(top_ids);
  require(top.rows == logits.rows && top.width <= logits.width, "too many top tokens");
  for (int row = 0; row < logits.rows; ++row) {
    require(uint32_t(token_ids[row]) < uint32_t(logits.width), "a token id is out of range");
  }
  const Scores scores{arrays.vector<float>(logprobs, top.rows),
                      arrays.vector<int32_t>(ranks, top.rows), top,
                      arrays.rows(top_logprobs, top.rows, top.width)};
  return [=](Pool& pool, const CheckedBatch&) { score(pool, logits, token_ids, scores); };
}
