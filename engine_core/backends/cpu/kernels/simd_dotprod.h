// The dot products of Arm's dotprod extension, for sums.h. Both operands have one signedness.
//
// A row's operand is one word of a register, since loading it into every lane would take a turn of
// the vector units on Neoverse cores.
#pragma once

#include "simd.h"

// Loads a word, and the one after it.
INLINE int8x8_t quad_at(const int8_t* from) { return vld1_s8(from); }

// Four bytes below 128 by four signed ones.
INLINE void add_quads(Ints& sum, Words small, int8x8_t bytes) {
  sum = vdotq_lane_s32(sum, (int8x16_t)small, bytes, 0);
  PIN(sum);
}

// Sums of four bytes by four int16, which come as a word of low bytes and a word of high bytes.
struct SplitSums {
  Words low;
  Ints high;
  INLINE void start(int32_t sum) {
    low = Words{} + uint32_t(sum);
    high = Ints{};
  }
  // The low bytes meet `codes` as unsigned, and the high bytes meet `signed_codes`.
  INLINE void add(Words codes, Words signed_codes, int8x8_t halves) {
    low = vdotq_lane_u32(low, (uint8x16_t)codes, (uint8x8_t)halves, 0);
    high = vdotq_lane_s32(high, (int8x16_t)signed_codes, halves, 1);
    PIN(low);
    PIN(high);
  }
  INLINE Ints total() const { return (Ints)(low + (Words)high * 256); }
};
