#include "routing.h"

#include "vector_math.h"

namespace {

// The indices of the `most` highest merits, the highest first and the lowest index among equals.
void choose(const float* merits, int count, int most, Choice* choices) {
  for (int index = 0, held = 0; index < count; ++index) {
    int at = held;
    while (at > 0 && merits[index] > merits[choices[at - 1].expert]) --at;
    if (at == most) continue;
    held = std::min(held + 1, most);
    std::copy_backward(choices + at, choices + held - 1, choices + held);
    choices[at].expert = index;
  }
}

// Takes every merit from the experts of the groups that are passed over.
void keep_best_groups(const Routing& routing, int count, float* merits, float* sums) {
  const int size = count / routing.groups;
  for (int group = 0; group < routing.groups; ++group) {
    const float* const own = merits + group * size;
    Choice best[2];
    choose(own, size, 2, best);
    sums[group] = own[best[0].expert] + own[best[1].expert];
  }
  for (int group = 0; group < routing.groups; ++group) {
    int better = 0;
    for (int other = 0; other < routing.groups; ++other) {
      better += other < group ? sums[other] >= sums[group] : sums[other] > sums[group];
    }
    if (better >= routing.chosen_groups) std::fill_n(merits + group * size, size, -kInfinity);
  }
}

// Gives what the scores must still be divided by, which is NaN if a logit is.
float score_experts(const Routing& routing, const float* logits, int count, float* scores) {
  const auto logit = [&](int i) { return load_first(logits + i, count - i, -kInfinity); };
  const float peak = routing.sigmoid ? 0 : max_over(count, logit);
  const float sum = sum_over(count, [&](int i) {
    const Floats values = routing.sigmoid ? sigmoid(logit(i)) : exponential(logit(i) - peak);
    store(scores + i, values);
    return values;
  });
  return routing.sigmoid && sum == sum ? 1 : sum;
}

// `work` has room for three rows of logits, each padded to whole lanes.
void route_row(const Routing& routing, const float* logits, int count, float* work,
               Choice* choices) {
  const int padded = round_up(count, kLanes);
  float *const scores = work, *const merits = work + padded;
  const float divisor = score_experts(routing, logits, count, scores);
  const bool grouped = routing.chosen_groups < routing.groups;
  if (routing.bias || grouped) {
    for (int i = 0; i < count; i += kWidth) {
      const Floats bias = routing.bias ? load_first(routing.bias + i, count - i) : Floats{};
      store(merits + i, load(scores + i) / divisor + bias);
    }
    if (grouped) keep_best_groups(routing, count, merits, merits + padded);
    choose(merits, count, routing.chosen, choices);
  } else {
    choose(logits, count, routing.chosen, choices);  // which rounding has not made equal
  }
  float of_chosen = 0;
  for (int i = 0; i < routing.chosen; ++i) of_chosen += scores[choices[i].expert];
  const float total = routing.normalize ? of_chosen + routing.epsilon * divisor : divisor;
  for (Choice* choice = choices; choice < choices + routing.chosen; ++choice) {
    choice->weight = scores[choice->expert] / total * routing.scale;
    if (routing.expert_scales) choice->weight *= routing.expert_scales[choice->expert];
  }
}

}  // namespace

void route(Pool& pool, const Routing& routing, Rows logits, Table<Choice> choices) {
  const int each = 3 * round_up(logits.width, kLanes);
  const Rows work{pool.scratch.take<float>(size_t(logits.rows) * each), logits.rows, each};
  for_each_row(pool, logits.rows, [&](int row) {
    route_row(routing, logits[row], logits.width, work[row], choices[row]);
  });
}
