// Softmax over [..., queries, keys]: each team of threads takes one row.
#pragma once

#include "cuda/launch.h"
#include "cuda/softmax_row.cuh"

namespace ts::cuda {

// The widest team holds 32768 halves and leaves each thread 72 registers. Plain passes keep to 64.
constexpr int kWidestTeam = 832, kNarrowBlock = 128;

template <class Pass>
__global__ __launch_bounds__(Pass::kIsPlain ? 1024 : kWidestTeam) void dense_softmax(
    const __grid_constant__ SoftmaxProblem p, int team_size, int teams_per_block) {
  __shared__ float2 exchange[kWidestTeam / 32];
  const int shift = team_size > 32 ? 10 : __ffs(team_size) - 1;  // narrow teams are powers of two
  const int64_t index = int64_t{blockIdx.x} * teams_per_block + (threadIdx.x >> shift);
  Row row = p.rows < kShortLength ? p.dense_row<int>(min(int(index), int(p.rows) - 1))
                                  : p.dense_row(lesser(index, p.rows - 1));
  // A team past the last row still takes part in its warp's shuffles.
  if (index >= p.rows) row.start = row.width = row.visible.begin = row.visible.end = 0;
  resident_row<Pass>(p, row,
                     Team<true>{int(threadIdx.x & ((1 << shift) - 1)), team_size, 0, exchange});
}

template <class Pass>
__global__ __launch_bounds__(kWidestTeam) void wide_softmax(
    const __grid_constant__ SoftmaxProblem p) {
  __shared__ float2 exchange[kWidestTeam / 32];
  streamed_row<Pass>(p, p.dense_row(blockIdx.x), {int(threadIdx.x), kWidestTeam, 0, exchange});
}

template <class Pass>
void launch_dense(const SoftmaxProblem& p, const Launcher& launch) {
  const int64_t team = threads_for_row<typename Pass::Element>(p.width);
  if (team > kWidestTeam)
    return launch(wide_softmax<typename Pass::General>, p.rows, kWidestTeam, 0, p);
  const int teams = team > 32 ? 1 : kNarrowBlock / team;
  launch(dense_softmax<Pass>, ceil_div(p.rows, teams), teams * team, 0, p, int(team), teams);
}

}  // namespace ts::cuda
