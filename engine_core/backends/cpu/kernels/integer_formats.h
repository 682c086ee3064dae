// Weights rounded to integers, and multiplied so. See float_formats.h for what a format provides.
//
// Activations are quantized too, each run of each row by its own scale, so a row's result still
// depends on that row alone. Sums within a run are exact, and runs are added in order as floats.
#pragma once

#include <cmath>
#include <utility>

#include "rounding.h"
#include "sums.h"
#include "tile.h"

// A weight is an integer times its run's scale. A layout keeps a run's integers as eight `octets`,
// each of four pairs of adjacent weights, and then the `scales`. It provides:
//   input_of(octet, index)     the place in the run of a pair's first weight
//   pair_of(input)             the reverse
//   pair(octet, index, lane)   that pair as int16, for a vector of lanes
//   least_scale(weights)       the least with which a run's integers fit
//   put(lane, integers)        stores a run's integers
template <class Layout>
struct IntegerFormat {
  static constexpr int kGroup = 64, kOctets = kGroup / 8;
  static constexpr int kSums = kAccumulators * int(sizeof(Ints)) / int(sizeof(ShortSums));
  // Without VNNI a product needs a register of its own, and a taller tile spills for no gain.
  static constexpr int kMostRows = std::min(kSums / std::max(kParts, 2), kLeastChains > 1 ? 12 : 8);
  // A wide tile gets fewer sums, since unpacking its weights takes registers too.
  static constexpr int vectors(int rows) { return tile_vectors(rows, kSums * 2 / 3); }
  // With AVX-512 VNNI, a line of weights lasts for as few instructions as one of floats does.
  static constexpr bool kOutrunsPrefetcher = sizeof(Ints) == kCacheLine && kLeastChains > 1;
  using Source = float;

  struct Input {
    int16_t values[kGroup];
    float scale;
  };

  template <int Rows, int Vectors, class Fetch, class... Decoded>
  static INLINE void accumulate(Floats (&sums)[Rows][Vectors], const Input* inputs,
                                const Layout* group, size_t stride, Fetch fetch,
                                Decoded... decoded) {
    constexpr int kOctetBytes = sizeof group->octets[0];
    ShortSumsFor<Rows * Vectors> exact[Rows][Vectors] = {};
    for (size_t octet = 0; octet < kOctets; ++octet) {  // unrolled, it is slower
      UNROLL for (int i = 0; i < 4; ++i) {
        if (i * kCacheLine < kOctetBytes) fetch(octet * kOctetBytes + i * kCacheLine);
        for_each_pair(
            exact,
            [&](int r) INLINE_LAMBDA {
              return Ints{} + read<int32_t>(inputs[r].values + Layout::input_of(octet, i));
            },
            [&](int v) INLINE_LAMBDA {
              const int half = v / kParts, lane = v % kParts * kWidth;
              return group[half * stride].pair(octet, i, lane, decoded(half)...);
            },
            [](auto& sum, Ints row, Ints weights) INLINE_LAMBDA { sum.add(weights, row); });
      }
    }
    fetch(sizeof group->octets);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats step = load(group[v / kParts * stride].scales + v % kParts * kWidth);
      UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r][v] = fused(to_floats(exact[r][v].total()) * inputs[r].scale, step, sums[r][v]);
      }
    }
  }

  // Each step waits long for the one before, so it is taken for all lanes before the next.
  void pack(const float (&block)[kLanes][kGroup], int first, int end) {
    Layout& group = static_cast<Layout&>(*this);
    for (int lane = first; lane < end; ++lane) {
      const float least = Layout::least_scale(block[lane]);
      group.scales[lane].bits = uint16_t((read<uint32_t>(&least) + 0xffff) >> 16);  // rounded up
    }
    float factors[kLanes];
    UNROLL for (int lane = 0; lane < kLanes; lane += kWidth) {
      store(factors + lane, 1 / larger(load(group.scales + lane), splat(1e-32f)));
    }
    typename Layout::Integer integers[kLanes][kGroup];
    for (int lane = first; lane < end; ++lane) {
      round_all<kGroup>(block[lane], factors[lane], integers[lane]);
    }
    for (int lane = first; lane < end; ++lane) group.put(lane, integers[lane]);
  }

  void unpack(int lane, float* to) const {
    const Layout& group = static_cast<const Layout&>(*this);
    const int first = lane / kWidth * kWidth;
    const float scale = load(group.scales + first)[lane - first];
    for (int octet = 0; octet < kOctets; ++octet) {
      for (int i = 0; i < 4; ++i) {
        const int32_t both = group.pair(octet, i, first)[lane - first];
        to[Layout::input_of(octet, i)] = int16_t(both) * scale;
        to[Layout::input_of(octet, i) + 1] = (both >> 16) * scale;
      }
    }
  }
};

// Weights are signed bytes, and activations are 16-bit.
struct Int8 : IntegerFormat<Int8> {
  using Integer = int8_t;

  int8_t octets[kOctets][4][kLanes][2];
  Brain scales[kLanes];

  static constexpr size_t input_of(size_t octet, int index) { return 8 * octet + 2 * index; }
  static constexpr std::pair<int, int> pair_of(int input) { return {input / 8, input % 8 / 2}; }

  static INLINE void prepare(const float* x, Input& input) {
    input.scale = quantize<kGroup>(x, input.values);
  }

  INLINE Ints pair(size_t octet, int index, int lane) const {
    return load_pairs(octets[octet][index][lane]);
  }

  static INLINE float least_scale(const float* weights) { return peak_of<kGroup>(weights) / 127; }

  INLINE void put(int lane, const Integer* integers) {
    UNROLL for (int pair = 0; pair < kGroup / 2; ++pair) {
      std::memcpy(octets[pair / 4][pair % 4][lane], integers + 2 * pair, 2);
    }
  }
};

// Three 16-bit words a, b and c hold four weights. Each word is a weight just as it stands, and the
// fourth is `a << 12 ^ b << 8 ^ c << 4`. A word's low nibble is chosen to give the fourth, and its
// other 12 bits to come nearest to its own weight. So each is the nearest of levels 16 apart.
//
// A sum of products is at most the product of the two runs' Euclidean lengths. The scales keep
// those below 2^17 and 2^14, with room for rounding, so the sum fits an int32.
struct Int12 : IntegerFormat<Int12> {
  static constexpr float kLargestWeight = 32767 - 16;
  static constexpr float kLongestWeights = (1 << 17) - 128, kLongestInputs = (1 << 14) - 8;
  using Integer = uint16_t;

  uint16_t octets[kOctets][3][kLanes][2];
  Brain scales[kLanes];

  // Each of the four weights comes from its own quarter of the run, so that `put` is vectorized.
  static constexpr size_t input_of(size_t octet, int index) { return 16 * index + 2 * octet; }
  static constexpr std::pair<int, int> pair_of(int input) { return {input % 16 / 2, input / 16}; }

  static INLINE void prepare(const float* x, Input& input) {
    const float length = length_of(x);
    round_all<kGroup>(x, kLongestInputs / length, input.values);
    input.scale = length * (1 / kLongestInputs);
  }

  INLINE Ints pair(size_t octet, int index, int lane) const {
    using Halves = uint16_t __attribute__((vector_size(4 * kWidth)));
    if (index < 3) return read<Ints>(octets[octet][index][lane]);
    // They are read again. A tile has no spare registers, so the compiler would spill to keep them.
    const Int12* again = this;
    asm volatile("" : "+r"(again));
    const auto word = [&](int i) INLINE_LAMBDA {
      return read<Halves>(again->octets[octet][i][lane]);
    };
    return (Ints)(((word(0) << 4 ^ word(1)) << 4 ^ word(2)) << 4);
  }

  struct Decoded {
    alignas(kCacheLine) int32_t fourths[kOctets][kLanes];
  };

  INLINE void decode(Decoded& to) const {
    UNROLL for (int octet = 0; octet < kOctets; ++octet) {
      UNROLL for (int lane = 0; lane < kLanes; lane += kWidth) {
        write(to.fourths[octet] + lane, pair(octet, 3, lane));
      }
    }
  }

  INLINE Ints pair(size_t octet, int index, int lane, const Decoded& decoded) const {
    return index < 3 ? pair(octet, index, lane) : read<Ints>(decoded.fourths[octet] + lane);
  }

  static INLINE float least_scale(const float* weights) {
    const float peak = max_over(kLanes, [&](int i) INLINE_LAMBDA {
      const auto size = [&](int k) INLINE_LAMBDA { return magnitude(load(weights + i + 16 * k)); };
      return larger(larger(size(0), size(1)), larger(size(2), size(3)));
    });
    return std::max(length_of(weights) * (1 / kLongestWeights), peak * (1 / kLargestWeight));
  }

  INLINE void put(int lane, const Integer* integers) {
    constexpr int kQuarter = kGroup / 4;
    uint16_t words[3][kQuarter];
    for (int k = 0; k < kQuarter; ++k) {
      uint16_t fourth = nearest_ending_in(0, integers[3 * kQuarter + k]);
      UNROLL for (int i = 2; i >= 0; --i) {
        fourth >>= 4;
        words[i][k] = nearest_ending_in(fourth & 15, integers[i * kQuarter + k]);
        fourth ^= words[i][k];
      }
    }
    asm("" : "+m"(words));  // picking pairs out of registers is slower
    UNROLL for (int octet = 0; octet < kOctets; ++octet) {
      UNROLL for (int i = 0; i < 3; ++i) {
        std::memcpy(octets[octet][i][lane], &words[i][2 * octet], 4);
      }
    }
  }

 private:
  // The constant outweighs any squares that are too small for a float. The result is NaN if a value
  // is not finite or the squares overflow, so that a broken row stays broken.
  static INLINE float length_of(const float* run) {
    const float squares = sum_over(kLanes, [&](int i) INLINE_LAMBDA {
      const auto at = [&](int k) INLINE_LAMBDA { return load(run + i + 16 * k); };
      return (at(0) * at(0) + at(1) * at(1)) + (at(2) * at(2) + at(3) * at(3));
    });
    return squares < kInfinity ? std::sqrt(squares + 1e-36f)
                               : std::numeric_limits<float>::quiet_NaN();
  }

  // Ties go up and down equally often, or a long row's errors would add up in one direction.
  static INLINE uint16_t nearest_ending_in(uint16_t nibble, uint16_t word) {
    const uint16_t rest = word - nibble;
    return (uint16_t(rest + 7 + (rest >> 4 & 1)) & 0xfff0) | nibble;
  }
};
