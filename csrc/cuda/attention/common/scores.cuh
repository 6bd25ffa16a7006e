// The steps from a warp's dot products to its scores, which both passes take alike.
#pragma once

#include "core/attention_problem.h"
#include "cuda/fragment_float32.cuh"

namespace ts::cuda {

// A positive scale commutes with the maximum, so with nothing added it folds into the exponent.
TS_INLINE bool scale_is_folded(const AttentionProblem& p) {
  return !p.bias.data && p.softcap == 0 && p.scale > 0;
}

TS_INLINE float score_to_log2(const AttentionProblem& p) {
  return scale_is_folded(p) ? p.scale * kLog2e : kLog2e;
}

// A weight is 2^(score * to_log2 - offset). The rounding error of an offset larger than this would
// swamp the exponent, so then the reference score is subtracted before scaling. In float32 it
// always is.
constexpr float kLargestOffset = 1024;

// Where a warp's scores lie: their first row and column, and how many the sequence has.
struct Patch {
  int b, head, row, rows, column, columns;
};

template <class T, int kBlocks, int kWidth>
struct Scores : Fragment<T, kBlocks, kWidth> {
  using Base = Fragment<T, kBlocks, kWidth>;

  // The scale, unless it is folded, and the soft cap.
  TS_DEVICE void scale(const AttentionProblem& p) {
    if (kIsFloat32<T> && p.softcap > 0) {
      const float inner = p.scale / p.softcap;
      this->for_each([&](float& s, int, int) { s = __fmul_rn(p.softcap, tanhf(s * inner)); });
    } else if (p.softcap > 0) {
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
    if (p.bias.data && (kIsFloat32<T> || p.bias.dtype == TS_FLOAT32)) {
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

  // The same for a patch whose rows are queries, or keys if kTransposed.
  template <bool kTransposed>
  TS_DEVICE void bias_and_mask(const AttentionProblem& p, bool with_mask, const Patch& at) {
    bias_and_mask(p, with_mask && p.mask.data, [&](const View& view, int r, int i) {
      const int down = min(at.row + Base::row(r), at.rows - 1),
                across = min(at.column + Base::column(i), at.columns - 1);
      return view.at(at.b, at.head, kTransposed ? across : down) +
             unsigned(kTransposed ? down : across) * unsigned(view.column);
    });
  }

  // Zeroes the weights that dropout does not keep.
  TS_DEVICE void drop(const Dropout& dropout, uint64_t stream, const Patch& at) {
    Base::template for_each_draw<false>(
        dropout, stream, at.row, at.column,
        [&](int r, int i, bool keep) { (*this)(r, i) = keep ? (*this)(r, i) : 0.f; });
  }

  // Hides the columns of row r outside [begin, end).
  TS_DEVICE void keep_span(int r, int begin, int end) {
    // A bit for each of this thread's columns before `column`.
    const auto before = [](int column) {
      column = clamp(column, 0, kWidth);
      return __funnelshift_lc(~0u, 0, column / 8 * 2 + clamp(column % 8 - Base::column(0), 0, 2));
    };
    const uint32_t kept = before(end) & ~before(begin);
#pragma unroll
    for (int i = 0; i < Base::kColumns; ++i) (*this)(r, i) = kept & 1u << i ? (*this)(r, i) : -kInf;
  }

  TS_DEVICE void keep_band(const Band& band, Patch at) {
    // Few tiles come here, so the spans are worked out again rather than held in registers.
    asm volatile("" : "+r"(at.row));
#pragma unroll
    for (int r = 0; r < Base::kRows; ++r) {
      const auto seen =
          band.keys_of<int>(min(at.row + Base::row(r), at.rows - 1), at.rows, at.columns);
      keep_span(r, seen.begin - at.column, seen.end - at.column);
    }
  }

  // Of the 64 columns from `first` on, hides from every row those whose bit is clear.
  TS_DEVICE void keep_columns(uint64_t bits, int first = 0) {
    bits >>= Base::column(0);
    this->for_each([&](float& s, int, int i) {
      const int bit = Base::column_step(i) - first;
      if (bit >= 0 && bit < 64) s = bits >> bit & 1 ? s : -kInf;
    });
  }
};

}  // namespace ts::cuda
