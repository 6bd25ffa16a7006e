// Where an invariant call's tiles of keys start.
//
// A row's rounding depends on which of its keys share a tile. So its tiles are counted from its
// anchor, the first key that its mask keeps, and padding or other documents before that change
// nothing. A thread block makes one pass over the keys for each place in a tile at which some of
// its rows' anchors lie. A pass leaves the other rows' sums exactly as they are.
#pragma once

#include "cuda/primitives/ptx.cuh"
#include "cuda/runtime/launch.h"

namespace ts::cuda {

// For each row of the mask, a Span from its first kept key to its last. Null if not needed.
View find_kept_spans(const AttentionProblem& p, const Launcher& launch);

template <int kTile>
struct Anchored {
  Span seen;  // by one row, or by all those of a pass
  int phase;  // tiles start at this key, and at each kTile after it

  // `query` counts from the start of its sequence.
  static TS_DEVICE Anchored row(const AttentionProblem& p, const View& kept_spans, const Extent& e,
                                int64_t head, int64_t query) {
    const Span seen = p.band.keys_of(query, e.queries, greater<int64_t>(e.seen_keys(), 0));
    if (!kept_spans.data) return {seen, 0};
    const Span kept = *reinterpret_cast<const Span*>(kept_spans.at(e.b, head, query));
    return {{greater(seen.begin, kept.begin), lesser(seen.end, kept.end)}, int(kept.begin % kTile)};
  }

  // The pass with the least phase after `last`. If there is none, its phase is kTile.
  static TS_DEVICE Anchored pass_after(int last, const Anchored* rows, int count) {
    Anchored pass{{}, kTile};
#pragma unroll 1
    for (const Anchored* row = rows; row < rows + count; ++row) {
      if (row->seen.begin >= row->seen.end || row->phase <= last || row->phase > pass.phase)
        continue;
      if (row->phase < pass.phase) pass = *row;
      pass.seen = {lesser(pass.seen.begin, row->seen.begin), greater(pass.seen.end, row->seen.end)};
    }
    return pass;
  }

  TS_DEVICE int64_t first_tile() const { return seen.begin - (seen.begin - phase) % kTile; }
};

}  // namespace ts::cuda
