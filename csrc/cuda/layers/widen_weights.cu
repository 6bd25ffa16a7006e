// Widens a layer's quantised weights into scratch memory, for a product of many rows. A thread
// takes eight neighbouring values of eight rows. Bound by memory.
#include "core/ops/linear.h"
#include "cuda/kernels.h"
#include "cuda/layers/panels.cuh"
#include "cuda/layers/piece.cuh"

namespace ts::cuda {
namespace {

constexpr int kThreads = 256, kRows = 8;

// As it is stored: a head's rows are its columns.
struct Matrix {
  Stored values, scales, zeros;
  void* wide;
  int rows, pieces;  // of each row
  bool is_head;
};

template <class T, int kBits>
__global__ __launch_bounds__(kThreads) void widen(const __grid_constant__ Matrix m) {
  using Word = std::conditional_t<kBits == 8, uint64_t, uint32_t>;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t first = index / m.pieces * kRows, piece = index % m.pieces;
  if (first >= m.rows) return;
  const auto word_of = [&](const Stored& s, int64_t row) {
    return reinterpret_cast<const Word*>(s.row(row))[piece];
  };
  const auto scales_in = [&](int64_t row) { return reinterpret_cast<const T*>(m.scales.row(row)); };
  Word words[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r)
    words[r] = word_of(m.values, lesser<int64_t>(first + r, m.rows - 1));
  const int64_t block = first / TS_WEIGHT_BLOCK;
  const Word zeros = kBits == 4 ? word_of(m.zeros, block) : 0;
  auto scales = Piece<T>::load(scales_in(block) + piece * kRowPiece, !m.is_head);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (first + r >= m.rows) break;
    if (m.is_head) {
      const float scale = scales_in(first + r)[piece * kRowPiece / TS_WEIGHT_BLOCK];
      scales = Piece<T>::of([&](int) { return scale; });
    }
    Piece<T>::of([&](int i) {
      const int value = kBits == 8 ? int8_t(words[r] >> 8 * i)
                                   : int(words[r] >> 4 * i & 15) - int(zeros >> 4 * i & 15);
      return value * scales[i];
    }).store(static_cast<T*>(m.wide) + ((first + r) * m.pieces + piece) * kRowPiece);
  }
}

}  // namespace

TsLinear widen_weights(TsLinear call, const Launcher& launch) {
  const TsLinear c = call;
  for (int i = 0; is_quantised(c) && i < matrices_of(c); ++i) {
    TsTensor& wide = call.weights[i] = contiguous(
        shaped(c.x.dtype, {c.weights[i].shape[0], c.weights[i].shape[1] << has_4_bits(c)}));
    wide.data = launch.allocate(numel(wide) * size_of(wide.dtype));
    call.scales[i] = call.zeros[i] = {};
    const Matrix m{Stored::of(c.weights[i]),
                   Stored::of(c.scales[i]),
                   Stored::of(c.zeros[i]),
                   wide.data,
                   int(wide.shape[0]),
                   int(wide.shape[1] / kRowPiece),
                   c.head != 0};
    count_launch(Kernel::kCudaWidenWeights);
    with_element_type(wide.dtype, [&](auto element) {
      using T = decltype(element);
      launch(has_4_bits(c) ? widen<T, 4> : widen<T, 8>,
             ceil_div(ceil_div(wide.shape[0], kRows) * m.pieces, kThreads), kThreads, 0, m);
    });
  }
  return call;
}

}  // namespace ts::cuda
