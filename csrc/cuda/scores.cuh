// The steps from a warp's dot products to its scores, which both passes take alike.
#pragma once

#include "core/attention_problem.h"
#include "cuda/fragment.cuh"

namespace ts::cuda {

// A positive scale commutes with the maximum, so with nothing added it folds into the exponent.
TS_INLINE bool scale_is_folded(const AttentionProblem& p) {
  return !p.bias.data && p.softcap == 0 && p.scale > 0;
}

TS_INLINE float score_to_log2(const AttentionProblem& p) {
  return scale_is_folded(p) ? p.scale * kLog2e : kLog2e;
}

// A weight is 2^(score * to_log2 - offset). The rounding error of an offset larger than this would
// swamp the exponent, so then the reference score is subtracted before scaling.
constexpr float kLargestOffset = 1024;

template <class T, int kBlocks, int kWidth>
struct Scores : Fragment<T, kBlocks, kWidth> {
  using Base = Fragment<T, kBlocks, kWidth>;

  // The scale, unless it is folded, and the soft cap.
  TS_DEVICE void scale(const AttentionProblem& p) {
    if (p.softcap > 0) {
      const float inner = 2 * kLog2e * p.scale / p.softcap, cap = p.softcap;
      this->for_each([&](float& s, int, int) {
        s = fmaf(-2 * cap, __fdividef(1, fast_exp2(s * inner) + 1), cap);
      });
    } else if (!scale_is_folded(p)) {
      this->for_each([&](float& s, int, int) { s = __fmul_rn(s, p.scale); });
    }
  }

  // element(view, r, i) is the address of a score's element of the bias or the mask.
  template <class Element>
  TS_DEVICE void bias_and_mask(const AttentionProblem& p, bool with_mask, Element element) {
    if (p.bias.data && p.bias.dtype == TS_FLOAT32) {
      this->for_each([&](float& s, int r, int i) {
        s = add_bias(s, *reinterpret_cast<const float*>(element(p.bias, r, i)));
      });
    } else if (p.bias.data) {
      this->for_each([&](float& s, int r, int i) {
        s = add_bias(s, *reinterpret_cast<const T*>(element(p.bias, r, i)));
      });
    }
    if (with_mask)
      this->for_each([&](float& s, int r, int i) { s = *element(p.mask, r, i) ? s : -kInf; });
  }

  // Hides the columns of row r outside [begin, end).
  TS_DEVICE void keep_span(int r, int begin, int end) {
    const unsigned from = Base::column(0) - begin, width = end - begin;
#pragma unroll
    for (int i = 0; i < Base::kColumns; ++i)
      (*this)(r, i) = from + Base::column_step(i) < width ? (*this)(r, i) : -kInf;
  }

  // Hides what the band does. span_of(row) gives the columns that a row of the whole matrix sees.
  template <class SpanOfRow>
  TS_DEVICE void keep_band(int first_row, int first_column, SpanOfRow span_of) {
    // Few tiles come here, so the spans are worked out again rather than held in registers.
    asm volatile("" : "+r"(first_row));
#pragma unroll
    for (int r = 0; r < Base::kRows; ++r) {
      const auto visible = span_of(first_row + Base::row(r));
      keep_span(r, visible.begin - first_column, visible.end - first_column);
    }
  }

  // Hides from every row the columns whose bit is clear.
  TS_DEVICE void keep_columns(uint64_t bits) {
    bits >>= Base::column(0);
    this->for_each([&](float& s, int, int i) { s = bits >> Base::column_step(i) & 1 ? s : -kInf; });
  }
};

}  // namespace ts::cuda
