// Online softmax for a warp's 16 rows that seldom looks for a maximum.
//
// Any reference score serves, as long as no weight overflows a half. So a tile is first weighed
// against the reference that its rows have, and the sums, which are needed anyway, tell whether
// that held. Only if not, as for a row's first tile, is the maximum found and the tile weighed
// again. Most scores then cost a multiply-add, an exponential, an add and half a conversion.
#pragma once

#include "cuda/attention/common/scores.cuh"
#include "cuda/primitives/sm90/wgmma.cuh"

namespace ts::cuda::sm90 {

template <class T, int kDim, int kKeys>
class OnlineSoftmax {
 public:
  using Dots = Scores<T, 1, kKeys>;
  Fragment<T, 1, kDim> values;

  TS_DEVICE void weigh(Dots& scores, Packed<kKeys>& weights, float to_log2) {
    constexpr float kLargestSum = 1 << 14;
    float added[2];
#pragma unroll 1
    for (bool exact = !settled_;; exact = true) {
      if (exact) follow_maximum(scores, to_log2);
#pragma unroll
      for (int i = 0; i < Dots::kColumns; i += 2) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const float low = fast_exp2(fmaf(scores(r, i), to_log2, -offset_[r])),
                      high = fast_exp2(fmaf(scores(r, i + 1), to_log2, -offset_[r]));
          weights(r, i) = pack<T>(low, high);
          added[r] = i == 0 ? low + high : added[r] + (low + high);
        }
      }
      if (!__any_sync(kFullWarp, !exact && fmaxf(added[0], added[1]) > kLargestSum)) break;
    }
    sum_[0] += added[0];
    sum_[1] += added[1];
  }

  TS_DEVICE LogSumExp total(int r) const { return {reference_[r], sum_over_lanes<4>(sum_[r])}; }

 private:
  TS_DEVICE void follow_maximum(Dots& scores, float to_log2) {
    float next[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float most[2] = {reference_[r], scores(r, 1)};
#pragma unroll
      for (int i = 0; i < Dots::kColumns; ++i) most[i % 2] = fmaxf(most[i % 2], scores(r, i));
      next[r] = max_over_lanes<4>(fmaxf(most[0], most[1]));
      offset_[r] = pivot(next[r]) * to_log2;
    }
    if (started_) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float decay = fast_exp2((reference_[r] - pivot(next[r])) * to_log2);
        sum_[r] *= decay;
#pragma unroll
        for (int i = 0; i < values.kColumns; ++i) values(r, i) *= decay;
      }
    }
    started_ = true;
    reference_[0] = next[0];
    reference_[1] = next[1];

    // A row that has seen no key yet, or only huge scores, has no offset that the next tile can
    // use.
    settled_ =
        __all_sync(kFullWarp, fmaxf(fabsf(next[0]), fabsf(next[1])) * to_log2 <= kLargestOffset);
    if (settled_) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool huge = fabsf(offset_[r]) > kLargestOffset;
      const float early = huge ? next[r] : 0.f;
      offset_[r] = huge ? 0.f : offset_[r];
#pragma unroll
      for (int i = 0; i < Dots::kColumns; ++i) scores(r, i) -= early;
    }
  }

  float reference_[2] = {-kInf, -kInf};  // the score whose weight is 1
  float offset_[2] = {};
  float sum_[2] = {};  // of this thread's weights only
  bool started_ = false, settled_ = false;
};

}  // namespace ts::cuda::sm90
