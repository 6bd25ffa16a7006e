// The checks of the calls that apply rotary positions.
#pragma once

#include "core/ops/attention.h"
#include "core/ops/norm.h"

namespace ts {

constexpr int kMostRotatedSize = 32 * kRowPiece;

inline void check_rotation(const TsRotation& r, int64_t tokens, int64_t size) {
  const int64_t turned = r.angles.shape[1];
  check_dense("angles", r.angles, shaped(TS_FLOAT32, {r.angles.shape[0], turned}), "a matrix");
  if (turned % (2 * kRowPiece) || turned > size)
    fail(TS_BAD_VALUE, "angles is ", turned, " wide; expected a multiple of 16, up to ", size);
  const bool is_sound = r.positions.rank >= 0 && r.positions.rank <= TS_MAX_RANK;
  TsTensor wanted = is_sound && numel(r.positions) == tokens ? r.positions : shaped(0, {tokens});
  wanted.dtype = TS_INT64;
  check_contiguous("positions", r.positions, wanted, "one for each token");
  if (present(r.norms)) {
    check_dense("norms", r.norms, shaped(TS_FLOAT32, {2, size}), "the queries' and the keys'");
    check_epsilon(r.epsilon);
  }
}

inline void check(const TsRotate& c, TsDevice device) {
  check_rows("ts_rotate", c.x, device);
  const int64_t width = width_of(c.x), heads = c.sources.shape[0];
  check_contiguous("sources", c.sources, shaped(TS_INT32, {heads}), "one for each head");
  const int64_t size = width / greater<int64_t>(heads, 1);
  if (size * heads != width || size % kRowPiece || size > kMostRotatedSize) {
    fail(TS_BAD_VALUE, "x is ", width, " wide; expected ", heads,
         " heads whose size is a multiple of 8, up to ", kMostRotatedSize);
  }
  if (c.q_heads < 0 || c.k_heads < 0 || c.q_heads > heads - c.k_heads) {
    fail(TS_BAD_VALUE, "q_heads and k_heads are ", c.q_heads, " and ", c.k_heads, ", but x has ",
         heads, " heads");
  }
  check_rotation(c.rotation, rows_of(c.x), size);
  if (device != TS_CHECK_ONLY) check_dense("out", c.out, c.x, "as x");
}

inline void check(const TsRotaryAttention& c, TsDevice device) {
  if (device == TS_CPU) fail(TS_BAD_VALUE, "ts_rotary_attention runs only on CUDA");
  check(c.attention, device);
  const TsAttention& a = c.attention;
  const int64_t size = width_of(a.q), tokens = a.q.shape[0] * (a.q.rank == 4 ? a.q.shape[2] : 1);
  if (!present(a.lengths) || present(a.k_scales))
    fail(TS_BAD_VALUE, "rotary attention needs a cache in q's type; call ts_rotate first instead");
  if (size == 0 || size % kRowPiece || size > kMostRotatedSize || width_of(a.v) != size) {
    fail(TS_BAD_VALUE, "keys have size ", size, " and values ", width_of(a.v),
         "; expected the same multiple of 8, up to ", kMostRotatedSize);
  }
  check_rotation(c.rotation, tokens, size);
}

}  // namespace ts
