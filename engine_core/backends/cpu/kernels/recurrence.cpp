// The gated delta rule and Mamba-2, which are one recurrence over each head's state S:
//
//   S = decay * S + outer(key, change)        out = query @ S
//
// Mamba-2's change is its value times its step. The delta rule's is a part of what the decayed S
// gets wrong about the value: strength * (value - decay * key @ S).
//
// Tokens go one by one, in a prefill too, and every sum is one chain in the order of the key. So a
// chunk may end anywhere. Columns of S do not meet, so a task takes a tile of them through all of a
// sequence's rows while it stays in the first-level cache.
//
// A head's state is stored in panels of 16 columns, so its bytes mean the same on every processor.
#include <cmath>

#include "kernels.h"
#include "vector_math.h"

namespace {

// A tile is whole panels. Two vectors give the delta rule four chains, which hide a multiply-add's
// latency.
constexpr int kVectors = std::max(2, kParts), kColumns = kVectors * kWidth;
constexpr int kRowsAhead = 4;  // values and results are short pieces of long rows

using Line = Floats[kVectors];

struct Token {
  const float* query;  // the key follows it
  float decay;
  Line change;
};

struct Task {
  int sequence, head, column;
};

// What else a pass over a tile does: `recall` for the next token's key, to the same bits; or after
// a sequence's last token, fetching the next task's tile.
enum Meanwhile { kNothing, kRecall, kFetch, kFetchHalf };

// Each of a tile's panels is [key_dim][its columns]. All but a head's last tile are `Whole`.
template <bool Whole>
struct Tile {
  int key_dim, columns;

  INLINE int width() const { return Whole ? kColumns : columns; }
  INLINE Floats get(const float* line, int v) const {
    return load_first(line + v * kWidth, width() - v * kWidth);
  }
  INLINE void set(float* line, int v, Floats x) const {
    store_first(line + v * kWidth, x, width() - v * kWidth);
  }

  // Where line `i` of the state has its vector `v`, less the place of that vector in a plain line.
  INLINE size_t line(size_t i, int v) const {
    const int before = v / kParts * kLanes;
    return size_t(before) * (key_dim - 1) + i * std::clamp(width() - before, 0, kLanes);
  }

  // key @ S. It fetches the first half of the tile `ahead`.
  NOINLINE void recall(const float* state, const float* key, const float* ahead, Line& out) const {
    const Tile tile = *this;
    Floats sums[kVectors] = {};
    for (size_t i = 0; i < size_t(tile.key_dim); ++i) {
      __builtin_prefetch(ahead + i * tile.width() / 2, 0, 2);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        add_product(sums[v], splat(key[i]), tile.get(state + tile.line(i, v), v));
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) out[v] = sums[v];
  }

  // Takes the state one token on, from one place to another or the same, and gives query @ S.
  template <Meanwhile Also>
  NOINLINE void advance(const float* from, float* to, const Token& token, const float* other,
                        Line& out, Line& recalled) const {
    const Tile tile = *this;
    const float *const query = token.query, *const key = query + key_dim;
    const Floats decay = splat(token.decay);
    Floats change[kVectors], results[kVectors] = {}, sums[kVectors] = {};
    UNROLL for (int v = 0; v < kVectors; ++v) change[v] = token.change[v];
    _Pragma("GCC unroll 4") for (size_t i = 0; i < size_t(tile.key_dim); ++i) {
      const size_t at = i * tile.width();
      if constexpr (Also == kFetch) __builtin_prefetch(other + at, 0, 2);
      if constexpr (Also == kFetchHalf) __builtin_prefetch(other + at / 2, 0, 2);
      const Floats own = splat(key[i]), asked = splat(query[i]);
      const Floats next = Also == kRecall ? splat(other[i]) : Floats{};
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats state = fused(tile.get(from + tile.line(i, v), v), decay, own * change[v]);
        tile.set(to + tile.line(i, v), v, state);
        add_product(results[v], asked, state);
        if constexpr (Also == kRecall) add_product(sums[v], next, state);
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      out[v] = results[v];
      recalled[v] = sums[v];
    }
  }
};

// The parts of a row's input. Heads share their query and key in groups.
struct Inputs {
  Rows queries, keys, values, steps;
  Rows strengths;     // the delta rule's
  const float* skip;  // Mamba-2's
};

template <bool Delta>
class Scan {
 public:
  Scan(const Recurrence& recurrence, const Batch& batch, const Inputs& inputs, Rows out)
      : recurrence_(recurrence),
        batch_(batch),
        inputs_(inputs),
        out_(out),
        key_dim_(recurrence.key_dim),
        heads_(recurrence.states.pieces),
        value_dim_(out.width / heads_),
        groups_(inputs.keys.width / key_dim_),
        tiles_(divide_up(value_dim_, kColumns)) {}

  void run(Pool& pool) {
    const size_t rows = batch_.rows, tile = round_up(key_dim_ * kColumns, kLanes);
    float* const memory =
        pool.scratch.take<float>(tile * pool.threads() + 2 * rows * (heads_ + groups_ * key_dim_));
    probes_ = {memory + tile * pool.threads(), groups_ * batch_.rows, 2 * key_dim_};
    decays_ = {probes_[probes_.rows], batch_.rows, heads_};
    strengths_ = {decays_[batch_.rows], batch_.rows, heads_};
    for_each_row(pool, batch_.rows, [&](int row) { prepare(row); });
    const int tasks = batch_.sequences * heads_ * tiles_;
    pool.for_each(tasks, [&](int index, int thread) {
      const Task now = task(index), after = task(std::min(index + 1, tasks - 1));
      float* const own = memory + tile * thread;
      const float* const ahead = place(after, batch_.state_reads[after.sequence], own);
      const int columns = value_dim_ - now.column;
      if (columns >= kColumns) return scan(Tile<true>{key_dim_, 0}, now, ahead, own);
      scan(Tile<false>{key_dim_, columns}, now, ahead, own);
    });
  }

 private:
  // A query and then a key. A group's rows lie end to end, since every tile reads them all.
  float* probe(int group, int row) const { return probes_[group * batch_.rows + row]; }

  void prepare(int row) const {
    for (int group = 0; group < groups_; ++group) {
      float* const to = probe(group, row);
      lay_out(inputs_.queries[row] + group * key_dim_, 1 / std::sqrt(float(key_dim_)), to);
      lay_out(inputs_.keys[row] + group * key_dim_, 1, to + key_dim_);
    }
    const Decay& decay = recurrence_.decay;
    for (int i = 0; i < heads_; i += kWidth) {
      const auto of = [&](const float* heads) { return load_first(heads + i, heads_ - i); };
      Floats step = softplus(of(inputs_.steps[row]) + of(decay.step_bias));
      step = smaller(larger(step, splat(decay.least_step)), splat(decay.most_step));
      const Floats rate = exponential(smaller(of(decay.log_rate), splat(kLargestExponent)));
      store_first(decays_[row] + i, exponential(-rate * step), heads_ - i);
      if constexpr (Delta) step = sigmoid(of(inputs_.strengths[row]));
      store_first(strengths_[row] + i, step, heads_ - i);
    }
  }

  // The delta rule scales a query or a key to the given length.
  void lay_out(const float* from, float length, float* to) const {
    const auto values = [&](int i) { return load_first(from + i, key_dim_ - i); };
    float scale = 1;
    if constexpr (Delta) {
      const float squares = sum_over(key_dim_, [&](int i) { return values(i) * values(i); });
      scale = length / std::sqrt(squares + 1e-6f);
    }
    for (int i = 0; i < key_dim_; i += kWidth) store_first(to + i, values(i) * scale, key_dim_ - i);
  }

  Task task(int index) const {
    return {index / tiles_ / heads_, index / tiles_ % heads_, index % tiles_ * kColumns};
  }

  // Without a slot, a tile lies in the thread's own memory.
  float* place(Task task, int slot, float* own) const {
    if (slot < 0) return own;
    return recurrence_.states.piece(batch_, slot, task.head) + task.column * key_dim_;
  }

  template <bool Whole>
  void scan(Tile<Whole> tile, Task task, const float* ahead, float* own) const {
    const int first = batch_.row_starts[task.sequence], end = batch_.row_starts[task.sequence + 1];
    const int head = task.head, group = head / (heads_ / groups_);
    const int offset = head * value_dim_ + task.column, size = key_dim_ * tile.width();
    const float* state = place(task, batch_.state_reads[task.sequence], own);
    if (state == own) std::fill_n(own, size, 0.0f);
    Line recalled = {}, values, results;
    if constexpr (Delta) tile.recall(state, probe(group, first) + key_dim_, ahead, recalled);
    for (int row = first; row < end; ++row) {
      const int later = std::min(row + kRowsAhead, end - 1);
      __builtin_prefetch(inputs_.values[later] + offset);
      __builtin_prefetch(out_[later] + offset, 1);
      Token token{probe(group, row), decays_[row][head], {}};
      UNROLL for (int v = 0; v < kVectors; ++v) {
        values[v] = tile.get(inputs_.values[row] + offset, v);
        const Floats news = Delta ? values[v] - recalled[v] * token.decay : values[v];
        token.change[v] = news * strengths_[row][head];
      }
      float* const next = place(task, batch_.state_writes[row], own);
      if (row + 1 < end) {
        constexpr Meanwhile kAlso = Delta ? kRecall : kNothing;
        const float* const key = probe(group, row + 1) + key_dim_;
        tile.template advance<kAlso>(state, next, token, key, results, recalled);
      } else {
        constexpr Meanwhile kAlso = Delta ? kFetchHalf : kFetch;
        const float* const rest = Delta ? ahead + size / 2 : ahead;
        tile.template advance<kAlso>(state, next, token, rest, results, recalled);
      }
      state = next;
      UNROLL for (int v = 0; v < kVectors; ++v) {
        if constexpr (!Delta) results[v] = fused(values[v], splat(inputs_.skip[head]), results[v]);
        tile.set(out_[row] + offset, v, results[v]);
      }
    }
  }

  const Recurrence& recurrence_;
  const Batch& batch_;
  const Inputs inputs_;
  const Rows out_;
  const int key_dim_, heads_, value_dim_, groups_, tiles_;
  Rows probes_{}, decays_{}, strengths_{};
};

}  // namespace

void delta_rule(Pool& pool, const Recurrence& recurrence, const Batch& batch, Rows qkv, Rows steps,
                Rows strengths, Rows out) {
  const int width = (qkv.width - out.width) / 2;
  const Rows queries = qkv.columns(0, width), keys = qkv.columns(width, width);
  const Inputs inputs{queries, keys, qkv.columns(2 * width, out.width), steps, strengths, nullptr};
  Scan<true>(recurrence, batch, inputs, out).run(pool);
}

void mamba2(Pool& pool, const Recurrence& recurrence, const Batch& batch, Rows xbc, Rows steps,
            const float* skip, Rows out) {
  const int width = (xbc.width - out.width) / 2;
  const Rows keys = xbc.columns(out.width, width), queries = xbc.columns(out.width + width, width);
  const Inputs inputs{queries, keys, xbc.columns(0, out.width), steps, {}, skip};
  Scan<false>(recurrence, batch, inputs, out).run(pool);
}
