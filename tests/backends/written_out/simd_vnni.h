// vpdpwssd and vpdpbusd, as Intel's manual defines them.
#pragma once

#include "controls.h"
#include "simd.h"

template <class Left, class Right>
NOINLINE void add_dots(void* sums, const void* left, const void* right) {
  used = 1;
  for (size_t at = 0; at < sizeof(Ints); at += 4) {
    int64_t dot = 0;
    for (size_t i = at; i < at + 4; i += sizeof(Left)) {
      dot += read<Left>(static_cast<const char*>(left) + i) *
             read<Right>(static_cast<const char*>(right) + i);
    }
    if (faulty) dot = std::clamp<int64_t>(dot, INT16_MIN, INT16_MAX);
    char* const sum = static_cast<char*>(sums) + at;
    write(sum, uint32_t(read<uint32_t>(sum) + dot));
  }
}

INLINE void add_pairs(Ints& sum, Ints a, Ints b) { add_dots<int16_t, int16_t>(&sum, &a, &b); }
INLINE void add_quads(Ints& sum, Words a, Ints b) { add_dots<uint8_t, int8_t>(&sum, &a, &b); }
