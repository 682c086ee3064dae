// Which instruction sets this processor has, and its operating system supports.
//
// setup.py runs this too, to choose the native kernels. It may run from a module that was built for
// a better processor, so it must stay free of vector code.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#if defined(__x86_64__) && defined(__linux__)
constexpr int kTileData = 18;  // among the parts of a thread's state

inline bool system_has_tiles() {
  constexpr int kGetSupported = 0x1021;  // ARCH_GET_XCOMP_SUPP
  unsigned long parts = 0;
  return syscall(SYS_arch_prctl, kGetSupported, &parts) == 0 && parts >> kTileData & 1;
}

// Linux ends a process that uses AMX without asking. One answer holds for all of its threads.
inline bool request_tiles() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  return syscall(SYS_arch_prctl, kRequestPermission, long(kTileData)) == 0;
}
#else
inline bool system_has_tiles() { return false; }
inline bool request_tiles() { return false; }
#endif

#if defined(__x86_64__)
constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;  // in XCR0

inline bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Whether the system saves those parts of a thread's state. Ask only if CPUID has shown OSXSAVE.
inline bool system_saves(unsigned parts) {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return has_all(low, parts);
}

// `__builtin_cpu_supports` will not do: in GCC 12.2 it finds nothing unless the maker is Intel or
// AMD. A virtual machine may hide any one of these features.
inline bool has_avx2() {
  unsigned eax, ebx, ecx, edx;
  __cpuid(1, eax, ebx, ecx, edx);
  return has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) && system_saves(kYmmState) &&
         __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ebx & bit_AVX2;
}
#endif

// Calls found(name) for each, the fastest first.
template <class Found>
void for_each_instruction_set(Found found) {
#if defined(__x86_64__)
  if (has_avx2()) {
    unsigned subleaves, eax = 0, ebx, ecx, edx;
    __cpuid_count(7, 0, subleaves, ebx, ecx, edx);
    if (has_all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ) && system_saves(kZmmState)) {
      // Older compilers have no names for these bits.
      const bool wide_vnni = ecx >> 11 & 1, tiles = edx >> 24 & 1, byte_tiles = edx >> 25 & 1;
      if (wide_vnni && tiles && byte_tiles && system_has_tiles()) found("amx");
      if (wide_vnni) found("avx512_vnni");
      found("avx512");
    }
    if (subleaves >= 1) __cpuid_count(7, 1, eax, ebx, ecx, edx);
    if (eax >> 4 & 1) found("avx_vnni");
    found("avx2");
  } else {
    found("sse2");  // it rounds in its own way, which is worth it only here
  }
#elif defined(__aarch64__)
#if defined(__linux__)
  const bool dotprod = getauxval(AT_HWCAP) >> 20 & 1;  // HWCAP_ASIMDDP
  const bool i8mm = getauxval(AT_HWCAP2) >> 13 & 1;    // HWCAP2_I8MM
#elif defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  const bool dotprod = has("hw.optional.arm.FEAT_DotProd"), i8mm = has("hw.optional.arm.FEAT_I8MM");
#else
  const bool dotprod = false, i8mm = false;
#endif
  if (dotprod && i8mm) found("neon_i8mm");
  if (dotprod) found("neon_dotprod");
  found("neon");
#endif
  found("portable");
}
