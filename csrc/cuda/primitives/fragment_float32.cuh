// Products of float32 operands on the TF32 tensor cores, as accurate as float32 arithmetic.
//
// Tiles stay in shared memory as they are. On its way to the tensor cores each number is split into
// a high part of 11 bits and the low part that is left, and three products stand for one:
//
//   a * b = a.low * b.high + a.high * b.low + a.high * b.high, to within 2^-22
//
// The tensor cores round their sums towards zero, and over a long sum that would add up to more
// than the split saves. So they sum a short run from zero, small terms first, and an ordinary add
// takes each run to the result.
#pragma once

#include "cuda/primitives/fragment.cuh"

namespace ts::cuda {

struct Tf32Parts {
  uint32_t high[4], low[4];

  // An infinity times a low part of 0, or of the other sign, would be NaN. So an infinity goes into
  // the low part, which meets only high ones, and leaves a tiny high part with its sign.
  template <bool kMayBeInfinite = true>
  TS_DEVICE void set(int i, float x) {
    // About half a unit of the 11th bit is added before the cut. Rounding towards zero keeps the
    // largest floats finite.
    constexpr float kHalfUp = 1 + 0x1.6ap-12f;
    constexpr uint32_t kTf32Bits = 0xFFFFE000;
    const uint32_t ones_if_infinite = kMayBeInfinite ? __float_as_uint(__fsub_rn(x, x)) : 0;
    high[i] = (__float_as_uint(__fmul_rz(x, kHalfUp)) ^ ones_if_infinite) & kTf32Bits;
    low[i] = __float_as_uint(__fsub_rn(x, __uint_as_float(high[i])));
  }

  TS_DEVICE void load(uint32_t block) {
    uint32_t floats[4];
    load_matrices(floats, block);
#pragma unroll
    for (int i = 0; i < 4; ++i) set(i, __uint_as_float(floats[i]));
  }
};

template <int kBlocks, int kWidth>
struct Fragment<float, kBlocks, kWidth> : Accumulators<kBlocks, kWidth> {
  using Base = Accumulators<kBlocks, kWidth>;
  using Base::blocks, Base::kRows, Base::row;

  // += left * tile^T over kDim columns. With the two tiles swapped, kSwapped gives the same bits.
  template <int kDim, bool kSwapped = false>
  TS_DEVICE void add_dots(uint32_t left_tile, uint32_t tile) {
    using Layout = TileOf<float, kDim>;
    // A narrow result has too few sums at a time to keep the tensor cores busy.
    constexpr int kTogether = lesser(kWidth / 8, 2),
                  kUnrolled = kBlocks * kWidth <= 16 ? kDim / 16 : 1;
    const uint32_t left_lane = left_tile + Layout::operand_offset(),
                   right_lane = tile + Layout::offset(lane_id() % 8, lane_id() / 8);
#pragma unroll kUnrolled
    for (int first = 0; first < kDim / 8; first += 2) {
      Tf32Parts left[kBlocks][2], right[2];
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i)
        left[i / 2][i % 2].load(Layout::block(left_lane, i / 2, first + i % 2));
#pragma unroll
      for (int n = 0; n < kWidth / 8; n += kTogether) {
#pragma unroll
        for (int next = 0; next < kTogether; ++next) {
          uint32_t floats[4];
          load_matrices(floats,
                        Layout::block(right_lane, 0, first) + 8 * (n + next) * Layout::kPitch);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            right[i / 2].set(2 * next + i % 2, __uint_as_float(floats[i]));
        }
        add_run<kTogether, kSwapped>(left, right, n);
      }
    }
  }

  // += weights * tile.
  //
  // ldmatrix cannot transpose floats, and need not. A sum may take its terms in any order, so a
  // lane multiplies the two weights that it holds with their own two rows of the tile. It reads
  // four neighbouring columns of each, for four blocks of the result. So the result's columns end
  // up in another order than in Accumulators: see for_each_four.
  template <int kDim, int kDepth>
  TS_DEVICE void add_weighted(const Fragment<float, kBlocks, kDepth>& weights, uint32_t tile) {
    using Layout = TileOf<float, kDim>;
    constexpr int kSteps = lesser(4, kDepth / 8);
#pragma unroll
    for (int first = 0; first < kDepth / 8; first += kSteps) {
      Tf32Parts left[kBlocks][kSteps];
#pragma unroll
      for (int m = 0; m < kBlocks; ++m) {
#pragma unroll
        for (int i = 0; i < 4 * kSteps; ++i) {
          left[m][i / 4].template set</*kMayBeInfinite=*/false>(
              i % 4, weights.blocks[m][first + i / 4][i % 2 * 2 + i / 2 % 2]);
        }
      }
#pragma unroll
      for (int group = 0; group < kWidth / 32; ++group) {
        Tf32Parts right[2][kSteps];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
#pragma unroll
          for (int odd = 0; odd < 2; ++odd) {
            uint32_t floats[4];
            load_words(floats, tile + Layout::offset(2 * (lane_id() % 4) + odd, lane_id() / 4) +
                                   8 * (first + step) * Layout::kPitch + 128 * group);
#pragma unroll
            for (int j = 0; j < 4; ++j)
              right[j / 2][step].set(j % 2 * 2 + odd, __uint_as_float(floats[j]));
          }
        }
        add_run<2>(left, right[0], 4 * group);
        add_run<2>(left, right[1], 4 * group + 2);
      }
    }
  }

  // The rest is for the results of add_weighted, and means what it does for halves.

  template <class Factor>
  TS_DEVICE void store(char* first_row, int64_t stride, int rows, int size, char*, Factor factor) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float by = factor(r);
      const auto scaled = [&](float x) { return __float_as_uint(by == 0.f ? 0.f : x * by); };
      char* const to = first_row + row(r) * stride;
      for_each_four(r, [&](int column, float4 four) {
        store_if(row(r) < rows && column < size, to + column * sizeof(float),
                 {scaled(four.x), scaled(four.y), scaled(four.z), scaled(four.w)});
      });
    }
  }

  TS_DEVICE void spill_row(int r, float* to) {
    for_each_four(r,
                  [&](int column, float4 four) { *reinterpret_cast<float4*>(to + column) = four; });
  }

  static TS_DEVICE void store_zeros(char* first_row, int64_t stride, int rows, int size) {
    Fragment{}.store(first_row, stride, rows, size, nullptr, [](int) { return 0.f; });
  }

 private:
  // visit(column, four) for this thread's part of row r: columns 8 * (lane % 4) to the next seven,
  // of each 32.
  template <class Visit>
  TS_DEVICE void for_each_four(int r, Visit visit) {
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i) {
      const auto at = [&](int j) { return blocks[r / 2][i / 2 * 4 + j][r % 2 * 2 + i % 2]; };
      visit(i / 2 * 32 + 8 * (lane_id() % 4) + i % 2 * 4, float4{at(0), at(1), at(2), at(3)});
    }
  }

  // Adds one run, of kSteps times 8 terms, to kCount blocks of columns from n on. Each of `right`
  // has two numbers for each of those blocks.
  template <int kCount, bool kSwapped = false, int kSteps>
  TS_DEVICE void add_run(const Tf32Parts (&left)[kBlocks][kSteps], const Tf32Parts (&right)[kSteps],
                         int n) {
    float run[kBlocks * kCount][4] = {};
    const auto add = [&](bool left_low, bool right_low) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int i = 0; i < kBlocks * kCount; ++i) {
          const Tf32Parts &a = left[i / kCount][step], &b = right[step];
          const uint32_t* const pair = (right_low ? b.low : b.high) + i % kCount * 2;
          multiply_add<Tf32>(run[i], left_low ? a.low : a.high, pair[0], pair[1]);
        }
      }
    };
    add(!kSwapped, kSwapped);
    add(kSwapped, !kSwapped);
    add(false, false);
#pragma unroll
    for (int i = 0; i < kBlocks * kCount; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) blocks[i / kCount][n + i % kCount][j] += run[i][j];
    }
  }
};

}  // namespace ts::cuda
