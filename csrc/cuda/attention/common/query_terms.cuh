// What the tensor-core backward pass needs of each query, from the forward pass's results.
#pragma once

#include "cuda/attention/common/scores.cuh"

namespace ts::cuda {

struct alignas(16) QueryTerms {
  float divisor;  // of 2^((score - early) * to_log2), in the form that weight_of takes
  float mean;     // GradientProblem::start_row's, without dropout's gain
  float early;
};

// For halves the divisor is its logarithm, which joins the exponent at no cost. That would round
// too coarsely for float32, so there it is its inverse.
template <class T>
TS_DEVICE float weight_of(float score, float to_log2, float divisor) {
  return kIsFloat32<T> ? fast_exp2(score * to_log2) * divisor
                       : fast_exp2(fmaf(score, to_log2, -divisor));
}

// The grad_out . out in `mean` must come from the tensor cores, rounded as grad_out . v will be, so
// that a query with one key has no gradient at all.
template <class T>
TS_DEVICE QueryTerms terms_of(const AttentionProblem& p, LogSumExp total, float mean) {
  if (p.dropout.seed && p.dropout.gain > 0) mean /= p.dropout.gain;
  if (kIsFloat32<T>) return {normaliser(total.sum), mean, pivot(total.reference)};
  const float offset = pivot(total.reference) * p.to_log2;
  const bool huge = fabsf(offset) > kLargestOffset;
  return {(huge ? 0.f : offset) + (total.sum == 0.f ? 0.f : __log2f(total.sum)), mean,
          huge ? total.reference : 0.f};
}

// Lane l gets the dot product of row l of two tiles.
template <class T, int kDim, int kBlocks>
TS_DEVICE float dots_of_rows(uint32_t grad_out, uint32_t out) {
  using Layout = TileOf<T, kDim>;
  const int row = lane_id() % 8, holder = 4 * row + row / 2;
  float dot = 0.f;
#pragma unroll
  for (int m = 0; m < kBlocks; ++m) {
    Fragment<T, 1, 16> dots;
    dots.template add_dots<kDim>(Layout::block(grad_out, m, 0), Layout::block(out, m, 0));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float diagonal =
          __shfl_sync(kFullWarp, dots.row(0) % 2 ? dots(r, 2 * r + 1) : dots(r, 2 * r), holder);
      if (lane_id() / 8 == 2 * m + r) dot = diagonal;
    }
  }
  return dot;
}

}  // namespace ts::cuda
