// Large products, by cuBLAS. It is loaded at first use, so the library does not link it.
#pragma once

#include "cuda/runtime/launch.h"

namespace ts::cuda {

// out = x weights + bias + residual, in rows, with every sum in float32.
struct Product {
  const void *x, *weights;
  int64_t rows, depth, columns;
  int dtype = 0, out_dtype = 0;
  bool is_transposed = false;  // the weights are [columns, depth]
  void* out = nullptr;
  int64_t weight_pitch = 0, out_pitch = 0;  // in elements; the residual has the second
  const void* bias = nullptr;
  const void* residual = nullptr;  // only if both types are the same
};

class Cublas {
 public:
  explicit Cublas(const Launcher& launch);
  void multiply(const Product& product) const;

 private:
  const Launcher& launch_;
  void* workspace_;
};

}  // namespace ts::cuda
