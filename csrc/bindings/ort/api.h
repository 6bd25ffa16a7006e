// The part of ONNX Runtime's C API that the custom operators use.
//
// That API is an append-only table of function pointers, so a slot's number and signature are all
// we need, and the build needs no ONNX Runtime header. tests/contracts/ort_abi.cpp checks every
// line here against the official one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/error.h"

struct OrtAllocator;
struct OrtApi;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtLogger;
struct OrtMemoryInfo;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace ts::ort {

constexpr uint32_t kApiVersion = 18;
constexpr int kFail = 1, kInvalidArgument = 2;  // OrtErrorCode
constexpr int kRequired = 0;                    // OrtCustomOpInputOutputCharacteristic
constexpr int kDefaultMemory = 0;               // OrtMemType
constexpr int kAnyType = 0;                     // ONNXTensorElementDataType

// X(slot, name, result, parameters). Enumerations are written as int.
// clang-format off
#define TS_ORT_FUNCTIONS(X) \
  X(0, CreateStatus, OrtStatus*, (int, const char*)) \
  X(2, GetErrorMessage, const char*, (const OrtStatus*)) \
  X(26, CreateCustomOpDomain, OrtStatus*, (const char*, OrtCustomOpDomain**)) \
  X(27, CustomOpDomain_Add, OrtStatus*, (OrtCustomOpDomain*, const OrtCustomOp*)) \
  X(28, AddCustomOpDomain, OrtStatus*, (OrtSessionOptions*, OrtCustomOpDomain*)) \
  X(51, GetTensorMutableData, OrtStatus*, (OrtValue*, void**)) \
  X(60, GetTensorElementType, OrtStatus*, (const OrtTensorTypeAndShapeInfo*, int*)) \
  X(61, GetDimensionsCount, OrtStatus*, (const OrtTensorTypeAndShapeInfo*, size_t*)) \
  X(62, GetDimensions, OrtStatus*, (const OrtTensorTypeAndShapeInfo*, int64_t*, size_t)) \
  X(65, GetTensorTypeAndShape, OrtStatus*, (const OrtValue*, OrtTensorTypeAndShapeInfo**)) \
  X(75, AllocatorAlloc, OrtStatus*, (OrtAllocator*, size_t, void**)) \
  X(76, AllocatorFree, OrtStatus*, (OrtAllocator*, void*)) \
  X(85, KernelInfoGetAttribute_float, OrtStatus*, (const OrtKernelInfo*, const char*, float*)) \
  X(86, KernelInfoGetAttribute_int64, OrtStatus*, (const OrtKernelInfo*, const char*, int64_t*)) \
  X(90, KernelContext_GetInput, OrtStatus*, (const OrtKernelContext*, size_t, const OrtValue**)) \
  X(91, KernelContext_GetOutput, OrtStatus*, (OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)) \
  X(93, ReleaseStatus, void, (OrtStatus*)) \
  X(99, ReleaseTensorTypeAndShapeInfo, void, (OrtTensorTypeAndShapeInfo*)) \
  X(132, ReleaseAllocator, void, (OrtAllocator*)) \
  X(163, KernelInfoGetAttributeArray_int64, OrtStatus*, (const OrtKernelInfo*, const char*, int64_t*, size_t*)) \
  X(193, KernelContext_GetGPUComputeStream, OrtStatus*, (const OrtKernelContext*, void**)) \
  X(194, GetTensorMemoryInfo, OrtStatus*, (const OrtValue*, const OrtMemoryInfo**)) \
  X(245, KernelInfo_GetLogger, OrtStatus*, (const OrtKernelInfo*, const OrtLogger**)) \
  X(253, KernelContext_GetAllocator, OrtStatus*, (const OrtKernelContext*, const OrtMemoryInfo*, OrtAllocator**)) \
  X(274, KernelContext_ParallelFor, OrtStatus*, (const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*))

// X(name, result, parameters): the members of OrtCustomOp after its version, in order.
#define TS_ORT_CUSTOM_OP(X) \
  X(CreateKernel, void*, (const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*)) \
  X(GetName, const char*, (const OrtCustomOp*)) \
  X(GetExecutionProviderType, const char*, (const OrtCustomOp*)) \
  X(GetInputType, int, (const OrtCustomOp*, size_t)) \
  X(GetInputTypeCount, size_t, (const OrtCustomOp*)) \
  X(GetOutputType, int, (const OrtCustomOp*, size_t)) \
  X(GetOutputTypeCount, size_t, (const OrtCustomOp*)) \
  X(KernelCompute, void, (void*, OrtKernelContext*)) \
  X(KernelDestroy, void, (void*)) \
  X(GetInputCharacteristic, int, (const OrtCustomOp*, size_t)) \
  X(GetOutputCharacteristic, int, (const OrtCustomOp*, size_t)) \
  X(GetInputMemoryType, int, (const OrtCustomOp*, size_t)) \
  X(GetVariadicInputMinArity, int, (const OrtCustomOp*)) \
  X(GetVariadicInputHomogeneity, int, (const OrtCustomOp*)) \
  X(GetVariadicOutputMinArity, int, (const OrtCustomOp*)) \
  X(GetVariadicOutputHomogeneity, int, (const OrtCustomOp*)) \
  X(CreateKernelV2, OrtStatus*, (const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void**)) \
  X(KernelComputeV2, OrtStatus*, (void*, OrtKernelContext*)) \
  X(InferOutputShapeFn, OrtStatus*, (const OrtCustomOp*, OrtShapeInferContext*)) \
  X(GetStartVersion, int, (const OrtCustomOp*)) \
  X(GetEndVersion, int, (const OrtCustomOp*)) \
  X(GetMayInplace, size_t, (int**, int**)) \
  X(ReleaseMayInplace, void, (int*, int*)) \
  X(GetAliasMap, size_t, (int**, int**)) \
  X(ReleaseAliasMap, void, (int*, int*))
// clang-format on

struct ApiBase {
  const OrtApi* (*GetApi)(uint32_t);
  const char* (*GetVersionString)();
};

struct Api {
#define TS_MEMBER(slot, name, result, parameters) result(*name) parameters;
  TS_ORT_FUNCTIONS(TS_MEMBER)
#undef TS_MEMBER

  explicit Api(const OrtApi* table) {
    const auto* const slots = reinterpret_cast<void* const*>(table);
#define TS_READ(slot, name, result, parameters) \
  name = reinterpret_cast<decltype(name)>(slots[slot]);
    TS_ORT_FUNCTIONS(TS_READ)
#undef TS_READ
  }

  // Throws if ONNX Runtime reports a failure.
  void require(OrtStatus* status) const {
    if (status) fail(TS_FAILED, take_message(status));
  }

  std::string take_message(OrtStatus* status) const {
    std::string message = GetErrorMessage(status);
    ReleaseStatus(status);
    return message;
  }
};

struct CustomOp {
  uint32_t version;
#define TS_MEMBER(name, result, parameters) result(*name) parameters;
  TS_ORT_CUSTOM_OP(TS_MEMBER)
#undef TS_MEMBER
};

}  // namespace ts::ort
