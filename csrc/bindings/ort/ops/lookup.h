// Lookup, and Int8Lookup, which has scales before its table.
#pragma once

#include "bindings/ort/node.h"
#include "core/ops/lookup.h"

namespace ts::ort {

template <bool kQuantised>
Compute prepare_lookup(const Attributes& node) {
  TsLookup options{};
  options.zero_row = node.flag("zero_row");
  options.overlaps = node.flag("overlaps");
  return [options](Run& run) {
    TsLookup call = options;
    if (kQuantised) call.scales = run.next_input();
    call.table = run.next_input();
    call.indices = run.next_input();
    call.residual = run.next_optional_input();
    check(call, TS_CHECK_ONLY);  // before the result's shape is taken from them
    call.out = run.next_output(result_of(call));
    run(ts_lookup, call);
  };
}

inline const Operator kLookup{
    "Lookup", 1, 1, 1, {{"Added", kNodeType}}, prepare_lookup<false>, nullptr, {TS_CUDA}};
inline const Operator kInt8Lookup = [] {
  Operator op = kLookup;
  op.name = "Int8Lookup", op.prepare = prepare_lookup<true>;
  op.other_inputs = 2, op.other_types = {TS_INT8};
  return op;
}();

}  // namespace ts::ort
