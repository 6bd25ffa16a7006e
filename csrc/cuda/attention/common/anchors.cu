// Finds the first and the last key that each row of a mask keeps. One warp per row. Bound by
// memory.
#include "cuda/attention/common/anchors.cuh"

namespace ts::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void find_spans(View mask, int64_t heads, int64_t queries, int64_t keys, int64_t rows,
                           Span* spans) {
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32, flat = row / queries;
  if (row >= rows) return;
  const char* const from = mask.at(flat / heads, flat % heads, row % queries);
  int64_t begin = keys, end = 0;
#pragma unroll 8
  for (int64_t key = lane_id(); key < keys; key += 32) {
    if (__ldg(from + key * mask.column)) begin = lesser(begin, key), end = key + 1;
  }
  for (int step = 16; step > 0; step /= 2) {
    begin = lesser(begin, __shfl_xor_sync(kFullWarp, begin, step));
    end = greater(end, __shfl_xor_sync(kFullWarp, end, step));
  }
  if (lane_id() == 0) spans[row] = {begin, end};
}

}  // namespace

View find_kept_spans(const AttentionProblem& p, const Launcher& launch) {
  const View& mask = p.mask;
  if (!p.invariant || !mask.data) return {};
  const int64_t heads = mask.head ? p.q_heads() : 1, queries = mask.row ? p.queries : 1,
                rows = (mask.batch ? p.batch : 1) * heads * queries;
  Span* const spans = launch.allocate_array<Span>(rows);
  launch(find_spans, ceil_div(rows * 32, kThreads), kThreads, 0, mask, heads, queries, p.capacity,
         rows, spans);
  constexpr int64_t kBytes = sizeof(Span);
  return {reinterpret_cast<char*>(spans),
          mask.batch ? heads * queries * kBytes : 0,
          mask.head ? queries * kBytes : 0,
          mask.row ? kBytes : 0,
          0,
          TS_INT64};
}

}  // namespace ts::cuda
