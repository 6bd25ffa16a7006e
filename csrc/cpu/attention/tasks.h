// What one task of a CPU attention kernel is given.
#pragma once

#include "core/ops/attention.h"

namespace ts::cpu {

constexpr int kPrefillRows = 64;

// One K/V head of one sequence.
struct KeyHead {
  int64_t b, kv_head;
  Extent extent;

  TS_INLINE KvCache keys(const AttentionProblem& p) const { return p.keys_of(extent, kv_head); }
  TS_INLINE KvCache values(const AttentionProblem& p) const { return p.values_of(extent, kv_head); }
};

}  // namespace ts::cpu
