// Two strided copies: any tensor into any layout, and new keys and values into their caches.
// One thread moves one element, or 16 bytes where the layouts allow. Bound by memory.
#include "core/tensor.h"
#include "cuda/append.cuh"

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
  if (size_of(to.dtype) == 1) {  // a mask
    *target = is_set(source, size_of(from.dtype));
  } else if (to.dtype == from.dtype) {
    copy_element(target, source, to.dtype);
  } else {
    *reinterpret_cast<float*>(target) = from.dtype == TS_FLOAT64
                                            ? float(*reinterpret_cast<const double*>(source))
                                            : load_float(source, from.dtype);
  }
}

constexpr int kThreadsPerToken = 8;

__global__ void append_tokens(const __grid_constant__ AttentionProblem p) {
  const int64_t token = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kThreadsPerToken;
  const int64_t head = token / p.queries, b = head / p.kv_heads;
  if (b >= p.batch || p.keys(b) < 0) return;
  append_token(p, b, head % p.kv_heads, token % p.queries, threadIdx.x % kThreadsPerToken,
               kThreadsPerToken);
}

}  // namespace

void copy_tensor(const TsTensor& to, const TsTensor& from, const Launcher& launch) {
  launch(copy_elements, ceil_div(numel(to), kThreads), kThreads, 0, to, from, numel(to));
}

void append_to_cache(const AttentionProblem& p, const Launcher& launch) {
  launch(append_tokens, ceil_div(p.batch * p.kv_heads * p.queries * kThreadsPerToken, kThreads),
         kThreads, 0, p);
}

}  // namespace ts::cuda
