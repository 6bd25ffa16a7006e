// The kernels by name, and the choice between them. The choice depends on shapes and types alone,
// never on strides or on the binding, which is why PyTorch and ONNX Runtime agree bit for bit.
#pragma once

#include "core/ops/attention.h"

namespace ts {

// X(enumerator, name). The C API numbers them in this order.
#define TS_KERNELS(X)                                                          \
  X(kCpuSoftmax, "cpu_softmax")                                                \
  X(kCpuSoftmaxBackward, "cpu_softmax_backward")                               \
  X(kCpuAttentionPrefill, "cpu_attention_prefill")                             \
  X(kCpuAttentionDecode, "cpu_attention_decode")                               \
  X(kCpuAttentionBackward, "cpu_attention_backward")                           \
  X(kCudaSoftmax, "cuda_softmax")                                              \
  X(kCudaSoftmaxBackward, "cuda_softmax_backward")                             \
  X(kCudaAttentionPrefill, "cuda_attention_prefill")                           \
  X(kCudaAttentionDecode, "cuda_attention_decode")                             \
  X(kCudaAttentionGeneral, "cuda_attention_general")                           \
  X(kCudaAttentionBackward, "cuda_attention_backward")                         \
  X(kCudaAttentionGeneralBackward, "cuda_attention_general_backward")          \
  X(kCudaAttentionPrefillSm90, "cuda_attention_prefill_sm90")                  \
  X(kCudaAttentionBackwardSm90, "cuda_attention_backward_sm90")                \
  X(kCudaNextToken, "cuda_next_token")                                         \
  X(kCudaAttentionPrefillFloat32Sm90, "cuda_attention_prefill_float32_sm90")   \
  X(kCudaAttentionBackwardFloat32Sm90, "cuda_attention_backward_float32_sm90") \
  X(kCudaAttentionInvariant, "cuda_attention_invariant")                       \
  X(kCpuAttentionInvariant, "cpu_attention_invariant")                         \
  X(kCudaLinearFewRows, "cuda_linear_few_rows")                                \
  X(kCudaLinearManyRows, "cuda_linear_many_rows")                              \
  X(kCudaNorm, "cuda_norm")                                                    \
  X(kCudaRotate, "cuda_rotate")                                                \
  X(kCudaLinearSm90, "cuda_linear_sm90")                                       \
  X(kCudaWidenWeights, "cuda_widen_weights")                                   \
  X(kCudaWidenPages, "cuda_widen_pages")                                       \
  X(kCudaLookup, "cuda_lookup")

#define TS_ENUMERATOR(enumerator, name) enumerator,
enum class Kernel { TS_KERNELS(TS_ENUMERATOR) kCount };

struct Gpu {
  int multiprocessors;
  int shared_bytes;  // of each
  int code_version;  // the architecture that the loaded code was written for, such as 80
  bool is_hopper;    // the sm_90a kernels can and may run
};

// The most queries of a sequence that count as a decode step on CUDA.
constexpr int kDecodeQueries = 16;

// The most rows of a product that one pass over its weights serves.
constexpr int kFewRows = 64;

// The tile of a product on Hopper.
constexpr int kProductRows = 192, kProductColumns = 128;

// For one sequence of the call, with so many queries.
Kernel choose_cpu_attention(const AttentionProblem& p, int64_t queries);
Kernel choose_cuda_attention(const AttentionProblem& p, const Gpu& gpu);
Kernel choose_cuda_attention_backward(const AttentionProblem& p, const Gpu& gpu);
Kernel choose_cuda_linear(const TsLinear& call, const Gpu& gpu);

void count_launch(Kernel kernel);

}  // namespace ts
