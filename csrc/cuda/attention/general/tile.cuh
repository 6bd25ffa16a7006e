// The float32 products of the general attention kernels.
//
// A thread block multiplies 32 rows of its own with 64 streamed rows, which both pass through
// shared memory in tiles of 64 columns. Thread (y, x) holds own rows 4y to 4y + 3: their dot
// products with streamed rows x, x + 16, ..., and columns 4x to 4x + 3 of each tile of results.
#pragma once

#include "cuda/attention/general/splits.cuh"

namespace ts::cuda {

constexpr int kGeneralThreads = 128, kTileWidth = 64;
static_assert(kGeneralRows == 32 && kSplitKeys == kTileWidth);
using TileRow =
    float[kTileWidth + 4];   // padded, so that eight rows' float4s lie in different banks
using Square = float[4][4];  // one thread's part of 32 rows by 64 columns

TS_DEVICE int square_x() { return threadIdx.x % 16; }
TS_DEVICE int square_y() { return threadIdx.x / 16 * 4; }

// Copies columns [first, first + kTileWidth) of `rows` rows to floats; the rest becomes zeros.
template <int kRows, class RowAt>
TS_DEVICE void load_tile(TileRow* tile, int rows, int first, int size, int dtype, bool as_float4,
                         RowAt row_at) {
  const int x = threadIdx.x % 16 * 4, y = threadIdx.x / 16;
  if (as_float4) {
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const int r = y + 8 * i;
      const bool valid = r < rows && first + x < size;
      *reinterpret_cast<float4*>(&tile[r][x]) =
          valid ? __ldg(reinterpret_cast<const float4*>(row_at(r, first + x))) : float4{};
    }
    return;
  }
#pragma unroll 1
  for (int r = y; r < kRows; r += 8) {
#pragma unroll
    for (int d = x; d < x + 4; ++d)
      tile[r][d] = r < rows && first + d < size ? load_float(row_at(r, first + d), dtype) : 0.f;
  }
}

TS_DEVICE float4 four(const float& first) { return reinterpret_cast<const float4&>(first); }

// Dot products are summed in runs this long, so that their error hardly grows with the head size.
constexpr int kDotRun = 32;

// Adds to each own row's dot product with each streamed row.
TS_DEVICE void add_dots(Square& dots, const TileRow* own, const TileRow* streamed, int columns) {
#pragma unroll 1
  for (int first = 0; first < min(kTileWidth, columns); first += kDotRun) {
    Square run = {};
#pragma unroll 2
    for (int d = first; d < min(first + kDotRun, columns); d += 4) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float4 a = four(own[square_y() + i / 4][d]),
                     b = four(streamed[square_x() + i % 4 * 16][d]);
        float& s = run[i / 4][i % 4];
        s = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, s))));
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) dots[i / 4][i % 4] += run[i / 4][i % 4];
  }
}

// sums = sums * decay + weights * streamed. The product is added up first, so that rounding errors
// do not pile up from tile to tile.
TS_DEVICE void add_weighted(Square& sums, const float (&decay)[4], const TileRow* weights,
                            const TileRow* streamed) {
  Square added = {};
#pragma unroll 2
  for (int j = 0; j < kTileWidth; j += 4) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float4 row = four(weights[square_y() + i / 4][j]),
                   v = four(streamed[j + i % 4][4 * square_x()]);
      const float weight = i % 4 == 0 ? row.x : i % 4 == 1 ? row.y : i % 4 == 2 ? row.z : row.w;
      float* const to = added[i / 4];
      to[0] += weight * v.x, to[1] += weight * v.y, to[2] += weight * v.z, to[3] += weight * v.w;
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i)
    sums[i / 4][i % 4] = sums[i / 4][i % 4] * decay[i / 4] + added[i / 4][i % 4];
}

// Calls emit(r, d, value) for `rows` rows and `columns` columns. The values pass through `staging`,
// so that neighbouring threads get neighbouring columns.
template <class Emit>
TS_DEVICE void emit_tile(const Square& sums, TileRow* staging, int rows, int columns, Emit emit) {
#pragma unroll
  for (int i = 0; i < 16; ++i)
    staging[square_y() + i / 4][4 * square_x() + i % 4] = sums[i / 4][i % 4];
  __syncthreads();
  const int d = threadIdx.x % kTileWidth;
#pragma unroll 1
  for (int r = threadIdx.x / kTileWidth; r < rows && d < columns; r += kGeneralThreads / kTileWidth)
    emit(r, d, staging[r][d]);
  __syncthreads();
}

TS_DEVICE float scaled_score(const AttentionProblem& p, float dot) {
  if (p.scale_is_folded) return dot;
  const float score = __fmul_rn(dot, p.scale);
  return p.softcap > 0 ? __fmul_rn(p.softcap, tanhf(score / p.softcap)) : score;
}

// With ALiBi, the bias and the mask, for a key within the band.
TS_DEVICE float final_score(const AttentionProblem& p, float score, const Extent& e,
                            const QueryRow& row, int64_t key) {
  if (p.alibi_slopes) {
    const int64_t position = p.band.position_of(row.query - e.first_query, e.queries, e.keys);
    score = fmaf(-p.slope(row.head), fabsf(float(position - key)), score);
  }
  if (p.bias.data)
    score = add_bias(score, load_float(row.in(p.bias) + key * p.bias.column, p.bias.dtype));
  return !p.mask.data || row.in(p.mask)[key * p.mask.column] ? score : -kInf;
}

// Whether a padding mask hides all of keys [first, end), at most one per thread. A barrier.
TS_DEVICE bool are_padding(const AttentionProblem& p, int64_t b, int64_t first, int64_t end) {
  const int64_t key = first + threadIdx.x;
  return p.mask_is_per_key() &&
         !__syncthreads_or(key < end && p.mask.at(b, 0, 0)[key * p.mask.column]);
}

}  // namespace ts::cuda
