// One warp's online softmax attention on the tensor cores: 16 * kBlocks query rows against kKeys
// keys at a time. Scores, weights and outputs never leave registers.
#pragma once

#include "cuda/attention/common/scores.cuh"

namespace ts::cuda {

template <class T, int kDim, int kBlocks, int kKeys>
struct WarpAttention {
  using Weights = Scores<T, kBlocks, kKeys>;
  using Values = Fragment<T, kBlocks, kDim>;
  static constexpr int kRows = Values::kRows;

  Values values;
  float reference[kRows];  // the score whose weight is 1
  float sum[kRows] = {};   // of this thread's weights only

  TS_DEVICE WarpAttention() {
#pragma unroll
    for (int r = 0; r < kRows; ++r) reference[r] = -kInf;
  }

  // Turns scores into weights. The reference follows a row's maximum only once that has outgrown it
  // by kSlack powers of two, so most tiles rescale nothing. A half can hold 8, and float32 would
  // notice the rounding of so large an exponent.
  // kSumsRounded adds them up as the tensor cores will see them, so that much of the rounding
  // cancels.
  template <bool kSumsRounded = false>
  TS_DEVICE void to_weights(Weights& scores, float to_log2) {
    constexpr float kSlack = kIsFloat32<T> ? 1 : 8;
    float next[kRows], offset[kRows];
    bool special = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float most = scores(r, 0);
#pragma unroll
      for (int i = 1; i < Weights::kColumns; ++i) most = fmaxf(most, scores(r, i));
      most = max_over_lanes<4>(most);
      next[r] = (most - reference[r]) * to_log2 > kSlack ? most : reference[r];
      offset[r] = kIsFloat32<T> ? 0.f : pivot(next[r]) * to_log2;
      special |= next[r] != reference[r] || fabsf(offset[r]) > kLargestOffset;
    }
    if (__any_sync(kFullWarp, special)) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float decay = fast_exp2((reference[r] - pivot(next[r])) * to_log2);
        reference[r] = next[r];
        sum[r] *= decay;
#pragma unroll
        for (int i = 0; i < Values::kColumns; ++i) values(r, i) *= decay;
        const bool huge = fabsf(offset[r]) > kLargestOffset;
        const float early = huge ? next[r] : 0.f;
        offset[r] = huge ? 0.f : offset[r];
#pragma unroll
        for (int i = 0; i < Weights::kColumns; ++i) scores(r, i) -= early;
      }
    }
    // In float32 a tile is summed first, or the rounding of so many adds would show.
    float added[kRows] = {};
    scores.for_each([&](float& s, int r, int) {
      s = fast_exp2(kIsFloat32<T> ? (s - pivot(next[r])) * to_log2 : fmaf(s, to_log2, -offset[r]));
      if constexpr (!kSumsRounded) (kIsFloat32<T> ? added : sum)[r] += s;
    });
#pragma unroll
    for (int r = 0; kIsFloat32<T> && r < kRows; ++r) sum[r] += added[r];
#pragma unroll
    for (int r = 0; kSumsRounded && r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < Weights::kColumns; i += 2) {
        const uint32_t pair = pack<T>(scores(r, i), scores(r, i + 1));
        sum[r] += unpack<T>(pair, false) + unpack<T>(pair, true);
      }
    }
  }

  TS_DEVICE LogSumExp total(int r) const { return {reference[r], sum_over_lanes<4>(sum[r])}; }

  // Each row's factor, from finish(row, total, saves). The lanes that share rows finish one each:
  // a copy of that code for every row slows a short float32 launch by an eighth.
  template <class Finish>
  TS_DEVICE void finish_rows(float (&factors)[kRows], Finish finish) const {
    static_assert(kRows <= 4);
    const int mine = lane_id() % kRows;
    LogSumExp own = total(0);
#pragma unroll
    for (int r = 1; r < kRows; ++r) {
      const LogSumExp next = total(r);
      if (r == mine) own = next;
    }
    const float factor = finish(Weights::row(mine), own, lane_id() % 4 < kRows);
#pragma unroll
    for (int r = 0; r < kRows; ++r) factors[r] = __shfl_sync(kFullWarp, factor, r, 4);
  }
};

}  // namespace ts::cuda
