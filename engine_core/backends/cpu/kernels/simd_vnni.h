// The dot products of AVX-VNNI and AVX-512 VNNI, for sums.h. Neither saturates.
//
// They are in assembly for the reason that `add_product` is in simd_avx2.h.
#pragma once

#include "simd.h"

#if defined(ISA_AVX512)
#define DOT(name) asm volatile(name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else  // without the prefix, the assembler would take AVX-512's encoding
#define DOT(name) asm volatile("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

// Two int16 by two int16 in each lane.
INLINE void add_pairs(Ints& sum, Ints a, Ints b) { DOT("vpdpwssd"); }

// Four unsigned bytes by four signed ones.
INLINE void add_quads(Ints& sum, Words a, Ints b) { DOT("vpdpbusd"); }

#undef DOT
