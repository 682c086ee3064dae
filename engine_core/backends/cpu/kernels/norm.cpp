// Normalization, a row at a time.
#include <cmath>

#include "kernels.h"
#include "tile.h"
#include "vector_math.h"

void rms_norm(Pool& pool, Rows x, const float* gain, float epsilon, Rows out) {
  const EvenSplit tasks(x.rows, 8);
  pool.for_each(tasks.count, [&](int task, int) {
    for (int row = tasks.start(task); row < tasks.start(task + 1); ++row) {
      const auto values = [&](int i) { return load_first(x[row] + i, x.width - i); };
      const float squares = sum_over(x.width, [&](int i) { return values(i) * values(i); });
      const float scale = 1 / std::sqrt(squares / float(x.width) + epsilon);
      for (int i = 0; i < x.width; i += kWidth) {
        const Floats gains = load_first(gain + i, x.width - i);
        store_first(out[row] + i, values(i) * scale * gains, x.width - i);
      }
    }
  });
}
