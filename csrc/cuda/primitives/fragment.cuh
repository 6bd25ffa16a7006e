// A warp's accumulators, and their products on the tensor cores with tiles of fp16 or bf16 in
// shared memory. fragment_float32.cuh has the same for float32.
#pragma once

#include "cuda/primitives/accumulators.cuh"
#include "cuda/primitives/tile.cuh"

namespace ts::cuda {

template <class T, int kBlocks, int kWidth>
struct Fragment : Accumulators<kBlocks, kWidth> {
  using Base = Accumulators<kBlocks, kWidth>;
  using Base::blocks, Base::column, Base::for_each, Base::kColumns, Base::kRows, Base::row;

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

  // The same, with `left` in shared memory too. Swapping the two tiles transposes the result, bit
  // for bit, so kSwapped changes nothing here.
  template <int kDim, bool kSwapped = false>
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

  // Writes this thread's columns of row r, as they are.
  TS_DEVICE void spill_row(int r, float* to) {
#pragma unroll
    for (int i = 0; i < kColumns; i += 2)
      *reinterpret_cast<float2*>(to + column(i)) = {(*this)(r, i), (*this)(r, i + 1)};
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
    const int chunk = lane_id() % kChunks, first = lane_id() / kChunks % kStep;
    const int rows_left = chunk * 8 < size && lane_id() < kStep * kChunks ? rows - first : 0;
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
