// What an operator's binding (ops/) declares, and what it is given when one of its nodes runs.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "bindings/ort/scratch.h"

namespace ts::ort {

using Axes = std::array<int64_t, 4>;

// A node's attributes. One that the node lacks, as in an older file, has the value `absent`.
struct Attributes {
  const Api& api;
  const OrtKernelInfo* info;

  float real(const char* name, float absent) const;
  int64_t integer(const char* name, int64_t absent) const;
  bool flag(const char* name) const;
  Axes axes(const char* name, Axes absent) const;

 private:
  void require(const char* name, const char* kind, OrtStatus* status) const;
};

// One execution of a node: its tensors, and the stream, memory and threads that it may use.
class Run {
 public:
  // Bit i of `optional` says that the node has its operator's optional input i.
  Run(const Api& api, OrtKernelContext* ort, TsDevice device, unsigned optional, Scratch& scratch);

  TsTensor next_input();
  TsTensor next_optional_input();  // absent if the node lacks it
  TsTensor next_output(TsTensor like);

  // Calls a function of the C API, and throws if that fails.
  template <class Call>
  void operator()(TsStatus (*function)(const Call*, const TsContext*), const Call& call) const {
    require(function(&call, &context));
  }
  static void require(TsStatus status);

  TsContext context;

 private:
  const Api& api_;
  OrtKernelContext* ort_;
  unsigned optional_;
  std::optional<Scratch::Lease> scratch_;
  const OrtValue* first_output_ = nullptr;
  size_t inputs_ = 0, outputs_ = 0;
};

using Compute = std::function<void(Run&)>;

// Inputs come in this order: those of the node's type, other required ones, optional ones.
struct Operator {
  const char* name;
  size_t typed_inputs, other_inputs, outputs;
  std::vector<const char*> optional_inputs;  // each as the prefix that it gives a node's name
  Compute (*prepare)(const Attributes&);
  std::vector<TsDevice> devices = {TS_CPU, TS_CUDA};
  std::vector<int> types = {TS_FLOAT32, TS_FLOAT16, TS_BFLOAT16};
  int output_type = kAnyType;  // if it is not the node's
};

}  // namespace ts::ort
