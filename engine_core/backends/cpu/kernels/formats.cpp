// Makes each format's inner loops from the description of its groups.
#include "formats.h"

#include "float_formats.h"
#include "integer_formats.h"

namespace {

template <class Group>
void pack_panel(Panel panel, int first_lane, Table<const std::byte> weights) {
  typename Group::Source block[kLanes][Group::kGroup];
  constexpr int kBytes = sizeof block[0];
  for (int first = 0; first < weights.width; first += kBytes) {
    const int bytes = std::min(kBytes, weights.width - first);
    if (weights.rows < kLanes || bytes < kBytes) std::memset(block, 0, sizeof block);
    for (int i = 0; i < weights.rows; ++i) {
      if (bytes == kBytes) {
        std::memcpy(block[first_lane + i], weights[i] + first, kBytes);
      } else {
        std::memcpy(block[first_lane + i], weights[i] + first, bytes);
      }
    }
    panel.group<Group>(first / kBytes).pack(block, first_lane, first_lane + weights.rows);
  }
}

template <class Group>
void embed_lane(Panel panel, int lane, int inputs, float scale, bool accumulate, float* out) {
  for (int first = 0; first < inputs; first += Group::kGroup) {
    float values[Group::kGroup];
    panel.group<Group>(first / Group::kGroup).unpack(lane, values);
    for (int i = 0; i < Group::kGroup; i += kWidth) {
      deliver(out + first + i, load(values + i) * scale, inputs - first - i, accumulate);
    }
  }
}

template <class Group>
void prepare_tile(const float* const* x, int rows, int inputs, std::byte* to) {
  auto* input = reinterpret_cast<typename Group::Input*>(to);
  for (int first = 0; first < inputs; first += Group::kGroup) {
    for (int r = 0; r < rows; ++r, ++input) {
      if (inputs - first >= Group::kGroup) {
        Group::prepare(x[r] + first, *input);
      } else {
        float padded[Group::kGroup] = {};
        std::copy(x[r] + first, x[r] + inputs, padded);
        Group::prepare(padded, *input);
      }
    }
  }
}

template <int Rows, class Group, int Locality>
NOINLINE void multiply_rows(const typename Group::Input* inputs, Strip strip, Lookahead ahead,
                            float* products) {
  constexpr int kVectors = Group::vectors(Rows), kPasses = kStripVectors / kVectors;
  const int pace = divide_up(2 * ahead.lines, strip.groups * kPasses);
  const std::byte *one = ahead.next.even, *another = ahead.next.odd;
  const size_t second = strip.stride * sizeof(Group);
  for (int pass = 0; pass < kPasses; ++pass) {
    const Panel panel = strip.first.past(pass * second);
    const Group *group = &panel.group<Group>(0), *other = &panel.group<Group>(1);
    size_t i = 0;
    const auto fetch = [&](int offset) INLINE_LAMBDA {
      if constexpr (Rows <= kMostStreamingRows || Group::kOutrunsPrefetcher) {
        const std::byte* const line =
            reinterpret_cast<const std::byte*>(group) + offset + kStreamingAhead;
        __builtin_prefetch(line, 0, Locality);
        if (kPasses == 1) __builtin_prefetch(line + second, 0, Locality);
      }
      if constexpr (Rows > kMostStreamingRows && Group::kOutrunsPrefetcher) {
        constexpr int kBytes = Rows * sizeof *inputs, kLines = divide_up(kBytes, sizeof(Group));
        const auto* const next = reinterpret_cast<const std::byte*>(inputs + (i + 1) * Rows);
        UNROLL for (int line = 0; line < kLines; ++line) {
          const int at = offset * kLines + line * kCacheLine;
          if (at < kBytes) __builtin_prefetch(next + at);
        }
      }
    };
    Floats sums[Rows][kVectors] = {};
    // With a path that skips the loop, GCC 12 swaps two sums through memory on every turn.
    if (strip.groups < 1) __builtin_unreachable();
    for (; i < size_t(strip.groups); ++i, group = std::exchange(other, group + 1)) {
      for (int line = 0; line < pace; ++line) {
        __builtin_prefetch(one, 0, 2);
        __builtin_prefetch(one + second, 0, 2);
        one = std::exchange(another, one + kCacheLine);
      }
      Group::accumulate(sums, inputs + i * Rows, group, strip.stride, fetch);
    }
    store_tile(products + pass * kLanes, kStripWidth, sums);
  }
}

// Weights that are streamed as non-temporal leave Python's code and data in the caches, which
// nearly halves its time between steps. Each maker gives that hint a meaning of its own, and only
// AMD's has been measured.
bool can_spare_caches() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

template <class Group>
void multiply_tile(int rows, const std::byte* inputs, Strip strip, Lookahead ahead,
                   float* products) {
  const auto* const x = reinterpret_cast<const typename Group::Input*>(inputs);
  with_constant_rows<Group::kMostRows>(rows, [&](auto constant) {
    if constexpr (constant() <= kMostStreamingRows) {
      if (can_spare_caches()) return multiply_rows<constant(), Group, 0>(x, strip, ahead, products);
    }
    multiply_rows<constant(), Group, 3>(x, strip, ahead, products);
  });
}

template <class Group>
constexpr FormatKernels kKernels = {
    Group::kGroup,     Group::kMostRows,  sizeof(Group),       sizeof(typename Group::Input),
    pack_panel<Group>, embed_lane<Group>, prepare_tile<Group>, multiply_tile<Group>};

}  // namespace

const FormatKernels& kernels_for(Format format) {
  switch (format) {
    case Format::kFloat32: return kKernels<PlainFloats<float>>;
    case Format::kFloat16: return kKernels<PlainFloats<Half>>;
    case Format::kBfloat16: return kKernels<Bfloat16>;
    case Format::kInt8: return kKernels<Int8>;
    default: return kKernels<Int4>;
  }
}
