// The gated delta rule and Mamba-2, which are one recurrence over each head's state S:
//
//   S = decay * S + outer(key, change)        out = query @ S
//
// Mamba-2's change is its value times its step. The delta rule's is a part of what the decayed S
// gets wrong about the value: strength * (value - decay * key @ S).
//
// Tokens go one by one, in a prefill too, and every sum is one chain in the order of the key. So a
// chunk may end anywhere. Columns of S do not meet, so a task takes a tile of them through all of a
// sequence's rows while it stays in the first-level cache. A head's state is stored tile by tile.
#include <cmath>

#include "kernels.h"
#include "vector_math.h"

namespace {

// Two vectors give the delta rule four chains, which hide a multiply-add's latency.
constexpr int kVectors = 2, kColumns = kVectors * kWidth;
constexpr int kRowsAhead = 4;  // values and results are short pieces of long rows

struct Line {
  Floats parts[kVectors];
};

// A tile is [key_dim][columns]. All but a head's last are `Whole`.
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

  // key @ S
  NOINLINE Line recall(const float* state, const float* key) const {
    Line sums = {};
    for (int i = 0, count = key_dim; i < count; ++i, state += width()) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        add_product(sums.parts[v], splat(key[i]), get(state, v));
      }
    }
    return sums;
  }

  // Takes the state one token on, from one place to another or the same, and gives query @ S. On
  // the way it does `recall` for the next token, to the same bits, or else fetches the next tile.
  template <bool Recalls>
  NOINLINE Line advance(const float* from, float* to, float decay, const Line& changes,
                        const float* query, const float* key, const float* next_key,
                        Line& recalled) const {
    const Tile tile = *this;
    const Line change = changes;
    const float* const next_tile = from + key_dim * width();
    Line results = {}, sums = {};
    _Pragma("GCC unroll 4") for (size_t i = 0; i < size_t(tile.key_dim); ++i) {
      const size_t at = i * tile.width();
      if constexpr (!Recalls) __builtin_prefetch(next_tile + at);
      const Floats own = splat(key[i]), asked = splat(query[i]), next = splat(next_key[i]);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats state = fused(tile.get(from + at, v), splat(decay), own * change.parts[v]);
        tile.set(to + at, v, state);
        add_product(results.parts[v], asked, state);
        if constexpr (Recalls) add_product(sums.parts[v], next, state);
      }
    }
    recalled = sums;
    return results;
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
    pool.for_each(batch_.sequences * heads_ * tiles_, [&](int task, int thread) {
      const int sequence = task / tiles_ / heads_, head = task / tiles_ % heads_;
      const int column = task % tiles_ * kColumns, columns = value_dim_ - column;
      float* const own = memory + tile * thread;
      if (columns >= kColumns) return scan(Tile<true>{key_dim_, 0}, sequence, head, column, own);
      scan(Tile<false>{key_dim_, columns}, sequence, head, column, own);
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

  // A row that has a slot to write leaves the state there, and the others leave it in `own`.
  template <bool Whole>
  void scan(Tile<Whole> tile, int sequence, int head, int column, float* own) const {
    const auto place = [&](int slot) {
      return slot < 0 ? own : recurrence_.states.piece(batch_, slot, head) + column * key_dim_;
    };
    const int first = batch_.row_starts[sequence], end = batch_.row_starts[sequence + 1];
    const int group = head / (heads_ / groups_), offset = head * value_dim_ + column;
    const float* state = place(batch_.state_reads[sequence]);
    if (state == own) std::fill_n(own, key_dim_ * tile.width(), 0.0f);
    Line recalled = Delta ? tile.recall(state, probe(group, first) + key_dim_) : Line{};
    for (int row = first; row < end; ++row) {
      const int later = std::min(row + kRowsAhead, end - 1);
      __builtin_prefetch(inputs_.values[later] + offset);
      __builtin_prefetch(out_[later] + offset, 1);
      const float decay = decays_[row][head];
      Line values, change;
      UNROLL for (int v = 0; v < kVectors; ++v) {
        values.parts[v] = tile.get(inputs_.values[row] + offset, v);
        const Floats news = Delta ? values.parts[v] - recalled.parts[v] * decay : values.parts[v];
        change.parts[v] = news * strengths_[row][head];
      }
      float* const next = place(batch_.state_writes[row]);
      const float *const query = probe(group, row), *const key = query + key_dim_;
      const Line results =
          Delta && row + 1 < end
              ? tile.template advance<true>(state, next, decay, change, query, key,
                                            key + probes_.width, recalled)
              : tile.template advance<false>(state, next, decay, change, query, key, key, recalled);
      state = next;
      UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats result = results.parts[v];
        if constexpr (!Delta) result = fused(values.parts[v], splat(inputs_.skip[head]), result);
        tile.set(out_[row] + offset, v, result);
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
