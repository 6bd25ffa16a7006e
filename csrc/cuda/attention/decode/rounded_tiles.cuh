// The decode kernel's tiles of 8-bit keys and values.
//
// The tensor cores multiply the whole numbers, and the scales go to the scores and the weights. For
// ldmatrix two bytes are one element, so a lane gets four neighbouring columns, and takes first the
// even ones and then the odd ones. Queries and results have their columns in that order.
#pragma once

#include "core/ops/attention.h"
#include "cuda/primitives/small_integers.cuh"
#include "cuda/primitives/tile.cuh"

namespace ts::cuda {

template <int kKeys, int kDim>
struct alignas(16) RoundedTiles {
  char rows[2][kKeys * kDim];
  float scales[2][kKeys];

#if __CUDA_ARCH__ >= 800
  // What does not exist becomes zeros.
  template <class Pages>
  TS_DEVICE void fetch(const AttentionProblem& p, const Pages& pages, unsigned head, int key,
                       int count) {
    const int chunk = threadIdx.x % kChunks;
    const char *const k = p.k.at(0, head, 0) + 16 * chunk, *const v =
                                                               p.v.at(0, head, 0) + 16 * chunk;
#pragma unroll
    for (int pass = 0; pass < kKeys; pass += kRowsPerPass) {
      const int row = pass + threadIdx.x / kChunks, page = pages.of_row(row);
      const unsigned safe = max(page, 0), place = p.table.place_in_page(key + row);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const View& view = i ? p.v : p.k;
        copy_async(at(i, row, chunk), (i ? v : k) + safe * view.batch + place * view.row,
                   page >= 0 && row < count && 16 * chunk < (i ? p.v_dim : p.dim));
      }
    }
    if (const int row = threadIdx.x; row < kKeys) {
      const int page = pages.of_row(row);
      const unsigned safe = max(page, 0), place = p.table.place_in_page(key + row);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        copy_async<4>(shared_address(&scales[i][row]),
                      (i ? p.v_scales : p.k_scales).at(safe, head, place),
                      page >= 0 && row < count);
      }
    }
  }

  // This lane's part of 16 columns of a query, as the two words of a left operand.
  static TS_DEVICE uint2 query_of(const char* first) {
    const uint2 four = *reinterpret_cast<const uint2*>(first + lane_id() % 4 * 8);
    return {__byte_perm(four.x, four.y, 0x5410), __byte_perm(four.x, four.y, 0x7632)};
  }

  // Of the keys from `first` on.
  template <class Scores>
  TS_DEVICE void score(Scores& scores, const uint32_t (&q)[kDim / 16][4], int first) const {
    using T = typename Scores::Operand;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 4) {
#pragma unroll
      for (int n = 0; n < Scores::kColumns / 2; ++n) {
        uint32_t words[4];
        load_matrices(words, at(0, first + 8 * n + lane_id() % 8, chunk + lane_id() / 8));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          multiply_add<T>(scores.blocks[0][n], q[chunk + i], even_bytes<T>(words[i]),
                          even_bytes<T>(words[i] >> 8));
        }
      }
    }
    scale(scores, &scales[0][first], 1.f);
  }

  // The `values` count in `unit`s, which follow the largest scale, so that weights fit into halves.
  template <class Values, class Scores>
  TS_DEVICE void add_weighted(Values& values, float& unit, Scores& weights, int first) const {
    using T = typename Scores::Operand;
    constexpr int kSlice = 4 * Scores::kColumns;
    const float most = __uint_as_float(
        __reduce_max_sync(kFullWarp, __float_as_uint(scales[1][first + lane_id() % kSlice])));
    if (const float needed = most / kRoom; needed > unit) {
      const float shrunk = __fdividef(unit, needed);
      values.for_each([&](float& value, int, int) { value *= shrunk; });
      unit = needed;
    }
    scale(weights, &scales[1][first], __fdividef(1.f, unit));
#pragma unroll
    for (int step = 0; step < kSlice / 16; ++step) {
      uint32_t left[4], words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* const pair = weights.blocks[0][2 * step + i / 2] + i % 2 * 2;
        left[i] = pack<T>(pair[0], pair[1]);
      }
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 2) {
        load_matrices_transposed(words,
                                 at(1, first + 16 * step + lane_id() % 16, chunk + lane_id() / 16));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          multiply_add<T>(values.blocks[0][2 * chunk + i], left,
                          even_bytes<T>(words[i / 2 * 2] >> i % 2 * 8),
                          even_bytes<T>(words[i / 2 * 2 + 1] >> i % 2 * 8));
        }
      }
    }
  }

  // Writes this thread's columns of row r of those values.
  template <class Values>
  static TS_DEVICE void spill_row(Values& values, float unit, int r, float* to) {
#pragma unroll
    for (int i = 0; i < Values::kColumns; ++i)
      to[i / 4 * 16 + lane_id() % 4 * 4 + i % 2 * 2 + i / 2 % 2] = values(r, i) * unit;
  }

  static constexpr float kLeastUnit = 0x1p-120f;

 private:
  static constexpr int kChunks = kDim / 16, kRowsPerPass = kTileThreads / kChunks;
  // A weight is at most 256 before it is scaled.
  static constexpr float kRoom = 128;

  // The chunks of eight rows lie in different banks.
  TS_DEVICE uint32_t at(int i, int row, int chunk) const {
    const int turned = chunk ^ (kChunks < 8 ? row / 2 % 4 : row % 8);
    return shared_address(rows[i]) + row * kDim + 16 * turned;
  }

  template <class Scores>
  static TS_DEVICE void scale(Scores& scores, const float* by_column, float factor) {
#pragma unroll
    for (int i = 0; i < Scores::kColumns; i += 2) {
      const float2 two = *reinterpret_cast<const float2*>(by_column + Scores::column(i));
#pragma unroll
      for (int r = 0; r < Scores::kRows; ++r)
        scores(r, i) *= two.x * factor, scores(r, i + 1) *= two.y * factor;
    }
  }
#endif
};

}  // namespace ts::cuda
