// One warp's online softmax attention on the tensor cores: 16 * kBlocks query rows against kKeys
// keys at a time. Scores, weights and outputs never leave registers.
//
// In the accumulator layout of mma.m16n8k16, lane l holds rows l / 4 and l / 4 + 8 of each block
// of 16, and columns 2 * (l % 4) and the next of each group of 8. So a thread has kRows rows, and
// shares each with three neighbouring lanes.
#pragma once

#include "cuda/attention_rows.cuh"
#include "cuda/tile.cuh"

namespace ts::cuda {

// A positive scale commutes with the maximum, so with nothing added it folds into the exponent.
TS_INLINE bool scale_is_folded(const AttentionProblem& p) {
  return !p.bias.data && p.softcap == 0 && p.scale > 0;
}

TS_INLINE float score_to_log2(const AttentionProblem& p) {
  return scale_is_folded(p) ? p.scale * kLog2e : kLog2e;
}

template <class T, int kDim, int kBlocks, int kKeys>
struct WarpAttention {
  using Layout = Tile<kDim>;
  static constexpr int kRows = 2 * kBlocks, kScores = kKeys / 4, kColumns = kDim / 4;

  float scores[kBlocks][kKeys / 8][4];
  float values[kBlocks][kDim / 8][4] = {};
  float reference[kRows];  // the score whose weight is 1
  float sum[kRows] = {};   // of this thread's weights only

  TS_DEVICE WarpAttention() {
#pragma unroll
    for (int r = 0; r < kRows; ++r) reference[r] = -kInf;
  }

  // This thread's r-th row, and its i-th column of that row.
  static TS_DEVICE int row(int r) { return 8 * r + lane_id() / 4; }
  static TS_DEVICE int column(int i) { return 2 * (lane_id() % 4) + column_step(i); }
  static TS_DEVICE constexpr int column_step(int i) { return i / 2 * 8 + i % 2; }
  TS_DEVICE float& score(int r, int i) { return scores[r / 2][i / 2][r % 2 * 2 + i % 2]; }
  TS_DEVICE float& value(int r, int i) { return values[r / 2][i / 2][r % 2 * 2 + i % 2]; }

  // Where this lane points ldmatrix for a 16x16 block of Q or V.
  static TS_DEVICE uint32_t operand_offset() {
    return Layout::offset(lane_id() % 16, lane_id() / 16);
  }

  // scores = Q K^T. load_q(fragment, block, step) gives 16 columns of 16 rows of Q.
  template <class LoadQ>
  TS_DEVICE void multiply_keys(LoadQ load_q, uint32_t k_tile) {
    const uint32_t k_lane =
        k_tile + Layout::offset(lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2);
    for_each_score([](float& s, int, int) { s = 0.f; });
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t q[kBlocks][4], k[4];
#pragma unroll
      for (int m = 0; m < kBlocks; ++m) load_q(q[m], m, step);
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        load_matrices(k, Layout::block(k_lane, n, step));
#pragma unroll
        for (int m = 0; m < kBlocks; ++m) {
          multiply_add<T>(scores[m][2 * n], q[m], k[0], k[1]);
          multiply_add<T>(scores[m][2 * n + 1], q[m], k[2], k[3]);
        }
      }
    }
  }

  // Applies whatever differs from element to element: scale, soft cap, bias and mask.
  template <class RowOf>
  TS_DEVICE void adjust(const AttentionProblem& p, RowOf query_row, int first_key, int keys) {
    if (p.softcap > 0) {
      const float inner = 2 * kLog2e * p.scale / p.softcap, cap = p.softcap;
      for_each_score(
          [&](float& s, int, int) { s = cap - __fdividef(2 * cap, fast_exp2(s * inner) + 1); });
    } else if (!scale_is_folded(p)) {
      for_each_score([&](float& s, int, int) { s *= p.scale; });
    }
    const auto element = [&](const View& view, int r, int i) {
      return query_row(r).in(view) +
             unsigned(min(first_key + column(i), keys - 1)) * unsigned(view.column);
    };
    if (p.bias.data && p.bias.dtype == TS_FLOAT32) {
      for_each_score([&](float& s, int r, int i) {
        s = add_bias(s, *reinterpret_cast<const float*>(element(p.bias, r, i)));
      });
    } else if (p.bias.data) {
      for_each_score([&](float& s, int r, int i) {
        s = add_bias(s, *reinterpret_cast<const T*>(element(p.bias, r, i)));
      });
    }
    if (p.mask.data)
      for_each_score([&](float& s, int r, int i) { s = *element(p.mask, r, i) ? s : -kInf; });
  }

  // Hides the keys of row r outside [begin, end), counted from the tile's first.
  TS_DEVICE void keep_span(int r, int begin, int end) {
    const unsigned from = column(0) - begin, width = end - begin;
#pragma unroll
    for (int i = 0; i < kScores; ++i)
      score(r, i) = from + column_step(i) < width ? score(r, i) : -kInf;
  }

  // Hides from every row the keys whose bit is clear.
  TS_DEVICE void keep_keys(uint64_t bits) {
    bits >>= column(0);
    for_each_score([&](float& s, int, int i) { s = bits >> column_step(i) & 1 ? s : -kInf; });
  }

  // Turns scores into weights. The reference follows a row's maximum only once that has outgrown it
  // by kSlack powers of two, which a half can hold, so most tiles rescale nothing.
  TS_DEVICE void to_weights(float to_log2) {
    constexpr float kSlack = 8, kLargestOffset = 1024;
    float next[kRows], offset[kRows];
    bool special = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float most = score(r, 0);
#pragma unroll
      for (int i = 1; i < kScores; ++i) most = fmaxf(most, score(r, i));
      most = max_over_lanes<4>(most);
      next[r] = (most - reference[r]) * to_log2 > kSlack ? most : reference[r];
      offset[r] = pivot(next[r]) * to_log2;
      special |= next[r] != reference[r] || fabsf(offset[r]) > kLargestOffset;
    }
    if (__any_sync(kFullWarp, special)) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float decay = fast_exp2((reference[r] - pivot(next[r])) * to_log2);
        reference[r] = next[r];
        sum[r] *= decay;
#pragma unroll
        for (int i = 0; i < kColumns; ++i) value(r, i) *= decay;
        // A huge offset's rounding error would swamp the exponent, so subtract before scaling.
        const bool huge = fabsf(offset[r]) > kLargestOffset;
        const float early = huge ? next[r] : 0.f;
        offset[r] = huge ? 0.f : offset[r];
#pragma unroll
        for (int i = 0; i < kScores; ++i) score(r, i) -= early;
      }
    }
    for_each_score(
        [&](float& s, int r, int) { sum[r] += s = fast_exp2(fmaf(s, to_log2, -offset[r])); });
  }

  // values += weights V. Two accumulator blocks side by side are already a left operand.
  TS_DEVICE void multiply_values(uint32_t v_tile) {
    const uint32_t v_lane = v_tile + operand_offset();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      uint32_t weights[kBlocks][4], v[4];
#pragma unroll
      for (int m = 0; m < kBlocks; ++m) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = scores[m][2 * step + i / 2] + i % 2 * 2;
          weights[m][i] = pack<T>(pair[0], pair[1]);
        }
      }
#pragma unroll
      for (int n = 0; n < kDim / 16; ++n) {
        load_matrices_transposed(v, Layout::block(v_lane, step, n));
#pragma unroll
        for (int m = 0; m < kBlocks; ++m) {
          multiply_add<T>(values[m][2 * n], weights[m], v[0], v[1]);
          multiply_add<T>(values[m][2 * n + 1], weights[m], v[2], v[3]);
        }
      }
    }
  }

  TS_DEVICE float row_sum(int r) const { return sum_over_lanes<4>(sum[r]); }

 private:
  template <class Visit>
  TS_DEVICE void for_each_score(Visit visit) {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) visit(score(r, i), r, i);
    }
  }
};

}  // namespace ts::cuda
