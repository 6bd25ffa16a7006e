// The host side of every CUDA kernel. core/dispatch/kernels.cpp chooses among them.
#pragma once

#include "core/ops/softmax.h"
#include "cuda/runtime/launch.h"

namespace ts::cuda {

// Scratch memory for so many heads like the queries'.
inline View scratch_heads(const AttentionProblem& p, int64_t heads, const Launcher& launch) {
  const int64_t element = size_of(p.q.dtype), head = p.dim * element, row = heads * head;
  char* const data = launch.allocate_array<char>(p.batch * p.queries * row);
  return {data, p.queries * row, head, row, element, p.q.dtype};
}

// Returns the problem with the length -1 for each sequence that would read a page that is none.
// A `rotation` with no positions is none. With one, the result's queries are the rotated ones.
AttentionProblem append_to_cache(const AttentionProblem& p, const TsRotation& rotation,
                                 const Launcher& launch);
// After that: the same problem, with its 8-bit pages in the queries' type, in scratch memory.
AttentionProblem widen_pages(AttentionProblem p, const Launcher& launch);
void attention_prefill(const AttentionProblem& p, const Launcher& launch);
// What a decode step may start beside: nothing, Hopper's pipeline at work on other
// sequences, or the launch that makes its new tokens.
enum class Beside { kNothing, kPrefill, kProducer };
void attention_decode(AttentionProblem p, const TsRotation& rotation, Beside beside,
                      const Launcher& launch);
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
void linear(const TsLinear& call, const Launcher& launch);
}  // namespace sm90

void norm(const TsNorm& call, const Launcher& launch);
void lookup(const TsLookup& call, const Launcher& launch);
void rotate(const TsRotate& call, const Launcher& launch);
void linear_few_rows(const TsLinear& call, const Launcher& launch);
// For a call with no norm or scales left. sm90::linear takes no residual either.
void linear_many_rows(const TsLinear& call, const Launcher& launch);
// The same call, with its norm already applied to `x`, in scratch memory.
TsLinear after_norm(TsLinear call, const Launcher& launch);
// The same call, with any quantised weights in the type of `x`, in scratch memory.
TsLinear widen_weights(const TsLinear& call, const Launcher& launch);

void next_token(const TsNextToken& call, const Launcher& launch);

void softmax_forward(const SoftmaxProblem& p, const Launcher& launch);
void softmax_backward(const SoftmaxProblem& p, const Launcher& launch);

}  // namespace ts::cuda
