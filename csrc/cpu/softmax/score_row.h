// Steps of a softmax over scores that lie side by side in memory.
#pragma once

#include "core/score.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/vec.h"

namespace ts::cpu::TS_ISA {

TS_INLINE void fill(float* x, int64_t begin, int64_t end, float value) {
  for (int64_t i = begin; i < end; ++i) x[i] = value;
}

TS_INLINE void multiply(float* x, int64_t n, float factor) {
  for (int64_t i = 0; i < n; ++i) x[i] *= factor;
}

inline void apply_bias(float* x, int64_t n, const char* bias, int dtype, int64_t stride) {
  constexpr int64_t kPiece = 256;
  float piece[kPiece];
  for (int64_t first = 0; first < n; first += kPiece) {
    const int64_t count = lesser(kPiece, n - first);
    read_row(piece, bias + first * stride, dtype, stride, count);
    for (int64_t i = 0; i < count; ++i) x[first + i] = add_bias(x[first + i], piece[i]);
  }
}

inline void apply_mask(float* __restrict x, int64_t n, const char* mask, int dtype, int64_t stride,
                       bool hides = false) {
  const int bytes = size_of(dtype);
  if (bytes == 1) {
    for_each<const uint8_t>(mask, stride, 0, n, [=](int64_t i, uint8_t set) {
      x[i] = (set != 0) != hides ? x[i] : -kInf;
    });
  } else {
    for (int64_t i = 0; i < n; ++i) x[i] = is_set(mask + i * stride, bytes) != hides ? x[i] : -kInf;
  }
}

// The next two take a whole number of vectors, padded with -inf.
TS_INLINE float row_max(const float* x, int64_t n) {
  Vec most = splat(-kInf);
  for (int64_t i = 0; i < n; i += kLanes) most = running_max(most, load(x + i));
  return max_of(most);
}

// Sums term(i) for i = 0, kLanes, ... in short runs, so that the error does not grow with n.
template <class Term>
TS_INLINE float row_sum(int64_t n, Term term) {
  constexpr int64_t kRun = 32 * kLanes;
  double total = 0;
  for (int64_t first = 0; first < n; first += kRun) {
    Vec sum{};
    for (int64_t i = first; i < lesser(n, first + kRun); i += kLanes) sum += term(i);
    total += sum_of(sum);
  }
  return float(total);
}

// Replaces scores by e^((score - offset) * unit) and returns their sum.
TS_INLINE float exponentiate(float* x, int64_t n, float offset, float unit = 1.f) {
  return row_sum(n, [=](int64_t i) {
    const Vec weight = exp((load(x + i) - offset) * unit);
    store(x + i, weight);
    return weight;
  });
}

}  // namespace ts::cpu::TS_ISA
