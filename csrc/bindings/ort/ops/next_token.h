// NextToken and ControlledNextToken, which a Generator adds to a model as it loads it on CUDA.
#pragma once

#include "bindings/ort/node.h"
#include "core/tensor.h"

namespace ts::ort {

template <bool kControlled>
Compute prepare_next_token(const Attributes&) {
  return [](Run& run) {
    TsNextToken call{};
    call.logits = run.next_input();
    call.draws = run.next_input();
    const int64_t batch = call.logits.shape[0];
    call.tokens = run.next_output(shaped(TS_INT64, {batch}));
    if (kControlled) {
      call.controls = run.next_input();
      call.counts = run.next_input();
      call.logprobs = run.next_output(shaped(TS_FLOAT32, {batch, 1 + TS_MAX_LOGPROBS, 2}));
    }
    run(ts_next_token, call);
  };
}

inline const Operator kNextToken{
    "NextToken",  1,         1, 1, {}, prepare_next_token<false>, nullptr, {TS_CUDA},
    {TS_FLOAT32}, {TS_INT64}};
inline const Operator kControlledNextToken{
    "ControlledNextToken", 1,         3, 2, {}, prepare_next_token<true>, nullptr, {TS_CUDA},
    {TS_FLOAT32},          {TS_INT64}};

}  // namespace ts::ort
