// The product that linear layers and experts share.
#pragma once

#include "kernels.h"

// A run of a product's rows, and the packed weights that they are multiplied by.
struct Share {
  const std::byte* weights;
  const float* bias;
  int first_row, end_row;
  int x_column = 0, out_column = 0;  // where its inputs and its outputs begin in a row
};

struct Product {
  const Matrix& shape;  // of every share's weights
  std::vector<Share> shares;
  Rows x;
  const int* sources;  // for each row of `out`, its row of `x`; null if they are the same
  Rows out;
  Epilogue epilogue;
};

void multiply(Pool& pool, const Product& product);
