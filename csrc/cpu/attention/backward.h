// Attention's gradients, with each tile of weights computed again from the saved log-sum-exp.
//
// A task owns one K/V head of one sequence, and holds its query rows in floats. It takes the keys a
// few panels at a time, one key per vector lane, and walks the query rows that see them. All five
// products are then a plain matrix times a panel. Bound by the fused multiply-add rate.
#pragma once

#include <memory>

#include "cpu/attention/rows.h"
#include "cpu/simd/panel.h"

namespace ts::cpu::TS_ISA {

constexpr int kBackwardRows = 48, kBackwardPanels = 64 / kPanel;
constexpr int kFewRows = 8;  // a task with fewer corrects its means

// Zeroed memory that lasts for one task, since it grows with the sequence.
class Panels {
 public:
  explicit Panels(int64_t rows) : rows_(new PanelRow[rows + 1]()) {}

  PanelRow& operator[](int64_t row) const { return rows_[row]; }
  float* floats() const { return rows_[0].lanes(); }

 private:
  std::unique_ptr<PanelRow[]> rows_;
};

// A task's query rows, and the sums that become their gradient.
struct QuerySide {
  const int64_t rows;
  const int strips;  // panels across one row of q
  Panels q, grad_out, grad_q;
  Panels mean;        // of grad_out . v under the weights, which is grad_out . out, less grad_lse
  Panels correction;  // what the mean lost to rounding, or 0

  QuerySide(const GradientProblem& g, const KeyHead& head)
      : rows(head.extent.queries * g.forward.group),
        strips(ceil_div(g.forward.dim, kPanel)),
        q(rows * g.forward.dim / kPanel),
        grad_out(rows * g.forward.v_dim / kPanel),
        grad_q(rows * strips),
        mean(rows / kPanel),
        correction(rows / kPanel) {
    const AttentionProblem& p = g.forward;
    float out[kMaxHeadSize];
    for (int64_t r = 0; r < rows; ++r) {
      const QueryRow row(p, head, r);
      float* const grad = grad_out.floats() + r * p.v_dim;
      read_row(q.floats() + r * p.dim, row.in(p.q), p.q.dtype, p.q.column, p.dim);
      read_row(grad, row.in(g.grad_out), p.q.dtype, g.grad_out.column, p.v_dim);
      read_row(out, row.in(p.out), p.q.dtype, p.out.column, p.v_dim);
      // Rounded as grad_out . v will be, so that a query with one key has no gradient at all.
      mean.floats()[r] = g.start_row(head.b, row.head, row.token(), row.log_sum_exp(p),
                                     dot(grad, out, p.v_dim), /*saves=*/true);
    }
  }

  void finish(const GradientProblem& g, const KeyHead& head) const {
    const AttentionProblem& p = g.forward;
    for (int64_t r = 0; r < rows; ++r) {
      float* const grad = grad_q[r * strips].lanes();
      multiply(grad, p.dim, p.scale);
      write_row(QueryRow(p, head, r).in(g.grad_q), p.q.dtype, g.grad_q.column, grad, p.dim);
    }
  }
};

class KeyPanel {
 public:
  static int rows_needed(const AttentionProblem& p) {
    return 2 * (p.dim + p.v_dim) + round_up(p.dim, kPanel);
  }

  void start(const GradientProblem& g, const KeyHead& head, int64_t first, PanelRow* memory) {
    const AttentionProblem& p = g.forward;
    g_ = &g, head_ = &head, first_ = first;
    keys_ = int(lesser<int64_t>(kPanel, head.extent.keys - first));
    k_ = memory, v_ = k_ + p.dim, grad_k_ = v_ + p.v_dim, grad_v_ = grad_k_ + p.dim;
    k_strips_ = grad_v_ + p.v_dim;
    for (int i = 0; i < rows_needed(p); ++i) memory[i] = {};

    const Span queries = p.band.transposed().keys_of(first, first + keys_ - 1, head.extent.keys,
                                                     head.extent.seeing_queries());
    rows_ = {queries.begin * p.group, queries.end * p.group};
    if (rows_.begin >= rows_.end) return;
    const SeenKeys seen = seen_keys(p, head, rows_, {first, first + keys_});
    if (seen.count == 0) rows_ = {};
    float row[kMaxHeadSize];
    for (int64_t key = seen.first; key < seen.first + seen.count; ++key) {
      const int lane = int(key - first);
      read_row(row, head.keys(p).slot(key), p.k.dtype, p.k.column, p.dim);
      for (int d = 0; d < p.dim; ++d)
        k_[d][lane] = k_strips_[d / kPanel * kPanel + lane][d % kPanel] = row[d];
      read_row(row, head.values(p).slot(key), p.v.dtype, p.v.column, p.v_dim);
      for (int d = 0; d < p.v_dim; ++d) v_[d][lane] = row[d];
    }
  }

  // Takes in those of the query rows from `tile` on that see any of these keys.
  void attend(const QuerySide& side, int64_t tile) {
    const AttentionProblem& p = g_->forward;
    PanelRow weights[kBackwardRows], grads[kBackwardRows];
    const auto [first, n, keys] = recompute(side, tile, weights, grads);
    if (n == 0) return;
    for (int i = 0; i < n; ++i) {
      const PanelRow capped = weights[i];
      differentiate_softmax(side, first + i, keys, weights[i], grads[i]);
      differentiate_bias_and_cap({p, *head_, first + i}, capped, grads[i]);
    }

    const float* const q = side.q.floats() + first * p.dim;
    const float* const grad_out = side.grad_out.floats() + first * p.v_dim;
    panel_product(grad_out, 1, p.v_dim, weights, n, 0, p.v_dim,
                  [&](int d, Vec low, Vec high) { grad_v_[d].add(low, high); });
    panel_product(q, 1, p.dim, grads, n, 0, p.dim,
                  [&](int d, Vec low, Vec high) { grad_k_[d].add(low, high); });
    for (int s = 0; s < side.strips; ++s) {
      PanelRow* const sums = &side.grad_q[first * side.strips + s];
      panel_product(grads[0].lanes(), kPanel, 1, k_strips_ + s * kPanel, keys_, 0, n,
                    [&](int i, Vec low, Vec high) { sums[i * side.strips].add(low, high); });
    }
  }

  // Adds the gradients of each query row's scores to its sum. The rows must fit one tile.
  void sum_gradients(const QuerySide& side, PanelRow* sums) const {
    PanelRow weights[kBackwardRows], grads[kBackwardRows];
    const auto [first, n, keys] = recompute(side, 0, weights, grads);
    for (int i = 0; i < n; ++i) {
      differentiate_softmax(side, first + i, keys, weights[i], grads[i]);
      sums[first + i].add(grads[i].half[0], grads[i].half[1]);
    }
  }

  void finish() const {
    const auto write = [&](const View& to, PanelRow* sums, int size, float factor) {
      float row[kMaxHeadSize];
      for (int lane = 0; lane < keys_; ++lane) {
        for (int d = 0; d < size; ++d) row[d] = sums[d][lane] * factor;
        write_row(to.at(head_->b, head_->kv_head, head_->extent.first_key + first_ + lane),
                  to.dtype, to.column, row, size);
      }
    };
    write(g_->grad_k, grad_k_, g_->forward.dim, g_->forward.scale);
    write(g_->grad_v, grad_v_, g_->forward.v_dim, 1.f);
  }

 private:
  struct SeeingRows {
    int64_t first;
    int count;
    SeenKeys keys;
  };

  // The scores and grad_out . v, for those rows of the tile that see any of these keys.
  SeeingRows recompute(const QuerySide& side, int64_t tile, PanelRow* scores,
                       PanelRow* grads) const {
    const AttentionProblem& p = g_->forward;
    const int64_t first = greater(tile, rows_.begin);
    const int n = int(
        clamp<int64_t>(rows_.end - first, 0, greater<int64_t>(tile + kBackwardRows - first, 0)));
    if (n == 0) return {};
    const SeenKeys seen = seen_keys(p, *head_, {first, first + n}, {first_, first_ + keys_});
    if (seen.count == 0) return {};

    panel_dots(scores, side.q.floats() + first * p.dim, n, k_, p.dim);
    for (int i = 0; i < n; ++i) {
      for (Vec& score : scores[i].half) score = scaled_score(p, score);
    }
    panel_dots(grads, side.grad_out.floats() + first * p.v_dim, n, v_, p.v_dim);
    return {first, n, {first_, keys_, seen.needs_mask || seen.count < keys_}};
  }

  // Turns row r's scores into weights after dropout, and their gradients into the scores'.
  TS_INLINE void differentiate_softmax(const QuerySide& side, int64_t r, SeenKeys keys,
                                       PanelRow& scores, PanelRow& grads) const {
    const AttentionProblem& p = g_->forward;
    const QueryRow row(p, *head_, r);
    const float mean = side.mean.floats()[r], correction = side.correction.floats()[r];
    row.modify(p, scores.lanes(), keys, kPanel);
    PanelRow kept{splat(1.f), splat(1.f)};
    if (p.dropout.seed) row.draw(p, kept.lanes(), first_, keys_);

    const LogSumExp total = row.log_sum_exp(p);
    for (int h = 0; h < 2; ++h) {
      const Vec weight =
          exp((scores.half[h] - pivot(total.reference)) * p.score_unit) * normaliser(total.sum);
      const Vec gain = kept.half[h] * p.dropout.gain;
      scores.half[h] = weight * gain;
      grads.half[h] = weight * (grads.half[h] * gain - mean - correction);
    }
  }

  void differentiate_bias_and_cap(const QueryRow& row, PanelRow capped, PanelRow& grads) const {
    const AttentionProblem& p = g_->forward;
    if (g_->grad_bias.data) {
      float* const sums = reinterpret_cast<float*>(row.in(g_->grad_bias)) + first_;
      for (int lane = 0; lane < keys_; ++lane) sums[lane] += grads[lane];
    }
    for (int h = 0; p.softcap > 0 && h < 2; ++h) {
      const Vec tanh = capped.half[h] / p.softcap;
      grads.half[h] *= 1.f - tanh * tanh;
    }
  }

  const GradientProblem* g_;
  const KeyHead* head_;
  int64_t first_;
  int keys_;
  Span rows_;
  PanelRow *k_, *v_, *grad_k_, *grad_v_;  // [column], one key per lane
  PanelRow* k_strips_;                    // [strip][key], one column per lane
};

// An extra pass, which measures each query's GradientProblem::excess.
inline void correct_means(const GradientProblem& g, const KeyHead& head, QuerySide& side,
                          PanelRow* memory) {
  static_assert(kFewRows <= kBackwardRows);
  const AttentionProblem& p = g.forward;
  PanelRow sums[kFewRows] = {};
  KeyPanel panel;
  for (int64_t first = 0; first < head.extent.keys; first += kPanel) {
    panel.start(g, head, first, memory);
    panel.sum_gradients(side, sums);
  }
  for (int64_t r = 0; r < side.rows; ++r) {
    const QueryRow row(p, head, r);
    side.correction.floats()[r] =
        g.excess(head.b, row.head, row.token(), row.log_sum_exp(p), side.mean.floats()[r],
                 sum_of(sums[r].half[0] + sums[r].half[1]));
  }
}

inline void attention_backward(const GradientProblem& g, const KeyHead& head) {
  QuerySide side(g, head);
  const int each = KeyPanel::rows_needed(g.forward);
  PanelRow* const memory = reinterpret_cast<PanelRow*>(scratch(kBackwardPanels * each * kPanel));
  if (side.rows < kFewRows) correct_means(g, head, side, memory);
  KeyPanel panels[kBackwardPanels];
  for (int64_t first = 0; first < head.extent.keys; first += kBackwardPanels * kPanel) {
    const int count =
        int(lesser<int64_t>(kBackwardPanels, ceil_div(head.extent.keys - first, kPanel)));
    for (int i = 0; i < count; ++i) panels[i].start(g, head, first + i * kPanel, memory + i * each);
    for (int64_t tile = 0; tile < side.rows; tile += kBackwardRows) {
      for (int i = 0; i < count; ++i) panels[i].attend(side, tile);
    }
    for (int i = 0; i < count; ++i) panels[i].finish();
  }
  side.finish(g, head);
}

}  // namespace ts::cpu::TS_ISA
