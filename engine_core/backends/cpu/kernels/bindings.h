// Each function checks one kernel's Python arguments, and gives a closure that runs it on a batch.
#pragma once

#include <cfloat>
#include <numeric>

#include "arguments.h"
#include "fitting.h"

inline auto bind_pack(Arrays& arrays, PyObject* args) {
  PyObject *packed, *fields;
  int index, first, floats;
  parse(args, "OiiOi", &packed, &index, &first, &fields, &floats);
  require(floats >= 0 && floats < int(Format::kInt8), "unknown type of floats");
  const Matrix matrix = arrays.matrix(packed);
  require(index >= 0 && size_t(index) < matrix.parts.size(), "there is no such part");
  const Part part = matrix.parts[index];
  auto found = parse_each(fields, [&](PyObject* array) {
    return array == Py_None ? SourceRows::Bytes{} : arrays.table<const std::byte>(array);
  });
  found.resize(9, SourceRows::Bytes{});
  const SourceRows source{found[0], found[1], found[2], found[3], found[4],
                          found[5], found[6], found[7], found[8], Format(floats)};
  require(first >= 0 && source.codes.rows <= part.packing->outputs - first &&
              part.packing->takes(source),
          "the weights do not fit the matrix");
  std::byte* const data = matrix.data + part.offset;
  return [=](Pool& pool, const CheckedBatch&) { pack(pool, *part.packing, data, first, source); };
}

inline auto bind_fit(Arrays& arrays, PyObject* args) {
  PyObject *source, *column_scales, *codes, *scales, *offsets, *factors, *offset_factors;
  int bits, rotation;
  parse(args, "OiiO(OOOOO)", &source, &bits, &rotation, &column_scales, &codes, &scales, &offsets,
        &factors, &offset_factors);
  const auto weights = arrays.table<const float>(source);
  require(bits > 0 && bits <= 8, "a code has 1 to 8 bits");
  require(!rotation || (rotation >= 16 && std::gcd(kFittedBlock, weights.width) % rotation == 0),
          "the rotation does not fit the weights");
  const auto one_for_each = [&](int inputs, auto table) {
    require(table.rows == weights.rows && table.width == (weights.width - 1) / inputs + 1,
            "an array has the wrong shape");
    return table;
  };
  const FittedRows out{bits,
                       rotation,
                       arrays.vector<const float>(column_scales, weights.width),
                       one_for_each(1, arrays.table<uint8_t>(codes)),
                       one_for_each(kFittedRun, arrays.table<uint8_t>(factors)),
                       one_for_each(kFittedRun, arrays.table<uint8_t>(offset_factors)),
                       one_for_each(kFittedBlock, arrays.table<uint16_t>(scales)),
                       one_for_each(kFittedBlock, arrays.table<uint16_t>(offsets))};
  return [=](Pool& pool, const CheckedBatch&) { fit(pool, weights, out); };
}

inline auto bind_embed(Arrays& arrays, PyObject* args) {
  PyObject *packed, *result;
  float scale;
  int accumulate;
  parse(args, "OfpO", &packed, &scale, &accumulate, &result);
  const Matrix matrix = arrays.matrix(packed);
  const Rows out = arrays.rows(result);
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
  const Rows x = arrays.rows(input), out = arrays.rows(result, x.rows, matrix.width());
  require(x.width == matrix.inputs, "the input does not fit the matrix");
  const float* bias = arrays.optional_vector<float>(offsets, matrix.outputs);
  const std::vector<Adapter> adapters = parse_each(slots, [&](PyObject* updates) {
    return parse_each(updates, [&](PyObject* one) { return parse_update(arrays, one, matrix); });
  });
  return [=](Pool& pool, const CheckedBatch& batch) {
    const Batch* const adapted = adapters.empty() ? nullptr : &batch;
    if (adapted) check_rows(batch, x);
    linear(pool, matrix, x, bias, {bool(accumulate), adapted, &adapters}, out);
  };
}

inline std::vector<Matrix> parse_alike(Arrays& arrays, PyObject* tuple) {
  const auto matrices = parse_each(tuple, [&](PyObject* one) { return arrays.matrix(one); });
  require(!matrices.empty(), "a matrix is needed");
  const auto parts = [&](size_t index) {
    return PyTuple_GetItem(PyTuple_GetItem(tuple, Py_ssize_t(index)), 1);
  };
  for (size_t i = 0; i < matrices.size(); ++i) {
    require(matrices[i].inputs == matrices[0].inputs && matrices[i].gated == matrices[0].gated &&
                PyObject_RichCompareBool(parts(i), parts(0), Py_EQ) == 1,
            "the matrices are not alike");
  }
  return matrices;
}

inline auto bind_linear_by_head(Arrays& arrays, PyObject* args) {
  PyObject *packed, *input, *result;
  parse(args, "OOO", &packed, &input, &result);
  const std::vector<Matrix> matrices = parse_alike(arrays, packed);
  const int heads = int(matrices.size());
  const Rows x = arrays.rows(input), out = arrays.rows(result);
  const int rest = x.width / heads - matrices[0].inputs;
  require(x.rows == out.rows && x.width % heads == 0 && rest >= 0 &&
              out.width == int64_t(heads) * (matrices[0].width() + rest),
          "the heads do not fit the matrices");
  return [=](Pool& pool, const CheckedBatch&) { linear_by_head(pool, matrices, x, out); };
}

// From (chosen, normalize, sigmoid, groups, chosen_groups, epsilon, scale, bias, expert_scales).
inline Routing parse_routing(Arrays& arrays, PyObject* tuple, int count) {
  PyObject *bias, *scales;
  Routing routing;
  int normalize, sigmoid;
  parse(tuple, "ippiiffOO", &routing.chosen, &normalize, &sigmoid, &routing.groups,
        &routing.chosen_groups, &routing.epsilon, &routing.scale, &bias, &scales);
  routing.normalize = normalize;
  routing.sigmoid = sigmoid;
  routing.bias = arrays.optional_vector<float>(bias, count);
  routing.expert_scales = arrays.optional_vector<float>(scales, count);
  require(routing.chosen_groups > 0 && routing.chosen_groups <= routing.groups &&
              count % routing.groups == 0 &&
              (routing.groups < count || routing.chosen_groups == routing.groups),
          "the groups do not fit the experts");
  require(routing.chosen > 0 && routing.chosen <= count / routing.groups * routing.chosen_groups,
          "the number of chosen experts is out of range");
  return routing;
}

inline auto bind_mix(Arrays& arrays, PyObject* args) {
  PyObject *gate_and_up, *down, *up_bias, *down_bias, *choosing, *input, *router, *result;
  int accumulate;
  parse(args, "(OOOO)OOOpO", &gate_and_up, &down, &up_bias, &down_bias, &choosing, &input, &router,
        &accumulate, &result);
  Experts experts{parse_alike(arrays, gate_and_up), parse_alike(arrays, down), nullptr, nullptr};
  const Matrix widening = experts.gate_and_up[0], narrowing = experts.down[0];
  const int count = int(experts.down.size());
  require(int(experts.gate_and_up.size()) == count && widening.width() == narrowing.inputs &&
              std::max(widening.outputs, narrowing.outputs) <= INT_MAX / count,
          "the experts' matrices do not fit each other");
  experts.up_bias = arrays.optional_vector<float>(up_bias, count * widening.outputs);
  experts.down_bias = arrays.optional_vector<float>(down_bias, count * narrowing.outputs);
  const Routing routing = parse_routing(arrays, choosing, count);
  const Rows x = arrays.rows(input), logits = arrays.rows(router, x.rows, count);
  const Rows out = arrays.rows(result, x.rows, narrowing.width());
  require(x.width == widening.inputs && x.rows <= INT_MAX / routing.chosen,
          "the input does not fit the experts");
  return [=](Pool& pool, const CheckedBatch&) {
    mix(pool, experts, routing, x, logits, accumulate, out);
  };
}

inline auto bind_rms_norm(Arrays& arrays, PyObject* args) {
  PyObject *input, *gains, *result;
  float epsilon;
  int accumulate;
  parse(args, "OOfpO", &input, &gains, &epsilon, &accumulate, &result);
  const Rows x = arrays.rows(input), out = arrays.rows(result, x.rows, x.width);
  const float* gain = arrays.vector<float>(gains, x.width);
  return
      [=](Pool& pool, const CheckedBatch&) { rms_norm(pool, x, gain, epsilon, accumulate, out); };
}

inline auto bind_grouped_norm(Arrays& arrays, PyObject* args) {
  PyObject *input, *gains, *gates, *result;
  float epsilon;
  int groups, gate_first;
  parse(args, "OOfiOpO", &input, &gains, &epsilon, &groups, &gates, &gate_first, &result);
  const Rows x = arrays.rows(input), out = arrays.rows(result, x.rows, x.width);
  const Rows gain = arrays.table<float>(gains);
  require(groups > 0 && x.width % groups == 0 && gain.rows == 1 &&
              (gain.width == x.width || gain.width == x.width / groups),
          "the groups or the gain do not fit the input");
  const Rows gate = gates == Py_None ? Rows{} : arrays.rows(gates, x.rows, x.width);
  const GroupedNorm norm{gain, gate, epsilon, groups, bool(gate_first)};
  return [=](Pool& pool, const CheckedBatch&) { grouped_norm(pool, x, norm, out); };
}

inline auto bind_layer_norm(Arrays& arrays, PyObject* args) {
  PyObject *input, *gains, *offsets, *result;
  float epsilon;
  parse(args, "OOOfO", &input, &gains, &offsets, &epsilon, &result);
  const Rows x = arrays.rows(input), out = arrays.rows(result, x.rows, x.width);
  const float* gain = arrays.vector<float>(gains, x.width);
  const float* bias = arrays.vector<float>(offsets, x.width);
  return [=](Pool& pool, const CheckedBatch&) { layer_norm(pool, x, gain, bias, epsilon, out); };
}

inline auto bind_softcap(Arrays& arrays, PyObject* args) {
  PyObject* input;
  float cap;
  parse(args, "Of", &input, &cap);
  const Rows x = arrays.rows(input);
  require(cap > 0, "the cap must be positive");
  return [=](Pool& pool, const CheckedBatch&) { softcap(pool, x, cap); };
}

inline auto bind_multiply(Arrays& arrays, PyObject* args) {
  PyObject *input, *by, *result;
  int number, accumulate;
  parse(args, "OOipO", &input, &by, &number, &accumulate, &result);
  const Rows x = arrays.rows(input), out = arrays.rows(result, x.rows, x.width);
  const Activation activation = known_activation(number);
  Rows factors = arrays.rows(by);
  if (factors.rows == 1 && factors.width == 1) factors = {factors.data, x.rows, 1, 0};
  require(factors.rows == x.rows && (factors.width == x.width || factors.width == 1),
          "the factor does not fit the input");
  return [=](Pool& pool, const CheckedBatch&) {
    multiply(pool, x, factors, activation, accumulate, out);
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
  const Rows likeliest = arrays.table<float>(top_logprobs);  // which may have no columns
  require(likeliest.rows == top.rows && likeliest.width == top.width,
          "an array has the wrong shape");
  const Scores scores{arrays.vector<float>(logprobs, top.rows),
                      arrays.vector<int32_t>(ranks, top.rows), top, likeliest};
  return [=](Pool& pool, const CheckedBatch&) { score(pool, logits, token_ids, scores); };
}
