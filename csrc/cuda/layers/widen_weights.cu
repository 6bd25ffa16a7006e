// Widens a layer's quantised weights into scratch memory, for a product of many rows. A thread
// takes eight neighbouring values of eight rows. On Hopper the first thread blocks read theirs
// while the last launch still runs. Bound by memory.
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
  unsigned first_block;
};

struct Layer {
  Matrix matrices[3];
  bool is_head;
};

template <class T, int kBits>
__global__ __launch_bounds__(kThreads) void widen(const __grid_constant__ Layer layer) {
  using Word = std::conditional_t<kBits == 8, uint64_t, uint32_t>;
  allow_next_launch();
  const Matrix& m = layer.matrices[(blockIdx.x >= layer.matrices[1].first_block) +
                                   (blockIdx.x >= layer.matrices[2].first_block)];
  const int64_t index = int64_t{blockIdx.x - m.first_block} * kThreads + threadIdx.x;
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
  auto scales = Piece<T>::load(scales_in(block) + piece * kRowPiece, !layer.is_head);
  await_last_launch();  // which may read the scratch memory
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (first + r >= m.rows) break;
    if (layer.is_head) {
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

TsLinear widen_weights(const TsLinear& c, const Launcher& launch) {
  if (!is_quantised(c)) return c;
  TsLinear call = c;
  Layer layer{{}, c.head != 0};
  for (Matrix& m : layer.matrices) m.first_block = UINT32_MAX;
  int64_t blocks = 0;
  for (int i = 0; i < matrices_of(c); ++i) {
    TsTensor& wide = call.weights[i] = contiguous(
        shaped(c.x.dtype, {c.weights[i].shape[0], c.weights[i].shape[1] << has_4_bits(c)}));
    wide.data = launch.allocate(numel(wide) * size_of(wide.dtype));
    call.scales[i] = call.zeros[i] = {};
    const int rows = wide.shape[0], pieces = wide.shape[1] / kRowPiece;
    layer.matrices[i] = {Stored::of(c.weights[i]),
                         Stored::of(c.scales[i]),
                         Stored::of(c.zeros[i]),
                         wide.data,
                         rows,
                         pieces,
                         unsigned(blocks)};
    blocks += ceil_div(int64_t{ceil_div(rows, kRows)} * pieces, kThreads);
  }
  count_launch(Kernel::kCudaWidenWeights);
  with_element_type(c.x.dtype, [&](auto element) {
    using T = decltype(element);
    launch(has_4_bits(c) ? widen<T, 4> : widen<T, 8>, {blocks, 1, launch.may_overlap(c.overlaps)},
           kThreads, 0, layer);
  });
  return call;
}

}  // namespace ts::cuda
