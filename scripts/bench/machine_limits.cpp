// The two loops that machine_limits.py times.
#include "simd.h"

// Reads `streams` stretches side by side, since some processors prefetch several better than one.
extern "C" uint32_t read_memory(const std::byte* data, size_t size, int streams) {
  const size_t stretch = size / streams;
  Words seen = {};
  for (size_t line = 0; line + kCacheLine <= stretch; line += kCacheLine) {
    for (int stream = 0; stream < streams; ++stream) {
      const std::byte* const at = data + stream * stretch + line;
      __builtin_prefetch(at + 2048);
      UNROLL for (int part = 0; part < kParts; ++part) seen ^= read<Words>(at + part * sizeof seen);
    }
  }
  return seen[0];
}

// Enough independent chains to hide the instruction's latency. Returns the operations done.
extern "C" double multiply_add(long rounds, float* values) {
  constexpr int kChains = std::min(kRegisters * 3 / 4, 16);  // the most that UNROLL unrolls
  Floats sums[kChains];
  UNROLL for (int chain = 0; chain < kChains; ++chain) sums[chain] = splat(values[0] + chain);
  const Floats factor = splat(values[0]);
  for (long round = 0; round < rounds; ++round) {
    UNROLL for (Floats& sum : sums) sum = fused(sum, factor, factor);
  }
  UNROLL for (int chain = 1; chain < kChains; ++chain) sums[0] += sums[chain];
  store(values, sums[0]);
  return 2.0 * kWidth * kChains * rounds;
}
