#include "core/kernels.h"

#include <atomic>

namespace ts {
namespace {

constexpr int kKernels = int(Kernel::kCount);
constexpr const char* kNames[kKernels] = {"cpu_softmax",
                                          "cpu_softmax_backward",
                                          "cpu_attention_prefill",
                                          "cpu_attention_decode",
                                          "cpu_attention_backward",
                                          "cuda_softmax",
                                          "cuda_softmax_backward",
                                          "cuda_attention_prefill",
                                          "cuda_attention_decode",
                                          "cuda_attention_general",
                                          "cuda_attention_backward",
                                          "cuda_attention_general_backward"};
std::atomic<int64_t> launches[kKernels];

bool suits_tensor_cores(const AttentionProblem& p, const Gpu& gpu) {
  const auto fits = [](int size) { return size > 0 && size <= 256 && size % 8 == 0; };
  // These kernels count rows and keys in 32 bits.
  const bool short_enough = greater(p.shared_rows(), p.capacity) < kShortLength;
  return gpu.code_version >= 80 && is_half(p.q.dtype) && fits(p.dim) && fits(p.v_dim) &&
         p.group > 0 && short_enough;
}

bool can_decode(const AttentionProblem& p) { return !p.packed && !p.dropout.seed; }

}  // namespace

Kernel choose_cpu_attention(const AttentionProblem& p) {
  return can_decode(p) && p.shared_rows() < 8 ? Kernel::kCpuAttentionDecode
                                              : Kernel::kCpuAttentionPrefill;
}

Kernel choose_cuda_attention(const AttentionProblem& p, const Gpu& gpu) {
  if (!suits_tensor_cores(p, gpu)) return Kernel::kCudaAttentionGeneral;
  return can_decode(p) && p.queries <= 16 ? Kernel::kCudaAttentionDecode
                                          : Kernel::kCudaAttentionPrefill;
}

Kernel choose_cuda_attention_backward(const AttentionProblem& p, const Gpu& gpu) {
  return suits_tensor_cores(p, gpu) ? Kernel::kCudaAttentionBackward
                                    : Kernel::kCudaAttentionGeneralBackward;
}

int choose_splits(Kernel kernel, const AttentionProblem& p, const Gpu& gpu) {
  if (p.packed) return 1;
  const bool general = kernel == Kernel::kCudaAttentionGeneral;
  const int64_t blocks =
      p.batch * p.kv_heads * ceil_div(p.shared_rows(), general ? kGeneralRows : kDecodeRows);
  const int64_t resident = gpu.multiprocessors * (general                         ? 3
                                                  : greater(p.dim, p.v_dim) <= 64 ? 4
                                                                                  : 2);
  const int64_t tiles =
      ceil_div(lesser(p.capacity, p.band.left + p.band.right + p.queries), kSplitKeys);
  // Merging splits is a second launch, which costs about as much as this many tiles.
  const int64_t tiles_per_launch = general ? 1 : 4;
  if (tiles <= tiles_per_launch) return 1;
  const int64_t most = lesser<int64_t>(general ? tiles : tiles / 2, kMaxSplits);
  return int(clamp<int64_t>(resident / blocks, 1, most));
}

void count_launch(Kernel kernel) { launches[int(kernel)].fetch_add(1, std::memory_order_relaxed); }

}  // namespace ts

const char* ts_kernel_name(int32_t kernel) {
  return kernel >= 0 && kernel < ts::kKernels ? ts::kNames[kernel] : nullptr;
}

int64_t ts_kernel_launches(int32_t kernel) {
  return ts_kernel_name(kernel) ? ts::launches[kernel].load(std::memory_order_relaxed) : 0;
}
