// Rotate, and what rotary attention shares with it.
#pragma once

#include "bindings/ort/node.h"

namespace ts::ort {

inline TsRotation rotation_of(const Attributes& node) {
  return {{}, {}, {}, node.real("epsilon", 0), node.flag("interleaved")};
}

inline Compute prepare_rotate(const Attributes& node) {
  TsRotate options{};
  options.q_heads = node.integer("q_heads", 0);
  options.k_heads = node.integer("k_heads", 0);
  options.rotation = rotation_of(node);
  options.overlaps = node.flag("overlaps");
  return [options](Run& run) {
    TsRotate call = options;
    for (TsTensor* t : {&call.x, &call.rotation.angles, &call.rotation.positions, &call.sources})
      *t = run.next_input();
    call.rotation.norms = run.next_optional_input();
    call.out = run.next_output(call.x);
    run(ts_rotate, call);
  };
}

inline const Operator kRotate = [] {
  Operator op{"Rotate", 1, 3, 1, {{"Normed", TS_FLOAT32}}, prepare_rotate, nullptr, {TS_CUDA}};
  op.other_types = {TS_FLOAT32, TS_INT64, TS_INT32};
  return op;
}();

}  // namespace ts::ort
