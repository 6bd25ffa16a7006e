// Causal attention on the CPU through the C API. docs/c-api.md says how to build it.
#include <stdio.h>

#include "te_softmax.h"

enum { kTokens = 3, kSize = 2 };

// [batch, heads, tokens, head size], contiguous.
static TsTensor one_head(float* data) {
  return (TsTensor){data, TS_FLOAT32, 4, {1, 1, kTokens, kSize}, {0, 0, kSize, 1}};
}

int main(void) {
  // Equal scores, so each token gets the mean of the values up to its own.
  float q[kTokens * kSize] = {0}, k[kTokens * kSize] = {0}, out[kTokens * kSize];
  float v[] = {2, 20, 4, 40, 6, 60};
  const TsAttention call = {
      .q = one_head(q),
      .k = one_head(k),
      .v = one_head(v),
      .out = one_head(out),
      .band = {.window_left = -1, .window_right = -1, .causal = 1},
      .default_scale = 1,
  };
  const TsContext context = {.device = TS_CPU};
  if (ts_attention(&call, &context) != TS_OK) {
    fprintf(stderr, "%s\n", ts_last_error());
    return 1;
  }
  for (int token = 0; token < kTokens; ++token)
    printf("%g %g\n", out[token * kSize], out[token * kSize + 1]);
  return 0;
}
