// Softmax of one row, forward and backward. The visible part is read once into the thread's
// scratch memory as floats, and every later pass runs there, in cache. Bound by the exponential.
#pragma once

#include "core/ops/softmax.h"
#include "cpu/softmax/score_row.h"

namespace ts::cpu::TS_ISA {

// Multiplies x[0, n), whose first element has flat index `start`, by its dropout factors.
inline void drop(const Dropout& dropout, float* x, int64_t start, int64_t n) {
  constexpr int kGroup = Dropout::kGroup;
  for (int64_t first = -(start % kGroup); first < n; first += kGroup) {
    float factors[kGroup];
    dropout.draw((start + first) / kGroup, factors);
    for (int64_t i = greater<int64_t>(first, 0); i < lesser(first + kGroup, n); ++i)
      x[i] *= factors[i - first];
  }
}

inline void write_result(char* tensor, int dtype, const Row& row, const float* values) {
  write_row(tensor + row.start * size_of(dtype), dtype, size_of(dtype), values, row.width);
}

inline void softmax_row(const SoftmaxProblem& p, const Row& row) {
  const auto [begin, end] = row.visible;
  const int64_t n = end - begin, padded = round_up(n, kLanes);
  float* const whole = scratch(row.width + kLanes);
  float* const x = whole + begin;

  read_row(x, row.input + begin * p.input.column, p.input.dtype, p.input.column, n);
  multiply(x, n, p.scale);
  if (row.addend)
    apply_bias(x, n, row.addend + begin * p.addend.column, p.addend.dtype, p.addend.column);
  if (row.mask)
    apply_mask(x, n, row.mask + begin * p.mask.column, p.mask.dtype, p.mask.column, p.mask_hides);
  fill(x, n, padded, -kInf);

  float sink = -kInf;
  if (p.sinks.data) read_row(&sink, p.sinks.at(row.start / row.width), p.sinks.dtype, 0, 1);
  const float top = pivot(greater(row_max(x, padded), sink));
  const float sink_weight = p.sinks.data ? quick_exp(sink - top) : 0.f;
  const float factor = normaliser(exponentiate(x, padded, top) + sink_weight);
  if (p.sink_weights) p.sink_weights[row.start / row.width] = sink_weight * factor;
  multiply(x, n, factor);
  fill(whole, 0, begin, 0.f * factor);
  fill(whole, end, row.width, 0.f * factor);

  if (p.extra) write_result(p.extra, p.input.dtype, row, whole);
  if (p.dropout.seed) drop(p.dropout, x, row.start + begin, n);
  write_result(p.out, p.input.dtype, row, whole);
}

inline void softmax_backward_row(const SoftmaxProblem& p, const Row& row) {
  const auto [begin, end] = row.visible;
  const int64_t n = end - begin, padded = round_up(n, kLanes);
  float* const y = scratch(padded + row.width + kLanes);
  float* const whole = y + padded;
  float* const grad = whole + begin;

  read_row(y, row.input + begin * p.input.column, p.input.dtype, p.input.column, n);
  read_row(grad, row.addend + begin * p.addend.column, p.addend.dtype, p.addend.column, n);
  fill(y, n, padded, 0.f);
  if (p.dropout.seed) drop(p.dropout, grad, row.start + begin, n);

  // A key of weight 0 neither takes nor gives gradient, whatever arrives for it.
  const float weighted = row_sum(padded, [=](int64_t i) {
    const Vec weight = load(y + i);
    return weight == 0.f ? Vec{} : weight * load(grad + i);
  });
  // The weights sum to 1 but for their rounding. Dividing keeps the gradient summing to 0.
  const float sink = p.sink_weights ? p.sink_weights[row.start / row.width] : 0.f;
  const float mean = weighted / (row_sum(padded, [=](int64_t i) { return load(y + i); }) + sink);
  if (p.grad_sinks) p.grad_sinks[row.start / row.width] = p.sink_gradient(sink, mean);
  for (int64_t i = 0; i < n; ++i) grad[i] = y[i] == 0.f ? 0.f : y[i] * (grad[i] - mean);
  fill(whole, 0, begin, 0.f);
  fill(whole, end, row.width, 0.f);

  if (p.extra) write_result(p.extra, TS_FLOAT32, row, whole);
  multiply(grad, n, p.scale);
  write_result(p.out, p.input.dtype, row, whole);
}

}  // namespace ts::cpu::TS_ISA
