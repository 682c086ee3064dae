// Linear layers and embeddings over packed weights, for any format.
//
// A matrix is a list of panels, each holding 16 outputs for every input, padded with zeros to
// whole groups and whole strips. A strip of a gated matrix is a panel of gates and the panel that
// they gate. A task multiplies a block of rows by one strip; no sum is ever split between tasks.
#include "float_formats.h"
#include "integer_formats.h"
#include "kernels.h"
#include "vector_math.h"

namespace {

// The tiles that pass over a strip while it is in the cache.
constexpr int kBlockTiles = 16;

template <class Body>
auto with_format(Format format, Body body) {
  switch (format) {
    case Format::kFloat32: return body(static_cast<PlainFloats<float>*>(nullptr));
    case Format::kFloat16: return body(static_cast<PlainFloats<Half>*>(nullptr));
    case Format::kBfloat16: return body(static_cast<Bfloat16*>(nullptr));
    case Format::kInt8: return body(static_cast<Int8*>(nullptr));
    default: return body(static_cast<Int4*>(nullptr));
  }
}

template <class Group>
struct Packed : Matrix {
  int groups, strips;

  Packed(const Matrix& matrix, Group*)
      : Matrix(matrix),
        groups(divide_up(inputs, Group::kGroup)),
        strips(divide_up(width(), strip_width())) {}

  int strip_width() const { return gated ? kLanes : kStripWidth; }
  size_t strip_bytes() const { return 2 * sizeof(Group) * groups; }
  Group* panel(int index) const { return reinterpret_cast<Group*>(data) + size_t(index) * groups; }

  // The panel that holds an output, and its lane there.
  std::pair<Group*, int> locate(int output) const {
    if (!gated) return {panel(output / kLanes), output % kLanes};
    const int column = output % width();
    return {panel(column / kLanes * 2 + output / width()), column % kLanes};
  }
};

// Calls use(group, values) for each group of a row, the last one padded with zeros.
template <int Size, class T, class Use>
INLINE void for_each_group(const T* row, int count, Use use) {
  for (int group = 0; group < count / Size; ++group) use(group, row + group * Size);
  if (count % Size != 0) {
    T padded[Size] = {};
    std::copy_n(row + count / Size * Size, count % Size, padded);
    use(count / Size, padded);
  }
}

// Asks for some lines of both panels of a later strip.
struct Lookahead {
  const std::byte* next;
  int lines;
};

// Writes products[Rows][kStripWidth], and meanwhile prefetches at an even pace.
template <int Rows, class Group>
NOINLINE void multiply_tile(const typename Group::Input* inputs, const Group* strip, int groups,
                            Lookahead ahead, float* products) {
  constexpr int kVectors = Group::vectors(Rows), kPasses = kStripVectors / kVectors;
  const int pace = divide_up(ahead.lines, groups * kPasses);
  for (int pass = 0; pass < kPasses; ++pass) {
    Floats sums[Rows][kVectors] = {};
    for (size_t group = 0; group < size_t(groups); ++group) {
      for (int line = 0; line < pace; ++line, ahead.next += kCacheLine) {
        __builtin_prefetch(ahead.next, 0, 2);
        __builtin_prefetch(ahead.next + groups * sizeof(Group), 0, 2);
      }
      Group::accumulate(sums, inputs + group * Rows, strip + pass * groups + group, groups);
    }
    store_tile(products + pass * kLanes, kStripWidth, sums);
  }
}

// Applies the bias, the gate and the residual to one row of a strip.
INLINE void finish(const Matrix& matrix, const float* products, int first, int count,
                   const float* bias, bool accumulate, float* out) {
  for (int i = 0; i < count; i += kWidth) {
    const auto output = [&](int panel) INLINE_LAMBDA {
      const Floats product = load(products + panel * kLanes + i);
      if (!bias) return product;
      return product + load_first(bias + panel * matrix.width() + first + i, count - i);
    };
    Floats value = matrix.gated ? silu(output(0)) * output(1) : output(0);
    if (accumulate) value += load_first(out + first + i, count - i);
    store_first(out + first + i, value, count - i);
  }
}

template <class Group>
void multiply(Pool& pool, const Packed<Group>& matrix, Rows x, const float* bias, bool accumulate,
              Rows out) {
  using Input = typename Group::Input;
  const EvenSplit tiles(x.rows, Group::kMostRows), blocks(tiles.count, kBlockTiles);

  // A tile's inputs are laid out in the order it reads them: by group, then by row.
  Input* const inputs = pool.scratch<Input>(size_t(x.rows) * matrix.groups);
  pool.for_each(tiles.count, [&](int tile, int) {
    const int first = tiles.start(tile), rows = tiles.size(tile);
    for (int r = 0; r < rows; ++r) {
      Input* const to = inputs + size_t(first) * matrix.groups + r;
      for_each_group<Group::kGroup>(x[first + r], x.width, [&](int group, const float* values) {
        Group::prepare(values, to[group * rows]);
      });
    }
  });

  pool.for_each(blocks.count * matrix.strips, [&](int task, int) {
    const int block = task / matrix.strips, strip = task % matrix.strips;
    const int column = strip * matrix.strip_width();
    const int columns = std::min(matrix.strip_width(), out.width - column);
    // The block's tiles take turns to fetch the next strip.
    const int lines =
        x.rows < Group::kLeastPrefetchingRows ? 0 : int(matrix.strip_bytes() / 2 / kCacheLine);
    Lookahead ahead{matrix.data + (strip + 1) % matrix.strips * matrix.strip_bytes(),
                    divide_up(lines, blocks.size(block))};
    for (int tile = blocks.start(block); tile < blocks.start(block + 1); ++tile) {
      const int first = tiles.start(tile), rows = tiles.size(tile);
      for (int r = 0; r < rows; ++r) {
        __builtin_prefetch(out[first + r] + column, 1);
        __builtin_prefetch(out[first + r] + column + columns - 1, 1);
      }
      alignas(kCacheLine) float products[Group::kMostRows * kStripWidth];
      with_constant_rows<Group::kMostRows>(rows, [&](auto constant) {
        multiply_tile<constant()>(inputs + size_t(first) * matrix.groups, matrix.panel(2 * strip),
                                  matrix.groups, ahead, products);
      });
      for (int r = 0; r < rows; ++r) {
        finish(matrix, products + r * kStripWidth, column, columns, bias, accumulate,
               out[first + r]);
      }
      ahead.next += ahead.lines * kCacheLine;
    }
  });
}

template <class Group>
void pack_rows(Pool& pool, const Packed<Group>& matrix, int first, Table<const std::byte> weights) {
  using Source = typename Group::Source;
  std::vector<int> starts;  // of the runs of rows that share a panel
  for (int row = 0; row < weights.rows; ++row) {
    if (row == 0 || matrix.locate(first + row).second == 0) starts.push_back(row);
  }
  starts.push_back(weights.rows);
  pool.for_each(int(starts.size()) - 1, [&](int task, int) {
    const auto [panel, first_lane] = matrix.locate(first + starts[task]);
    const int lanes = starts[task + 1] - starts[task];
    for (int group = 0; group < matrix.groups; ++group) {
      Source block[kLanes][Group::kGroup];
      const int input = group * Group::kGroup,
                count = std::min(+Group::kGroup, matrix.inputs - input);
      if (lanes < kLanes || count < Group::kGroup) std::memset(block, 0, sizeof block);
      for (int i = 0; i < lanes; ++i) {
        const std::byte* const from = weights[starts[task] + i] + input * sizeof(Source);
        if (count == Group::kGroup) {
          std::memcpy(block[first_lane + i], from, sizeof block[0]);
        } else {
          std::memcpy(block[first_lane + i], from, count * sizeof(Source));
        }
      }
      panel[group].pack(block, first_lane, first_lane + lanes);
    }
  });
}

template <class Group>
void unpack_row(const Packed<Group>& matrix, int output, float* out) {
  const auto [panel, lane] = matrix.locate(output);
  for (int group = 0; group < matrix.groups; ++group) {
    float values[Group::kGroup];
    panel[group].unpack(lane, values);
    const int first = group * Group::kGroup;
    std::copy_n(values, std::min(+Group::kGroup, matrix.inputs - first), out + first);
  }
}

}  // namespace

size_t matrix_bytes(const Matrix& matrix) {
  return with_format(matrix.format, [&](auto* format) {
    const Packed packed(matrix, format);
    return packed.strips * packed.strip_bytes();
  });
}

void pack(Pool& pool, const Matrix& matrix, int first_output, Table<const std::byte> weights) {
  with_format(matrix.format, [&](auto* format) {
    pack_rows(pool, Packed(matrix, format), first_output, weights);
  });
}

void embed(Pool& pool, const Matrix& matrix, const Batch& batch, Rows out) {
  with_format(matrix.format, [&](auto* format) {
    const Packed packed(matrix, format);
    pool.for_each(batch.rows,
                  [&](int row, int) { unpack_row(packed, batch.token_ids[row], out[row]); });
  });
}

void linear(Pool& pool, const Matrix& matrix, Rows x, const float* bias, bool accumulate,
            Rows out) {
  with_format(matrix.format, [&](auto* format) {
    multiply(pool, Packed(matrix, format), x, bias, accumulate, out);
  });
}
