// How weights are fetched when there are too few rows to keep the processor busy meanwhile.
#pragma once

// A tile of so few rows has too little arithmetic to hide the fetching of a whole later strip. It
// asks instead for each line a little before it reads it; much earlier is slower again.
constexpr int kMostStreamingRows = 2;
constexpr int kStreamingAhead = 512;  // bytes

// Weights that are streamed as non-temporal leave Python's code and data in the caches, which
// nearly halves its time between steps. Each maker gives that hint a meaning of its own, and only
// AMD's has been measured.
inline bool can_spare_caches() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}
