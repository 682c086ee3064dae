// The primitives of simd.h for the NEON that every 64-bit Arm processor has.
#pragma once

#include <arm_neon.h>

INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
INLINE Floats load(const Half* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
INLINE void store(Half* to, Floats x) { write(to, vcvt_f16_f32(x)); }
