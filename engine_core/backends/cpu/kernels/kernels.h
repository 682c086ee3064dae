// The kernels' signatures, apart from those in fitting.h, indexed_cache.h and ngrams.h.
//
// Kernels trust their arguments: bindings.h and the other *_bindings.h check them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pool.h"

constexpr int kBlockSize = 16;

// The numbers are shared with matrices.py.
enum class Format { kFloat32, kFloat16, kBfloat16, kInt8, kInt12, kCount };
enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSigmoid, kCount };

// A row-major array, or some columns of one.
template <class T>
struct Table {
  T* data;
  int rows, width;
  int stride = width;
  T* operator[](int row) const { return data + size_t(row) * stride; }
  Table columns(int first, int count) const { return {data + first, rows, count, stride}; }
};
using Rows = Table<float>;

// See Clamp in the backend interface. A limit of 0 stands for none.
struct Clamp {
  float limit, alpha;
};

class Packing;
struct SourceRows;

// Adjacent outputs of a matrix that share a format.
struct Part {
  std::shared_ptr<const Packing> packing;
  size_t offset;  // of its bytes
  int first_output, first_panel;
};

// A linear layer's packed weights. The first half of a gated one's outputs gates the second half.
// It has one part, or one for each half.
struct Matrix {
  std::byte* data;
  size_t bytes;
  std::vector<Part> parts;
  int outputs, inputs;
  bool gated;
  Activation activation;
  Clamp clamp = {};
  int width() const { return gated ? outputs / 2 : outputs; }
};

// Floats of any format, as [count][depth][16].
struct Panels {
  const std::byte* data;
  Format format;
  int count, depth;
  size_t panel_bytes() const { return size_t(depth) * 16 * (format == Format::kFloat32 ? 4 : 2); }
  const std::byte* operator[](int index) const { return data + index * panel_bytes(); }
};

// See LowRank in the backend interface. A matrix's panels are numbered in the order of its outputs.
// Each part starts a new strip, and the second half of a gated part starts a new panel.
struct Update {
  int first_panel;
  Panels down, up;
  float scale;
};
using Adapter = std::vector<Update>;

// See Experts and Routing in the backend interface. The matrices of each list are alike.
struct Experts {
  std::vector<Matrix> gate_and_up, down;
  const float *up_bias, *down_bias;  // either may be null
};

struct Routing {
  int chosen;
  bool normalize, sigmoid;
  int groups, chosen_groups;
  float epsilon, scale;
  const float *bias, *expert_scales;  // either may be null
};

// See `grouped_norm` in the backend interface. The gate's data may be null.
struct GroupedNorm {
  Rows gain, gate;
  float epsilon;
  int groups;
  bool gate_first;
};

// See Rotation, HeadNorm and Attention in the backend interface. Null and 0 stand for None.
struct Rotation {
  Rows table;
  const int32_t* axes;
  bool interleaved;
  const float* query_scales;
};
constexpr int kRopeAxes = 3;

struct HeadNorm {
  const float *query_gain, *key_gain;
  float epsilon;
  bool values;
};

struct Attention {
  float scale;
  int window;
  float softcap;
  bool causal, sees_ahead;
  const float* sinks;
  Rows position_bias;
};

// One layer's keys and values. See KvPlace in pages.py.
struct KvCache {
  std::byte* data;
  Format format;
  int blocks, heads, head_dim, latent;
  size_t block_stride = 0;  // in bytes
  int table = 0;
  bool shelved = false;

  int value_dim() const { return latent ? latent : head_dim; }
  int stored_width() const { return (latent ? 1 : 2) * heads * head_dim; }  // in a row of qkv
};

// See Batch in batch.py.
struct Batch {
  const int32_t *token_ids, *positions, *row_starts, *block_ids, *block_starts;
  const int32_t *adapter_slots, *rope_positions, *last_seen;  // any may be null
  int rows, sequences;
  Table<const int32_t> state_pages;  // these three are StateMoves, or null
  const int32_t *state_reads, *state_writes;
};

// One layer's state, in independent pieces. See StatePlace in pages.py.
struct StateCache {
  Table<std::byte> memory;
  Table<const int32_t> spots;
  int pieces, floats, last_page;

  float* piece(const Batch& batch, int slot, int index) const {
    const int32_t* const spot = spots[index];
    return reinterpret_cast<float*>(memory[batch.state_pages[slot][spot[0]]] + spot[1]);
  }
};

// See StateCache and Decay in the backend interface.
constexpr int kMostTaps = 16;
struct Convolution {
  Rows weights;
  const float* bias;  // or null
  Activation activation;
};

struct Decay {
  const float *log_rate, *step_bias;
  float least_step, most_step;
};

struct Recurrence {
  StateCache states;  // a piece for each head
  int key_dim;
  Decay decay;
};

// What a linear layer does with its products. With a batch, its sequences get their adapters.
struct Epilogue {
  bool accumulate;
  const Batch* batch;
  const std::vector<Adapter>* adapters;  // by slot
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
void pack(Pool& pool, const Packing& packing, std::byte* data, int first_output,
          const SourceRows& source);
void embed(Pool& pool, const Matrix& matrix, const Batch& batch, float scale, bool accumulate,
           Rows out);
void linear(Pool& pool, const Matrix& matrix, Rows x, const float* bias, const Epilogue& epilogue,
            Rows out);
void linear_by_head(Pool& pool, const std::vector<Matrix>& matrices, Rows x, Rows out);

// experts.cpp
void mix(Pool& pool, const Experts& experts, const Routing& routing, Rows x, Rows router_logits,
         bool accumulate, Rows out);

// rows.cpp
void rms_norm(Pool& pool, Rows x, const float* gain, float epsilon, bool accumulate, Rows out);
void grouped_norm(Pool& pool, Rows x, const GroupedNorm& norm, Rows out);
void layer_norm(Pool& pool, Rows x, const float* gain, const float* bias, float epsilon, Rows out);
void softcap(Pool& pool, Rows x, float cap);
// `factors` is as wide as `x`, or one column.
void multiply(Pool& pool, Rows x, Rows factors, Activation activation, bool accumulate, Rows out);
void rms_norm_row(const float* x, int width, const float* gain, float epsilon, bool accumulate,
                  float* out);                                  // `gain` may be null
void softcap_row(float* x, int width, float scale, float cap);  // of the scaled values

// kv_store.cpp
size_t kv_block_bytes(const KvCache& cache);
void rope_and_store(Pool& pool, const KvCache& cache, const Batch& batch, const Rotation& rotation,
                    const HeadNorm& norm, Rows qkv);
void rope_queries(Pool& pool, const KvCache& cache, const Batch& batch, const Rotation& rotation,
                  const HeadNorm& norm, Rows queries);

// attention.cpp
void attend(Pool& pool, const KvCache& cache, const Batch& batch, Rows qkv,
            const Attention& attention, Rows out);

// convolution.cpp
void convolve(Pool& pool, const StateCache& tails, const Batch& batch,
              const Convolution& convolution, Rows x, Rows out);

// recurrence.cpp
void delta_rule(Pool& pool, const Recurrence& recurrence, const Batch& batch, Rows qkv, Rows steps,
                Rows strengths, Rows out);
void mamba2(Pool& pool, const Recurrence& recurrence, const Batch& batch, Rows xbc, Rows steps,
            const float* skip, Rows out);

// sampling.cpp
void sample(Pool& pool, Rows logits, const Draw* draws, int32_t* token_ids);
void score(Pool& pool, Rows logits, const int32_t* token_ids, const Scores& scores);
