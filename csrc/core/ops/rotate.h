// The checks of a call that applies rotary positions.
#pragma once

#include "core/ops/norm.h"

namespace ts {

inline void check(const TsRotate& c, TsDevice device) {
  check_rows("ts_rotate", c.x, device);
  const int64_t width = width_of(c.x), heads = c.sources.shape[0], turned = c.angles.shape[1];
  check_contiguous("sources", c.sources, shaped(TS_INT32, {heads}), "one for each head");
  const int64_t size = width / greater<int64_t>(heads, 1);
  if (size * heads != width || size % kRowPiece || size > 32 * kRowPiece) {
    fail(TS_BAD_VALUE, "x is ", width, " wide; expected ", heads,
         " heads whose size is a multiple of 8, up to 256");
  }
  check_dense("angles", c.angles, shaped(TS_FLOAT32, {c.angles.shape[0], turned}), "a matrix");
  if (turned % (2 * kRowPiece) || turned > size)
    fail(TS_BAD_VALUE, "angles is ", turned, " wide; expected a multiple of 16, up to ", size);
  if (c.q_heads < 0 || c.k_heads < 0 || c.q_heads > heads - c.k_heads) {
    fail(TS_BAD_VALUE, "q_heads and k_heads are ", c.q_heads, " and ", c.k_heads, ", but x has ",
         heads, " heads");
  }
  TsTensor one_a_row = c.x;
  one_a_row.dtype = TS_INT64, --one_a_row.rank;
  check_contiguous("positions", c.positions, one_a_row, "one for each row of x");
  if (present(c.norms)) {
    check_dense("norms", c.norms, shaped(TS_FLOAT32, {2, size}), "the queries' and the keys'");
    check_epsilon(c.epsilon);
  }
  if (device != TS_CHECK_ONLY) check_dense("out", c.out, c.x, "as x");
}

}  // namespace ts
