// Embeddings of the n-grams that end at each token, and the scores that gate them.
//
// A sequence's state is its latest tokens, the newest first. Each is held as a float of its id
// plus 1, and 0 stands for the separator, so that a state of zeros begins a text.
#include "ngrams.h"

#include <cmath>

#include "vector_math.h"

void embed_ngrams(Pool& pool, const StateCache& histories, const Batch& batch,
                  const NgramHashing& hashing, const Matrix& table, Rows out) {
  const int heads = int(hashing.sizes.size()), length = histories.floats;
  std::vector<int32_t> found(size_t(heads) * batch.rows);
  const Table<int32_t> ids{found.data(), heads, batch.rows};
  std::vector<float> history(length);
  for (int sequence = 0; sequence < batch.sequences; ++sequence) {
    std::fill(history.begin(), history.end(), 0.0f);
    if (const int slot = batch.state_reads[sequence]; slot >= 0) {
      std::copy_n(histories.piece(batch, slot, 0), length, history.begin());
    }
    for (int row = batch.row_starts[sequence]; row < batch.row_starts[sequence + 1]; ++row) {
      const int32_t token = batch.token_ids[row];
      uint64_t hash = token * hashing.multipliers[0];
      for (int back = 0, head = 0, first = 0; back < length; ++back) {
        const bool known = history[back] >= 1 && history[back] <= 0x1p24f;
        const int32_t earlier = known ? int32_t(history[back]) - 1 : hashing.separator;
        hash ^= earlier * hashing.multipliers[back + 1];
        for (; head < (back + 1) * (heads / length); first += hashing.sizes[head++]) {
          ids[head][row] = first + int32_t(hash % hashing.sizes[head]);
        }
      }
      std::copy_backward(history.begin(), history.end() - 1, history.end());
      history[0] = float(int64_t(token) + 1);
      if (token == hashing.separator) std::fill(history.begin(), history.end(), 0.0f);
      if (const int slot = batch.state_writes[row]; slot >= 0) {
        std::copy(history.begin(), history.end(), histories.piece(batch, slot, 0));
      }
    }
  }
  Batch hashed = batch;
  for (int head = 0; head < heads; ++head) {
    hashed.token_ids = ids[head];
    embed(pool, table, hashed, 1, false, out.columns(head * table.inputs, table.inputs));
  }
}

void root_scores(Pool& pool, Rows queries, Rows keys, Rows out) {
  const int width = queries.width / out.width;
  for_each_row(pool, out.rows, [&](int row) {
    for (int run = 0; run < out.width; ++run) {
      const float *const query = queries[row] + run * width, *const key = keys[row] + run * width;
      const float product = sum_over(width, [&](int i) {
        return load_first(query + i, width - i) * load_first(key + i, width - i);
      });
      const float root = std::sqrt(std::max(std::abs(product) / std::sqrt(float(width)), 1e-6f));
      out[row][run] = product == 0 ? 0 : std::copysign(root, product);
    }
  });
}
