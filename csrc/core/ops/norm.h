// The checks of a norm, and of the rows that the operators around attention take.
#pragma once

#include <cmath>

#include "core/error.h"
#include "core/tensor.h"

namespace ts {

// Kernels move rows in pieces of this many elements.
constexpr int kRowPiece = 8;

inline int64_t width_of(const TsTensor& x) { return x.shape[x.rank - 1]; }
inline int64_t rows_of(const TsTensor& x) { return numel(x) / width_of(x); }

inline void check_dense(const char* name, const TsTensor& t, const TsTensor& expected,
                        const char* why) {
  check_contiguous(name, t, expected, why);
  if (!is_aligned(t.data)) fail(TS_BAD_VALUE, name, " must start on a multiple of 16 bytes");
}

inline void check_rows(const char* function, const TsTensor& x, TsDevice device) {
  if (device == TS_CPU) fail(TS_BAD_VALUE, function, " runs only on CUDA");
  check_values("x", x, -1, "[..., width]");
  check_dense("x", x, x, "");
  constexpr int64_t kMost = 1 << 30;
  if (width_of(x) == 0 || width_of(x) % kRowPiece || greater(width_of(x), rows_of(x)) > kMost) {
    fail(TS_BAD_VALUE, "x has shape ", shape_text(x), "; expected up to ", kMost,
         " rows and columns, and a width that is a positive multiple of ", kRowPiece);
  }
}

inline void check_epsilon(float epsilon) {
  if (!(epsilon >= 0 && std::isfinite(epsilon)))
    fail(TS_BAD_VALUE, "epsilon is ", epsilon, "; expected a finite number, 0 or more");
}

inline void check_norm(const TsNormOptions& norm, const TsTensor& x) {
  const int64_t rows = norm.weights.shape[0] == 2 ? 2 : 1;
  check_dense("norm", norm.weights, shaped(TS_FLOAT32, {rows, width_of(x)}),
              "a scale and then any shift, in float32");
  if (width_of(x) > TS_MAX_NORM_WIDTH)
    fail(TS_BAD_VALUE, "x is ", width_of(x), " wide; a norm takes at most ", TS_MAX_NORM_WIDTH);
  check_epsilon(norm.epsilon);
}

inline void check(const TsNorm& c, TsDevice device) {
  check_rows("ts_norm", c.x, device);
  check_norm(c.norm, c.x);
  if (present(c.residual)) check_dense("residual", c.residual, c.x, "as x");
  if (device != TS_CHECK_ONLY) check_dense("out", c.out, c.x, "as x");
}

}  // namespace ts
