#include "adapters.h"

#include "streaming.h"

namespace {

// out[r][0 to 15] += the sum over k of x[r][k] * panel[k][0 to 15]
template <int Rows, class Element>
NOINLINE void add_rows(const float* const* x, const Element* panel, size_t depth,
                       float* const* out) {
  Floats sums[Rows][kParts];
  const float* rows[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) {
    rows[r] = x[r];
    UNROLL for (int v = 0; v < kParts; ++v) sums[r][v] = load(out[r] + v * kWidth);
  }
  for (size_t k = 0; k < depth; ++k, panel += kLanes) {
    __builtin_prefetch(panel + kStreamingAhead / sizeof(Element));
    add_outer_product(
        sums, [&](int r) INLINE_LAMBDA { return rows[r][k]; },
        [&](int v) INLINE_LAMBDA { return load(panel + v * kWidth); });
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < kParts; ++v) store(out[r] + v * kWidth, sums[r][v]);
  }
}

constexpr int kMostRows = 6;

INLINE void add_panel(const Panels& panels, int index, int rows, const float* const* x,
                      float* const* out) {
  const auto add = [&](auto* panel) INLINE_LAMBDA {
    with_constant_rows<kMostRows>(
        rows, [&](auto constant) { add_rows<constant()>(x, panel, panels.depth, out); });
  };
  const void* const panel = panels[index];
  switch (panels.format) {
    case Format::kFloat32: return add(static_cast<const float*>(panel));
    case Format::kFloat16: return add(static_cast<const Half*>(panel));
    default: return add(static_cast<const Brain*>(panel));
  }
}

// Calls use(update, its panel, which of the two, its column among the shrunk values).
template <class Use>
INLINE void for_each_touching(const Adapter& adapter, const int (&panels)[2], Use use) {
  int column = 0;
  for (const Update& update : adapter) {
    for (int half = 0; half < 2; ++half) {
      const int panel = panels[half] - update.first_panel;
      if (panel >= 0 && panel < update.up.count) use(update, panel, half, column);
    }
    column += update.down.count * kLanes;
  }
}

}  // namespace

AdaptedRows::AdaptedRows(const Epilogue& epilogue, Rows x) : x_(x) {
  if (!epilogue.batch || !epilogue.batch->adapter_slots) return;
  const Batch& batch = *epilogue.batch;
  of_row_.resize(x.rows);
  for (size_t slot = 0; slot < epilogue.adapters->size(); ++slot) {
    const Adapter& adapter = (*epilogue.adapters)[slot];
    const int first = int(order_.size());
    for (int sequence = 0; sequence < batch.sequences; ++sequence) {
      if (batch.adapter_slots[sequence] != int(slot)) continue;
      for (int row = batch.row_starts[sequence]; row < batch.row_starts[sequence + 1]; ++row) {
        of_row_[row] = &adapter;
        order_.push_back(row);
      }
    }
    if (int(order_.size()) > first) add_tasks(adapter, first, int(order_.size()) - first);
  }
  shrunk_.reset(new float[size_t(x.rows) * width_]);
}

void AdaptedRows::add_tasks(const Adapter& adapter, int first, int count) {
  used_.push_back(&adapter);
  const EvenSplit runs(count, kMostRows);
  for (int run = 0; run < runs.count; ++run) {
    int column = 0;
    for (const Update& update : adapter) {
      for (int panel = 0; panel < update.down.count; ++panel, column += kLanes) {
        tasks_.push_back({&update, panel, column, first + runs.start(run), runs.size(run)});
      }
    }
    width_ = std::max(width_, column);
  }
}

void AdaptedRows::shrink(int index) const {
  const Task& task = tasks_[index];
  float sums[kMostRows][kLanes] = {};
  const float* x[kMostRows];
  float* out[kMostRows];
  for (int r = 0; r < task.count; ++r) {
    x[r] = x_[order_[task.first + r]];
    out[r] = sums[r];
  }
  add_panel(task.update->down, task.panel, task.count, x, out);
  for (int r = 0; r < task.count; ++r) {
    for (int i = 0; i < kLanes; i += kWidth) {
      store(shrunk(order_[task.first + r]) + task.column + i,
            load(sums[r] + i) * task.update->scale);
    }
  }
}

void AdaptedRows::prefetch(const int (&panels)[2]) const {
  for (const Adapter* adapter : used_) {
    for_each_touching(*adapter, panels, [](const Update& update, int panel, int, int) {
      const std::byte* const end = update.up[panel + 1];
      for (const std::byte* line = update.up[panel]; line < end; line += kCacheLine) {
        __builtin_prefetch(line, 0, 2);
      }
    });
  }
}

void AdaptedRows::expand(int first_row, int rows, const int (&panels)[2], float* products) const {
  if (used_.empty()) return;
  const Adapter* const* const adapters = of_row_.data() + first_row;
  for (int first = 0, count; first < rows; first += count) {
    const int most = std::min(rows - first, kMostRows);
    for (count = 1; count < most && adapters[first + count] == adapters[first];) ++count;
    if (!adapters[first]) continue;
    const auto add = [&](const Update& update, int panel, int half, int column) {
      const float* x[kMostRows];
      float* out[kMostRows];
      for (int r = 0; r < count; ++r) {
        x[r] = shrunk(first_row + first + r) + column;
        out[r] = products + (first + r) * kStripWidth + half * kLanes;
      }
      add_panel(update.up, panel, count, x, out);
    };
    for_each_touching(*adapters[first], panels, add);
  }
}
