// One checked softmax call, forward or backward, as every softmax kernel receives it.
#pragma once

#include <type_traits>

#include "core/divisor.h"
#include "core/dropout.h"
#include "core/dtype.h"
#include "core/mask_rule.h"
#include "core/score.h"

namespace ts {

// A tensor seen as numbered rows. Axes that step evenly are merged, so a contiguous tensor needs
// no division to find a row, and a padding mask needs one. Strides count bytes.
struct Rows {
  const char* data = nullptr;  // null when absent
  int dtype = TS_ABSENT;
  int inner_axes = 0;
  int64_t column = 0, outer_stride = 0;
  Divisor sizes[TS_MAX_RANK - 2];  // innermost first
  int64_t strides[TS_MAX_RANK - 2];
  // The address of the aligned 16 bytes within which the tensor ends, if it does not fill them.
  int64_t tail = int64_t{1} << 62;

  template <class Index>
  TS_INLINE const char* at(Index row) const {
    using Unsigned = std::make_unsigned_t<Index>;
    const char* start = data;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = 0; axis < inner_axes; ++axis) {
      const Index rest = sizes[axis].quotient(row);
      start += int64_t(Unsigned(row - rest * Index(sizes[axis].value))) * strides[axis];
      row = rest;
    }
    return start + int64_t(Unsigned(row)) * outer_stride;
  }
};

// One row of either layout.
struct Row {
  int64_t start, width;  // where it lies in the contiguous outputs
  Span visible;
  const char *input, *mask, *addend;
};

// One sequence of a packed batch: `heads * length` rows of `length` elements.
struct Sequence {
  int64_t length, start, first_key;
};

struct SoftmaxProblem {
  Rows input;   // forward: the scores; backward: the probabilities
  Rows mask;    // forward only
  Rows addend;  // forward: the bias; backward: the incoming gradient
  char* out;    // forward: the result; backward: the scores' gradient
  char* extra;  // optional. forward: the result before dropout; backward: grad_logits
  float* grad_key_bias;
  Dropout dropout;
  float scale;
  bool backward, packed, mask_hides;
  int64_t elements;

  // The dense layout.
  int64_t rows, width;
  Divisor queries;
  Band band;
  Rows sinks;           // forward only
  float* sink_weights;  // one for each row. forward: optional, written; backward: read
  float* grad_sinks;

  // The packed layout. `key_count` is the key bias's size, or -1 without one.
  Integers seqlens;
  int64_t heads, key_count;
  bool seqlens_on_host;

  // `Index` may be int if there are fewer than kShortLength rows and keys.
  template <class Index = int64_t>
  TS_INLINE Row dense_row(std::common_type_t<Index> r) const {
    SpanOf<Index> visible{0, Index(width)};
    if (band.hides_any()) {
      visible =
          band.keys_of<Index>(r - queries.quotient(r) * Index(queries.value), queries.value, width);
    }
    return {int64_t{r} * Index(width),        width,
            {visible.begin, visible.end},     input.at(r),
            mask.data ? mask.at(r) : nullptr, addend.data ? addend.at(r) : nullptr};
  }

  // A row's term of its sink's gradient. `mean` is the weighted mean of the incoming gradient.
  static TS_INLINE float sink_gradient(float weight, float mean) {
    return weight == 0.f ? 0.f : -weight * mean;
  }

  TS_INLINE Row packed_row(const Sequence& s, int64_t r) const {
    const int64_t start = s.start + r * s.length;
    const char* const other = addend.data + (backward ? start : s.first_key) * addend.column;
    return {start,         s.length,
            {0, s.length}, input.data + start * input.column,
            nullptr,       addend.data ? other : nullptr};
  }
};

void check(const TsSoftmax& call, TsDevice device);
void check(const TsSoftmaxBackward& call, TsDevice device);
SoftmaxProblem describe(const TsSoftmax& call);
SoftmaxProblem describe(const TsSoftmaxBackward& call);

}  // namespace ts
