// What an operator's binding (ops/) declares, and what it is given when one of its nodes runs.
#pragma once

#include <array>
#include <functional>
#include <set>
#include <string_view>
#include <vector>

#include "bindings/ort/scratch.h"

namespace ts::ort {

using Axes = std::array<int64_t, 4>;

// A node's attributes. One that the node lacks, as in an older file, has the value `absent`.
class Attributes {
 public:
  Attributes(const Api& api, const OrtKernelInfo* info) : api_(api), info_(info) {}

  float real(const char* name, float absent) const;
  int64_t integer(const char* name, int64_t absent) const;
  bool flag(const char* name) const;
  Axes axes(const char* name, Axes absent) const;

  // Throws if the node has an attribute of our other operators, which its fallback would ignore.
  void refuse_unread(const std::string& node) const;

 private:
  bool is_missing(OrtStatus* status) const;
  void require(const char* name, const char* kind, OrtStatus* status) const;

  const Api& api_;
  const OrtKernelInfo* info_;
  mutable std::set<std::string_view> read_;
};

// One execution of a node: its tensors, and the stream, memory and threads that it may use.
class Run {
 public:
  // Bit i of `optional` says that the node has its operator's optional input i. The bit after
  // those stands for the optional output.
  Run(const Api& api, OrtKernelContext* ort, TsDevice device, unsigned optional, Scratch& scratch);

  TsTensor next_input();
  TsTensor next_optional_input();  // absent if the node lacks it
  TsTensor next_output(TsTensor like);
  TsTensor next_optional_output(const TsTensor& like);  // likewise

  // Calls a function of the C API, and throws if that fails.
  template <class Call>
  void operator()(TsStatus (*function)(const Call*, const TsContext*), const Call& call) const {
    require(function(&call, &context));
  }
  static void require(TsStatus status);

  TsContext context;

 private:
  bool has_next_optional();

  const Api& api_;
  OrtKernelContext* ort_;
  unsigned optional_;
  std::optional<Scratch::Lease> scratch_;
  const OrtValue* first_output_ = nullptr;
  size_t inputs_ = 0, outputs_ = 0;
};

constexpr int kNodeType = -1;

using Compute = std::function<void(Run&)>;

// ONNX Runtime builds every node type's schema for each session, and an input of any type adds most
// to that time. So give an input one type, if a cast to it costs little.
struct OptionalInput {
  OptionalInput(const char* prefix, int type = kAnyType) : prefix(prefix), type(type) {}
  const char* prefix;  // of the name of a node that has it
  int type;            // an element type, kAnyType or kNodeType
};

// Inputs come in this order: those of the node's type, other required ones, optional ones.
struct Operator {
  const char* name;
  size_t typed_inputs, other_inputs, outputs;
  std::vector<OptionalInput> optional_inputs;
  Compute (*prepare)(const Attributes&);
  const char* optional_output = nullptr;  // a last one, in float32, as the suffix that it gives
  std::vector<TsDevice> devices = {TS_CPU, TS_CUDA};
  std::vector<int> types = {TS_FLOAT32, TS_FLOAT16, TS_BFLOAT16};
  std::vector<int> output_types = {};  // of the first outputs; kAnyType is the node's type
  std::vector<int> other_types = {};   // of the first of `other_inputs`
};

}  // namespace ts::ort
