// Each lane of a vector fits a different row, and no lane reads another. So a row's result does not
// depend on the rows beside it, or on the threads.
#include "fitting.h"

#include "rotation.h"
#include "vector_math.h"

namespace {

constexpr int kRuns = kFittedBlock / kFittedRun;

// A run's levels are `step * code - depth`. The block's units are in the same form.
struct Grid {
  Floats step, depth;
};

// A grid that counts in steps.
struct Rounding {
  Floats per_step, zero, top;

  INLINE Rounding(Grid grid, float top)
      : per_step(1.0f / grid.step), zero(grid.depth * per_step), top(splat(top)) {}

  INLINE Floats place(Floats weight) const { return fused(weight, per_step, zero); }
  INLINE Floats code(Floats place) const { return nearest(smaller(larger(place, Floats{}), top)); }
};

INLINE Floats squared_error(const Floats* run, Grid grid, float top) {
  const Rounding rounding(grid, top);
  Floats sums[4] = {};
  for (int first = 0; first < kFittedRun; first += 4) {
    UNROLL for (int k = 0; k < 4; ++k) {
      const Floats place = rounding.place(run[first + k]), miss = place - rounding.code(place);
      sums[k] = fused(miss, miss, sums[k]);
    }
  }
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) * grid.step * grid.step;
}

// The grid whose ends are the run's extremes. Its depth cannot be negative.
Grid spanning(const Floats* run, float top) {
  Floats low = {}, high = run[0];
  for (int k = 0; k < kFittedRun; ++k) {
    low = smaller(low, run[k]);
    high = larger(high, run[k]);
  }
  return {(high - low) / top, -low};
}

// A positive float16 of which the largest factor reaches `size`.
Floats unit_for(Floats size) {
  Half rounded[kWidth];
  store(rounded, size * (1.0f / kLargestFactor) + 0x1p-24f);
  return load(rounded);
}

INLINE Floats bounded(Floats factor, float least) {
  return smaller(larger(factor, splat(least)), splat(kLargestFactor));
}

// The factors with the least squared error, among those near the spanning grid. Most have a shorter
// step, since reaching the two extremes exactly costs all the other weights more than it saves.
Grid best_factors(const Floats* run, Grid span, Grid units, float top) {
  const Floats longest = nearest(span.step / units.step);
  Grid best = {};
  Floats least = splat(kInfinity);
  for (int shorter = -1; shorter <= 3; ++shorter) {
    const Floats factor = bounded(longest - float(shorter), 1), step = factor * units.step;
    const Floats centred = nearest((span.depth + (step - span.step) * (top / 2)) / units.depth);
    for (int shift = -2; shift <= 2; ++shift) {
      const Floats offset_factor = bounded(centred + float(shift), 0);
      const Floats error = squared_error(run, {step, offset_factor * units.depth}, top);
      const Ints better = error < least;
      best = {better ? factor : best.step, better ? offset_factor : best.depth};
      least = smaller(least, error);
    }
  }
  return best;
}

class BlockFitter {
 public:
  BlockFitter(Table<const float> weights, const FittedRows& out, int first_row, int first)
      : out_(out),
        first_row_(first_row),
        rows_(std::min(kWidth, weights.rows - first_row)),
        first_(first),
        inputs_(std::min(kFittedBlock, weights.width - first)) {
    for (int lane = 0; lane < rows_; ++lane) take(lane, weights[first_row + lane] + first);
  }

  void run() const {
    const float top = float((1 << out_.bits) - 1);
    const int runs = divide_up(inputs_, kFittedRun);
    Grid spans[kRuns], widest = {};
    for (int run = 0; run < runs; ++run) {
      spans[run] = spanning(columns_ + run * kFittedRun, top);
      widest = {larger(widest.step, spans[run].step), larger(widest.depth, spans[run].depth)};
    }
    const Grid units{unit_for(widest.step), unit_for(widest.depth)};
    put_halves(out_.scales, units.step);
    put_halves(out_.offsets, -units.depth);
    for (int run = 0; run < runs; ++run) {
      const int start = run * kFittedRun;
      const Grid factors = best_factors(columns_ + start, spans[run], units, top);
      put_bytes(out_.factors, first_ / kFittedRun + run, factors.step);
      put_bytes(out_.offset_factors, first_ / kFittedRun + run, factors.depth);
      const Rounding rounding({factors.step * units.step, factors.depth * units.depth}, top);
      for (int k = start; k < std::min(start + kFittedRun, inputs_); ++k) {
        put_bytes(out_.codes, first_ + k, rounding.code(rounding.place(columns_[k])));
      }
    }
  }

 private:
  // Undoes in the weights what the encoding does to the inputs.
  void take(int lane, const float* weights) {
    float row[kFittedBlock];
    for (int k = 0; k < inputs_; k += kWidth) {
      const Floats scales = load_first(out_.column_scales + first_ + k, inputs_ - k, 1);
      store(row + k, load_first(weights + k, inputs_ - k) / scales);
    }
    if (out_.rotation) rotate(row, inputs_, out_.rotation);
    for (int k = 0; k < inputs_; ++k) columns_[k][lane] = row[k];
  }

  INLINE void put_bytes(Table<uint8_t> table, int column, Floats values) const {
    const Ints whole = to_ints(values);
    for (int lane = 0; lane < rows_; ++lane) table[first_row_ + lane][column] = whole[lane];
  }

  void put_halves(Table<Half> table, Floats values) const {
    Half halves[kWidth];
    store(halves, values);
    for (int lane = 0; lane < rows_; ++lane) {
      table[first_row_ + lane][first_ / kFittedBlock] = halves[lane];
    }
  }

  const FittedRows& out_;
  const int first_row_, rows_, first_, inputs_;
  Floats columns_[kFittedBlock] = {};
};

}  // namespace

void fit(Pool& pool, Table<const float> weights, const FittedRows& out) {
  pool.for_each(divide_up(weights.rows, kWidth), [&](int task, int) {
    for (int first = 0; first < weights.width; first += kFittedBlock) {
      BlockFitter(weights, out, task * kWidth, first).run();
    }
  });
}
