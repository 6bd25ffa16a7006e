// A summary of the mask, made once for a call, so that kernels skip the tiles that it hides and
// apply it only to those that it cuts.
//
// It is [batch, K/V head, run of kSummaryQueries queries, key], and is broadcast where the mask is.
// Each byte says whether any of those query rows sees the key, and whether any does not.
#pragma once

#include "cpu/attention/tasks.h"
#include "cpu/attention/tiles.h"

namespace ts::cpu::TS_ISA {

constexpr uint8_t kSeen = 1, kHidden = 2;

// Fills one row of the summary, which starts as zeros.
inline void summarise_mask(const AttentionProblem& p, int64_t b, int64_t kv_head, int64_t run,
                           uint8_t* __restrict summary, int64_t keys) {
  const int64_t first = run * kSummaryQueries;
  const int64_t queries = p.mask.row ? lesser<int64_t>(kSummaryQueries, p.queries - first) : 1;
  const int bytes = size_of(p.mask.dtype);
  for (int64_t head = 0; head < (p.mask.head ? p.group : 1); ++head) {
    for (int64_t query = first; query < first + queries; ++query) {
      const char* const row = p.mask.at(b, kv_head * p.group + head, query);
      const auto note = [=](int64_t key, bool is_seen) {
        summary[key] |= is_seen ? kSeen : kHidden;
      };
      if (bytes == 1) {
        for_each<const uint8_t>(row, p.mask.column, 0, keys, note);
      } else {
        for (int64_t key = 0; key < keys; ++key)
          note(key, is_set(row + key * p.mask.column, bytes));
      }
    }
  }
}

struct SeenKeys {
  int64_t first;
  int count;
  bool needs_mask;  // it may hide one of them from one of the rows
};

// A tile's keys, without those at either end that the mask hides from all of some shared rows.
inline SeenKeys seen_keys(const AttentionProblem& p, const KeyHead& head, Span rows, Span tile) {
  int begin = 0, end = int(greater<int64_t>(tile.end - tile.begin, 0));
  if (!p.mask.data || end == 0) return {tile.begin, end, false};
  const View& summary = head.mask_summary;
  const auto run_of = [&](int64_t row) {
    return summary.row ? row / p.group / kSummaryQueries : 0;
  };
  uint8_t keys[kLongestTile] = {}, any = 0;
  for (int64_t run = run_of(rows.begin), last = run_of(rows.end - 1); run <= last; ++run) {
    const char* const row = summary.at(head.b, head.kv_head, run) + tile.begin * summary.column;
    for_each<const uint8_t>(row, summary.column, 0, end,
                            [&](int64_t j, uint8_t x) { keys[j] |= x; });
  }
  for (const uint8_t key : keys) any |= key;
  if (any != (kSeen | kHidden)) return {tile.begin, any == kSeen ? end : 0, false};
  while (keys[begin] == kHidden) ++begin;
  while (keys[end - 1] == kHidden) --end;
  any = 0;
  for (int j = begin; j < end; ++j) any |= keys[j];
  return {tile.begin + begin, end - begin, any != kSeen};
}

}  // namespace ts::cpu::TS_ISA
