// Argument checks, and the step from a checked call to what a kernel receives.
#pragma once

#include "core/attention_problem.h"
#include "core/softmax_problem.h"

namespace ts {

void check(const TsAttention& call, TsDevice device);
void check(const TsAttentionBackward& call, TsDevice device);
void check(const TsSoftmax& call, TsDevice device);
void check(const TsSoftmaxBackward& call, TsDevice device);
void check(const TsNextToken& call, TsDevice device);

AttentionProblem describe(const TsAttention& call);
GradientProblem describe(const TsAttentionBackward& call);
SoftmaxProblem describe(const TsSoftmax& call);
SoftmaxProblem describe(const TsSoftmaxBackward& call);

// Each device runs a checked call.
namespace cpu {
void run(const TsAttention& call, const TsContext& context);
void run(const TsAttentionBackward& call, const TsContext& context);
void run(const TsSoftmax& call, const TsContext& context);
void run(const TsSoftmaxBackward& call, const TsContext& context);
const char* instructions();
}  // namespace cpu

namespace cuda {
void run(const TsAttention& call, const TsContext& context);
void run(const TsAttentionBackward& call, const TsContext& context);
void run(const TsSoftmax& call, const TsContext& context);
void run(const TsSoftmaxBackward& call, const TsContext& context);
void run(const TsNextToken& call, const TsContext& context);
void copy_bytes(void* to, const void* from, size_t bytes, const TsContext& context);
void name_device(int index, char* name, size_t capacity);
}  // namespace cuda

}  // namespace ts
