// Chooses the codes, factors and scales that bring an encoding such as Q4_K closest to some weights.
#pragma once

#include "kernels.h"

constexpr int kFittedRun = 32, kFittedBlock = 256, kLargestFactor = 63;

// See QuantizedRows in the backend interface. The scales and offsets are float16.
struct FittedRows {
  int bits, rotation;
  const float* column_scales;
  Table<uint8_t> codes, factors, offset_factors;
  Table<uint16_t> scales, offsets;
};

void fit(Pool& pool, Table<const float> weights, const FittedRows& out);
