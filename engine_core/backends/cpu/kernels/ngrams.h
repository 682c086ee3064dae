// The kernels of n-gram embeddings.
#pragma once

#include "kernels.h"

// See NgramHashing in the backend interface.
struct NgramHashing {
  std::vector<uint64_t> multipliers;
  std::vector<int32_t> sizes;
  int32_t separator;
};

void embed_ngrams(Pool& pool, const StateCache& histories, const Batch& batch,
                  const NgramHashing& hashing, const Matrix& table, Rows out);
void root_scores(Pool& pool, Rows queries, Rows keys, Rows out);
