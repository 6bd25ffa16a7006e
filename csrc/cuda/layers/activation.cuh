// The activations of a linear layer, to a few units in float32's last place.
#pragma once

#include "cuda/primitives/ptx.cuh"

namespace ts::cuda {

TS_DEVICE float times_sigmoid(float x, float logit) { return __fdividef(x, 1 + fast_exp(-logit)); }

TS_DEVICE float activate(float x, int activation) {
  constexpr float kRootOfHalf = 0.70710678f, kRootOf8OverPi = 1.59576912f;
  switch (activation) {
    case TS_RELU: return x < 0 ? 0 : x;
    case TS_GELU: return 0.5f * x * (1 + erff(x * kRootOfHalf));
    case TS_GELU_TANH: return times_sigmoid(x, kRootOf8OverPi * x * (1 + 0.044715f * x * x));
    case TS_SILU: return times_sigmoid(x, x);
    default: return x;
  }
}

}  // namespace ts::cuda
