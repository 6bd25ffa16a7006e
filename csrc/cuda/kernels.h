// The host side of every CUDA kernel. core/dispatch/kernels.cpp chooses among them.
#pragma once

#include "core/ops/softmax.h"
#include "cuda/runtime/launch.h"

namespace ts::cuda {

void append_to_cache(const AttentionProblem& p, const Launcher& launch);
void attention_prefill(const AttentionProblem& p, const Launcher& launch);
void attention_decode(const AttentionProblem& p, const Launcher& launch);
void attention_general(const AttentionProblem& p, const Launcher& launch);
void attention_backward(const GradientProblem& g, const Launcher& launch);
void attention_general_backward(const GradientProblem& g, const Launcher& launch);

namespace sm90 {
void attention_prefill(const AttentionProblem& p, const Launcher& launch);
void attention_backward(const GradientProblem& g, const Launcher& launch);
void attention_prefill_float32(const AttentionProblem& p, const Launcher& launch);
void attention_backward_float32(const GradientProblem& g, const Launcher& launch);
}  // namespace sm90

void next_token(const TsNextToken& call, const Launcher& launch);

void softmax_forward(const SoftmaxProblem& p, const Launcher& launch);
void softmax_backward(const SoftmaxProblem& p, const Launcher& launch);

}  // namespace ts::cuda
