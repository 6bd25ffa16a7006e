// Linear, GatedLinear and StackedLinear, which have one, two and three weights. JointGatedLinear
// has its two as the halves of one, and Head a transposed one.
#pragma once

#include "bindings/ort/ops/norm.h"
#include "core/ops/linear.h"

namespace ts::ort {

enum class Weights { kOne, kGated, kJoint, kStacked, kHead };

inline void halve(TsLinear& call) {
  TsTensor &gate = call.weights[0], &up = call.weights[1];
  if (gate.rank != 2 || gate.shape[1] % 2)
    fail(TS_BAD_VALUE, "the weight has shape ", shape_text(gate), "; expected [width, gate | up]");
  gate.shape[1] /= 2;
  up = gate;
  up.data = static_cast<char*>(gate.data) + gate.shape[1] * size_of(gate.dtype);
}

template <Weights kKind>
Compute prepare_linear(const Attributes& node) {
  TsLinear options{};
  options.norm = norm_of(node);
  options.activation = int32_t(clamp<int64_t>(node.integer("activation", 0), -1, INT32_MAX));
  options.gated = kKind == Weights::kGated || kKind == Weights::kJoint;
  options.head = kKind == Weights::kHead;
  options.invariant = node.flag("invariant");
  options.overlaps = node.flag("overlaps");
  return [options](Run& run) {
    TsLinear call = options;
    call.x = run.next_input();
    constexpr int kMatrices = kKind == Weights::kStacked ? 3 : kKind == Weights::kGated ? 2 : 1;
    for (int i = 0; i < kMatrices; ++i) call.weights[i] = run.next_input();
    if (kKind == Weights::kJoint) halve(call);
    for (TsTensor* t : {&call.norm.weights, &call.bias, &call.residual})
      *t = run.next_optional_input();
    check(call, TS_CHECK_ONLY);
    call.out = run.next_output(result_of(call));
    run(ts_linear, call);
  };
}

template <Weights kKind>
Operator linear_operator(const char* name, size_t weights) {
  constexpr bool kIsHead = kKind == Weights::kHead;
  Operator op{name, 1 + weights, 0, 1, {}, prepare_linear<kKind>, nullptr, {TS_CUDA}};
  op.optional_inputs = {{"Normed", TS_FLOAT32}, {"Biased", kIsHead ? TS_FLOAT32 : kNodeType}};
  if (kKind == Weights::kOne) op.optional_inputs.emplace_back("Added", kNodeType);
  if (kIsHead) op.output_types = {TS_FLOAT32};
  return op;
}

inline const Operator kLinear = linear_operator<Weights::kOne>("Linear", 1);
inline const Operator kGatedLinear = linear_operator<Weights::kGated>("GatedLinear", 2);
inline const Operator kJointGatedLinear = linear_operator<Weights::kJoint>("JointGatedLinear", 1);
inline const Operator kStackedLinear = linear_operator<Weights::kStacked>("StackedLinear", 3);
inline const Operator kHead = linear_operator<Weights::kHead>("Head", 1);

}  // namespace ts::ort
