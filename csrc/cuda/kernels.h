// The host side of every CUDA kernel. core/dispatch/kernels.cpp chooses among them.
#pragma once

#include "core/ops/softmax.h"
#include "cuda/runtime/launch.h"

namespace ts::cuda {

// Returns the problem with the length -1 for each sequence that would read a page that is none.
AttentionProblem append_to_cache(const AttentionProblem& p, const Launcher& launch);
void attention_prefill(const AttentionProblem& p, const Launcher& launch);
// `overlaps`: the launch before this one is Hopper's pipeline, at work on other sequences.
void attention_decode(const AttentionProblem& p, bool overlaps, const Launcher& launch);
void attention_invariant(const AttentionProblem& p, const Launcher& launch);
void attention_general(const AttentionProblem& p, const Launcher& launch);
void attention_backward(const GradientProblem& g, const Launcher& launch);
void attention_general_backward(const GradientProblem& g, const Launcher& launch);

namespace sm90 {
void attention_prefill(const AttentionProblem& p, const Launcher& launch);
void attention_backward(const GradientProblem& g, const Launcher& launch);
void attention_backward_wide(const GradientProblem& g, const Launcher& launch);
void attention_prefill_float32(const AttentionProblem& p, const Launcher& launch);
void attention_backward_float32(const GradientProblem& g, const Launcher& launch);
}  // namespace sm90

void next_token(const TsNextToken& call, const Launcher& launch);

void softmax_forward(const SoftmaxProblem& p, const Launcher& launch);
void softmax_backward(const SoftmaxProblem& p, const Launcher& launch);

}  // namespace ts::cuda
