// What the CPU attention kernels share: how rows are numbered, read and finished.
#pragma once

#include <initializer_list>

#include "cpu/attention/tasks.h"
#include "cpu/softmax/score_row.h"

namespace ts::cpu::TS_ISA {

// One of the query rows that share a K/V head. `query` counts from its sequence's start.
struct QueryRow {
  const KeyHead& owner;
  int64_t head, query;

  QueryRow(const AttentionProblem& p, const KeyHead& owner, int64_t row)
      : owner(owner), head(owner.kv_head * p.group + row % p.group), query(row / p.group) {}

  char* in(const View& view) const {
    return view.at(owner.b, head, owner.extent.first_query + query);
  }
  LogSumExp log_sum_exp(const AttentionProblem& p) const {
    return p.log_sum_exp[p.flat_row(owner.b, head, owner.extent.first_query + query)];
  }
  Span visible(const AttentionProblem& p) const {
    return p.band.keys_of(query, owner.extent.queries, owner.extent.seen_keys());
  }

  // Hides the scores of keys [first, first + n) by position, and the rest of `capacity` too.
  void keep_band(const AttentionProblem& p, float* scores, int64_t first, int n,
                 int capacity) const {
    const Span keys = visible(p);
    fill(scores, 0, clamp<int64_t>(keys.begin - first, 0, n), -kInf);
    fill(scores, clamp<int64_t>(keys.end - first, 0, n), capacity, -kInf);
  }

  // kept[j] becomes 1 or 0, as dropout decides for key first + j.
  void draw(const AttentionProblem& p, float* kept, int64_t first, int n) const {
    const uint64_t stream = p.dropout_stream(owner.extent.sequence, head);
    for (int64_t block = first & ~int64_t{15}; block < first + n; block += 16) {
      for (int pair = 0; pair < 8; pair += 2) {
        const Dropout::Draws drawn = Dropout::draws_for(stream, query, block + pair);
        for (const int key : {pair, pair + 1, pair + 8, pair + 9}) {
          const int64_t j = block + key - first;
          if (j >= 0 && j < n) kept[j] = p.dropout.keeps(drawn, int(query), key);
        }
      }
    }
  }

  // Applies the bias and the mask to the scores of keys [first, first + n).
  void bias_and_mask(const AttentionProblem& p, float* scores, int64_t first, int64_t n) const {
    if (p.bias.data)
      apply_bias(scores, n, in(p.bias) + first * p.bias.column, p.bias.dtype, p.bias.column);
    if (p.mask.data)
      apply_mask(scores, n, in(p.mask) + first * p.mask.column, p.mask.dtype, p.mask.column);
  }

  void write(const AttentionProblem& p, float* weighted_values, LogSumExp total) const {
    const float factor = p.finish_row(owner.b, head, owner.extent.first_query + query, total,
                                      /*is_out_of_range=*/false, /*saves=*/true);
    if (factor == 0.f) fill(weighted_values, 0, p.v_dim, 0.f);
    multiply(weighted_values, p.v_dim, factor);
    write_row(in(p.out), p.out.dtype, p.out.column, weighted_values, p.v_dim);
  }
};

// Leaves out the keys at either end that a padding mask hides.
inline Span without_padding(const AttentionProblem& p, const KeyHead& head, Span keys) {
  if (!p.mask_is_per_key()) return keys;
  const auto is_hidden = [&](int64_t key) {
    return !is_set(p.mask.at(head.b, 0, 0) + key * p.mask.column, size_of(p.mask.dtype));
  };
  while (keys.begin < keys.end && is_hidden(keys.begin)) ++keys.begin;
  while (keys.begin < keys.end && is_hidden(keys.end - 1)) --keys.end;
  return keys;
}

// Copies n rows of K or V to floats, `pitch` apart and padded with zeros.
inline void read_tile(float* tile, int pitch, const View& view, const char* first_row, int n,
                      int size) {
  for (int j = 0; j < n; ++j) {
    read_row(tile + j * pitch, first_row + j * view.row, view.dtype, view.column, size);
    fill(tile + j * pitch, size, pitch, 0.f);
  }
}

TS_INLINE Vec scaled_score(const AttentionProblem& p, Vec dot) {
  if (p.scale_is_folded) return dot;
  return p.softcap > 0 ? soft_cap(dot * p.scale, p.softcap) : dot * p.scale;
}

}  // namespace ts::cpu::TS_ISA
