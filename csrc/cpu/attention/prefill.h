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

constexpr int kPrefillKeys = 96;

class Panel {
 public:
  void start(const AttentionProblem& p, const KeyHead& head, int64_t first_row, PanelRow* memory) {
    p_ = &p, head_ = &head, first_row_ = first_row;
    rows_ = int(lesser<int64_t>(kPanel, head.extent.queries * p.group - first_row));
    q_ = memory;
    out_ = memory + p.dim;
    for (int d = 0; d < p.dim + p.v_dim; ++d) memory[d] = {};
    max_ = {splat(-kInf), splat(-kInf)};
    sum_ = {};
    float q[kMaxHeadSize];
    for (int lane = 0; lane < rows_; ++lane) {
      visible_[lane] = row(lane).visible(p);
      read_row(q, row(lane).in(p.q), p.q.dtype, p.q.column, p.dim);
      for (int d = 0; d < p.dim; ++d) q_[d][lane] = q[d];
    }
  }

  Span keys() const { return {visible_[0].begin, visible_[rows_ - 1].end}; }

  // Takes in keys [first, first + n), whose rows are in k and v.
  void attend(const float* k, const float* v, int64_t first, int n) {
    const AttentionProblem& p = *p_;
    PanelRow scores[kPrefillKeys];
    panel_dots(scores, k, n, q_, p.dim);
    for (int j = 0; j < n; ++j) {
      for (Vec& score : scores[j].half) score = scaled_score(p, score);
    }
    hide(scores, first, n);
    const PanelRow decay = to_weights(scores, n);
    if (p.dropout.seed) drop(scores, first, n);
    panel_product(v, 1, p.v_dim, scores, n, 0, p.v_dim, [&](int d, Vec low, Vec high) {
      out_[d] = {out_[d].half[0] * decay.half[0] + low, out_[d].half[1] * decay.half[1] + high};
    });
  }

  void finish() {
    float values[kMaxHeadSize];
    for (int lane = 0; lane < rows_; ++lane) {
      for (int d = 0; d < p_->v_dim; ++d) values[d] = out_[d][lane];
      row(lane).write(*p_, values, {max_[lane], sum_[lane]});
    }
  }

 private:
  QueryRow row(int lane) const { return {*p_, *head_, first_row_ + lane}; }

  void hide(PanelRow* scores, int64_t first, int n) const {
    const AttentionProblem& p = *p_;
    // The bias, or -inf where the mask hides: once for the panel if all its rows have the same.
    float addend[kPrefillKeys];
    const bool shared = p.mask_is_per_key() && !p.bias.data;
    for (int lane = 0; (p.mask.data || p.bias.data) && lane < (shared ? 1 : rows_); ++lane) {
      fill(addend, 0, n, 0.f);
      row(lane).bias_and_mask(p, addend, first, n);
      for (int j = 0; j < n; ++j) {
        if (!shared) {
          scores[j][lane] = add_bias(scores[j][lane], addend[j]);
        } else if (addend[j] == -kInf) {
          scores[j] = {splat(-kInf), splat(-kInf)};
        }
      }
    }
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
  const int both = p.dim + p.v_dim;
  float* const memory = scratch((kPrefillRows + kPrefillKeys) * both);
  float* const k = memory + kPrefillRows * both;
  float* const v = k + kPrefillKeys * p.dim;

  Panel panels[kPrefillRows / kPanel] = {};
  const int count = int(
      ceil_div(lesser<int64_t>(kPrefillRows, head.extent.queries * p.group - first_row), kPanel));
  for (int i = 0; i < count; ++i) {
    panels[i].start(p, head, first_row + i * kPanel,
                    reinterpret_cast<PanelRow*>(memory) + i * both);
  }

  const int64_t end = panels[count - 1].keys().end;
  for (int64_t tile = panels[0].keys().begin; tile < end; tile += kPrefillKeys) {
    const Span keys = without_padding(p, head, {tile, lesser(tile + kPrefillKeys, end)});
    const int64_t first = keys.begin;
    const int n = int(keys.end - first);
    read_tile(k, p.dim, p.k, head.keys(p).slot(first), n, p.dim);
    read_tile(v, p.v_dim, p.v, head.values(p).slot(first), n, p.v_dim);
    for (int i = 0; i < count; ++i) {
      const int from = int(clamp<int64_t>(panels[i].keys().begin - first, 0, n));
      const int to = int(clamp<int64_t>(panels[i].keys().end - first, 0, n));
      if (from < to)
        panels[i].attend(k + from * p.dim, v + from * p.v_dim, first + from, to - from);
    }
  }
  for (int i = 0; i < count; ++i) panels[i].finish();
}

}  // namespace ts::cpu::TS_ISA
