// Panels: matrices whose rows are two vectors wide, and their product with a plain matrix.
#pragma once

#include "cpu/simd.h"

namespace ts::cpu::TS_ISA {

constexpr int kPanel = 2 * kLanes;

struct PanelRow {
  Vec half[2];

  float* lanes() { return reinterpret_cast<float*>(half); }
  float& operator[](int lane) { return lanes()[lane]; }
  void add(Vec low, Vec high) { half[0] += low, half[1] += high; }
};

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

}  // namespace ts::cpu::TS_ISA
