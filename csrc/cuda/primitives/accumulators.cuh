// One warp's float32 matrix of 16 * kBlocks rows and kWidth columns, in registers.
//
// In the tensor cores' layout, lane l holds rows l / 4 and l / 4 + 8 of each block of 16, and
// columns 2 * (l % 4) and the next of each group of 8. So a thread has kRows rows, and shares each
// with three neighbouring lanes.
#pragma once

#include "core/dropout.h"
#include "cuda/primitives/ptx.cuh"

namespace ts::cuda {

template <int kBlocks, int kWidth>
struct Accumulators {
  static constexpr int kRows = 2 * kBlocks, kColumns = kWidth / 4;
  float blocks[kBlocks][kWidth / 8][4] = {};

  // This thread's r-th row, and its i-th column of that row.
  static TS_DEVICE int row(int r) { return 8 * r + lane_id() / 4; }
  static TS_DEVICE int column(int i) { return 2 * (lane_id() % 4) + column_step(i); }
  static TS_DEVICE constexpr int column_step(int i) { return i / 2 * 8 + i % 2; }
  TS_DEVICE float& operator()(int r, int i) { return blocks[r / 2][i / 2][r % 2 * 2 + i % 2]; }

  // visit(element, r, i)
  template <class Visit>
  TS_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) visit((*this)(r, i), r, i);
    }
  }

  // visit(r, i, kept), as dropout decides. Rows are queries and columns keys, or the reverse if
  // kTransposed. Both start on multiples of 16.
  template <bool kTransposed, class Visit>
  static TS_DEVICE void for_each_draw(const Dropout& dropout, uint64_t stream, unsigned first_row,
                                      unsigned first_column, Visit visit) {
#pragma unroll
    for (int block = 0; block < kBlocks * kWidth / 16; ++block) {
      const int m = block % kBlocks, n = block / kBlocks;
      const unsigned down = (first_row / 16 + m) * 16, across = (first_column / 16 + n) * 16;
      const Dropout::Draws drawn =
          Dropout::draws_for<unsigned>(stream, (kTransposed ? across : down) | row(0),
                                       (kTransposed ? down : across) | column(0));
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const uint32_t word =
            kTransposed ? transpose_matrix(drawn.words[w % 2 * 2 + w / 2]) : drawn.words[w];
#pragma unroll
        for (int half = 0; half < 2; ++half)
          visit(2 * m + w % 2, 4 * n + w / 2 * 2 + half, dropout.keeps(word, half));
      }
    }
  }
};

}  // namespace ts::cuda
