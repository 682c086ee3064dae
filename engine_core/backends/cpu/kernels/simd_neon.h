// The primitives of simd.h for the NEON that every 64-bit Arm processor has.
#pragma once

#include <arm_neon.h>

// Makes a sum exist in a register here. Otherwise GCC hoists a tile's loads and spills.
#define PIN(sum) asm volatile("" : "+w"(sum))

INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE void add_product(Floats& sum, Floats a, Floats b) {
  sum = fused(a, b, sum);
  PIN(sum);
}

// Given a splat, GCC 12 spends an instruction on it, though a product can read a lane directly.
INLINE float as_factor(float x) { return x; }
INLINE void add_product(Floats& sum, float a, Floats b) {
  asm volatile("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(a), "w"(b));
}

INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
INLINE Floats load(const Half* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
INLINE void store(Half* to, Floats x) { write(to, vcvt_f16_f32(x)); }
INLINE Words load_shorts(const uint16_t* from) { return vmovl_u16(vld1_u16(from)); }
INLINE Ints load_pairs(const int8_t* from) { return (Ints)vmovl_s8(vld1_s8(from)); }

INLINE Ints load_signed_bytes(const int8_t* from) {
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(read<uint32_t>(from)))));
}

INLINE Floats load_small_e4m3(const std::byte* from) {
  const int16x8_t codes = vmovl_s8((int8x8_t)vdup_n_u32(read<uint32_t>(from)));
  return vcvt_f32_f16((float16x4_t)((uint16x4_t)vshl_n_s16(vget_low_s16(codes), 7) & 0xbf80));
}
INLINE Ints load_bytes(const std::byte* from) {
  return (Ints)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(read<uint32_t>(from)))));
}

// NEON's widening multiplies do not add neighbours, so these keep them apart until the end.
struct PairSums {
  int32x4_t low, high;
  INLINE void start(int32_t sum) { low = high = (int32x4_t)vdupq_n_u64(uint32_t(sum)); }
  INLINE void add(Ints a, Ints b) {
    low = vmlal_s16(low, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    high = vmlal_high_s16(high, (int16x8_t)a, (int16x8_t)b);
    PIN(low);
    PIN(high);
  }
  INLINE Ints total() const { return vpaddq_s32(low, high); }
};

struct QuadSums {
  int16x8_t low, high;
  INLINE void start(int32_t pair) {
    low = high = vzip1q_s16((int16x8_t)vdupq_n_s32(pair), vdupq_n_s16(0));
  }
  INLINE void start(Words small, Ints bytes) {
    start(0);
    add(small, bytes);
  }
  INLINE void add(Words small, Ints bytes) {
    low = vmlal_s8(low, vget_low_s8((int8x16_t)small), vget_low_s8((int8x16_t)bytes));
    high = vmlal_high_s8(high, (int8x16_t)small, (int8x16_t)bytes);
    PIN(low);
    PIN(high);
  }
  INLINE Ints times(Ints factors) const {
    PairSums weighted = {};
    weighted.add((Ints)vpaddq_s16(low, high), factors);
    return weighted.total();
  }
  INLINE Ints total() const { return vpaddlq_s16(vpaddq_s16(low, high)); }
};

INLINE Words look_up(Words table, Words indices) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}
