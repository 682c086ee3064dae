// The Hadamard rotation of an encoding or an 8-bit KV cache. Its bits are those of quantized.py's.
#pragma once

#include <cmath>
#include <utility>

#include "simd.h"

// The steps that pair lanes of one vector.
template <int Apart, size_t... Lanes>
INLINE Floats rotate_lanes(Floats x, int size, std::index_sequence<Lanes...> lanes) {
  if constexpr (Apart < kWidth) {
    if (Apart >= size) return x;
    const Floats partners = {x[Lanes ^ Apart]...};
    constexpr Floats kSigns = {(Lanes & Apart ? -1.0f : 1.0f)...};
    return rotate_lanes<2 * Apart>(fused(x, kSigns, partners), size, lanes);
  }
  return x;
}

// Rotates each `size` of the values, in place. `count` is a multiple of it and of 16.
inline void rotate(float* values, int count, int size) {
  for (int i = 0; i < count; i += kWidth) {
    store(values + i, rotate_lanes<1>(load(values + i), size, std::make_index_sequence<kWidth>()));
  }
  for (int apart = kWidth; apart < size; apart *= 2) {
    for (int first = 0; first < count; first += 2 * apart) {
      for (int i = first; i < first + apart; i += kWidth) {
        const Floats a = load(values + i), b = load(values + i + apart);
        store(values + i, a + b);
        store(values + i + apart, a - b);
      }
    }
  }
  const float norm = float(1 / std::sqrt(double(size)));
  for (int i = 0; i < count; i += kWidth) store(values + i, load(values + i) * norm);
}
