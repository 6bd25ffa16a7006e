// The kernels by name, and the choice between them. The choice depends on shapes and types alone,
// never on strides or on the binding, which is why PyTorch and ONNX Runtime agree bit for bit.
#pragma once

#include "core/ops/attention.h"

namespace ts {

enum class Kernel {
  kCpuSoftmax,
  kCpuSoftmaxBackward,
  kCpuAttentionPrefill,
  kCpuAttentionDecode,
  kCpuAttentionBackward,
  kCudaSoftmax,
  kCudaSoftmaxBackward,
  kCudaAttentionPrefill,
  kCudaAttentionDecode,
  kCudaAttentionGeneral,
  kCudaAttentionBackward,
  kCudaAttentionGeneralBackward,
  kCudaAttentionPrefillSm90,
  kCudaAttentionBackwardSm90,
  kCudaNextToken,
  kCudaAttentionPrefillFloat32Sm90,
  kCudaAttentionBackwardFloat32Sm90,
  kCount,
};

struct Gpu {
  int multiprocessors;
  int shared_bytes;  // of each
  int code_version;  // the architecture that the loaded code was written for, such as 80
  bool is_hopper;    // the sm_90a kernels can and may run
};

Kernel choose_cpu_attention(const AttentionProblem& p);
Kernel choose_cuda_attention(const AttentionProblem& p, const Gpu& gpu);
Kernel choose_cuda_attention_backward(const AttentionProblem& p, const Gpu& gpu);

void count_launch(Kernel kernel);

}  // namespace ts
