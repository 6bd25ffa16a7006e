// The entry point that ONNX Runtime calls: registers every operator for every type and provider.
#include <deque>
#include <memory>
#include <string>

#include "bindings/ort_node.h"
#include "core/error.h"

namespace ts::ort {
namespace {

template <class Body>
OrtStatus* guarded(const Api& api, Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const Error& error) {
    return api.CreateStatus(error.status == TS_FAILED ? kFail : kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(kFail, error.what());
  } catch (...) {
    return api.CreateStatus(kFail, "unknown failure in te_softmax");
  }
}

struct Definition : CustomOp {
  Definition(const Api& api, const char* base_name, Variant variant, int dtype)
      : CustomOp{}, api(api), variant(variant), dtype(dtype) {
    const bool cached = variant.op == Operator::kCachedAttention;
    name =
        std::string(variant.masked ? "Masked" : "") + (variant.biased ? "Biased" : "") + base_name;
    const bool packed = variant.op == Operator::kPackedAttention;
    typed_inputs = cached ? 5 : packed || variant.op == Operator::kAttention ? 3 : 1;
    const int integer_inputs = packed ? 2 : cached || variant.op == Operator::kPackedSoftmax;
    inputs = typed_inputs + integer_inputs + variant.masked + variant.biased;
    outputs = cached ? 3 : 1;

    version = kApiVersion;
    GetName = [](const OrtCustomOp* op) { return of(op).name.c_str(); };
    GetExecutionProviderType = [](const OrtCustomOp* op) {
      return of(op).variant.device == TS_CUDA ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    GetInputTypeCount = [](const OrtCustomOp* op) { return of(op).inputs; };
    GetOutputTypeCount = [](const OrtCustomOp* op) { return of(op).outputs; };
    // Lengths, masks and biases may have several types; the core checks them.
    GetInputType = [](const OrtCustomOp* op, size_t i) {
      return i < of(op).typed_inputs ? of(op).dtype : kAnyType;
    };
    GetOutputType = [](const OrtCustomOp* op, size_t) { return of(op).dtype; };
    GetInputCharacteristic =
        GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return kRequired; };
    GetInputMemoryType = [](const OrtCustomOp*, size_t) { return kDefaultMemory; };
    GetStartVersion = [](const OrtCustomOp*) { return 1; };
    GetEndVersion = [](const OrtCustomOp*) { return 1; };
    CreateKernelV2 = [](const OrtCustomOp* op, const OrtApi*, const OrtKernelInfo* info,
                        void** node) {
      return guarded(of(op).api, [&] { *node = new Node(of(op).api, of(op).variant, info); });
    };
    KernelComputeV2 = [](void* pointer, OrtKernelContext* context) {
      Node& node = *static_cast<Node*>(pointer);
      return guarded(node.api(), [&] { node.compute(context); });
    };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  }

  const OrtCustomOp* handle() const {
    return reinterpret_cast<const OrtCustomOp*>(static_cast<const CustomOp*>(this));
  }

  static const Definition& of(const OrtCustomOp* op) {
    return *static_cast<const Definition*>(reinterpret_cast<const CustomOp*>(op));
  }

  const Api& api;
  Variant variant;
  int dtype;
  std::string name;
  size_t typed_inputs, inputs, outputs;
};

// What one copy of ONNX Runtime is given. Its sessions point into this until the process ends.
struct Registration {
  explicit Registration(const OrtApi* table) : api(table) {
    require(api, api.CreateCustomOpDomain("te_softmax", &domain));
    add("Softmax", Operator::kSoftmax);
    add("PackedSoftmax", Operator::kPackedSoftmax);
    add("Attention", Operator::kAttention);
    add("CachedAttention", Operator::kCachedAttention);
    add("PackedAttention", Operator::kPackedAttention);
  }

  // Each choice of optional inputs has its own name, since each needs its own function body.
  void add(const char* name, Operator op) {
    const int choices = op == Operator::kPackedAttention ? 1
                        : op == Operator::kPackedSoftmax ? 2
                                                         : 4;
    for (const TsDevice device : {TS_CPU, TS_CUDA}) {
      if (device == TS_CUDA && !*ts_cuda_architectures()) continue;
      for (int options = 0; options < choices; ++options) {
        for (const int dtype : {TS_FLOAT32, TS_FLOAT16, TS_BFLOAT16}) {
          definitions.emplace_back(api, name, Variant{op, options >= 2, options % 2 == 1, device},
                                   dtype);
          require(api, api.CustomOpDomain_Add(domain, definitions.back().handle()));
        }
      }
    }
  }

  const Api api;
  OrtCustomOpDomain* domain = nullptr;
  std::deque<Definition> definitions;
};

const Registration& registration_for(const OrtApi* table) {
  static std::mutex mutex;
  static auto& known = *new std::map<const OrtApi*, Registration>;
  const std::lock_guard lock(mutex);
  return known.try_emplace(table, table).first->second;
}

}  // namespace
}  // namespace ts::ort

extern "C" TS_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                               const ts::ort::ApiBase* base) {
  using namespace ts::ort;
  const OrtApi* const table = base->GetApi(kApiVersion);
  if (!table) {
    const auto create_status =
        *reinterpret_cast<const decltype(Api::CreateStatus)*>(base->GetApi(1));
    return create_status(kFail, "this ONNX Runtime is too old for te_softmax; use 1.22 or later");
  }
  const Api api(table);
  return guarded(
      api, [&] { require(api, api.AddCustomOpDomain(options, registration_for(table).domain)); });
}
