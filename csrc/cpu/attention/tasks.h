// What one task of a CPU attention kernel is given.
#pragma once

#include "core/ops/attention.h"

namespace ts::cpu {

constexpr int kPrefillRows = 64;
constexpr int kSummaryQueries = 16;

// One K/V head of one sequence.
struct KeyHead {
  int64_t b, kv_head;
  Extent extent;
  const View& mask_summary;  // see mask_summary.h

  TS_INLINE KvCache keys(const AttentionProblem& p) const { return p.keys_of(extent, kv_head); }
  TS_INLINE KvCache values(const AttentionProblem& p) const { return p.values_of(extent, kv_head); }

  // From the first key that any of these shared rows may see by position, to the last.
  TS_INLINE Span keys_in_band(const AttentionProblem& p, Span rows) const {
    return p.band.keys_of(rows.begin / p.group, (rows.end - 1) / p.group, extent.queries,
                          extent.seen_keys());
  }
};

}  // namespace ts::cpu
