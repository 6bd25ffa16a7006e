// The checks of a lookup, and the shape of its result.
#pragma once

#include "core/ops/norm.h"

namespace ts {

// For a call that has been checked.
inline TsTensor result_of(const TsLookup& c) {
  TsTensor out = c.indices;
  out.data = nullptr;
  out.dtype = present(c.scales) ? c.scales.dtype : c.table.dtype;
  out.shape[out.rank++] = c.table.shape[1];
  for (int axis = 0; axis < 2 && present(c.residual) && out.rank == 3; ++axis) {
    if (out.shape[axis] == 1) out.shape[axis] = c.residual.shape[axis];
  }
  return contiguous(out);
}

inline void check(const TsLookup& c, TsDevice device) {
  if (device == TS_CPU) fail(TS_BAD_VALUE, "ts_lookup runs only on CUDA");
  const TsTensor& real = present(c.scales) ? c.scales : c.table;
  check_values(present(c.scales) ? "scales" : "table", real, 2, "[rows, width]");
  const int64_t rows = real.shape[0], width = c.table.shape[1];
  const int stored = present(c.scales) ? int{TS_INT8} : real.dtype;
  check_dense("table", c.table, shaped(stored, {rows, width}), "a matrix");
  if (width == 0 || width % kRowPiece || width > 1 << 30)
    fail(TS_BAD_VALUE, "table is ", width, " wide; expected a positive multiple of ", kRowPiece);
  if (present(c.scales)) {
    const TsTensor blocks = shaped(real.dtype, {rows, ceil_div(width, TS_WEIGHT_BLOCK)});
    check_contiguous("scales", c.scales, blocks, "one for each block of a row");
  }
  if (c.indices.rank < 0 || c.indices.rank >= TS_MAX_RANK)
    fail(TS_BAD_VALUE, "indices has ", c.indices.rank, " axes; expected up to ", TS_MAX_RANK - 1);
  TsTensor indices = c.indices;
  if (indices.dtype != TS_INT32) indices.dtype = TS_INT64;
  check_contiguous("indices", c.indices, indices, "in int32 or int64");
  if (present(c.residual)) check_dense("residual", c.residual, result_of(c), "as the result");
  if (device != TS_CHECK_ONLY) check_dense("out", c.out, result_of(c), "a row for each index");
}

}  // namespace ts
