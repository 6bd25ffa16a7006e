// One warp's float32 matrix of 16 * kBlocks rows and kWidth columns, in registers, and its products
// on the tensor cores with tiles in shared memory.
//
// In the accumulator layout of mma.m16n8k16, lane l holds rows l / 4 and l / 4 + 8 of each block
// of 16, and columns 2 * (l % 4) and the next of each group of 8. So a thread has kRows rows, and
// shares each with three neighbouring lanes.
#pragma once

#include "core/dropout.h"
#include "cuda/tile.cuh"

namespace ts::cuda {

template <class T, int kBlocks, int kWidth>
struct Fragment {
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

  // += left * tile^T over kDim columns. load_left(operand, block, step) gives 16x16 of `left`.
  template <int kDim, class LoadLeft>
  TS_DEVICE void add_dots(LoadLeft load_left, uint32_t tile) {
    using Layout = Tile<kDim>;
    const uint32_t lane =
        tile + Layout::offset(lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2);
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t left[kBlocks][4], right[4];
#pragma unroll
      for (int m = 0; m < kBlocks; ++m) load_left(left[m], m, step);
#pragma unroll
      for (int n = 0; n < kWidth / 16; ++n) {
        load_matrices(right, Layout::block(lane, n, step));
        add_block(left, right, n);
      }
    }
  }

  // The same, with `left` in shared memory too.
  template <int kDim>
  TS_DEVICE void add_dots(uint32_t left, uint32_t tile) {
    const uint32_t lane = left + Tile<kDim>::operand_offset();
    add_dots<kDim>([&](uint32_t (&to)[4], int m,
                       int step) { load_matrices(to, Tile<kDim>::block(lane, m, step)); },
                   tile);
  }

  // += weights * tile. Two accumulator blocks side by side are already a left operand.
  template <int kDim, int kDepth>
  TS_DEVICE void add_weighted(const Fragment<T, kBlocks, kDepth>& weights, uint32_t tile) {
    using Layout = Tile<kDim>;
    const uint32_t lane = tile + Layout::operand_offset();
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      uint32_t left[kBlocks][4], right[4];
#pragma unroll
      for (int m = 0; m < kBlocks; ++m) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = weights.blocks[m][2 * step + i / 2] + i % 2 * 2;
          left[m][i] = pack<T>(pair[0], pair[1]);
        }
      }
#pragma unroll
      for (int n = 0; n < kWidth / 16; ++n) {
        load_matrices_transposed(right, Layout::block(lane, step, n));
        add_block(left, right, n);
      }
    }
  }

  // Writes the first `rows` rows and `size` columns, each row times factor(r), or zeros where that
  // is 0. They pass through `staging`, which is this warp's alone, to leave in 16-byte pieces.
  template <class Layout = Tile<kWidth>, class Factor>
  TS_DEVICE void store(char* first_row, int64_t stride, int rows, int size, char* staging,
                       Factor factor) {
    float factors[kRows];
    bool has_zero = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) has_zero |= (factors[r] = factor(r)) == 0.f;
    if (__any_sync(kFullWarp, has_zero))
      for_each([&](float& x, int r, int) { x = factors[r] == 0.f ? 0.f : x; });
    __syncwarp();
#pragma unroll
    for (int block = 0; block < kBlocks * kWidth / 16; ++block) {
      const int m = block % kBlocks, n = block / kBlocks;
      uint32_t pairs[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const int r = 2 * m + w % 2, i = 4 * n + w / 2 * 2;
        pairs[w] = pack<T>((*this)(r, i) * factors[r], (*this)(r, i + 1) * factors[r]);
#if __CUDA_ARCH__ < 900
        *reinterpret_cast<uint32_t*>(staging + Layout::offset(row(r), i / 2) + lane_id() % 4 * 4) =
            pairs[w];
#endif
      }
#if __CUDA_ARCH__ >= 900
      store_matrices(Layout::block(shared_address(staging) + Layout::operand_offset(), m, n),
                     pairs);
#endif
    }
    __syncwarp();
    store_chunks(first_row, stride, rows, size, [&](int first, int r, int chunk) {
      return *reinterpret_cast<const uint4*>(staging + Layout::offset(first + r % 8, chunk) +
                                             r / 8 * 8 * Layout::kPitch);
    });
  }

  static TS_DEVICE void store_zeros(char* first_row, int64_t stride, int rows, int size) {
    store_chunks(first_row, stride, rows, size, [](int, int, int) { return uint4{}; });
  }

 private:
  // value(first, r, chunk) gives 16 bytes of row first + r, where r is a constant.
  template <class Value>
  static TS_DEVICE void store_chunks(char* first_row, int64_t stride, int rows, int size,
                                     Value value) {
    constexpr int kChunks = Tile<kWidth>::kChunks, kStep = 32 / kChunks;
    const int chunk = lane_id() % kChunks, first = lane_id() / kChunks;
    const int rows_left = chunk * 8 < size ? rows - first : 0;
    char* to = first_row + 16 * chunk + first * stride;
#pragma unroll
    for (int r = 0; r < 16 * kBlocks; r += kStep, to += kStep * stride)
      store_if(r < rows_left, to, value(first, r, chunk));
  }

  TS_DEVICE void add_block(const uint32_t (&left)[kBlocks][4], const uint32_t (&right)[4], int n) {
#pragma unroll
    for (int m = 0; m < kBlocks; ++m) {
      multiply_add<T>(blocks[m][2 * n], left[m], right[0], right[1]);
      multiply_add<T>(blocks[m][2 * n + 1], left[m], right[2], right[3]);
    }
  }
};

}  // namespace ts::cuda
