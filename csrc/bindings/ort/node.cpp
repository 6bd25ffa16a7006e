#include "bindings/ort/node.h"

#include "core/tensor.h"

namespace ts::ort {

// ONNX Runtime has no call that asks whether an attribute is there, or that lists them.
bool Attributes::is_missing(OrtStatus* status) const {
  return status && api_.take_message(status).find("No attribute with") != std::string::npos;
}

void Attributes::require(const char* name, const char* kind, OrtStatus* status) const {
  read_.insert(name);
  if (status && !is_missing(status))
    fail(TS_BAD_VALUE, "the attribute '", name, "' is not ", kind, "; export the model again");
}

void Attributes::refuse_unread(const std::string& node) const {
  for (const char* name :
       {"scale", "default_scale", "softcap", "window_left", "window_right", "top_left", "heads",
        "perm", "invariant", "activation", "epsilon", "centred", "interleaved", "q_heads",
        "k_heads", "overlaps", "zero_row"}) {
    float value;
    if (!read_.count(name) && !is_missing(api_.KernelInfoGetAttribute_float(info_, name, &value)))
      fail(TS_BAD_VALUE, node, " has no attribute '", name, "'; remove it from the node");
  }
}

float Attributes::real(const char* name, float value) const {
  require(name, "a float", api_.KernelInfoGetAttribute_float(info_, name, &value));
  return value;
}

int64_t Attributes::integer(const char* name, int64_t value) const {
  require(name, "an integer", api_.KernelInfoGetAttribute_int64(info_, name, &value));
  return value;
}

bool Attributes::flag(const char* name) const {
  const int64_t value = integer(name, 0);
  if (value != 0 && value != 1) fail(TS_BAD_VALUE, name, " is ", value, "; expected 0 or 1");
  return value;
}

Axes Attributes::axes(const char* name, Axes value) const {
  size_t count = value.size();
  OrtStatus* const status =
      api_.KernelInfoGetAttributeArray_int64(info_, name, value.data(), &count);
  require(name, "four integers", status);
  return count == value.size() ? value : Axes{};
}

Run::Run(const Api& api, OrtKernelContext* ort, TsDevice device, unsigned optional,
         Scratch& scratch)
    : context{device, -1, nullptr, nullptr, nullptr, this},
      api_(api),
      ort_(ort),
      optional_(optional) {
  context.parallel_for = [](void* owner, size_t count, TsTask task, void* argument) {
    const Run& run = *static_cast<Run*>(owner);
    run.api_.require(run.api_.KernelContext_ParallelFor(run.ort_, task, count, 0, argument));
    return 0;
  };
  if (device != TS_CUDA) return;
  api.require(api.KernelContext_GetGPUComputeStream(ort, &context.cuda_stream));
  scratch_.emplace(scratch, context.cuda_stream);
  context.allocate = [](void* owner, size_t bytes) {
    Run& run = *static_cast<Run*>(owner);
    return run.scratch_->allocate(bytes, run.ort_, run.first_output_);
  };
}

TsTensor Run::next_input() {
  const OrtValue* value = nullptr;
  api_.require(api_.KernelContext_GetInput(ort_, inputs_++, &value));
  if (!value) fail(TS_BAD_VALUE, "input ", inputs_ - 1, " is missing");
  OrtTensorTypeAndShapeInfo* info = nullptr;
  api_.require(api_.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owner(
      info, api_.ReleaseTensorTypeAndShapeInfo);
  TsTensor t{};
  size_t rank = 0;
  api_.require(api_.GetTensorElementType(info, &t.dtype));
  api_.require(api_.GetDimensionsCount(info, &rank));
  if (rank > TS_MAX_RANK) {
    fail(TS_BAD_VALUE, "input ", inputs_ - 1, " has ", rank, " axes; at most ", TS_MAX_RANK,
         " are supported");
  }
  t.rank = int32_t(rank);
  api_.require(api_.GetDimensions(info, t.shape, rank));
  api_.require(api_.GetTensorMutableData(const_cast<OrtValue*>(value), &t.data));
  return contiguous(t);
}

bool Run::has_next_optional() {
  const bool is_there = optional_ & 1;
  optional_ >>= 1;
  return is_there;
}

TsTensor Run::next_optional_input() { return has_next_optional() ? next_input() : TsTensor{}; }

TsTensor Run::next_optional_output(const TsTensor& like) {
  return has_next_optional() ? next_output(like) : TsTensor{};
}

TsTensor Run::next_output(TsTensor like) {
  OrtValue* value = nullptr;
  api_.require(api_.KernelContext_GetOutput(ort_, outputs_++, like.shape, like.rank, &value));
  if (!value) fail(TS_BAD_VALUE, "output ", outputs_ - 1, " is missing");
  api_.require(api_.GetTensorMutableData(value, &like.data));
  if (!first_output_) first_output_ = value;
  return contiguous(like);
}

void Run::require(TsStatus status) {
  if (status != TS_OK) fail(status, ts_last_error());
}

}  // namespace ts::ort
