// The C boundary: check, run on the caller's device, and turn any exception into a status.
#include <cstdio>
#include <cstring>
#include <type_traits>

#include "core/dispatch/devices.h"
#include "core/error.h"
#include "core/ops/attention.h"
#include "core/ops/linear.h"
#include "core/ops/lookup.h"
#include "core/ops/next_token.h"
#include "core/ops/rotate.h"
#include "core/ops/softmax.h"

namespace ts {
namespace {

thread_local char last_error[1024];
constexpr bool kHasCuda = sizeof(TS_CUDA_ARCHITECTURES) > 1;

template <class Body>
TsStatus guarded(Body body) noexcept {
  try {
    body();
    return TS_OK;
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof last_error, "%s", error.what());
    const auto* ours = dynamic_cast<const Error*>(&error);
    return ours ? ours->status : TS_FAILED;
  }
}

void require_cuda_build() {
  if (!kHasCuda) {
    fail(TS_FAILED,
         "te-softmax was built without CUDA code; reinstall it on Linux with TE_SOFTMAX_CPU_ONLY "
         "unset");
  }
}

// The others' checks refuse the CPU.
template <class Call>
constexpr bool kHasCpuKernel =
    std::is_same_v<Call, TsSoftmax> || std::is_same_v<Call, TsSoftmaxBackward> ||
    std::is_same_v<Call, TsAttention> || std::is_same_v<Call, TsAttentionBackward>;

template <class Call>
TsStatus check_and_run(const Call* call, const TsContext* context) {
  return guarded([&] {
    if (!call || !context) fail(TS_BAD_VALUE, "the call and the context must not be null");
    if (context->device < TS_CHECK_ONLY || context->device > TS_CUDA) {
      fail(TS_BAD_VALUE, "device is ", context->device, "; expected a TsDevice");
    }
    check(*call, TsDevice(context->device));
    if constexpr (kHasCpuKernel<Call>) {
      if (context->device == TS_CPU) cpu::run(*call, *context);
    }
    if (context->device == TS_CUDA) {
      require_cuda_build();
      if constexpr (kHasCuda) cuda::run(*call, *context);
    }
  });
}

}  // namespace
}  // namespace ts

TsStatus ts_softmax(const TsSoftmax* call, const TsContext* context) {
  return ts::check_and_run(call, context);
}

TsStatus ts_softmax_backward(const TsSoftmaxBackward* call, const TsContext* context) {
  return ts::check_and_run(call, context);
}

TsStatus ts_attention(const TsAttention* call, const TsContext* context) {
  return ts::check_and_run(call, context);
}

TsStatus ts_attention_backward(const TsAttentionBackward* call, const TsContext* context) {
  return ts::check_and_run(call, context);
}

TsStatus ts_next_token(const TsNextToken* call, const TsContext* context) {
  return ts::check_and_run(call, context);
}

TsStatus ts_norm(const TsNorm* call, const TsContext* context) {
  return ts::check_and_run(call, context);
}

TsStatus ts_linear(const TsLinear* call, const TsContext* context) {
  return ts::check_and_run(call, context);
}

TsStatus ts_lookup(const TsLookup* call, const TsContext* context) {
  return ts::check_and_run(call, context);
}

TsStatus ts_rotate(const TsRotate* call, const TsContext* context) {
  return ts::check_and_run(call, context);
}

TsStatus ts_rotary_attention(const TsRotaryAttention* call, const TsContext* context) {
  return ts::check_and_run(call, context);
}

TsStatus ts_copy(void* to, const void* from, size_t bytes, const TsContext* context) {
  return ts::guarded([&] {
    if (bytes == 0) return;
    if (context->device == TS_CPU) std::memcpy(to, from, bytes);
    if (context->device == TS_CUDA) {
      ts::require_cuda_build();
      if constexpr (ts::kHasCuda) ts::cuda::copy_bytes(to, from, bytes, *context);
    }
  });
}

const char* ts_last_error() { return ts::last_error; }

const char* ts_cuda_architectures() { return TS_CUDA_ARCHITECTURES; }

TsStatus ts_cuda_device(int32_t index, char* name, size_t capacity) {
  return ts::guarded([&] {
    ts::require_cuda_build();
    if constexpr (ts::kHasCuda) ts::cuda::name_device(index, name, capacity);
  });
}

const char* ts_cpu_instructions() {
  const char* name = ts::last_error;
  ts::guarded([&] { name = ts::cpu::instructions(); });
  return name;
}
