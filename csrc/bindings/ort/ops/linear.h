// Linear, GatedLinear and StackedLinear, which have one, two and three weights. JointGatedLinear
// has its two as the halves of one, and Head a transposed one. With Int8 or Int4 before its name, a
// node has scales in the place of its weights, and then their values and any zeros.
#pragma once

#include "bindings/ort/ops/norm.h"
#include "core/ops/linear.h"

namespace ts::ort {

enum class Weights { kOne, kGated, kJoint, kStacked, kHead };

constexpr size_t matrices_in(Weights kind) {
  return kind == Weights::kStacked ? 3 : kind == Weights::kGated ? 2 : 1;
}

inline void halve(TsTensor (&parts)[3]) {
  TsTensor &gate = parts[0], &up = parts[1];
  if (gate.rank != 2 || gate.shape[1] % 2)
    fail(TS_BAD_VALUE, "the weight has shape ", shape_text(gate), "; expected [width, gate | up]");
  gate.shape[1] /= 2;
  up = gate;
  up.data = static_cast<char*>(gate.data) + gate.shape[1] * size_of(gate.dtype);
}

// kBits is 0 for weights in the node's type.
template <Weights kKind, int kBits>
Compute prepare_linear(const Attributes& node) {
  TsLinear options{};
  options.norm = norm_of(node);
  options.gated = kKind == Weights::kGated || kKind == Weights::kJoint;
  options.head = kKind == Weights::kHead;
  if (options.gated || kKind == Weights::kOne)
    options.activation = int32_t(clamp<int64_t>(node.integer("activation", 0), -1, INT32_MAX));
  options.invariant = node.flag("invariant");
  options.overlaps = node.flag("overlaps");
  return [options](Run& run) {
    TsLinear call = options;
    const auto read = [&](TsTensor(&parts)[3]) {
      for (size_t i = 0; i < matrices_in(kKind); ++i) parts[i] = run.next_input();
      if (kKind == Weights::kJoint) halve(parts);
    };
    call.x = run.next_input();
    if (kBits) read(call.scales);
    read(call.weights);
    if (kBits == 4) read(call.zeros);
    for (TsTensor* t : {&call.norm.weights, &call.bias, &call.residual})
      *t = run.next_optional_input();
    check(call, TS_CHECK_ONLY);  // before the result's shape is taken from them
    call.out = run.next_output(result_of(call));
    run(ts_linear, call);
  };
}

template <Weights kKind, int kBits = 0>
Operator linear_operator(const char* name) {
  constexpr bool kIsHead = kKind == Weights::kHead;
  constexpr size_t kIntegers = kBits ? matrices_in(kKind) * 8 / greater(kBits, 1) : 0;
  Operator op{name, 1 + matrices_in(kKind),       kIntegers, 1,
              {},   prepare_linear<kKind, kBits>, nullptr,   {TS_CUDA}};
  op.other_types.assign(kIntegers, kBits == 4 ? TS_UINT8 : TS_INT8);
  op.optional_inputs = {{"Normed", TS_FLOAT32}, {"Biased", kIsHead ? TS_FLOAT32 : kNodeType}};
  if (kKind == Weights::kOne) op.optional_inputs.emplace_back("Added", kNodeType);
  if (kIsHead) op.output_types = {TS_FLOAT32};
  return op;
}

inline const Operator kLinears[] = {
    linear_operator<Weights::kOne>("Linear"),
    linear_operator<Weights::kOne, 8>("Int8Linear"),
    linear_operator<Weights::kOne, 4>("Int4Linear"),
    linear_operator<Weights::kGated>("GatedLinear"),
    linear_operator<Weights::kGated, 8>("Int8GatedLinear"),
    linear_operator<Weights::kGated, 4>("Int4GatedLinear"),
    linear_operator<Weights::kJoint>("JointGatedLinear"),
    linear_operator<Weights::kJoint, 8>("Int8JointGatedLinear"),
    linear_operator<Weights::kJoint, 4>("Int4JointGatedLinear"),
    linear_operator<Weights::kStacked>("StackedLinear"),
    linear_operator<Weights::kStacked, 8>("Int8StackedLinear"),
    linear_operator<Weights::kStacked, 4>("Int4StackedLinear"),
    linear_operator<Weights::kHead>("Head"),
    linear_operator<Weights::kHead, 8>("Int8Head"),
};

}  // namespace ts::ort
