// The kernels by name, and the choice between them. The choice depends on shapes and types alone,
// never on strides or on the binding, which is why PyTorch and ONNX Runtime agree bit for bit.
#pragma once

#include "core/attention_problem.h"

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
  kCount,
};

struct Gpu {
  int multiprocessors;
  int code_version;  // the architecture that the loaded code was written for, such as 80
};

// Query rows and keys per tile of the kernels that can split the keys across thread blocks.
constexpr int kDecodeRows = 64, kGeneralRows = 32, kSplitKeys = 64, kMaxSplits = 128;

Kernel choose_cpu_attention(const AttentionProblem& p);
Kernel choose_cuda_attention(const AttentionProblem& p, const Gpu& gpu);
Kernel choose_cuda_attention_backward(const AttentionProblem& p, const Gpu& gpu);
// How many thread blocks share the keys of one block of rows.
int choose_splits(Kernel kernel, const AttentionProblem& p, const Gpu& gpu);

void count_launch(Kernel kernel);

}  // namespace ts
