// Softmax over [..., queries, keys]: each group of threads takes one row.
#pragma once

#include "cuda/runtime/launch.h"
#include "cuda/softmax/row.cuh"

namespace ts::cuda {

// The widest group holds 32768 halves and leaves each thread 72 registers. Plain passes keep to 64.
constexpr int kWidestGroup = 832, kNarrowBlock = 128;

template <class Pass>
__global__ __launch_bounds__(Pass::kIsPlain ? 1024 : kWidestGroup) void dense_softmax(
    const __grid_constant__ SoftmaxProblem p, int group_size, int groups_per_block) {
  __shared__ float2 exchange[kWidestGroup / 32];
  const int shift =
      group_size > 32 ? 10 : __ffs(group_size) - 1;  // narrow groups are powers of two
  const int64_t index = int64_t{blockIdx.x} * groups_per_block + (threadIdx.x >> shift);
  Row row = p.rows < kShortLength ? p.dense_row<int>(min(int(index), int(p.rows) - 1))
                                  : p.dense_row(lesser(index, p.rows - 1));
  // A group past the last row still takes part in its warp's shuffles.
  if (index >= p.rows) row.start = row.width = row.visible.begin = row.visible.end = 0;
  const RowGroup<true> group{int(threadIdx.x & ((1 << shift) - 1)), group_size, 0, exchange};
  const Sink sink = Pass::load_sink(p, lesser(index, p.rows - 1));
  const float2 total = resident_row<Pass>(p, row, group, sink);
  if (!sink.is_there) return;
  if (group.rank == 0 && index < p.rows) Pass::store_sink(p, index, sink.value, total);
}

template <class Pass>
__global__ __launch_bounds__(kWidestGroup) void wide_softmax(
    const __grid_constant__ SoftmaxProblem p) {
  __shared__ float2 exchange[kWidestGroup / 32];
  const RowGroup<false> group{int(threadIdx.x), kWidestGroup, 0, exchange};
  const Sink sink = Pass::load_sink(p, blockIdx.x);
  const float2 total = streamed_row<Pass>(p, p.dense_row(blockIdx.x), group, sink);
  if (sink.is_there && threadIdx.x == 0) Pass::store_sink(p, blockIdx.x, sink.value, total);
}

template <class Pass>
void launch_dense(const SoftmaxProblem& p, const Launcher& launch) {
  const int64_t group = threads_for_row<typename Pass::Element>(p.width);
  if (group > kWidestGroup)
    return launch(wide_softmax<typename Pass::General>, p.rows, kWidestGroup, 0, p);
  const int groups = group > 32 ? 1 : kNarrowBlock / group;
  launch(dense_softmax<Pass>, ceil_div(p.rows, groups), groups * group, 0, p, int(group), groups);
}

}  // namespace ts::cuda
