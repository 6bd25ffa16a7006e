// How the pipeline finds its work in a paged batch. Most sequences there may be the decode
// kernel's, and an item for each would be drawn in vain. So an item is a range of the tokens, as
// long as a block of rows, and serves every block that starts in it: at most one of each sequence.
#pragma once

#include "core/ops/attention.h"
#include "cuda/primitives/ptx.cuh"

namespace ts::cuda::sm90 {

// For a whole warp, which tries 32 sequences at a time.
class TokenRange {
 public:
  TS_DEVICE TokenRange(int first, int size) : first_(first), size_(size) {}

  // Both say whether there is a block to take.
  TS_DEVICE bool start(const AttentionProblem& p) {
    next_run_ = p.sequences() > 32 ? p.sequence_of(first_) : 0;
    return seek(p);
  }

  TS_DEVICE bool seek(const AttentionProblem& p) {
    const int count = p.sequences();
#pragma unroll 1
    while (waiting_ == 0 && next_run_ < count) {
      run_ = next_run_;
      const RowBlock mine = block_of(p, min(run_ + lane_id(), count - 1));
      waiting_ = __ballot_sync(kFullWarp, run_ + lane_id() < count && mine.rows > 0);
      next_run_ =
          __any_sync(kFullWarp, mine.extent.first_query >= first_ + size_) ? count : run_ + 32;
    }
    return waiting_;
  }

  TS_DEVICE RowBlock take(const AttentionProblem& p) {
    const int sequence = run_ + __ffs(waiting_) - 1;
    waiting_ &= waiting_ - 1;
    return block_of(p, sequence);
  }

 private:
  // It has no rows unless the sequence starts one here.
  TS_DEVICE RowBlock block_of(const AttentionProblem& p, int sequence) const {
    const Extent e = p.extent(sequence);
    const int start = e.first_query, row = round_up(unsigned(max(first_ - start, 0)), size_);
    return {e, row, p.serves(e) && start + row < first_ + size_ ? e.queries - row : 0};
  }

  const int first_, size_;
  int run_, next_run_;    // the first of 32 sequences
  unsigned waiting_ = 0;  // those of the run whose blocks are still to be taken
};

}  // namespace ts::cuda::sm90
