// The rules for scores and their sums that every softmax and attention kernel follows.
#pragma once

#include "core/portable.h"

namespace ts {

// A hidden key's score is replaced by -inf, never added to, so a NaN there does not spread.
TS_INLINE float add_bias(float score, float bias) { return bias == -kInf ? bias : score + bias; }

// What to subtract from a row's scores. A row with nothing visible must not compute inf - inf.
TS_INLINE float pivot(float row_max) { return row_max == -kInf ? 0.f : row_max; }

// What to multiply a row's weights by: 0 for a row with nothing visible, NaN if a score was NaN.
TS_INLINE float normaliser(float row_sum) { return row_sum == 0.f ? 0.f : 1.f / row_sum; }

// A query's log-sum-exp in two parts, since one float would lose the sum beside a large score: a
// score near its largest, and the sum of weights if that one weighs 1.
struct alignas(8) LogSumExp {
  float reference, sum;

  // Below, `unit` turns the reference into a logit. Fused multiply-adds are spelt out, so that
  // every kernel rounds alike.

  // Adds a logit that has no value. Returns what the weights so far must be multiplied by.
  TS_INLINE float add_sink(float sink, float unit) {
    const float top = greater(reference, quick_quotient(sink, unit));
    const float decay = quick_exp((reference - pivot(top)) * unit);
    reference = top;
    sum = __builtin_fmaf(sum, decay, quick_exp(above_reference(sink, unit)));
    return decay;
  }

  TS_INLINE float weight_of(float sink, float unit) const {
    return quick_exp(above_reference(sink, unit)) * normaliser(sum);
  }

  TS_INLINE float value(float unit) const {
    return __builtin_fmaf(reference, unit, quick_log(sum));
  }

  // A huge sink that is itself the reference differs from it by a rounding, which must not
  // overflow.
  TS_INLINE float above_reference(float sink, float unit) const {
    const float difference = __builtin_fmaf(-pivot(reference), unit, sink);
    return quick_quotient(sink, unit) == pivot(reference) ? clamp(difference, -1.f, 1.f)
                                                          : difference;
  }
};

}  // namespace ts
