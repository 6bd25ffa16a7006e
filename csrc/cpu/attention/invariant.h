// Attention in which a row's bits depend only on its query and the keys that it sees.
//
// No sum depends on where a tile starts. A first pass keeps every score, so the weights are taken
// from the row's true maximum and nothing is rescaled. A second pass adds up weights and values key
// by key, which a hidden key does not disturb. Such long sums need float64 to stay accurate.
//
// A task owns up to kPrefillRows query rows. Vector lanes run along the keys in the first pass and
// along the head in the second, so one row fills them too. Bound by the fused multiply-add rate,
// or for a few rows by memory.
#pragma once

#include <memory>

#include "cpu/attention/rows.h"
#include "cpu/simd/panel.h"

namespace ts::cpu::TS_ISA {

using Doubles = double __attribute__((vector_size(sizeof(Vec))));

TS_INLINE Doubles load_as_doubles(const float* from) {
#if defined(__AVX512F__)  // GCC would convert each half apart
  return _mm512_maskz_cvtps_pd(0xFF, _mm256_loadu_ps(from));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
  using Floats = float __attribute__((vector_size(sizeof(Vec) / 2)));
  Floats floats;
  __builtin_memcpy(&floats, from, sizeof floats);
  return __builtin_convertvector(floats, Doubles);
#endif
}

// sums[r] += weights[r][j] * v[j] for each key in turn, for rows [first, rows). The products
// are exact, so fusing them changes nothing.
template <int kRows = 6>
TS_INLINE void add_in_order(Doubles* sums, int size, const double (*weights)[kPanel],
                            const TileRows& v, int first, int rows) {
  constexpr int kHalf = kLanes / 2;
  for (; first + kRows <= rows; first += kRows) {
    for (int d = 0; d < size; d += kLanes) {
      const auto at = [&](int i) { return sums + ((first + i) * size + d) / kHalf; };
      Doubles low[kRows], high[kRows];
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) low[i] = at(i)[0], high[i] = at(i)[1];
      v.for_each([&](int j, const float* row) {
        const Doubles v_low = load_as_doubles(row + d), v_high = load_as_doubles(row + d + kHalf);
#pragma GCC unroll 6
        for (int i = 0; i < kRows; ++i) {
          low[i] += weights[first + i][j] * v_low;
          high[i] += weights[first + i][j] * v_high;
        }
      });
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) at(i)[0] = low[i], at(i)[1] = high[i];
    }
  }
  if constexpr (kRows > 1)
    add_in_order<kRows == 6 ? 4 : kRows / 2>(sums, size, weights, v, first, rows);
}

class InvariantRows {
 public:
  InvariantRows(const AttentionProblem& p, const KeyHead& head, int64_t first_row)
      : p_(p),
        head_(head),
        first_row_(first_row),
        rows_(int(lesser<int64_t>(kPrefillRows, head.extent.queries * p.group - first_row))),
        band_(head.keys_in_band(p, {first_row, first_row + rows_})),
        tiles_(ceil_div(band_.end - band_.begin, kPanel)),
        keys_(new SeenKeys[tiles_]),
        scores_(new PanelRow[tiles_ * rows_]) {}

  void score() {
    const int dim = round_up(p_.dim, kLanes);
    float* const buffer = scratch((2 * kPanel + rows_) * dim);
    PanelRow* const k_panel = reinterpret_cast<PanelRow*>(buffer + kPanel * dim);
    float* const q = buffer + 2 * kPanel * dim;
    for (int r = 0; r < rows_; ++r) {
      read_row(q + r * p_.dim, row(r).in(p_.q), p_.q.dtype, p_.q.column, p_.dim);
      maxima_[r] = splat(-kInf);
    }
    const Span seen_by_all{row(rows_ - 1).visible(p_).begin, row(0).visible(p_).end};
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const int64_t first = band_.begin + tile * kPanel;
      const SeenKeys keys = keys_[tile] = seen_keys(p_, head_, {first_row_, first_row_ + rows_},
                                                    {first, lesser(first + kPanel, band_.end)});
      if (keys.count == 0) continue;
      const float* k[kPanel] = {};
      as_floats(head_.keys(p_), keys.first, keys.count, buffer)
          .for_each([&](int j, const float* key) { k[j] = key; });
      for (int j = keys.count; j < kPanel; ++j) k[j] = k[0];
      to_panel(k_panel, k, dim);
      PanelRow* const scores = &scores_[tile * rows_];
      panel_dots(scores, q, rows_, k_panel, p_.dim);
      const bool is_plain = !p_.alibi_slopes && !p_.bias.data && !keys.needs_mask &&
                            keys.count == kPanel && first >= seen_by_all.begin &&
                            first + kPanel <= seen_by_all.end;
      for (int r = 0; r < rows_; ++r) {
        for (Vec& score : scores[r].half) score = scaled_score(p_, score);
        if (!is_plain) row(r).modify(p_, scores[r].lanes(), keys, kPanel);
        for (const Vec score : scores[r].half) maxima_[r] = running_max(maxima_[r], score);
      }
    }
  }

  void add_values() const {
    const int v_dim = round_up(p_.v_dim, kLanes);
    float* const buffer = scratch((kPanel + 2 * rows_) * v_dim);
    Doubles* const out = reinterpret_cast<Doubles*>(buffer + kPanel * v_dim);
    __builtin_memset(out, 0, rows_ * v_dim * sizeof(double));
    float maxima[kPrefillRows];
    for (int r = 0; r < rows_; ++r) maxima[r] = max_of(maxima_[r]);
    double weights[kPrefillRows][kPanel], sums[kPrefillRows] = {};
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const SeenKeys keys = keys_[tile];
      if (keys.count == 0) continue;
      for (int r = 0; r < rows_; ++r) {
        PanelRow narrow = scores_[tile * rows_ + r];
        for (Vec& x : narrow.half) x = exp((x - pivot(maxima[r])) * p_.score_unit);
        for (int j = 0; j < kPanel; ++j) weights[r][j] = narrow[j];
      }
      for (int r = 0; r < rows_; ++r) {
        for (int j = 0; j < kPanel; ++j) sums[r] += weights[r][j];
      }
      const TileRows v = as_floats(head_.values(p_), keys.first, keys.count, buffer);
      add_in_order(out, v_dim, weights, v, 0, rows_);
    }
    float values[kMaxHeadSize];
    for (int r = 0; r < rows_; ++r) {
      const double* const wide = reinterpret_cast<const double*>(out) + r * v_dim;
      for (int d = 0; d < p_.v_dim; ++d) values[d] = float(wide[d]);
      row(r).write(p_, values, {maxima[r], float(sums[r])});
    }
  }

 private:
  QueryRow row(int r) const { return {p_, head_, first_row_ + r}; }

  const AttentionProblem& p_;
  const KeyHead& head_;
  const int64_t first_row_;
  const int rows_;
  const Span band_;
  const int64_t tiles_;  // of kPanel keys
  // These grow with the sequence, so they last for one task.
  const std::unique_ptr<SeenKeys[]> keys_;    // [tile]
  const std::unique_ptr<PanelRow[]> scores_;  // [tile][row], one key per lane
  Vec maxima_[kPrefillRows];
};

inline void attention_invariant(const AttentionProblem& p, const KeyHead& head, int64_t first_row) {
  InvariantRows rows(p, head, first_row);
  rows.score();
  rows.add_values();
}

}  // namespace ts::cpu::TS_ISA
