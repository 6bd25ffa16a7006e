// The checks of a call that picks tokens.
#pragma once

#include "core/error.h"
#include "core/tensor.h"

namespace ts {

// The next-token kernel keeps a token in this many bits.
constexpr int kTokenBits = 23;

inline void check(const TsNextToken& c, TsDevice device) {
  if (device == TS_CPU) fail(TS_BAD_VALUE, "ts_next_token runs only on CUDA");
  check_values("logits", c.logits, 2, "[batch, vocabulary]");
  const int64_t batch = c.logits.shape[0], vocabulary = c.logits.shape[1];
  check_contiguous("logits", c.logits, shaped(TS_FLOAT32, {batch, vocabulary}), "float32");
  if (vocabulary < 1 || vocabulary > 1 << kTokenBits)
    fail(TS_BAD_VALUE, "the vocabulary has ", vocabulary, " tokens; expected 1 to ",
         1 << kTokenBits);
  check_contiguous("draws", c.draws, shaped(TS_FLOAT64, {batch, 4}), "four numbers per sequence");
  if (present(c.controls)) {
    check_contiguous("controls", c.controls, shaped(TS_FLOAT64, {batch, 6}),
                     "six numbers per sequence");
    check_contiguous("counts", c.counts, shaped(TS_INT32, {c.counts.shape[0], vocabulary}),
                     "rows with a count for each token");
  }
  if (device == TS_CHECK_ONLY) return;
  if (present(c.controls)) {
    check_contiguous("logprobs", c.logprobs, shaped(TS_FLOAT32, {batch, 1 + TS_MAX_LOGPROBS, 2}),
                     "pairs of a token and its log-probability");
  }
  check_contiguous("tokens", c.tokens, shaped(TS_INT64, {batch}), "one per sequence");
}

}  // namespace ts
