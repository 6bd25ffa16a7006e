// What each device offers the C API.
#pragma once

#include "te_softmax.h"

namespace ts {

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
void run(const TsNorm& call, const TsContext& context);
void run(const TsLinear& call, const TsContext& context);
void run(const TsLookup& call, const TsContext& context);
void run(const TsRotate& call, const TsContext& context);
void run(const TsRotaryAttention& call, const TsContext& context);
void copy_bytes(void* to, const void* from, size_t bytes, const TsContext& context);
void name_device(int index, char* name, size_t capacity);
}  // namespace cuda

}  // namespace ts
