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

// activation(product) * factor + added, with one branch for the whole piece.
template <class T>
TS_DEVICE Piece<T> activated(const Piece<T>& product, int activation, bool has_factor,
                             const Piece<T>& factor, const Piece<T>& added) {
  float values[kRowPiece];
  const auto all = [&](int kind) {
#pragma unroll
    for (int i = 0; i < kRowPiece; ++i) values[i] = activate(product[i], kind);
  };
  switch (activation) {
    case TS_RELU: all(TS_RELU); break;
    case TS_GELU: all(TS_GELU); break;
    case TS_GELU_TANH: all(TS_GELU_TANH); break;
    case TS_SILU: all(TS_SILU); break;
    default: all(TS_IDENTITY);
  }
  return Piece<T>::of([&](int i) { return values[i] * (has_factor ? factor[i] : 1.f) + added[i]; });
}

}  // namespace ts::cuda
