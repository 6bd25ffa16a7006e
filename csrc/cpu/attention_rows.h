// What the two CPU attention kernels share: how rows are numbered, read and finished.
#pragma once

#include "cpu/kernels.h"
#include "cpu/score_row.h"

namespace ts::cpu::TS_ISA {

// One of the query rows that share a K/V head.
struct QueryRow {
  int64_t b, head, query;

  QueryRow(const AttentionProblem& p, int64_t b, int64_t kv_head, int64_t row)
      : b(b), head(kv_head * p.group + row % p.group), query(row / p.group) {}

  char* in(const View& view) const { return view.at(b, head, query); }

  // Applies the bias and the mask to the scores of keys [first, first + n).
  void bias_and_mask(const AttentionProblem& p, float* scores, int64_t first, int64_t n) const {
    if (p.bias.data)
      apply_bias(scores, n, in(p.bias) + first * p.bias.column, p.bias.dtype, p.bias.column);
    if (p.mask.data)
      apply_mask(scores, n, in(p.mask) + first * p.mask.column, p.mask.dtype, p.mask.column);
  }

  void write(const AttentionProblem& p, float* weighted_values, float sum) const {
    if (sum == 0.f) fill(weighted_values, 0, p.v_dim, 0.f);
    multiply(weighted_values, p.v_dim, normaliser(sum));
    write_row(in(p.out), p.out.dtype, p.out.column, weighted_values, p.v_dim);
  }
};

// Copies n rows of K or V to floats, `pitch` apart and padded with zeros.
inline void read_tile(float* tile, int pitch, const View& view, const char* first_row, int n,
                      int size) {
  for (int j = 0; j < n; ++j) {
    read_row(tile + j * pitch, first_row + j * view.row, view.dtype, view.column, size);
    fill(tile + j * pitch, size, pitch, 0.f);
  }
}

TS_INLINE Vec scaled_score(const AttentionProblem& p, Vec dot) {
  return p.softcap > 0 ? soft_cap(dot * p.scale, p.softcap) : dot * p.scale;
}

}  // namespace ts::cpu::TS_ISA
