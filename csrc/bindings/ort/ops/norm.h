// Norm. Like Linear and Rotate, it comes from tuning a model for CUDA.
#pragma once

#include "bindings/ort/node.h"

namespace ts::ort {

inline TsNormOptions norm_of(const Attributes& node) {
  return {{}, node.real("epsilon", 0), node.flag("centred")};
}

inline Compute prepare_norm(const Attributes& node) {
  TsNorm options{};
  options.norm = norm_of(node);
  options.overlaps = node.flag("overlaps");
  return [options](Run& run) {
    TsNorm call = options;
    call.x = run.next_input();
    call.norm.weights = run.next_input();
    call.residual = run.next_optional_input();
    call.out = run.next_output(call.x);
    run(ts_norm, call);
  };
}

inline const Operator kNorm = [] {
  Operator op{"Norm", 1, 1, 1, {{"Added", kNodeType}}, prepare_norm, nullptr, {TS_CUDA}};
  op.other_types = {TS_FLOAT32};
  return op;
}();

}  // namespace ts::ort
