// Attention for the few queries that share a K/V head, with an online softmax over tiles of keys.
//
// A task owns one K/V head of one sequence. Vector lanes run along the head, so fp32 rows are used
// where they lie, and each tile serves every query while it is in cache. Bound by memory.
#pragma once

#include "cpu/attention/rows.h"

namespace ts::cpu::TS_ISA {

constexpr int kDecodeKeys = 64;

struct FloatTile {
  const float* data;
  int64_t pitch;
};

inline FloatTile as_floats(const View& view, const char* first_row, int n, int size,
                           float* buffer) {
  if (view.dtype == TS_FLOAT32 && view.column == sizeof(float) && size % kLanes == 0) {
    return {reinterpret_cast<const float*>(first_row), view.row / int64_t{sizeof(float)}};
  }
  const int pitch = round_up(size, kLanes);
  read_tile(buffer, pitch, view, first_row, n, size);
  return {buffer, pitch};
}

// out = out * decay + weights . v, over columns [first, size), kVectors of them per pass.
template <int kVectors = 8>
TS_INLINE void add_values(float* out, float decay, const float* weights, FloatTile v, int n,
                          int first, int size) {
  for (; first + kVectors * kLanes <= size; first += kVectors * kLanes) {
    Vec sums[kVectors] = {};
    for (int j = 0; j < n; ++j) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i)
        sums[i] += weights[j] * load(v.data + j * v.pitch + first + i * kLanes);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i)
      store(out + first + i * kLanes, load(out + first + i * kLanes) * decay + sums[i]);
  }
  if constexpr (kVectors > 1) add_values<kVectors / 2>(out, decay, weights, v, n, first, size);
}

inline void attention_decode(const AttentionProblem& p, const KeyHead& head) {
  const int rows = int(p.shared_rows()), dim = round_up(p.dim, kLanes),
            v_dim = round_up(p.v_dim, kLanes);
  float* const q = scratch((rows + kDecodeKeys) * (dim + v_dim) + 2 * rows);
  float* const out = q + rows * dim;
  float* const k_buffer = out + rows * v_dim;
  float* const v_buffer = k_buffer + kDecodeKeys * dim;
  float* const maxima = v_buffer + kDecodeKeys * v_dim;
  float* const sums = maxima + rows;
  fill(out, 0, rows * v_dim, 0.f);
  fill(maxima, 0, rows, -kInf);
  fill(sums, 0, rows, 0.f);
  for (int r = 0; r < rows; ++r)
    read_tile(q + r * dim, dim, p.q, QueryRow(p, head, r).in(p.q), 1, p.dim);

  const Span all = p.band.keys_of(0, p.queries - 1, p.queries, head.extent.keys);
  for (int64_t first = all.begin; first < all.end; first += kDecodeKeys) {
    const int n = int(lesser<int64_t>(kDecodeKeys, all.end - first));
    if (const Span kept = without_padding(p, head, {first, first + n}); kept.begin == kept.end)
      continue;
    const FloatTile k = as_floats(p.k, head.keys(p).slot(first), n, p.dim, k_buffer);
    const FloatTile v = as_floats(p.v, head.values(p).slot(first), n, p.v_dim, v_buffer);
    for (int r = 0; r < rows; ++r) {
      const QueryRow row(p, head, r);
      float scores[kDecodeKeys] = {};
      for (int j = 0; j < n; ++j) {
        Vec dot{};
        for (int d = 0; d < dim; d += kLanes)
          dot += load(q + r * dim + d) * load(k.data + j * k.pitch + d);
        scores[j] = sum_of(dot);
      }
      for (int j = 0; j < n; j += kLanes) store(scores + j, scaled_score(p, load(scores + j)));
      row.bias_and_mask(p, scores, first, n);
      row.keep_band(p, scores, first, n, kDecodeKeys);

      const float most = greater(maxima[r], row_max(scores, kDecodeKeys));
      const float decay = exp(splat((maxima[r] - pivot(most)) * p.score_unit))[0];
      sums[r] = sums[r] * decay + exponentiate(scores, kDecodeKeys, pivot(most), p.score_unit);
      maxima[r] = most;
      add_values(out + r * v_dim, decay, scores, v, n, 0, v_dim);
    }
  }
  for (int r = 0; r < rows; ++r)
    QueryRow(p, head, r).write(p, out + r * v_dim, {maxima[r], sums[r]});
}

}  // namespace ts::cpu::TS_ISA
