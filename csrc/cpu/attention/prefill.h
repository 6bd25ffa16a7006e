// Attention for many queries, with an online softmax over tiles of keys.
//
// A task owns kPrefillRows query rows, in panels two vectors wide. Everything is held transposed,
// with one query per vector lane. Both products are then "broadcast one element of K or V, multiply
// by a vector of queries", which needs no transposed K, and the softmax needs no sum across lanes.
// Bound by the fused multiply-add rate.
#pragma once

#include "cpu/attention/rows.h"
#include "cpu/simd/panel.h"

namespace ts::cpu::TS_ISA {

constexpr int kPrefillKeys = kLongestTile;

class Panel {
 public:
  static int rows_needed(const AttentionProblem& p) {
    return round_up(p.dim, kLanes) + round_up(p.v_dim, kLanes);
  }

  // `buffer` is as large as `memory`, and only borrowed.
  void start(const AttentionProblem& p, const KeyHead& head, int64_t first_row, PanelRow* memory,
             float* buffer) {
    p_ = &p, head_ = &head, first_row_ = first_row;
    rows_ = int(lesser<int64_t>(kPanel, head.extent.queries * p.group - first_row));
    const int pitch = round_up(p.dim, kLanes);
    q_ = memory;
    out_ = memory + pitch;
    for (int d = pitch; d < rows_needed(p); ++d) memory[d] = {};
    max_ = {splat(-kInf), splat(-kInf)};
    sum_ = {};
    const float* q[kPanel];
    for (int lane = 0; lane < kPanel; ++lane) q[lane] = buffer + lesser(lane, rows_ - 1) * pitch;
    for (int lane = 0; lane < rows_; ++lane) {
      visible_[lane] = row(lane).visible(p);
      read_row(buffer + lane * pitch, row(lane).in(p.q), p.q.dtype, p.q.column, p.dim);
    }
    to_panel(q_, q, pitch);
  }

  Span keys() const { return {visible_[0].begin, visible_[rows_ - 1].end}; }

  SeenKeys seen_in_tile(int64_t tile) const {
    return seen_keys(*p_, *head_, {first_row_, first_row_ + rows_},
                     {greater(tile, keys().begin), lesser(tile + kPrefillKeys, keys().end)});
  }

  // Takes in the keys whose rows are in k and v.
  void attend(const float* k, const float* v, SeenKeys keys) {
    const AttentionProblem& p = *p_;
    const int64_t first = keys.first;
    const int n = keys.count;
    PanelRow scores[kPrefillKeys];
    panel_dots(scores, k, n, q_, p.dim);
    for (int j = 0; j < n; ++j) {
      for (Vec& score : scores[j].half) score = scaled_score(p, score);
    }
    if (p.alibi_slopes) add_alibi(scores, first, n);
    if (p.bias.data || keys.needs_mask) bias_and_mask(scores, keys);
    keep_band(scores, first, n);
    const PanelRow decay = to_weights(scores, n);
    if (p.dropout.seed) drop(scores, first, n);
    panel_product(v, 1, p.v_dim, scores, n, 0, p.v_dim, [&](int d, Vec low, Vec high) {
      out_[d] = {out_[d].half[0] * decay.half[0] + low, out_[d].half[1] * decay.half[1] + high};
    });
  }

  void finish(float* buffer) {
    const int pitch = round_up(p_->v_dim, kLanes);
    from_panel(buffer, out_, pitch);
    for (int lane = 0; lane < rows_; ++lane)
      row(lane).write(*p_, buffer + lane * pitch, {max_[lane], sum_[lane]});
  }

 private:
  QueryRow row(int lane) const { return {*p_, *head_, first_row_ + lane}; }

  void add_alibi(PanelRow* scores, int64_t first, int n) const {
    PanelRow slopes{}, offsets{};
    for (int lane = 0; lane < rows_; ++lane) {
      slopes[lane] = p_->slope(row(lane).head);
      offsets[lane] = float(row(lane).position(*p_) - first);
    }
    for (int j = 0; j < n; ++j) {
      for (int h = 0; h < 2; ++h) {
        scores[j].half[h] =
            with_alibi(scores[j].half[h], slopes.half[h], offsets.half[h] - float(j));
      }
    }
  }

  void bias_and_mask(PanelRow* scores, SeenKeys keys) const {
    const AttentionProblem& p = *p_;
    // The bias, or -inf where the mask hides: once for the panel if all its rows have the same.
    const int distinct = p.mask_is_per_key() && !p.bias.data ? 1 : rows_;
    float by_row[kPanel][kPrefillKeys];
    const float* rows[kPanel];
    for (int lane = 0; lane < kPanel; ++lane) rows[lane] = by_row[lane < distinct ? lane : 0];
    for (int lane = 0; lane < distinct; ++lane) {
      fill(by_row[lane], 0, kPrefillKeys, 0.f);
      row(lane).bias_and_mask(p, by_row[lane], keys);
    }
    PanelRow by_key[kPrefillKeys];
    to_panel(by_key, rows, keys.count);
    for (int j = 0; j < keys.count; ++j) {
      for (int h = 0; h < 2; ++h) {
        const Vec addend = by_key[j].half[h];
        scores[j].half[h] = addend == -kInf ? addend : scores[j].half[h] + addend;
      }
    }
  }

  void keep_band(PanelRow* scores, int64_t first, int n) const {
    for (int lane = 0; lane < rows_; ++lane) {
      const int begin = int(clamp<int64_t>(visible_[lane].begin - first, 0, n));
      const int end = int(clamp<int64_t>(visible_[lane].end - first, 0, n));
      for (int j = 0; j < begin; ++j) scores[j][lane] = -kInf;
      for (int j = end; j < n; ++j) scores[j][lane] = -kInf;
    }
  }

  void drop(PanelRow* weights, int64_t first, int n) const {
    float kept[kPrefillKeys];
    for (int lane = 0; lane < rows_; ++lane) {
      row(lane).draw(*p_, kept, first, n);
      for (int j = 0; j < n; ++j) weights[j][lane] *= kept[j];
    }
  }

  // One online softmax step. Returns the factor by which all earlier weights shrink.
  PanelRow to_weights(PanelRow* scores, int n) {
    const float unit = p_->score_unit;
    PanelRow decay;
    for (int h = 0; h < 2; ++h) {
      Vec most = max_.half[h], sum{};
      for (int j = 0; j < n; ++j) most = running_max(most, scores[j].half[h]);
      const Vec offset = most == -kInf ? Vec{} : most;
      for (int j = 0; j < n; ++j)
        sum += scores[j].half[h] = exp((scores[j].half[h] - offset) * unit);
      decay.half[h] = exp((max_.half[h] - offset) * unit);
      sum_.half[h] = sum_.half[h] * decay.half[h] + sum;
      max_.half[h] = most;
    }
    return decay;
  }

  const AttentionProblem* p_;
  const KeyHead* head_;
  int64_t first_row_;
  int rows_;
  PanelRow *q_, *out_;
  PanelRow max_, sum_;
  Span visible_[kPanel];
};

inline void attention_prefill(const AttentionProblem& p, const KeyHead& head, int64_t first_row) {
  const int both = Panel::rows_needed(p);
  float* const memory = scratch((kPrefillRows + kPrefillKeys) * both);
  float* const k = memory + kPrefillRows * both;
  float* const v = k + kPrefillKeys * p.dim;

  Panel panels[kPrefillRows / kPanel] = {};
  const int count = int(
      ceil_div(lesser<int64_t>(kPrefillRows, head.extent.queries * p.group - first_row), kPanel));
  for (int i = 0; i < count; ++i) {
    panels[i].start(p, head, first_row + i * kPanel, reinterpret_cast<PanelRow*>(memory) + i * both,
                    k);
  }

  const int64_t end = panels[count - 1].keys().end;
  for (int64_t tile = panels[0].keys().begin; tile < end; tile += kPrefillKeys) {
    SeenKeys seen[kPrefillRows / kPanel];
    int64_t first = end, last = 0;
    for (int i = 0; i < count; ++i) {
      seen[i] = panels[i].seen_in_tile(tile);
      if (seen[i].count == 0) continue;
      first = lesser(first, seen[i].first);
      last = greater(last, seen[i].first + seen[i].count);
    }
    if (first >= last) continue;
    read_tile(k, p.dim, head.keys(p), first, int(last - first));
    read_tile(v, p.v_dim, head.values(p), first, int(last - first));
    for (int i = 0; i < count; ++i) {
      const int64_t from = seen[i].first - first;
      if (seen[i].count > 0) panels[i].attend(k + from * p.dim, v + from * p.v_dim, seen[i]);
    }
  }
  for (int i = 0; i < count; ++i) panels[i].finish(k);
}

}  // namespace ts::cpu::TS_ISA
