// Copies bytes, or any tensor into any layout. One thread moves one element. Bound by memory.
#include "core/dispatch/devices.h"
#include "core/tensor.h"
#include "cuda/primitives/ptx.cuh"
#include "cuda/runtime/launch.h"

namespace ts::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void copy_elements(const __grid_constant__ TsTensor to,
                              const __grid_constant__ TsTensor from, int64_t count) {
  int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, to_offset = 0, from_offset = 0;
  if (index >= count) return;
  for (int axis = to.rank - 1; axis >= 0; index /= to.shape[axis--]) {
    to_offset += index % to.shape[axis] * to.strides[axis];
    from_offset += index % to.shape[axis] * from.strides[axis];
  }
  char* const target = static_cast<char*>(to.data) + to_offset * size_of(to.dtype);
  const char* const source =
      static_cast<const char*>(from.data) + from_offset * size_of(from.dtype);
  if (to.dtype == TS_INT8) {
    *target = *source;
  } else if (size_of(to.dtype) == 1) {  // a mask
    *target = is_set(source, size_of(from.dtype));
  } else if (size_of(to.dtype) == 2) {
    *reinterpret_cast<uint16_t*>(target) = *reinterpret_cast<const uint16_t*>(source);
  } else {
    *reinterpret_cast<float*>(target) = from.dtype == TS_FLOAT64
                                            ? float(*reinterpret_cast<const double*>(source))
                                            : load_float(source, from.dtype);
  }
}

__global__ void copy_chunks(uint4* to, const uint4* from, unsigned count) {
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  if (index < count) to[index] = __ldcv(from + index);
}

}  // namespace

// In a CUDA graph, a kernel follows a kernel some microseconds sooner than it follows a copy.
void copy_bytes(void* to, const void* from, size_t bytes, const TsContext& context) {
  const Launcher launch(context);
  if (bytes <= 1 << 16 && bytes % 16 == 0 && is_aligned(to) && is_aligned(from)) {
    return launch(copy_chunks, ceil_div(int(bytes / 16), kThreads), kThreads, 0,
                  static_cast<uint4*>(to), static_cast<const uint4*>(from), unsigned(bytes / 16));
  }
  require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, launch.stream()), "copying");
}

void copy_tensor(const TsTensor& to, const TsTensor& from, const Launcher& launch) {
  launch(copy_elements, ceil_div(numel(to), kThreads), kThreads, 0, to, from, numel(to));
}

}  // namespace ts::cuda
