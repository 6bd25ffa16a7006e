// The activations of a linear layer, to a few units in float32's last place.
#pragma once

#include "cuda/layers/piece.cuh"

namespace ts::cuda {

TS_DEVICE float times_sigmoid(float x, float logit) { return __fdividef(x, 1 + fast_exp(-logit)); }

// The exact GELU, x * Phi(x). Phi(-t) is 2 to the power of a minimax polynomial, to within 9e-8,
// which is as close as erff comes, in a third of its instructions.
TS_DEVICE float gelu(float x) {
  constexpr float kTerms[] = {8.85380359e-06f, -5.76603306e-05f, -0.00040709009f, 0.00736327982f,
                              -0.0526667126f,  -0.459164292f,    -1.15110886f,    -1.f};
  const float t = fminf(fabsf(x), 6.f);
  float power = kTerms[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) power = fmaf(power, t, kTerms[i]);
  return fmaf(-t, fast_exp2(power), x < 0 ? 0 : x);
}

TS_DEVICE float activate(float x, int activation) {
  constexpr float kRootOf8OverPi = 1.59576912f;
  switch (activation) {
    case TS_RELU: return x < 0 ? 0 : x;
    case TS_GELU: return gelu(x);
    case TS_GELU_TANH: return times_sigmoid(x, kRootOf8OverPi * x * (1 + 0.044715f * x * x));
    case TS_SILU: return times_sigmoid(x, x);
    default: return x;
  }
}

// Calls body(activation) with a constant, so that many elements share one branch.
template <class Body>
TS_DEVICE void with_activation(int activation, Body body) {
  switch (activation) {
    case TS_RELU: return body(TS_RELU);
    case TS_GELU: return body(TS_GELU);
    case TS_GELU_TANH: return body(TS_GELU_TANH);
    case TS_SILU: return body(TS_SILU);
    default: return body(TS_IDENTITY);
  }
}

}  // namespace ts::cuda
