// Appends new keys and values to their caches, before a prefill. Bound by memory.
#include "cuda/runtime/launch.h"

namespace ts::cuda {
namespace {

constexpr int kThreads = 256, kThreadsPerToken = 8;

__global__ void append_tokens(const __grid_constant__ AttentionProblem p) {
  const int64_t token = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kThreadsPerToken;
  const int64_t head = token / p.queries, b = head / p.kv_heads;
  if (b >= p.batch) return;
  p.append(p.extent(b), head % p.kv_heads, token % p.queries, threadIdx.x % kThreadsPerToken,
           kThreadsPerToken);
}

}  // namespace

void append_to_cache(const AttentionProblem& p, const Launcher& launch) {
  launch(append_tokens, ceil_div(p.batch * p.kv_heads * p.queries * kThreadsPerToken, kThreads),
         kThreads, 0, p);
}

}  // namespace ts::cuda
