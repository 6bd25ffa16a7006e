// Panels: matrices whose rows are two vectors wide, and their product with a plain matrix.
#pragma once

#include "cpu/simd/vec.h"

namespace ts::cpu::TS_ISA {

constexpr int kPanel = 2 * kLanes;

struct PanelRow {
  Vec half[2];

  float* lanes() { return reinterpret_cast<float*>(half); }
  float& operator[](int lane) { return lanes()[lane]; }
  void add(Vec low, Vec high) { half[0] += low, half[1] += high; }
};

// panel[d][lane] = rows[lane][d], for d up to `size` rounded up to whole vectors.
inline void to_panel(PanelRow* panel, const float* const* rows, int size) {
  for (int h = 0; h < 2; ++h) {
    for (int d = 0; d < size; d += kLanes) {
      Vec square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = load(rows[h * kLanes + i] + d);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) panel[d + i].half[h] = square[i];
    }
  }
}

// The reverse, into kPanel rows of `size`, which is a whole number of vectors.
inline void from_panel(float* rows, const PanelRow* panel, int size) {
  for (int h = 0; h < 2; ++h) {
    for (int d = 0; d < size; d += kLanes) {
      Vec square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = panel[d + i].half[h];
      transpose(square);
      for (int i = 0; i < kLanes; ++i) store(rows + (h * kLanes + i) * size + d, square[i]);
    }
  }
}

// finish(i, sum over j of a[i * a_row + j * a_step] * b[j]) for i in [first, count). Six rows at a
// time fill twelve accumulators, which leaves enough of sixteen registers for the operands.
template <int kRows = 6, class Finish>
TS_INLINE void panel_product(const float* a, int a_row, int a_step, const PanelRow* b, int depth,
                             int first, int count, Finish finish) {
  for (; first + kRows <= count; first += kRows) {
    Vec low[kRows] = {}, high[kRows] = {};
    const float* column = a + first * a_row;
    for (int j = 0; j < depth; ++j, column += a_step) {
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        low[i] = multiply_add(splat(column[i * a_row]), b[j].half[0], low[i]);
        high[i] = multiply_add(splat(column[i * a_row]), b[j].half[1], high[i]);
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) finish(first + i, low[i], high[i]);
  }
  if constexpr (kRows > 1)
    panel_product<kRows == 6 ? 4 : kRows / 2>(a, a_row, a_step, b, depth, first, count, finish);
}

// Dot products along a head are summed in runs this long, so that their error hardly grows with it.
constexpr int kDotRun = 32;

// dots[i] = the sum over d of rows[i * size + d] * b[d], for n rows.
inline void panel_dots(PanelRow* dots, const float* rows, int n, const PanelRow* b, int size) {
  panel_product(rows, size, 1, b, lesser(size, kDotRun), 0, n,
                [&](int i, Vec low, Vec high) { dots[i] = {low, high}; });
  for (int d = kDotRun; d < size; d += kDotRun) {
    panel_product(rows + d, size, 1, b + d, lesser(size - d, kDotRun), 0, n,
                  [&](int i, Vec low, Vec high) { dots[i].add(low, high); });
  }
}

// One dot product, with the very rounding of panel_dots.
inline float dot(const float* a, const float* b, int size) {
  float total = 0.f;
  for (int first = 0; first < size; first += kDotRun) {
    Vec sum{};
    for (int d = first; d < lesser(size, first + kDotRun); ++d)
      sum = multiply_add(splat(a[d]), splat(b[d]), sum);
    total += sum[0];
  }
  return total;
}

}  // namespace ts::cpu::TS_ISA
