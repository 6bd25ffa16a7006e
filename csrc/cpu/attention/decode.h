// Attention for the few queries that share a K/V head, with an online softmax over tiles of keys.
//
// A task owns one K/V head of one sequence. Vector lanes run along the head, so fp32 rows are used
// where they lie, and each tile serves every query while it is in cache. Bound by memory.
#pragma once

#include "cpu/attention/rows.h"

namespace ts::cpu::TS_ISA {

constexpr int kDecodeKeys = 64;
static_assert(kDecodeKeys <= kLongestTile);

// out = out * decay + weights . v, over columns [first, size), kVectors of them per pass.
template <int kVectors = 8>
TS_INLINE void add_values(float* out, float decay, const float* weights, const TileRows& v,
                          int first, int size) {
  for (; first + kVectors * kLanes <= size; first += kVectors * kLanes) {
    Vec sums[kVectors] = {};
    v.for_each([&](int j, const float* row) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) sums[i] += weights[j] * load(row + first + i * kLanes);
    });
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i)
      store(out + first + i * kLanes, load(out + first + i * kLanes) * decay + sums[i]);
  }
  if constexpr (kVectors > 1) add_values<kVectors / 2>(out, decay, weights, v, first, size);
}

inline void attention_decode(const AttentionProblem& p, const KeyHead& head) {
  const int rows = int(head.extent.queries * p.group), dim = round_up(p.dim, kLanes),
            v_dim = round_up(p.v_dim, kLanes);
  float* const q = scratch((rows + kDecodeKeys) * (dim + v_dim) + 2 * rows);
  float* const out = q + rows * dim;
  float* const k_buffer = out + rows * v_dim;
  float* const v_buffer = k_buffer + kDecodeKeys * dim;
  float* const maxima = v_buffer + kDecodeKeys * v_dim;
  float* const sums = maxima + rows;
  fill(q, 0, rows * (dim + v_dim), 0.f);
  fill(maxima, 0, rows, -kInf);
  fill(sums, 0, rows, 0.f);
  for (int r = 0; r < rows; ++r)
    read_row(q + r * dim, QueryRow(p, head, r).in(p.q), p.q.dtype, p.q.column, p.dim);

  const Span all = head.keys_in_band(p, {0, rows});
  for (int64_t tile = all.begin; tile < all.end; tile += kDecodeKeys) {
    const SeenKeys keys =
        seen_keys(p, head, {0, rows}, {tile, lesser(tile + kDecodeKeys, all.end)});
    const int n = keys.count, room = round_up(n, kLanes);
    if (n == 0) continue;
    const TileRows k = as_floats(head.keys(p), keys.first, n, k_buffer),
                   v = as_floats(head.values(p), keys.first, n, v_buffer);
    const int64_t next = tile + kDecodeKeys, coming = lesser<int64_t>(kDecodeKeys, all.end - next);
    for (int r = 0; r < rows; ++r) {
      const QueryRow row(p, head, r);
      const int64_t from = next + coming * r / rows, to = next + coming * (r + 1) / rows;
      prefetch_pages(head.keys(p), from, to);
      float scores[kDecodeKeys] = {};
      k.for_each([&](int j, const float* key) {
        Vec dot{};
        for (int d = 0; d < dim; d += kLanes) dot += load(q + r * dim + d) * load(key + d);
        scores[j] = sum_of(dot);
      });
      for (int j = 0; j < n; j += kLanes) store(scores + j, scaled_score(p, load(scores + j)));
      row.modify(p, scores, keys, room);

      const float most = greater(maxima[r], row_max(scores, room));
      const float decay = exp(splat((maxima[r] - pivot(most)) * p.score_unit))[0];
      sums[r] = sums[r] * decay + exponentiate(scores, room, pivot(most), p.score_unit);
      maxima[r] = most;
      prefetch_pages(head.values(p), from, to);
      add_values(out + r * v_dim, decay, scores, v, 0, v_dim);
    }
  }
  for (int r = 0; r < rows; ++r)
    QueryRow(p, head, r).write(p, out + r * v_dim, {maxima[r], sums[r]});
}

}  // namespace ts::cpu::TS_ISA
