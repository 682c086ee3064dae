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

// Calls found(name) for each, the fastest first.
template <class Found>
void for_each_instruction_set(Found found) {
#if defined(__x86_64__)
  // The builtin also asks XGETBV whether the system saves the registers. Older compilers do not
  // know the later names, nor F16C, which every processor with AVX2 and FMA has.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    unsigned subleaves, eax = 0, ebx, ecx, edx;
    __cpuid_count(7, 0, subleaves, ebx, ecx, edx);
    const bool wide_vnni = ecx >> 11 & 1, tiles = edx >> 24 & 1, byte_tiles = edx >> 25 & 1;
    if (subleaves >= 1) __cpuid_count(7, 1, eax, ebx, ecx, edx);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq")) {
      if (wide_vnni && tiles && byte_tiles && system_has_tiles()) found("amx");
      if (wide_vnni) found("avx512_vnni");
      found("avx512");
    }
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
