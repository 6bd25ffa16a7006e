// A warp's scores, and how the band and a padding mask hide them, in both passes alike.
#pragma once

#include "core/ops/attention.h"
#include "cuda/primitives/fragment_float32.cuh"

namespace ts::cuda {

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
  using Operand = T;

  // Zeroes the weights that dropout does not keep.
  template <bool kTransposed = false>
  TS_DEVICE void drop(const Dropout& dropout, uint64_t stream, const Patch& at) {
    Base::template for_each_draw<kTransposed>(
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
