// NextToken, which a Generator adds to a model as it loads it on CUDA.
#pragma once

#include "bindings/ort/node.h"
#include "core/tensor.h"

namespace ts::ort {

inline Compute prepare_next_token(const Attributes&) {
  return [](Run& run) {
    TsNextToken call{};
    call.logits = run.next_input();
    call.draws = run.next_input();
    call.tokens = run.next_output(shaped(TS_INT64, {call.logits.shape[0]}));
    run(ts_next_token, call);
  };
}

inline const Operator kNextToken{
    "NextToken", 1, 1, 1, {}, prepare_next_token, nullptr, {TS_CUDA}, {TS_FLOAT32}, TS_INT64};

}  // namespace ts::ort
