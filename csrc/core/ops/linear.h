// The checks of a linear layer, and the shape of its result.
#pragma once

#include "core/ops/norm.h"

namespace ts {

inline int matrices_of(const TsLinear& c) {
  return 1 + present(c.weights[1]) + present(c.weights[2]);
}

inline int64_t columns_of(const TsLinear& c, int matrix) {
  return present(c.weights[matrix]) ? c.weights[matrix].shape[c.head ? 0 : 1] : 0;
}

inline int64_t all_columns_of(const TsLinear& c) {
  return columns_of(c, 0) + columns_of(c, 1) + columns_of(c, 2);
}

// For a call whose `x` has been checked.
inline TsTensor result_of(const TsLinear& c) {
  TsTensor out = c.x;
  out.data = nullptr;
  out.dtype = c.head ? TS_FLOAT32 : c.x.dtype;
  out.shape[out.rank - 1] = c.gated ? columns_of(c, 0) : all_columns_of(c);
  return contiguous(out);
}

inline void check(const TsLinear& c, TsDevice device) {
  check_rows("ts_linear", c.x, device);
  const int64_t width = width_of(c.x);
  for (int i = 0; i < matrices_of(c); ++i) {
    const int64_t columns = columns_of(c, c.gated ? 0 : i);
    const TsTensor& weight = c.weights[i];
    check_like("a weight", weight,
               c.head ? shaped(c.x.dtype, {columns, width}) : shaped(c.x.dtype, {width, columns}),
               "to match x");
    if (columns == 0 || columns > 1 << 28 || (!c.head && columns % kRowPiece)) {
      fail(TS_BAD_VALUE, "a weight has ", columns, " columns; expected 1 to ", 1 << 28,
           ", and unless it is a head a multiple of ", kRowPiece);
    }
    const int64_t pitch = weight.strides[0];
    const bool is_aligned =
        reinterpret_cast<uintptr_t>(weight.data) % 16 == 0 && pitch % kRowPiece == 0;
    if (!is_aligned || weight.strides[1] != 1 || pitch < weight.shape[1] || pitch > INT32_MAX)
      fail(TS_BAD_VALUE,
           "each row of a weight must be contiguous, and start on a multiple of 8 elements");
  }
  if (c.activation < TS_IDENTITY || c.activation > TS_SILU)
    fail(TS_BAD_VALUE, "activation is ", c.activation, "; expected 0 to ", int{TS_SILU});
  if (c.gated && matrices_of(c) != 2) fail(TS_BAD_VALUE, "a gated product needs two weights");
  if (c.head && (matrices_of(c) > 1 || c.activation || present(c.residual)))
    fail(TS_BAD_VALUE, "a head takes one weight, no activation and no residual");

  const TsTensor out = result_of(c);
  if (present(c.norm.weights)) check_norm(c.norm, c.x);
  if (present(c.bias))
    check_dense("bias", c.bias, shaped(out.dtype, {all_columns_of(c)}), "one for each column");
  if (present(c.residual)) check_dense("residual", c.residual, out, "as the result");
  if (device != TS_CHECK_ONLY) check_dense("out", c.out, out, "a row for each of x");
}

}  // namespace ts
