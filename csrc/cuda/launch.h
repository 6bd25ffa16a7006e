// The host side of every CUDA kernel.
#pragma once

#include <cuda_runtime_api.h>

#include <type_traits>

#include "core/kernels.h"
#include "core/softmax_problem.h"

namespace ts::cuda {

// One call's device, stream and scratch memory. Makes the device current while it lives.
class Launcher {
 public:
  explicit Launcher(const TsContext& context);
  Launcher(const Launcher&) = delete;
  ~Launcher();

  const Gpu& gpu() const { return *gpu_; }
  void* allocate(size_t bytes) const;
  template <class Element>
  Element* allocate_array(int64_t count) const {
    return count ? static_cast<Element*>(allocate(count * sizeof(Element))) : nullptr;
  }
  void* upload(const void* host, size_t bytes) const;

  template <class... Parameters>
  void operator()(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes,
                  const std::remove_const_t<Parameters>&... arguments) const {
    const void* pointers[] = {&arguments...};
    launch(reinterpret_cast<const void*>(kernel), blocks, threads, shared_bytes, pointers);
  }

 private:
  void launch(const void* kernel, int64_t blocks, int threads, int shared_bytes,
              const void** arguments) const;

  const TsContext& context_;
  const Gpu* gpu_;
  int device_, previous_device_;
};

// What thread blocks that share a row's keys leave for merge_splits. Unused when count is 1.
struct Splits {
  int count;
  float2* stats;  // [row][split]: the reference score and the sum of weights relative to it
  float* values;  // [row][split][v_dim], not yet divided by the sum
};

// Bit j % 64 of words[b * stride + j / 64] keeps key j. Null unless the mask is a padding mask.
struct KeyMask {
  const uint64_t* words;
  int64_t stride;
};
KeyMask pack_key_mask(const AttentionProblem& p, const Launcher& launch);

// Copies between two tensors of one shape. The types are equal, or `to` is bool or float32.
void copy_tensor(const TsTensor& to, const TsTensor& from, const Launcher& launch);
void append_to_cache(const AttentionProblem& p, const Launcher& launch);

// The tensor-core kernels are compiled for each head size in this list and round others up.
template <int... kSizes>
struct HeadSizes {
  // False if `size` is larger than all of them.
  template <class Body>
  static bool round_up(int size, Body body) {
    return ((size <= kSizes && (body(std::integral_constant<int, kSizes>{}), true)) || ...);
  }
};

void attention_prefill(const AttentionProblem& p, const Launcher& launch);
void attention_decode(const AttentionProblem& p, const Splits& splits, const Launcher& launch);
void attention_general(const AttentionProblem& p, const Splits& splits, const Launcher& launch);
void attention_backward(const GradientProblem& g, const Launcher& launch);
void attention_general_backward(const GradientProblem& g, const Launcher& launch);
void merge_splits(const AttentionProblem& p, const Splits& splits, float to_log2,
                  const Launcher& launch);

void softmax_forward(const SoftmaxProblem& p, const Launcher& launch);
void softmax_backward(const SoftmaxProblem& p, const Launcher& launch);

}  // namespace ts::cuda
