// Tensors as kernels see them, with element types chosen at run time.
#pragma once

#include "core/portable.h"
#include "te_softmax.h"

namespace ts {

// 0 for a type the library does not know.
TS_INLINE int size_of(int dtype) {
  switch (dtype) {
    case TS_BOOL:
    case TS_UINT8:
    case TS_INT8: return 1;
    case TS_UINT16:
    case TS_INT16:
    case TS_FLOAT16:
    case TS_BFLOAT16: return 2;
    case TS_UINT32:
    case TS_INT32:
    case TS_FLOAT32: return 4;
    case TS_UINT64:
    case TS_INT64:
    case TS_FLOAT64: return 8;
    default: return 0;
  }
}

TS_INLINE bool is_half(int dtype) { return dtype == TS_FLOAT16 || dtype == TS_BFLOAT16; }
TS_INLINE bool is_floating(int dtype) {
  return is_half(dtype) || dtype == TS_FLOAT32 || dtype == TS_FLOAT64;
}

// A mask element of any integer type: true unless all its bytes are zero.
TS_INLINE bool is_set(const void* element, int bytes) {
  switch (bytes) {
    case 1: return *static_cast<const uint8_t*>(element) != 0;
    case 2: return *static_cast<const uint16_t*>(element) != 0;
    case 4: return *static_cast<const uint32_t*>(element) != 0;
    default: return *static_cast<const uint64_t*>(element) != 0;
  }
}

// A [batch, head, row, column] tensor. Strides count bytes.
struct View {
  char* data;
  int64_t batch, head, row, column;
  int dtype;

  TS_INLINE char* at(int64_t b, int64_t h, int64_t r) const {
    return data + b * batch + h * head + r * row;
  }
  TS_INLINE float& float_at(int64_t b, int64_t h, int64_t r) const {
    return *reinterpret_cast<float*>(at(b, h, r));
  }
};

// A vector of int32 or int64.
struct Integers {
  const void* data = nullptr;
  int64_t count = 0, stride = 0;
  bool wide = false;

  TS_INLINE const void* address(int64_t i) const {
    return static_cast<const int32_t*>(data) + (i * stride << wide);
  }
  TS_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i * stride]
                : static_cast<const int32_t*>(data)[i * stride];
  }
};

}  // namespace ts
