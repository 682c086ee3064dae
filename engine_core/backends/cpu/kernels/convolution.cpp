// A causal convolution of each channel by itself. A sequence's state is its tail: its latest
// rows of input, the oldest first. The taps are spread evenly over those and the row itself.
#include "activations.h"

namespace {

// A task takes this many channels through all of a sequence's rows. No other task touches their
// part of a tail, so a slot may be written while it is also being read.
constexpr int kChannels = 512;

// The sums of some vectors of channels, side by side so that their chains overlap.
template <int Vectors>
INLINE void add_taps(const float* const* inputs, Rows weights, const float* bias, int first,
                     int count, float* out) {
  const auto of = [&](const float* row, int v) INLINE_LAMBDA {
    return load_first(row + first + v * kWidth, count - v * kWidth);
  };
  Floats sums[Vectors];
  UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = bias ? of(bias, v) : Floats{};
  for (int tap = 0; tap < weights.rows; ++tap) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      add_product(sums[v], of(inputs[tap], v), of(weights[tap], v));
    }
  }
  UNROLL for (int v = 0; v < Vectors; ++v) store(out + first + v * kWidth, sums[v]);
}

template <class Activate>
NOINLINE void convolve_row(Activate activate, const float* const* inputs, Rows weights,
                           const float* bias, float* out) {
  constexpr int kVectors = 8, kStep = kVectors * kWidth;
  alignas(kCacheLine) float sums[kChannels];
  const int count = weights.width;
  int i = 0;
  for (; i + kStep <= count; i += kStep) add_taps<kVectors>(inputs, weights, bias, i, kStep, sums);
  for (; i < count; i += kWidth) add_taps<1>(inputs, weights, bias, i, count - i, sums);
  for (i = 0; i < count; i += kWidth) store_first(out + i, activate(load(sums + i)), count - i);
}

}  // namespace

void convolve(Pool& pool, const StateCache& tails, const Batch& batch,
              const Convolution& convolution, Rows x, Rows out) {
  const int taps = convolution.weights.rows, runs = divide_up(x.width, kChannels);
  const int kept = tails.floats / x.width, dilation = kept / (taps - 1);
  pool.for_each(batch.sequences * runs, [&](int task, int) {
    const int sequence = task / runs, first = task % runs * kChannels;
    const int count = std::min(kChannels, x.width - first), end = batch.row_starts[sequence + 1];
    const auto stored = [&](int slot) {
      return Rows{tails.piece(batch, slot, 0), kept, x.width}.columns(first, count);
    };
    alignas(kCacheLine) float tail[kMostTaps - 1][kChannels];
    const float* inputs[kMostTaps];  // the tail is from the second on
    for (int i = 0; i < kept; ++i) {
      if (const int slot = batch.state_reads[sequence]; slot >= 0) {
        std::copy_n(stored(slot)[i], count, tail[i]);
      } else {
        std::fill_n(tail[i], count, 0.0f);
      }
      inputs[i + 1] = tail[i];
    }
    const float* const bias = convolution.bias ? convolution.bias + first : nullptr;
    for (int row = batch.row_starts[sequence]; row < end; ++row) {
      for (int i = 0; row + 2 < end && i < count; i += kLanes) {
        __builtin_prefetch(x[row + 2] + first + i);
        __builtin_prefetch(out[row + 2] + first + i, 1);
      }
      for (int i = 0; i < kept; ++i) inputs[i] = inputs[i + 1];
      inputs[kept] = x[row] + first;
      const float* tapped[kMostTaps];
      for (int tap = 0; tap < taps; ++tap) tapped[tap] = inputs[tap * dilation];
      with_activation(convolution.activation, [&](auto activate) {
        convolve_row(activate, tapped, convolution.weights.columns(first, count), bias,
                     out[row] + first);
      });
      if (const int slot = batch.state_writes[row]; slot >= 0) {
        for (int i = 0; i < kept; ++i) std::copy_n(inputs[i + 1], count, stored(slot)[i]);
      }
    }
  });
}
