// Takes the rounding of each query's mean out of its gradient (GradientProblem::excess).
//
// With few float32 query rows, the run that owns them goes twice. The first time is a trial, which
// saves each query's sum of dS. Halves need none: other roundings are far larger.
#pragma once

#include <utility>

#include "cuda/attention/common/scores.cuh"
#include "cuda/runtime/launch.h"

namespace ts::cuda {

constexpr int kFewQueryRows = 16;  // for each K/V head; Hopper's float32 pipeline takes far more

// Calls run(problem) for each time that the run which owns queries must go.
template <class Run>
void with_corrected_means(GradientProblem g, const Launcher& launch, Run run) {
  const AttentionProblem& p = g.forward;
  if (p.q.dtype == TS_FLOAT32 && p.shared_rows() < kFewQueryRows) {
    g.trial_sums = launch.allocate_array<float>(p.batch * p.q_heads() * p.queries);
    run(g);
    g.measured_sums = std::exchange(g.trial_sums, nullptr);
  }
  run(g);
}

TS_DEVICE float measured_excess(const GradientProblem& g, int64_t b, int64_t head, int64_t query,
                                LogSumExp total, float mean) {
  if (!g.measured_sums) return 0.f;
  return g.excess(b, head, query, total, mean, g.measured_sums[g.forward.flat_row(b, head, query)]);
}

// For a thread's rows of a tensor-core tile of dS, which lacks dropout's gain.
template <class Tile>
class MeanCorrection {
 public:
  // Lane l gives the excess of the warp's row l.
  TS_DEVICE void start(const AttentionProblem& p, float excess) {
    if (p.dropout.gain > 0) excess = quick_quotient(excess, p.dropout.gain);
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) excess_[r] = __shfl_sync(kFullWarp, excess, Tile::row(r));
  }

  // dS, from an element's weight and its grad_out . v - mean.
  TS_DEVICE float gradient(int r, float weight, float centred) {
    const float grad = weight * (centred - excess_[r]);
    sums_[r] += grad;
    return grad;
  }

  // The warp has `rows` queries, from this flat row on.
  TS_DEVICE void finish(const GradientProblem& g, int64_t first_row, int rows) const {
    if (!g.trial_sums) return;
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) {
      const float sum = sum_over_lanes<4>(sums_[r]) * g.forward.dropout.gain;
      if (Tile::row(r) < rows && lane_id() % 4 == 0) g.trial_sums[first_row + Tile::row(r)] = sum;
    }
  }

 private:
  float excess_[Tile::kRows] = {}, sums_[Tile::kRows] = {};
};

struct NoCorrection {
  TS_DEVICE void start(const AttentionProblem&, float) {}
  TS_DEVICE float gradient(int, float weight, float centred) { return weight * centred; }
  TS_DEVICE void finish(const GradientProblem&, int64_t, int) const {}
};

}  // namespace ts::cuda
