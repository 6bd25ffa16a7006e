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

// Inputs come in this order: those of the node's type, other required ones, a mask, a bias.
struct Schema {
  const char* name;
  Operator op;
  size_t typed_inputs, other_inputs, outputs;
  bool takes_mask, takes_bias;
};

constexpr Schema kExported[] = {
    {"Softmax", Operator::kSoftmax, 1, 0, 1, true, true},
    {"PackedSoftmax", Operator::kPackedSoftmax, 1, 1, 1, false, true},
    {"Attention", Operator::kAttention, 3, 0, 1, true, true},
    {"CachedAttention", Operator::kCachedAttention, 5, 1, 3, true, true},
    {"StackedCachedAttention", Operator::kStackedCachedAttention, 3, 1, 3, true, true},
    {"PackedAttention", Operator::kPackedAttention, 3, 2, 1, false, false},
};
constexpr Schema kNextToken{"NextToken", Operator::kNextToken, 1, 1, 1, false, false};

struct Definition : CustomOp {
  Definition(const Api& api, const Schema& schema, Variant variant, int dtype)
      : CustomOp{}, api(api), variant(variant), dtype(dtype) {
    name = std::string(variant.masked ? "Masked" : "") + (variant.biased ? "Biased" : "") +
           schema.name;
    typed_inputs = schema.typed_inputs;
    inputs = typed_inputs + schema.other_inputs + variant.masked + variant.biased;
    outputs = schema.outputs;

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
    GetOutputType = [](const OrtCustomOp* op, size_t) {
      return of(op).variant.op == Operator::kNextToken ? int{TS_INT64} : of(op).dtype;
    };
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
    const bool has_cuda = *ts_cuda_architectures();
    for (const Schema& schema : kExported) {
      add(schema, TS_CPU);
      if (has_cuda) add(schema, TS_CUDA);
    }
    if (has_cuda) add(kNextToken, {kNextToken.op, false, false, TS_CUDA}, TS_FLOAT32);
  }

  // Each choice of optional inputs has its own name, since each needs its own function body.
  void add(const Schema& schema, TsDevice device) {
    for (int masked = 0; masked <= schema.takes_mask; ++masked) {
      for (int biased = 0; biased <= schema.takes_bias; ++biased) {
        for (const int dtype : {TS_FLOAT32, TS_FLOAT16, TS_BFLOAT16})
          add(schema, {schema.op, masked == 1, biased == 1, device}, dtype);
      }
    }
  }

  void add(const Schema& schema, Variant variant, int dtype) {
    definitions.emplace_back(api, schema, variant, dtype);
    require(api, api.CustomOpDomain_Add(domain, definitions.back().handle()));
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
