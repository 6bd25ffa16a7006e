// A linear layer for many rows. cuBLAS multiplies, and adds the bias and the residual. An
// activation or a gate is one more pass over the result, which memory bounds.
#include "core/ops/linear.h"
#include "cuda/kernels.h"
#include "cuda/layers/activation.cuh"
#include "cuda/runtime/cublas.h"

namespace ts::cuda {
namespace {

constexpr int kThreads = 256;

// out = activation(out) * up + residual. The last two may be null.
template <class T>
__global__ __launch_bounds__(kThreads) void finish(T* out, const T* up, const T* residual,
                                                   int64_t count, int activation) {
  const int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kRowPiece;
  if (at >= count) return;
  const auto product = Piece<T>::load(out + at), factor = Piece<T>::load(up + at, up),
             added = Piece<T>::load(residual + at, residual);
  with_activation(activation, [&](int kind) {
    Piece<T>::of([&](int i) {
      return activate(product[i], kind) * (up ? factor[i] : 1.f) + added[i];
    }).store(out + at);
  });
}

}  // namespace

void linear_many_rows(const TsLinear& c, const Launcher& launch) {
  const int bytes = size_of(c.out.dtype);
  const bool needs_pass = c.gated || c.activation != TS_IDENTITY;
  void* const up = c.gated ? launch.allocate(numel(c.out) * bytes) : nullptr;
  const Cublas cublas(launch);
  for (int64_t i = 0, first = 0; i < matrices_of(c); first += columns_of(c, i++)) {
    const auto from_first = [&](const TsTensor& t) {
      return present(t) ? static_cast<char*>(t.data) + first * bytes : nullptr;
    };
    Product product{c.x.data, c.weights[i].data, rows_of(c.x), width_of(c.x), columns_of(c, i)};
    product.dtype = c.x.dtype, product.out_dtype = c.out.dtype, product.is_transposed = c.head;
    product.out = c.gated && i == 1 ? up : from_first(c.out);
    product.weight_pitch = c.weights[i].strides[0], product.out_pitch = width_of(c.out);
    product.bias = from_first(c.bias);
    product.residual = needs_pass ? nullptr : from_first(c.residual);
    cublas.multiply(product);
  }
  if (!needs_pass) return;
  with_element_type(c.out.dtype, [&](auto element) {
    using T = decltype(element);
    launch(finish<T>, ceil_div(numel(c.out), kThreads * kRowPiece), kThreads, 0,
           static_cast<T*>(c.out.data), static_cast<const T*>(up),
           static_cast<const T*>(c.residual.data), numel(c.out), c.activation);
  });
}

}  // namespace ts::cuda
