// Joins the partial results of thread blocks that shared one query row's keys.
// One block per row: first one thread per split, then one per column. Bound by latency.
#include "cuda/attention/general/splits.cuh"

namespace ts::cuda {
namespace {

__global__ void merge(const __grid_constant__ AttentionProblem p, Splits splits) {
  __shared__ LogSumExp totals[kMaxSplits];
  __shared__ float weights[kMaxSplits];
  const int64_t first = int64_t{blockIdx.x} * splits.count;
  const int thread = threadIdx.x;
  totals[thread] = thread < splits.count ? splits.totals[first + thread] : LogSumExp{-kInf, 0.f};
  __syncthreads();

  float most = -kInf, sum = 0.f;
  for (int s = lane_id(); s < kMaxSplits; s += 32) most = fmaxf(most, totals[s].reference);
  most = max_over_lanes(most);
  const float offset = pivot(most);
  weights[thread] = fast_exp2((totals[thread].reference - offset) * p.to_log2);
  __syncthreads();
  for (int s = lane_id(); s < kMaxSplits; s += 32) sum += weights[s] * totals[s].sum;
  sum = sum_over_lanes(sum);

  const unsigned queries = p.queries, heads = p.q_heads(), head = blockIdx.x / queries;
  const QueryRow row{head / heads, head % heads, blockIdx.x % queries};
  for (int d = thread; d < p.v_dim; d += kMaxSplits) {
    float value = 0.f;
#pragma unroll 8
    for (int s = 0; s < splits.count; ++s)
      value += weights[s] * splits.values[(first + s) * p.v_dim + d];
    row.finish(p, d, value, {most, sum}, p.keys(row.b, p.queries) < 0);
  }
}

}  // namespace

Splits plan_splits(const AttentionProblem& p, const Launcher& launch) {
  constexpr int kResident = 3;
  const int64_t blocks = p.batch * p.kv_heads * ceil_div(p.shared_rows(), kGeneralRows),
                tiles = ceil_div(lesser(p.capacity, p.band.left + p.band.right + p.queries),
                                 kSplitKeys);
  const int count = int(lesser<int64_t>(kResident * launch.gpu().multiprocessors / blocks,
                                        lesser<int64_t>(tiles, kMaxSplits)));
  if (p.packed || p.invariant || p.v_dim == 0 || count <= 1) return {1, nullptr, nullptr};
  const int64_t slots = p.batch * p.q_heads() * p.queries * count;
  auto* const totals =
      static_cast<LogSumExp*>(launch.allocate(slots * (2 + p.v_dim) * sizeof(float)));
  return {count, totals, reinterpret_cast<float*>(totals + slots)};
}

void merge_splits(const AttentionProblem& p, const Splits& splits, const Launcher& launch) {
  if (splits.count > 1) launch(merge, p.batch * p.q_heads() * p.queries, kMaxSplits, 0, p, splits);
}

}  // namespace ts::cuda
