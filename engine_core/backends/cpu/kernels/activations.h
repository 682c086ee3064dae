// Chooses an activation once, outside the loop that applies it.
#pragma once

#include "kernels.h"
#include "vector_math.h"

// Calls `body` with a function from a vector to a vector.
template <class Body>
INLINE void with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kSilu: return body([](Floats x) INLINE_LAMBDA { return silu(x); });
    case Activation::kGelu: return body([](Floats x) INLINE_LAMBDA { return gelu(x); });
    case Activation::kGeluTanh: return body([](Floats x) INLINE_LAMBDA { return gelu_tanh(x); });
    case Activation::kRelu: return body([](Floats x) INLINE_LAMBDA { return relu(x); });
    case Activation::kRelu2: return body([](Floats x) INLINE_LAMBDA { return relu(x) * relu(x); });
    case Activation::kSigmoid: return body([](Floats x) INLINE_LAMBDA { return sigmoid(x); });
    default: return body([](Floats x) INLINE_LAMBDA { return x; });
  }
}
