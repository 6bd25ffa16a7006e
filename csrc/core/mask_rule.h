// Which keys a query sees. Every kernel, on either device, takes the rule from here.
#pragma once

#include "core/portable.h"

namespace ts {

template <class Index>
struct SpanOf {
  Index begin, end;
};
using Span = SpanOf<int64_t>;

// Kernels may count in int where no length reaches this.
constexpr int kShortLength = 1 << 29;

// Causality and the window together: a diagonal band around each query's position.
struct Band {
  static constexpr int64_t kUnbounded = int64_t{1} << 60;
  int64_t left = kUnbounded, right = kUnbounded;
  bool top_left = false;

  template <class Index = int64_t>
  TS_INLINE Index position_of(int64_t query, int64_t queries, int64_t keys) const {
    return Index(query) + (top_left ? 0 : Index(keys) - Index(queries));
  }

  // Both ends grow with the query, so a run of queries sees no more than its two ends span.
  template <class Index = int64_t>
  TS_INLINE SpanOf<Index> keys_of(int64_t query, int64_t queries, int64_t keys) const {
    constexpr int64_t kFarthest = sizeof(Index) == 4 ? 2 * kShortLength : kUnbounded;
    const Index position = position_of<Index>(query, queries, keys);
    return {clamp<Index>(position - Index(lesser(left, kFarthest)), 0, keys),
            clamp<Index>(position + Index(lesser(right, kFarthest)) + 1, 0, keys)};
  }

  template <class Index = int64_t>
  TS_INLINE SpanOf<Index> keys_of(int64_t first, int64_t last, int64_t queries,
                                  int64_t keys) const {
    return {keys_of<Index>(first, queries, keys).begin, keys_of<Index>(last, queries, keys).end};
  }

  // The same band with the roles swapped: its keys_of(key, keys, queries) are the queries that see.
  TS_INLINE Band transposed() const { return {right, left, top_left}; }

  TS_INLINE bool hides_any() const { return left != kUnbounded || right != kUnbounded; }
};

}  // namespace ts
