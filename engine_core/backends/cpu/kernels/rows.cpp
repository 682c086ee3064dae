// Normalization, soft capping and gates, a row at a time.
#include <cmath>

#include "activations.h"

void rms_norm_row(const float* x, int width, const float* gain, float epsilon, bool accumulate,
                  float* out) {
  const auto values = [&](int i) { return load_first(x + i, width - i); };
  const float squares = sum_over(width, [&](int i) { return values(i) * values(i); });
  const float scale = 1 / std::sqrt(squares / float(width) + epsilon);
  for (int i = 0; i < width; i += kWidth) {
    const Floats gains = gain ? load_first(gain + i, width - i) : splat(1);
    deliver(out + i, values(i) * scale * gains, width - i, accumulate);
  }
}

void rms_norm(Pool& pool, Rows x, const float* gain, float epsilon, bool accumulate, Rows out) {
  for_each_row(pool, x.rows, [&](int row) {
    rms_norm_row(x[row], x.width, gain, epsilon, accumulate, out[row]);
  });
}

void grouped_norm(Pool& pool, Rows x, const GroupedNorm& norm, Rows out) {
  const int width = x.width / norm.groups;
  const bool before = norm.gate.data && norm.gate_first, after = norm.gate.data && !before;
  for_each_row(pool, x.rows, [&](int row) {
    for (int first = 0; first < x.width; first += width) {
      const auto at = [&](Rows rows, int i) {
        return load_first(rows[row] + first + i, width - i);
      };
      const auto values = [&](int i) INLINE_LAMBDA {
        return before ? at(x, i) * silu(at(norm.gate, i)) : at(x, i);
      };
      const float squares = sum_over(width, [&](int i) INLINE_LAMBDA {
        const Floats value = values(i);
        return value * value;
      });
      const float scale = 1 / std::sqrt(squares / float(width) + norm.epsilon);
      const float* const gain = norm.gain.data + first % norm.gain.width;
      for (int i = 0; i < width; i += kWidth) {
        const Floats normed = values(i) * scale * load_first(gain + i, width - i);
        store_first(out[row] + first + i, after ? normed * silu(at(norm.gate, i)) : normed,
                    width - i);
      }
    }
  });
}

void layer_norm(Pool& pool, Rows x, const float* gain, const float* bias, float epsilon, Rows out) {
  const int width = x.width;
  for_each_row(pool, x.rows, [&](int row) {
    const float mean =
        sum_over(width, [&](int i) { return load_first(x[row] + i, width - i); }) / float(width);
    const auto centred = [&](int i) { return load_first(x[row] + i, width - i, mean) - mean; };
    const float squares = sum_over(width, [&](int i) { return centred(i) * centred(i); });
    const float scale = 1 / std::sqrt(squares / float(width) + epsilon);
    for (int i = 0; i < width; i += kWidth) {
      const Floats gains = load_first(gain + i, width - i),
                   biases = load_first(bias + i, width - i);
      store_first(out[row] + i, fused(centred(i) * scale, gains, biases), width - i);
    }
  });
}

void softcap_row(float* x, int width, float scale, float cap) {
  const float inward = scale / cap;
  for (int i = 0; i < width; i += kWidth) {
    store_first(x + i, hyperbolic_tangent(load_first(x + i, width - i) * inward) * cap, width - i);
  }
}

void softcap(Pool& pool, Rows x, float cap) {
  pool.for_each(x.rows, [&](int row, int) { softcap_row(x[row], x.width, 1, cap); });
}

void multiply(Pool& pool, Rows x, Rows factors, Activation activation, bool accumulate, Rows out) {
  with_activation(activation, [&](auto activate) {
    for_each_row(pool, x.rows, [&](int row) {
      const float *const from = x[row], *const own = factors[row];
      const Floats for_all = activate(splat(own[0]));
      for (int i = 0; i < x.width; i += kWidth) {
        const int count = x.width - i;
        const Floats factor = factors.width == 1 ? for_all : activate(load_first(own + i, count));
        deliver(out[row] + i, load_first(from + i, count) * factor, count, accumulate);
      }
    });
  });
}
