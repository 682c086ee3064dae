// Which experts a row uses, and with what weights.
#pragma once

#include "kernels.h"

// One row's use of one expert.
struct Choice {
  int expert;
  float weight;
};

// Fills each row of `choices`, the likeliest expert first. A row of logits that holds NaN still
// gets distinct experts, with weights that are NaN.
void route(Pool& pool, const Routing& routing, Rows logits, Table<Choice> choices);
