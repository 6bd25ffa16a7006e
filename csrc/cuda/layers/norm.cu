// norm(x) + residual. A thread block keeps the weights in registers and takes one row after
// another, with the next on its way. The last rows come first: the launch that wrote them has left
// them in the L2 cache. Bound by memory, or by latency for a few rows.
#include "cuda/kernels.h"
#include "cuda/layers/row_norm.cuh"

namespace ts::cuda {
namespace {

constexpr int kRowsAhead = 3;  // of each thread block, on their way to the L2 cache

template <class T, int kPieces, bool kAdds>
__global__ __launch_bounds__(kMostNormThreads) void normalise(const __grid_constant__ NormProblem p,
                                                              const T* x, const T* residual, T* out,
                                                              int64_t rows) {
  allow_next_launch();
  RowNorm<T, kPieces> norm(p, blockDim.x, threadIdx.x);
  const int64_t stride = int64_t{gridDim.x} * p.width;
  int64_t at = computed_now((rows - 1 - blockIdx.x) * p.width + norm.column(0));
  await_last_launch();
  auto next = norm.load(x + at);
#pragma unroll 1
  for (int64_t row = rows - 1 - blockIdx.x; row >= 0; row -= gridDim.x, at -= stride) {
    const auto current = next, added = norm.load(residual + at, kAdds);
    next = norm.load(x + at - stride, row >= gridDim.x);
    if (threadIdx.x == 0 && at >= kRowsAhead * stride)
      prefetch(reinterpret_cast<const char*>(x + at - kRowsAhead * stride), p.width * sizeof(T));
    norm.measure(current);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const auto result = Piece<T>::of([&](int j) {
        return kAdds ? norm.normed(current, i, j) + added.pieces[i][j] : norm.normed(current, i, j);
      });
      if (norm.has(i)) result.store(out + at + i * blockDim.x * kRowPiece);
    }
  }
}

}  // namespace

void norm(const TsNorm& c, const Launcher& launch) {
  const NormProblem p(c.norm, width_of(c.x));
  const auto threads_for = [&](int pieces) {
    return round_up(ceil_div(p.width, pieces * kRowPiece), 32);
  };
  const bool takes_three =
      is_half(c.x.dtype) && !present(c.residual) && threads_for(3) < threads_for(2);
  const int threads = threads_for(takes_three ? 3 : 2);
  const int64_t rows = rows_of(c.x), resident = launch.gpu().multiprocessors * (512 / threads);
  count_launch(Kernel::kCudaNorm);
  with_element_type(c.x.dtype, [&](auto element) {
    using T = decltype(element);
    auto kernel = present(c.residual) ? normalise<T, 2, true> : normalise<T, 2, false>;
    if constexpr (!kIsFloat32<T>) {
      if (takes_three) kernel = normalise<T, 3, false>;
    }
    launch(kernel, {lesser(rows, resident), 1, launch.may_overlap(c.overlaps)}, threads, 0, p,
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
