// The checks of a linear layer, and the shape of its result.
#pragma once

#include "core/ops/norm.h"

namespace ts {

inline int matrices_of(const TsLinear& c) {
  return 1 + present(c.weights[1]) + present(c.weights[2]);
}

inline bool is_quantised(const TsLinear& c) { return present(c.scales[0]); }
inline bool has_4_bits(const TsLinear& c) { return c.weights[0].dtype == TS_UINT8; }

inline int64_t columns_of(const TsLinear& c, int matrix) {
  return present(c.weights[matrix]) ? c.weights[matrix].shape[c.head ? 0 : 1] << has_4_bits(c) : 0;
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

// A weight, or its scales or zeros. Its rows start on multiples of `alignment` bytes.
inline void check_matrix(const char* name, const TsTensor& t, const TsTensor& expected,
                         int alignment = 16) {
  check_like(name, t, expected, "to match x");
  const int64_t pitch = t.strides[0], bytes = size_of(t.dtype);
  const bool are_rows_aligned =
      is_aligned(t.data) && (pitch * bytes | t.shape[1] * bytes) % alignment == 0;
  if (!are_rows_aligned || t.strides[1] != 1 || pitch < t.shape[1] || pitch > INT32_MAX) {
    fail(TS_BAD_VALUE, name, " has ", t.shape[1], " columns; each of its rows must be contiguous, ",
         "and start and end on a multiple of ", alignment, " bytes");
  }
}

inline void check_weight(const TsLinear& c, int matrix) {
  const int64_t width = width_of(c.x), columns = columns_of(c, c.gated ? 0 : matrix);
  const auto laid_out = [&](int dtype, int64_t depth, int64_t across) {
    return c.head ? shaped(dtype, {across, depth}) : shaped(dtype, {depth, across});
  };
  const bool is_packed = has_4_bits(c) && !c.head;
  const int dtype = !is_quantised(c) ? c.x.dtype : is_packed ? int{TS_UINT8} : int{TS_INT8};
  const int64_t stored = columns >> is_packed, blocks = ceil_div(width, TS_WEIGHT_BLOCK);
  check_matrix("a weight", c.weights[matrix], laid_out(dtype, width, stored));
  if (columns == 0 || columns > 1 << 28 || (!c.head && columns % kRowPiece)) {
    fail(TS_BAD_VALUE, "a weight has ", columns, " columns; expected 1 to ", 1 << 28,
         ", and unless it is a head a multiple of ", kRowPiece);
  }
  if (present(c.scales[matrix]) != is_quantised(c) || present(c.zeros[matrix]) != is_packed)
    fail(TS_BAD_VALUE, "either all weights have scales or none, and only uint8 ones have zeros");
  if (!is_quantised(c)) return;
  if (c.head && width % (2 * TS_WEIGHT_BLOCK))
    fail(TS_BAD_VALUE, "x is ", width, " wide; a quantised head needs a multiple of 64");
  check_matrix("scales", c.scales[matrix], laid_out(c.x.dtype, blocks, columns), c.head ? 4 : 16);
  if (is_packed) check_matrix("zeros", c.zeros[matrix], laid_out(dtype, blocks, stored));
}

inline void check(const TsLinear& c, TsDevice device) {
  check_rows("ts_linear", c.x, device);
  for (int i = 0; i < matrices_of(c); ++i) check_weight(c, i);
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
