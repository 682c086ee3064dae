// Linear layers and embeddings over packed weights, for any format.
//
// A task multiplies a block of rows by one strip; no sum is ever split between tasks.
#include "linear.h"

#include "activations.h"
#include "adapters.h"
#include "packing.h"

namespace {

// The tiles that pass over a strip while it is in the cache.
constexpr int kBlockTiles = 16, kBlockRows = kBlockTiles * kTileRows;
static_assert(kBlockRows % kMostTileRows == 0);

struct Block {
  const Share* share;
  int first_row, rows;
};

// Rows whose inputs are prepared together, for one part.
struct Tile {
  int block, part, first_row, rows;  // `first_row` counts within the block
};

// What the last step needs to know of a strip. `bias` starts at the strip's first column.
struct Ending {
  const float *bias, *second_bias;
  bool accumulate;
  int columns;
  int second;  // from a gate's product to the one that it gates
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
      if (gated) value *= limit(load(product + ending.second) + second_bias);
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

// Where one strip's products go. Two halves that are parts of their own give a strip each.
struct Destination final : Receiver {
  const Matrix& matrix;
  const AdaptedRows& adapters;
  const int first_row;
  int strips = 1, panels[2][2];
  Ending ending;
  Rows out{};
  alignas(kCacheLine) mutable float products[2][kBlockRows * kStripWidth];

  Destination(const Matrix& matrix, const AdaptedRows& adapters, int first_row)
      : matrix(matrix), adapters(adapters), first_row(first_row) {}

  void expect(int first, int rows) const override {
    for (int row = first_row + first; row < first_row + first + rows; ++row) {
      __builtin_prefetch(out[row], 1);
      __builtin_prefetch(out[row] + out.width - 1, 1);
    }
  }

  void take(int first, int rows) const override {
    for (int i = 0; i < strips; ++i) {
      adapters.expand(first_row + first, rows, panels[i], products[i] + first * kStripWidth);
    }
    finish(matrix, products[0] + first * kStripWidth, ending,
           {out[first_row + first], rows, out.width, out.stride});
  }
};

class Multiplication : Product {
 public:
  explicit Multiplication(const Product& product)
      : Product(product),
        parts_(shape.parts),
        paired_(shape.gated && parts_.size() == 2),
        adapters_(epilogue, x) {
    for (const Share& share : shares) {
      const EvenSplit tiles(share.end_row - share.first_row, kTileRows);
      const EvenSplit blocks(tiles.count, kBlockTiles);
      for (int i = 0; i < blocks.count; ++i) {
        const int first = tiles.start(blocks.start(i)), end = tiles.start(blocks.start(i + 1));
        add_block(share, share.first_row + first, end - first);
      }
    }
    for (const Part& part : parts_) strips_ += part.packing->strips();
    if (paired_) strips_ /= 2;
  }

  void run(Pool& pool) {
    inputs_ = pool.scratch.take<std::byte>(input_bytes_);
    const int tiles = int(tiles_.size()), shrinking = adapters_.tasks();
    // The two kinds of task alternate, since each thread starts on a run of adjacent ones.
    pool.for_each(std::max(tiles, shrinking), [&](int task, int) {
      if (task < tiles) prepare(tiles_[task]);
      if (task < shrinking) adapters_.shrink(task);
    });
    pool.for_each(int(blocks_.size()) * strips_, [&](int task, int) { multiply(task); });
  }

 private:
  void add_block(const Share& share, int first_row, int rows) {
    for (size_t part = 0; part < parts_.size(); ++part) {
      const Packing& packing = *parts_[part].packing;
      input_offsets_.push_back(input_bytes_);
      input_bytes_ += (packing.prepared_bytes(rows) + kCacheLine - 1) / kCacheLine * kCacheLine;
      const EvenSplit tiles(rows, packing.tile_rows());
      for (int i = 0; i < tiles.count; ++i) {
        tiles_.push_back({int(blocks_.size()), int(part), tiles.start(i), tiles.size(i)});
      }
    }
    blocks_.push_back({&share, first_row, rows});
  }

  RowBlock prepared(size_t block, int part) const {
    return {inputs_ + input_offsets_[block * parts_.size() + part], blocks_[block].rows};
  }

  void prepare(Tile tile) const {
    const Block& block = blocks_[tile.block];
    const Part& part = parts_[tile.part];
    const float* rows[kMostTileRows];
    for (int r = 0, row = block.first_row + tile.first_row; r < tile.rows; ++r, ++row) {
      rows[r] = x[sources ? sources[row] : row] + block.share->x_column;
    }
    part.packing->prepare(block.share->weights + part.offset, rows, prepared(tile.block, tile.part),
                          tile.first_row, tile.rows);
  }

  void multiply(int task) const {
    const size_t index = task / strips_;
    const Block& block = blocks_[index];
    int strip = task % strips_, first_part = 0;
    while (strip >= parts_[first_part].packing->strips()) {
      strip -= parts_[first_part++].packing->strips();
    }
    const Packing& packing = *parts_[first_part].packing;
    const int within = strip * packing.strip_width();
    const int column = parts_[first_part].first_output + within;
    const int columns = std::min(packing.strip_width(), packing.width() - within);
    const float* const bias = block.share->bias ? block.share->bias + column : nullptr;

    Destination to(shape, adapters_, block.first_row);
    to.strips = paired_ ? 2 : 1;
    to.out = out.columns(block.share->out_column + column, columns);
    to.ending = {bias, bias && shape.gated ? bias + shape.width() : nullptr, epilogue.accumulate,
                 columns, paired_ ? kBlockRows * kStripWidth : kLanes};
    const bool last = strip + 1 == packing.strips();
    const Share& next = *blocks_[(index + last) % blocks_.size()].share;
    for (int i = 0; i < to.strips; ++i) {
      const Part& part = parts_[first_part + i];
      to.panels[i][0] = part.first_panel + (packing.gated ? strip : 2 * strip);
      to.panels[i][1] = to.panels[i][0] + (packing.gated ? packing.strips() : 1);
      adapters_.prefetch(to.panels[i]);
      part.packing->multiply(block.share->weights + part.offset, strip, next.weights + part.offset,
                             last ? 0 : strip + 1, prepared(index, first_part + i), to.products[i],
                             i + 1 == to.strips ? &to : nullptr);
    }
  }

  const std::vector<Part>& parts_;
  const bool paired_;
  AdaptedRows adapters_;
  std::vector<Tile> tiles_;
  std::vector<Block> blocks_;
  std::vector<size_t> input_offsets_;  // by block, then by part
  int strips_ = 0;
  size_t input_bytes_ = 0;
  std::byte* inputs_ = nullptr;
};

}  // namespace

void pack(Pool& pool, const Packing& packing, std::byte* data, int first_output,
          const SourceRows& source) {
  std::vector<int> starts;  // of the runs of rows that share a panel
  for (int row = 0; row < source.codes.rows; ++row) {
    if (row == 0 || packing.locate(first_output + row).lane == 0) starts.push_back(row);
  }
  starts.push_back(source.codes.rows);
  packing.pack_shared(data, source);
  pool.for_each(int(starts.size()) - 1, [&](int task, int) {
    const int first = starts[task];
    packing.pack(data, packing.locate(first_output + first), source, first,
                 starts[task + 1] - first);
  });
}

void embed(Pool& pool, const Matrix& matrix, const Batch& batch, float scale, bool accumulate,
           Rows out) {
  const size_t room = round_up(matrix.inputs, kEncodedBlock);
  float* const memory = pool.scratch.take<float>(pool.threads() * room);
  pool.for_each(batch.rows, [&](int row, int thread) {
    const int output = batch.token_ids[row];
    const Part* part = &matrix.parts.back();
    while (output < part->first_output) --part;
    float* const weights = memory + thread * room;
    const Place place = part->packing->locate(output - part->first_output);
    part->packing->unpack(matrix.data + part->offset, place, weights);
    for (int i = 0; i < matrix.inputs; i += kWidth) {
      deliver(out[row] + i, load(weights + i) * scale, matrix.inputs - i, accumulate);
    }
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
