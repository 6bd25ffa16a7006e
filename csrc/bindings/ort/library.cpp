// The entry point that ONNX Runtime calls: registers every operator for every type and provider.
#include <deque>

#include "bindings/ort/ops/cached_attention.h"
#include "bindings/ort/ops/linear.h"
#include "bindings/ort/ops/lookup.h"
#include "bindings/ort/ops/next_token.h"

namespace ts::ort {
namespace {

const Operator* const kOperators[] = {&kSoftmax,
                                      &kPackedSoftmax,
                                      &kAttention,
                                      &kPackedAttention,
                                      &kStackedPackedAttention,
                                      &kCachedAttention,
                                      &kStackedCachedAttention,
                                      &kRotaryCachedAttention,
                                      &kPagedAttention,
                                      &kStackedPagedAttention,
                                      &kRotaryPagedAttention,
                                      &kQuantisedPagedAttention,
                                      &kStackedQuantisedPagedAttention,
                                      &kNextToken,
                                      &kControlledNextToken,
                                      &kNorm,
                                      &kLookup,
                                      &kInt8Lookup,
                                      &kRotate};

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

// An operator for one type, one provider and one set of optional tensors. Each set needs a function
// body of its own, and so has a name of its own.
struct Definition : CustomOp {
  struct Node {
    const Definition& definition;
    Compute compute;
    std::shared_ptr<Scratch> scratch;
  };

  Definition(const Api& api, const Operator& op, TsDevice device, int dtype, unsigned optional)
      : CustomOp{},
        api(api),
        op(op),
        device(device),
        dtype(dtype),
        optional(optional),
        input_types(op.typed_inputs, dtype),
        outputs(op.outputs) {
    input_types.insert(input_types.end(), op.other_types.begin(), op.other_types.end());
    // Lengths, masks and biases may have several types; the core checks them.
    input_types.resize(op.typed_inputs + op.other_inputs, kAnyType);
    for (size_t i = 0; i < op.optional_inputs.size(); ++i) {
      if (!(optional >> i & 1)) continue;
      name += op.optional_inputs[i].prefix;
      const int type = op.optional_inputs[i].type;
      input_types.push_back(type == kNodeType ? dtype : type);
    }
    name += op.name;
    if (optional >> op.optional_inputs.size()) name += op.optional_output, ++outputs;

    version = kApiVersion;
    GetName = [](const OrtCustomOp* self) { return of(self).name.c_str(); };
    GetExecutionProviderType = [](const OrtCustomOp* self) {
      return of(self).device == TS_CUDA ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    GetInputTypeCount = [](const OrtCustomOp* self) { return of(self).input_types.size(); };
    GetOutputTypeCount = [](const OrtCustomOp* self) { return of(self).outputs; };
    GetInputType = [](const OrtCustomOp* self, size_t i) { return of(self).input_types[i]; };
    GetOutputType = [](const OrtCustomOp* self, size_t i) -> int {
      if (i == of(self).op.outputs) return TS_FLOAT32;
      const std::vector<int>& own = of(self).op.output_types;
      return i < own.size() && own[i] != kAnyType ? own[i] : of(self).dtype;
    };
    GetInputCharacteristic =
        GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return kRequired; };
    GetInputMemoryType = [](const OrtCustomOp*, size_t) { return kDefaultMemory; };
    GetStartVersion = [](const OrtCustomOp*) { return 1; };
    GetEndVersion = [](const OrtCustomOp*) { return 1; };
    CreateKernelV2 = [](const OrtCustomOp* self, const OrtApi*, const OrtKernelInfo* info,
                        void** node) {
      const Definition& d = of(self);
      return guarded(d.api, [&] {
        const Attributes attributes(d.api, info);
        const Compute compute = d.op.prepare(attributes);
        attributes.refuse_unread(d.name);
        *node = new Node{d, compute, Scratch::of_session(d.api, info)};
      });
    };
    KernelComputeV2 = [](void* pointer, OrtKernelContext* context) {
      const Node& node = *static_cast<Node*>(pointer);
      const Definition& d = node.definition;
      return guarded(d.api, [&] {
        Run run(d.api, context, d.device, d.optional, *node.scratch);
        node.compute(run);
      });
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
  const Operator& op;
  TsDevice device;
  int dtype;
  unsigned optional;  // as Run takes it
  std::vector<int> input_types;
  size_t outputs;
  std::string name;
};

// What one copy of ONNX Runtime is given. Its sessions point into this until the process ends.
struct Registration {
  explicit Registration(const OrtApi* table) : api(table) {
    api.require(api.CreateCustomOpDomain("te_softmax", &domain));
    for (const Operator* op : kOperators) add(*op);
    for (const Operator& op : kLinears) add(op);
  }

  void add(const Operator& op) {
    for (const TsDevice device : op.devices) {
      if (device == TS_CPU || *ts_cuda_architectures()) add(op, device);
    }
  }

  void add(const Operator& op, TsDevice device) {
    const size_t choices = op.optional_inputs.size() + (op.optional_output != nullptr);
    for (unsigned optional = 0; optional < 1u << choices; ++optional) {
      for (const int dtype : op.types) {
        const Definition& added = definitions.emplace_back(api, op, device, dtype, optional);
        api.require(api.CustomOpDomain_Add(domain, added.handle()));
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
      api, [&] { api.require(api.AddCustomOpDomain(options, registration_for(table).domain)); });
}
