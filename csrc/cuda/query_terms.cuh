// What the tensor-core backward pass needs of each query, from the forward pass's results.
#pragma once

#include "cuda/scores.cuh"

namespace ts::cuda {

struct alignas(16) QueryTerms {
  float offset;  // a weight is 2^((score - early) * to_log2 - offset)
  float mean;    // grad_out . out, without dropout's gain
  float early;
};

// `dot` is grad_out . out. It must come from the tensor cores, rounded as grad_out . v will be, so
// that a query with one key has no gradient at all.
TS_DEVICE QueryTerms terms_of(const AttentionProblem& p, LogSumExp total, float dot) {
  const float offset = pivot(total.reference) * score_to_log2(p);
  const bool huge = fabsf(offset) > kLargestOffset;
  return {(huge ? 0.f : offset) + (total.sum == 0.f ? 0.f : __log2f(total.sum)),
          p.dropout.seed && p.dropout.gain > 0 ? dot / p.dropout.gain : dot,
          huge ? total.reference : 0.f};
}

// Lane l gets the terms of row l of two tiles.
template <class T, int kDim, int kBlocks>
TS_DEVICE QueryTerms terms_of_rows(const AttentionProblem& p, LogSumExp total, uint32_t grad_out,
                                   uint32_t out) {
  const int row = lane_id() % 8, holder = 4 * row + row / 2;
  float dot = 0.f;
#pragma unroll
  for (int m = 0; m < kBlocks; ++m) {
    Fragment<T, 1, 16> dots;
    dots.template add_dots<kDim>(Tile<kDim>::block(grad_out, m, 0), Tile<kDim>::block(out, m, 0));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float diagonal =
          __shfl_sync(kFullWarp, dots.row(0) % 2 ? dots(r, 2 * r + 1) : dots(r, 2 * r), holder);
      if (lane_id() / 8 == 2 * m + r) dot = diagonal;
    }
  }
  return terms_of(p, total, dot);
}

}  // namespace ts::cuda
