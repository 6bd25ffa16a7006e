// The streamed tiles of an item, in order. The producer and each consumer take the same walk, which
// leaves out the tiles that a mask hides from all the item's rows.
#pragma once

#include "cuda/attention/sm90/pipeline.cuh"

namespace ts::cuda::sm90 {

// An owner of keys takes each run of queries from all the heads that share them, so that items
// which start together read the same memory at the same time.
template <class S>
class Walk {
 public:
  const KeyBits kept;
  const int end, heads;
  int step, head = 0;  // `step` counts as a Task's spans do

  // `tasks` are the item's, in shared memory.
  TS_DEVICE Walk(const AttentionProblem& p, const Work& work, const Task* tasks)
      : kept(S::kOwnsKeys ? KeyMask{} : work.key_mask, uniform(tasks->b)),
        end(uniform(tasks->end)),
        heads(S::kOwnsKeys ? p.group : 1),
        p_(p),
        mask_(work.mask),
        tasks_(tasks),
        last_tile_(S::kWalksBack ? round_up(uniform(tasks->columns), S::kTile) - S::kTile : 0) {
    seek(uniform(tasks->begin));
  }

  // The first column of the tile.
  TS_DEVICE int column() const { return S::kWalksBack ? last_tile_ - step : step; }

  TS_DEVICE void advance() {
    if (S::kOwnsKeys && ++head < heads) return;
    head = 0;
    seek(step + S::kTile);
  }

 private:
  TS_DEVICE void seek(int from) {
    step = from;
    if (S::V::template uses<DenseMask>(p_)) {
      step = next_visible_tile<S::kTile>(step, end, [&](int at) { return is_visible(at); });
    } else {
      while (kept.words && step < end && !kept.keeps_any<S::kTile>(column())) step += S::kTile;
    }
  }

  TS_DEVICE bool is_visible(int column) const {
    bool any = false;
#pragma unroll
    for (int consumer = 0; consumer < S::kConsumers; ++consumer) {
      const Task& t = tasks_[consumer];
      if (t.any_end > 0)
        any |= mask_.is_visible<S::kTile>(mask_.start(t.b, t.head * heads, t.row), heads, column);
    }
    return any;
  }

  const AttentionProblem& p_;
  const MaskBlocks& mask_;
  const Task* const tasks_;
  const int last_tile_;
};

}  // namespace ts::cuda::sm90
