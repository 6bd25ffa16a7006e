// How the pipeline finds its work in a paged batch. Most sequences there may be the decode
// kernel's, and an item for each would be drawn in vain. So an item is a range of the tokens, as
// long as a block of rows, and serves every block that starts in it: at most one of each sequence.
#pragma once

#include "core/ops/attention.h"
#include "cuda/primitives/ptx.cuh"

namespace ts::cuda::sm90 {

struct TokenRange {
  int first, size;

  // It has no rows unless the sequence starts one here.
  TS_DEVICE RowBlock block_of(const AttentionProblem& p, int sequence) const {
    const Extent e = p.extent(sequence);
    const int start = e.first_query, row = round_up(unsigned(max(first - start, 0)), size);
    const int64_t from = p.serves(e) && start + row < first + size ? row : e.queries;
    return {e, from, e.queries - from};
  }

  // The first sequence from this one on that has a block, or -1. A warp tries 32 at a time.
  TS_DEVICE int next_sequence(const AttentionProblem& p, int from) const {
    const int count = p.sequences();
#pragma unroll 1
    for (; from < count && p.query_offsets[from] < first + size; from += 32) {
      const unsigned have =
          __ballot_sync(kFullWarp, block_of(p, min(from + lane_id(), count - 1)).rows > 0);
      if (have) return from + __ffs(have) - 1;
    }
    return -1;
  }
};

}  // namespace ts::cuda::sm90
