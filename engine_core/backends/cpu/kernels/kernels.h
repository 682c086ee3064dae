// Every kernel's signature. Kernels trust their arguments: module.cpp checks them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pool.h"

constexpr int kBlockSize = 16;

// The numbers are shared with backend.py.
enum class Format { kFloat32, kFloat16, kBfloat16, kInt8, kInt4, kCount };

// A row-major array.
template <class T>
struct Table {
  T* data;
  int rows, width;
  T* operator[](int row) const { return data + size_t(row) * width; }
};
using Rows = Table<float>;

// A linear layer's packed weights. The first half of a gated one's outputs gates the second half.
struct Matrix {
  std::byte* data;
  Format format;
  int outputs, inputs;
  bool gated;
  int width() const { return gated ? outputs / 2 : outputs; }
};

// One layer's keys and values.
struct KvCache {
  std::byte* data;
  Format format;
  int blocks, heads, head_dim;
};

// See Batch in batch.py.
struct Batch {
  const int32_t *token_ids, *positions, *row_starts, *block_ids, *block_starts;
  int rows, sequences;
};

// See Draw in batch.py. `key` selects the noise.
struct Draw {
  uint64_t key;
  float temperature;
  int32_t top_k;
  float top_p, min_p;
};

// See Scores in batch.py.
struct Scores {
  float* logprobs;
  int32_t* ranks;
  Table<int32_t> top_token_ids;
  Rows top_logprobs;
};

// linear.cpp
size_t matrix_bytes(const Matrix& matrix);
void pack(Pool& pool, const Matrix& matrix, int first_output, Table<const std::byte> weights);
void embed(Pool& pool, const Matrix& matrix, const Batch& batch, Rows out);
void linear(Pool& pool, const Matrix& matrix, Rows x, const float* bias, bool accumulate, Rows out);

// norm.cpp
void rms_norm(Pool& pool, Rows x, const float* gain, float epsilon, Rows out);

// kv_store.cpp
size_t kv_block_bytes(const KvCache& cache);
void rope_and_store(Pool& pool, const KvCache& cache, const Batch& batch, Rows rope, Rows qkv);

// attention.cpp
void attend(Pool& pool, const KvCache& cache, const Batch& batch, Rows qkv, float scale, Rows out);

// sampling.cpp
void sample(Pool& pool, Rows logits, const Draw* draws, int32_t* token_ids);
void score(Pool& pool, Rows logits, const int32_t* token_ids, const Scores& scores);
