// Compiles only if csrc/bindings/ort/api.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "bindings/ort/api.h"
#include "te_softmax.h"

namespace {

// A type as our header writes it: enumerations as int, and no noexcept.
template <class T, class = void>
struct Plain {
  using type = T;
};
template <class T>
struct Plain<T, std::enable_if_t<std::is_enum_v<T> && sizeof(T) == sizeof(int)>> {
  using type = int;
};
template <class T>
struct Plain<T*, std::enable_if_t<std::is_enum_v<T>>> {
  using type = typename Plain<T>::type*;
};
template <class Result, class... Parameters, bool kNoexcept>
struct Plain<Result (*)(Parameters...) noexcept(kNoexcept)> {
  using type = typename Plain<Result>::type (*)(typename Plain<Parameters>::type...);
};

template <class Theirs, class Ours>
constexpr bool kMatches = std::is_same_v<typename Plain<Theirs>::type, Ours>;

using namespace ts::ort;

#define CHECK_FUNCTION(slot, name, result, parameters)           \
  static_assert(offsetof(OrtApi, name) == slot * sizeof(void*)); \
  static_assert(kMatches<decltype(OrtApi::name), decltype(Api::name)>);
TS_ORT_FUNCTIONS(CHECK_FUNCTION)

#define CHECK_MEMBER(Theirs, Ours, name)                         \
  static_assert(offsetof(Theirs, name) == offsetof(Ours, name)); \
  static_assert(kMatches<decltype(Theirs::name), decltype(Ours::name)>);
#define CHECK_CALLBACK(name, result, parameters) CHECK_MEMBER(OrtCustomOp, CustomOp, name)
TS_ORT_CUSTOM_OP(CHECK_CALLBACK)
CHECK_MEMBER(OrtCustomOp, CustomOp, version)
CHECK_MEMBER(OrtApiBase, ApiBase, GetApi)
CHECK_MEMBER(OrtApiBase, ApiBase, GetVersionString)
static_assert(sizeof(OrtCustomOp) == sizeof(CustomOp));

static_assert(kApiVersion <= ORT_API_VERSION);
static_assert(kFail == ORT_FAIL && kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(kRequired == INPUT_OUTPUT_REQUIRED && kDefaultMemory == OrtMemTypeDefault);

#define CHECK_TYPE(ours, theirs) static_assert(int{ours} == ONNX_TENSOR_ELEMENT_DATA_TYPE_##theirs)
CHECK_TYPE(kAnyType, UNDEFINED);
CHECK_TYPE(TS_FLOAT32, FLOAT);
CHECK_TYPE(TS_FLOAT16, FLOAT16);
CHECK_TYPE(TS_BFLOAT16, BFLOAT16);
CHECK_TYPE(TS_FLOAT64, DOUBLE);
CHECK_TYPE(TS_BOOL, BOOL);
CHECK_TYPE(TS_INT8, INT8);
CHECK_TYPE(TS_INT16, INT16);
CHECK_TYPE(TS_INT32, INT32);
CHECK_TYPE(TS_INT64, INT64);
CHECK_TYPE(TS_UINT8, UINT8);
CHECK_TYPE(TS_UINT16, UINT16);
CHECK_TYPE(TS_UINT32, UINT32);
CHECK_TYPE(TS_UINT64, UINT64);

}  // namespace
