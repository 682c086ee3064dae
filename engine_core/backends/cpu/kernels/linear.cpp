// Linear layers and embeddings over packed weights, for any format.
//
// A task multiplies a block of rows by one strip; no sum is ever split between tasks.
#include "linear.h"

#include "activations.h"
#include "adapters.h"
#include "formats.h"

namespace {

// The tiles that pass over a strip while it is in the cache.
constexpr int kBlockTiles = 16;

struct Tile {
  int first_row, rows, x_column;
  size_t first_input;  // among the prepared rows
};

struct Block {
  const Share* share;
  int first_tile, tiles;
};

// What the last step needs to know of a strip. `bias` starts at the strip's first column.
struct Ending {
  const float *bias, *second_bias;
  bool accumulate;
  int columns;
};

// Applies the bias, the activation, the gate and the residual to a tile, whose first row is out[0].
template <class Activate, class Limit>
NOINLINE void finish_with(Activate activate, Limit limit, bool gated, const float* products,
                          Ending ending, Rows out) {
  for (int i = 0; i < ending.columns; i += kWidth) {
    const int count = ending.columns - i;
    // Adding -0 changes no float.
    Floats bias = splat(-0.0f), second_bias = bias;
    if (ending.bias) bias = load_first(ending.bias + i, count);
    if (ending.bias && gated) second_bias = load_first(ending.second_bias + i, count);
    for (int r = 0; r < out.rows; ++r) {
      const float* const product = products + r * kStripWidth + i;
      Floats value = activate(load(product) + bias);
      if (gated) value *= limit(load(product + kLanes) + second_bias);
      deliver(out[r] + i, value, count, ending.accumulate);
    }
  }
}

void finish(const Matrix& matrix, const float* products, Ending ending, Rows out) {
  if (const Clamp clamp = matrix.clamp; clamp.limit > 0) {
    const auto activate = [=](Floats x) INLINE_LAMBDA {
      const Floats gate = smaller(x, splat(clamp.limit));
      return times_sigmoid(gate, gate * clamp.alpha);
    };
    const auto limit = [=](Floats x) INLINE_LAMBDA {
      return larger(smaller(x, splat(clamp.limit)), splat(-clamp.limit)) + 1.0f;
    };
    return finish_with(activate, limit, true, products, ending, out);
  }
  with_activation(matrix.activation, [&](auto activate) {
    const auto as_it_is = [](Floats x) INLINE_LAMBDA { return x; };
    finish_with(activate, as_it_is, matrix.gated, products, ending, out);
  });
}

class Multiplication : Product {
 public:
  explicit Multiplication(const Product& product)
      : Product(product), matrix_(shape), adapters_(epilogue, x) {
    for (const Share& share : shares) {
      const EvenSplit tiles(share.end_row - share.first_row, matrix_.kernels.most_rows);
      const EvenSplit blocks(tiles.count, kBlockTiles);
      for (int i = 0; i < blocks.count; ++i) {
        blocks_.push_back({&share, int(tiles_.size()) + blocks.start(i), blocks.size(i)});
      }
      for (int i = 0; i < tiles.count; ++i) {
        tiles_.push_back({share.first_row + tiles.start(i), tiles.size(i), share.x_column, rows_});
        rows_ += tiles.size(i);
      }
    }
  }

  void run(Pool& pool) {
    inputs_ = pool.scratch.take<std::byte>(rows_ * row_bytes());
    const int tiles = int(tiles_.size()), shrinking = adapters_.tasks();
    // The two kinds of task alternate, since each thread starts on a run of adjacent ones.
    pool.for_each(std::max(tiles, shrinking), [&](int task, int) {
      if (task < tiles) prepare(tiles_[task]);
      if (task < shrinking) adapters_.shrink(task);
    });
    pool.for_each(int(blocks_.size()) * matrix_.strips, [&](int task, int) { multiply(task); });
  }

 private:
  size_t row_bytes() const { return matrix_.groups * matrix_.kernels.input_bytes; }
  std::byte* inputs(Tile tile) const { return inputs_ + tile.first_input * row_bytes(); }

  Panel weights(int task) const {
    const Block& block = blocks_[task / matrix_.strips % blocks_.size()];
    return matrix_.first_panel(block.share->weights, task % matrix_.strips);
  }

  void prepare(Tile tile) const {
    const float* rows[kTileRows];
    for (int r = 0; r < tile.rows; ++r) {
      rows[r] = x[sources ? sources[tile.first_row + r] : tile.first_row + r] + tile.x_column;
    }
    matrix_.kernels.prepare(rows, tile.rows, shape.inputs, inputs(tile));
  }

  void multiply(int task) const {
    const FormatKernels& kernels = matrix_.kernels;
    const Block& block = blocks_[task / matrix_.strips];
    const int strip = task % matrix_.strips, column = strip * matrix_.strip_width();
    const int columns = std::min(matrix_.strip_width(), matrix_.width() - column);
    const Rows own_out = out.columns(block.share->out_column + column, columns);
    const float* const bias = block.share->bias ? block.share->bias + column : nullptr;
    const Ending ending{bias, bias && matrix_.gated ? bias + matrix_.width() : nullptr,
                        epilogue.accumulate, columns};
    const int panels[2] = {matrix_.gated ? strip : 2 * strip,
                           matrix_.gated ? matrix_.strips + strip : 2 * strip + 1};
    adapters_.prefetch(panels);
    // The block's tiles take turns to fetch the next strip.
    const bool prefetching = tiles_[block.first_tile].rows > kMostStreamingRows;
    const int lines = prefetching ? int(matrix_.panel_bytes() / 2 / kCacheLine) : 0;
    Lookahead ahead{weights(task + 1), divide_up(lines, block.tiles)};
    const Strip own{weights(task), matrix_.groups, size_t(matrix_.strips) * matrix_.groups};
    for (int i = 0; i < block.tiles; ++i, ahead.next = ahead.next.past(ahead.lines * kCacheLine)) {
      const Tile tile = tiles_[block.first_tile + i];
      for (int r = 0; r < tile.rows; ++r) {
        __builtin_prefetch(own_out[tile.first_row + r], 1);
        __builtin_prefetch(own_out[tile.first_row + r] + columns - 1, 1);
      }
      alignas(kCacheLine) float products[kTileRows * kStripWidth];
      kernels.multiply_tile(tile.rows, inputs(tile), own, ahead, products);
      adapters_.expand(tile.first_row, tile.rows, panels, products);
      finish(matrix_, products, ending, {own_out[tile.first_row], tile.rows, columns, out.stride});
    }
  }

  const Packed matrix_;
  AdaptedRows adapters_;
  std::vector<Tile> tiles_;
  std::vector<Block> blocks_;
  size_t rows_ = 0;
  std::byte* inputs_ = nullptr;
};

}  // namespace

size_t matrix_bytes(const Matrix& matrix) {
  const Packed packed(matrix);
  return 2 * packed.strips * packed.panel_bytes();
}

void pack(Pool& pool, const Matrix& matrix, int first_output, Table<const std::byte> weights) {
  const Packed packed(matrix);
  std::vector<int> starts;  // of the runs of rows that share a panel
  for (int row = 0; row < weights.rows; ++row) {
    if (row == 0 || packed.locate(first_output + row).second == 0) starts.push_back(row);
  }
  starts.push_back(weights.rows);
  pool.for_each(int(starts.size()) - 1, [&](int task, int) {
    const int first = starts[task];
    const auto [panel, lane] = packed.locate(first_output + first);
    packed.kernels.pack(panel, lane, {weights[first], starts[task + 1] - first, weights.width});
  });
}

void embed(Pool& pool, const Matrix& matrix, const Batch& batch, float scale, bool accumulate,
           Rows out) {
  const Packed packed(matrix);
  pool.for_each(batch.rows, [&](int row, int) {
    const auto [panel, lane] = packed.locate(batch.token_ids[row]);
    packed.kernels.embed(panel, lane, matrix.inputs, scale, accumulate, out[row]);
  });
}

void multiply(Pool& pool, const Product& product) { Multiplication(product).run(pool); }

void linear(Pool& pool, const Matrix& matrix, Rows x, const float* bias, const Epilogue& epilogue,
            Rows out) {
  multiply(pool, {matrix, {{matrix.data, bias, 0, x.rows}}, x, nullptr, out, epilogue});
}

void linear_by_head(Pool& pool, const std::vector<Matrix>& matrices, Rows x, Rows out) {
  const Matrix& shape = matrices[0];
  const int heads = int(matrices.size()), x_head = x.width / heads, out_head = out.width / heads;
  std::vector<Share> shares;
  for (int head = 0; head < heads; ++head) {
    shares.push_back({matrices[head].data, nullptr, 0, x.rows, head * x_head, head * out_head});
  }
  multiply(pool, {shape, shares, x, nullptr, out, {}});
  if (x_head == shape.inputs) return;
  for_each_row(pool, x.rows, [&](int row) {
    for (const Share& share : shares) {
      std::copy_n(x[row] + share.x_column + shape.inputs, x_head - shape.inputs,
                  out[row] + share.out_column + shape.width());
    }
  });
}
