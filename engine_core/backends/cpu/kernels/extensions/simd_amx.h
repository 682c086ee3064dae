// The instructions of AMX. A tile register is named by its number, and a row in memory is 64 bytes.
//
// They are in assembly because GCC 12's intrinsics do not say which memory they read.
#pragma once

#include "../simd.h"

INLINE void configure_tiles(const void* configuration) {
  asm volatile("ldtilecfg (%0)" : : "r"(configuration) : "memory");
}

INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
INLINE void load_tile(const void* from) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(64L), "i"(Tile) : "memory");
}

template <int Tile>
INLINE void save_tile(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(64L), "i"(Tile) : "memory");
}

// Sums[r][lane] += Left[r][4 q + i] * Right[q][4 lane + i], for all q and for i below 4.
template <int Sums, int Left, bool LeftSigned, int Right, bool RightSigned>
INLINE void add_tile_product() {
  static_assert(LeftSigned || RightSigned);
#define PRODUCT(name) \
  asm volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right))
  if constexpr (!LeftSigned) {
    PRODUCT("tdpbusd");
  } else if constexpr (!RightSigned) {
    PRODUCT("tdpbsud");
  } else {
    PRODUCT("tdpbssd");
  }
#undef PRODUCT
}
