// A mixture of experts.
//
// Choices are grouped by expert, so that its weights are read once, and all the experts share each
// product's threads. A row's results are then added from its likeliest expert down, an order that
// depends on that row alone.
#include <numeric>

#include "linear.h"
#include "routing.h"
#include "vector_math.h"

namespace {

std::vector<Share> shares(const std::vector<Matrix>& matrices, const float* biases,
                          const std::vector<int>& starts) {
  std::vector<Share> found;
  for (size_t expert = 0; expert < matrices.size(); ++expert) {
    if (starts[expert] == starts[expert + 1]) continue;
    const float* const bias = biases ? biases + expert * matrices[0].outputs : nullptr;
    found.push_back({matrices[expert].data, bias, starts[expert], starts[expert + 1]});
  }
  return found;
}

}  // namespace

void mix(Pool& pool, const Experts& experts, const Routing& routing, Rows x, Rows router_logits,
         bool accumulate, Rows out) {
  const int chosen = routing.chosen, total = x.rows * chosen;
  std::vector<Choice> choices(total);
  route(pool, routing, router_logits, {choices.data(), x.rows, chosen});

  // A choice's place is its row in the products.
  std::vector<int> starts(router_logits.width + 1), places(total), sources(total);
  for (int i = 0; i < total; ++i) places[i] = starts[choices[i].expert + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int i = 0; i < total; ++i) {
    places[i] += starts[choices[i].expert];
    sources[places[i]] = i / chosen;
  }

  const Matrix &widening = experts.gate_and_up[0], &narrowing = experts.down[0];
  float* const memory =
      pool.between_products.take<float>(size_t(total) * (narrowing.inputs + out.width));
  const Rows inner{memory, total, narrowing.inputs}, results{inner[total], total, out.width};
  multiply(pool, {widening,
                  shares(experts.gate_and_up, experts.up_bias, starts),
                  x,
                  sources.data(),
                  inner,
                  {}});
  multiply(
      pool,
      {narrowing, shares(experts.down, experts.down_bias, starts), inner, nullptr, results, {}});

  for_each_row(pool, x.rows, [&](int row) {
    for (int i = 0; i < out.width; i += kWidth) {
      Floats sum = {};
      for (int own = row * chosen; own < (row + 1) * chosen; ++own) {
        add_product(sum, splat(choices[own].weight),
                    load_first(results[places[own]] + i, out.width - i));
      }
      deliver(out[row] + i, sum, out.width - i, accumulate);
    }
  });
}
