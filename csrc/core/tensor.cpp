#include "core/tensor.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace ts {
namespace {

void check_shape(const char* name, const TsTensor& t) {
  if (!present(t)) fail(TS_BAD_VALUE, name, " is missing");
  if (t.rank < 0 || t.rank > TS_MAX_RANK) {
    fail(TS_BAD_VALUE, name, " has ", t.rank, " axes; at most ", TS_MAX_RANK,
         " are supported, so merge some of the leading ones");
  }
  if (std::any_of(t.shape, t.shape + t.rank, [](int64_t size) { return size < 0; })) {
    fail(TS_BAD_VALUE, name, " has a negative size: ", shape_text(t));
  }
}

void check_broadcasts(const char* name, const TsTensor& t, const TsTensor& scores) {
  bool fits = t.rank <= scores.rank;
  for (int back = 1; fits && back <= t.rank; ++back) {
    const int64_t size = t.shape[t.rank - back];
    fits = size == 1 || size == scores.shape[scores.rank - back];
  }
  if (!fits) {
    fail(TS_BAD_VALUE, name, " has shape ", shape_text(t),
         ", which does not broadcast to the scores, ", shape_text(scores),
         ". Axes are matched from the right: give one value per batch and key as ",
         "[batch, 1, 1, keys]");
  }
}

}  // namespace

int64_t numel(const TsTensor& t) {
  int64_t count = 1;
  for (int axis = 0; axis < t.rank; ++axis) count *= t.shape[axis];
  return count;
}

bool is_contiguous(const TsTensor& t) {
  int64_t expected = 1;
  for (int axis = t.rank - 1; axis >= 0; expected *= t.shape[axis--]) {
    if (t.shape[axis] > 1 && t.strides[axis] != expected) return numel(t) == 0;
  }
  return true;
}

std::string dtype_name(int dtype) {
  static const char* const kNames[] = {"absent",     "float32", "uint8",  "int8",   "uint16",
                                       "int16",      "int32",   "int64",  "string", "bool",
                                       "float16",    "float64", "uint32", "uint64", "complex64",
                                       "complex128", "bfloat16"};
  return dtype >= 0 && dtype <= TS_BFLOAT16 ? kNames[dtype] : "of an unsupported type";
}

std::string shape_text(const TsTensor& t) {
  std::string text = "[";
  for (int axis = 0; axis < t.rank; ++axis) {
    text += (axis ? ", " : "") + std::to_string(t.shape[axis]);
  }
  return text + "]";
}

TsTensor shaped(int dtype, std::initializer_list<int64_t> shape) {
  TsTensor t{nullptr, dtype, int32_t(shape.size()), {}, {}};
  std::copy(shape.begin(), shape.end(), t.shape);
  return t;
}

TsTensor contiguous(TsTensor t) {
  int64_t stride = 1;
  for (int axis = t.rank - 1; axis >= 0; stride *= t.shape[axis--]) t.strides[axis] = stride;
  return t;
}

TsTensor broadcast(const TsTensor& t, const TsTensor& target) {
  if (!present(t)) return {};
  TsTensor wide = target;
  wide.data = t.data;
  wide.dtype = t.dtype;
  for (int axis = 0; axis < target.rank; ++axis) {
    const int own = axis - (target.rank - t.rank);
    wide.strides[axis] = own >= 0 && t.shape[own] != 1 ? t.strides[own] : 0;
  }
  return wide;
}

Integers integers(const TsTensor& t) {
  if (!present(t)) return {};
  return {t.data, t.shape[0], t.strides[0], t.dtype == TS_INT64};
}

void check_values(const char* name, const TsTensor& t, int rank, const char* layout) {
  check_shape(name, t);
  if (t.dtype != TS_FLOAT32 && !is_half(t.dtype)) {
    fail(TS_BAD_TYPE, name, " is ", dtype_name(t.dtype),
         "; cast it to float32, float16 or bfloat16");
  }
  if (rank < 0 ? t.rank == 0 : t.rank != rank) {
    fail(TS_BAD_VALUE, name, " has shape ", shape_text(t), "; expected ", layout);
  }
}

void check_like(const char* name, const TsTensor& t, const TsTensor& expected, const char* why) {
  check_shape(name, t);
  if (t.dtype != expected.dtype) {
    fail(TS_BAD_TYPE, name, " is ", dtype_name(t.dtype), "; expected ", dtype_name(expected.dtype),
         ", so cast the inputs to one type");
  }
  if (t.rank != expected.rank || !std::equal(t.shape, t.shape + t.rank, expected.shape)) {
    fail(TS_BAD_VALUE, name, " has shape ", shape_text(t), "; expected ", shape_text(expected),
         ", ", why);
  }
}

void check_contiguous(const char* name, const TsTensor& t, const TsTensor& expected,
                      const char* why) {
  check_like(name, t, expected, why);
  if (!is_contiguous(t)) fail(TS_BAD_VALUE, name, " must be contiguous");
}

void check_writable(const char* name, const TsTensor& t) {
  for (int axis = 0; axis < t.rank; ++axis) {
    if (t.shape[axis] > 1 && t.strides[axis] == 0 && numel(t) > 0) {
      fail(TS_BAD_VALUE, name, " is written to, but its elements share memory along axis ", axis,
           "; pass a contiguous copy");
    }
  }
}

void check_lengths(const char* name, const TsTensor& t, const char* layout, int rank) {
  check_shape(name, t);
  if (t.dtype != TS_INT32 && t.dtype != TS_INT64) {
    fail(TS_BAD_TYPE, name, " is ", dtype_name(t.dtype), "; cast it to int32 or int64");
  }
  if (t.rank != rank) fail(TS_BAD_VALUE, name, " has shape ", shape_text(t), "; expected ", layout);
}

void check_bias_type(const char* name, const TsTensor& bias) {
  check_shape(name, bias);
  if (!is_floating(bias.dtype)) {
    fail(TS_BAD_TYPE, name, " is ", dtype_name(bias.dtype),
         "; it is added to the scores and must be floating point. To hide keys, use mask");
  }
}

void check_mask_and_bias(const TsTensor& mask, const TsTensor& bias, const TsTensor& scores) {
  if (present(mask)) {
    check_shape("mask", mask);
    if (is_floating(mask.dtype) || size_of(mask.dtype) == 0) {
      fail(TS_BAD_TYPE, "mask is ", dtype_name(mask.dtype),
           "; expected bool or integer, true where a key is attended. Pass an additive mask as "
           "bias");
    }
    check_broadcasts("mask", mask, scores);
  }
  if (present(bias)) {
    check_bias_type("bias", bias);
    check_broadcasts("bias", bias, scores);
  }
}

void check_scale(float scale) {
  if (!std::isfinite(scale)) fail(TS_BAD_VALUE, "scale is ", scale, "; expected a finite float32");
}

void check_dropout(float p, const TsTensor& seed, TsDevice device) {
  if (!(p >= 0 && p <= 1))
    fail(TS_BAD_VALUE, "dropout_p is ", p, "; expected a probability from 0 to 1");
  if (p > 0 && device != TS_CHECK_ONLY)
    check_like("seed", seed, shaped(TS_INT64, {1}), "since dropout draws from it");
}

Dropout dropout_of(float p, const TsTensor& seed) {
  if (p == 0) return {};
  return {static_cast<const uint64_t*>(seed.data), uint32_t(std::lround(p * 65536.0)),
          p < 1 ? 1 / (1 - p) : 0};
}

Band checked_band(const TsBand& band) {
  const auto side = [](const char* name, int64_t reach) {
    if (reach < -1)
      fail(TS_BAD_VALUE, name, " is ", reach, "; expected 0 or more, or -1 for unbounded");
    return reach == -1 ? Band::kUnbounded : lesser(reach, Band::kUnbounded);
  };
  const int64_t right = side("window_right", band.window_right);
  return {side("window_left", band.window_left), band.causal ? 0 : right, band.top_left != 0};
}

}  // namespace ts
