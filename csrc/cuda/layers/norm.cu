// norm(x) + residual. A thread block keeps the weights in registers and takes one row after
// another, with the next on its way. Bound by memory, or by latency for a few rows.
#include "cuda/kernels.h"
#include "cuda/layers/row_norm.cuh"

namespace ts::cuda {
namespace {

constexpr int kRowsAhead = 3;  // of each thread block, on their way to the L2 cache

template <class T>
__global__ __launch_bounds__(kMostNormThreads) void normalise(const __grid_constant__ NormProblem p,
                                                              const T* x, const T* residual, T* out,
                                                              int64_t rows) {
  allow_next_launch();
  RowNorm<T> norm(p, blockDim.x);
  await_last_launch();
  auto next = norm.load(x + int64_t{blockIdx.x} * p.width);
#pragma unroll 1
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const auto current = next, added = norm.load(residual + row * p.width, residual);
    next = norm.load(x + (row + gridDim.x) * p.width, row + gridDim.x < rows);
    if (const int64_t later = row + kRowsAhead * gridDim.x; later < rows && threadIdx.x == 0) {
      prefetch(reinterpret_cast<const char*>(x + later * p.width), p.width * sizeof(T));
      if (residual)
        prefetch(reinterpret_cast<const char*>(residual + later * p.width), p.width * sizeof(T));
    }
    const auto result = norm.apply(current, added);
#pragma unroll
    for (int i = 0; i < kNormPieces; ++i) {
      if (norm.has(i)) result.pieces[i].store(out + row * p.width + norm.column(i));
    }
  }
}

}  // namespace

void norm(const TsNorm& c, const Launcher& launch) {
  const NormProblem p(c.norm, width_of(c.x));
  const int threads = round_up(ceil_div(p.width, kNormElements), 32);
  const int64_t rows = rows_of(c.x), resident = launch.gpu().multiprocessors * (512 / threads);
  count_launch(Kernel::kCudaNorm);
  with_element_type(c.x.dtype, [&](auto element) {
    using T = decltype(element);
    launch(normalise<T>, {lesser(rows, resident), 1, launch.may_overlap(c.overlaps)}, threads, 0, p,
           static_cast<const T*>(c.x.data), static_cast<const T*>(c.residual.data),
           static_cast<T*>(c.out.data), rows);
  });
}

TsLinear after_norm(TsLinear c, const Launcher& launch) {
  if (!present(c.norm.weights)) return c;
  TsTensor normed = c.x;
  normed.data = launch.allocate(numel(normed) * size_of(normed.dtype));
  norm({c.x, {}, normed, c.norm, c.overlaps}, launch);
  c.x = normed;
  c.norm = {};
  return c;
}

}  // namespace ts::cuda
