// A matrix's packed layout, and the inner loops that differ from one weight format to another.
//
// A matrix is a list of panels, each holding 16 outputs for every input, padded with zeros to
// whole groups and whole strips. A strip of a gated matrix is a panel of gates and the panel that
// they gate. The even groups of all first panels lie end to end, then their odd groups, and then
// the same for the second panels: a thread reads four long streams, which a processor prefetches
// far better than many short ones, and somewhat better than two.
#pragma once

#include <utility>

#include "kernels.h"
#include "tile.h"

// A tile of so few rows has too little arithmetic to hide the fetching of a whole later strip. It
// asks instead for each line a little before it reads it; much earlier is slower again.
constexpr int kMostStreamingRows = 2;
constexpr int kStreamingAhead = 512;  // bytes

struct Panel {
  std::byte *even, *odd;  // where those groups begin

  template <class Group>
  Group& group(int index) const {
    return reinterpret_cast<Group*>(index % 2 ? odd : even)[index / 2];
  }
  Panel past(size_t bytes) const { return {even + bytes, odd + bytes}; }
};

struct Strip {
  Panel first;
  int groups;
  size_t stride;  // in groups, from the first panel to the second
};

// Asks for some lines of each stream of a later strip.
struct Lookahead {
  Panel next;
  int lines;
};

struct FormatKernels {
  int group, most_rows;
  size_t group_bytes, input_bytes;  // of one panel's group, and of one row's

  // Stores each row of `weights` in a lane of the panel.
  void (*pack)(Panel panel, int first_lane, Table<const std::byte> weights);
  void (*embed)(Panel panel, int lane, int inputs, float scale, bool accumulate, float* out);
  // Lays out a tile's inputs in the order that it reads them: by group, then by row.
  void (*prepare)(const float* const* x, int rows, int inputs, std::byte* to);
  // Writes products[rows][kStripWidth], and meanwhile prefetches at an even pace.
  void (*multiply_tile)(int rows, const std::byte* inputs, Strip strip, Lookahead ahead,
                        float* products);
};

const FormatKernels& kernels_for(Format format);

struct Packed : Matrix {
  const FormatKernels& kernels;
  int groups, strips;

  explicit Packed(const Matrix& matrix)
      : Matrix(matrix),
        kernels(kernels_for(format)),
        groups(divide_up(inputs, kernels.group)),
        strips(divide_up(width(), strip_width())) {}

  int strip_width() const { return gated ? kLanes : kStripWidth; }
  size_t panel_bytes() const { return kernels.group_bytes * groups; }

  // The first panel of a strip, in this matrix or in another of its shape.
  Panel first_panel(const std::byte* weights, size_t strip) const {
    std::byte* const start = const_cast<std::byte*>(weights);
    const size_t evens = divide_up(groups, 2), odds = groups / 2, size = kernels.group_bytes;
    return {start + strip * evens * size, start + (strips * evens + strip * odds) * size};
  }

  // The panel that holds an output, and its lane there.
  std::pair<Panel, int> locate(int output) const {
    const int column = output % width();
    const int half = gated ? output / width() : column / kLanes % 2;
    const Panel first = first_panel(data, column / strip_width());
    return {first.past(half * strips * panel_bytes()), column % kLanes};
  }
};
