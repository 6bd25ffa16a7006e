// What the CPU attention kernels share: how query rows are numbered, scored and finished.
#pragma once

#include <initializer_list>

#include "cpu/attention/mask_summary.h"
#include "cpu/attention/tiles.h"
#include "cpu/softmax/score_row.h"

namespace ts::cpu::TS_ISA {

TS_INLINE Vec scaled_score(const AttentionProblem& p, Vec dot) {
  if (p.scale_is_folded) return dot;
  return p.softcap > 0 ? soft_cap(dot * p.scale, p.softcap) : dot * p.scale;
}

// `offset` is the query's position less the key's.
TS_INLINE Vec with_alibi(Vec score, Vec slope, Vec offset) {
  return multiply_add(slope, offset < 0.f ? offset : -offset, score);
}

// One of the query rows that share a K/V head. `query` counts from its sequence's start.
struct QueryRow {
  const KeyHead& owner;
  int64_t head, query;

  QueryRow(const AttentionProblem& p, const KeyHead& owner, int64_t row)
      : owner(owner), head(owner.kv_head * p.group + row % p.group), query(row / p.group) {}

  int64_t token() const { return owner.extent.first_query + query; }
  char* in(const View& view) const { return view.at(owner.b, head, token()); }
  LogSumExp log_sum_exp(const AttentionProblem& p) const {
    return p.log_sum_exp[p.flat_row(owner.b, head, token())];
  }
  int64_t position(const AttentionProblem& p) const {
    return p.band.position_of(query, owner.extent.queries, owner.extent.keys);
  }
  Span visible(const AttentionProblem& p) const {
    return p.band.keys_of(query, owner.extent.queries, owner.extent.seen_keys());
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

  void bias_and_mask(const AttentionProblem& p, float* scores, SeenKeys keys) const {
    const auto [first, n, needs_mask] = keys;
    if (p.bias.data)
      apply_bias(scores, n, in(p.bias) + first * p.bias.column, p.bias.dtype, p.bias.column);
    if (needs_mask)
      apply_mask(scores, n, in(p.mask) + first * p.mask.column, p.mask.dtype, p.mask.column);
  }

  // Applies all that follows the scale and the cap. Scores past the keys, up to `room`, are hidden.
  void modify(const AttentionProblem& p, float* scores, SeenKeys keys, int room) const {
    if (p.alibi_slopes) {
      const Vec slope = splat(p.slope(head)),
                offset = float(position(p) - keys.first) - lane_numbers();
      for (int j = 0; j < keys.count; j += kLanes)
        store(scores + j, with_alibi(load(scores + j), slope, offset - float(j)));
    }
    bias_and_mask(p, scores, keys);
    const Span band = visible(p);
    fill(scores, 0, clamp<int64_t>(band.begin - keys.first, 0, keys.count), -kInf);
    fill(scores, clamp<int64_t>(band.end - keys.first, 0, keys.count), room, -kInf);
  }

  void write(const AttentionProblem& p, float* weighted_values, LogSumExp total) const {
    const float factor = p.finish_row(owner.b, head, token(), total,
                                      /*is_out_of_range=*/false, /*saves=*/true);
    if (factor == 0.f) fill(weighted_values, 0, p.v_dim, 0.f);
    multiply(weighted_values, p.v_dim, factor);
    write_row(in(p.out), p.out.dtype, p.out.column, weighted_values, p.v_dim);
  }
};

}  // namespace ts::cpu::TS_ISA
