// The streamed tiles of an item, in order. The producer and each consumer take the same walk, which
// leaves out the tiles that a mask hides from all the item's rows.
#pragma once

#include "cuda/attention/sm90/pipeline.cuh"

namespace ts::cuda::sm90 {

// A bit for each of 32 tiles in which a dense mask shows some consumer something.
// start_of(consumer) gives its row of blocks, or -1 if it sees nothing.
template <class S, class StartOf>
TS_DEVICE unsigned visible_tiles(const MaskBlocks& mask, int heads, int first, int end,
                                 StartOf start_of) {
  const int column = first + lane_id() * S::kTile;
  bool any = false;
#pragma unroll
  for (int consumer = 0; consumer < S::kConsumers; ++consumer) {
    const int64_t start = start_of(consumer);
    if (start >= 0 && column < end) any |= mask.is_visible<S::kTile>(start, heads, column);
  }
  return __ballot_sync(kFullWarp, any);
}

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
    step = uniform(tasks->begin);
    if (is_masked()) run_ = step, upcoming_ = uniform(tasks->first_visible);
    seek();
  }

  // The first column of the tile.
  TS_DEVICE int column() const { return S::kWalksBack ? last_tile_ - step : step; }

  TS_DEVICE void advance() {
    if (S::kOwnsKeys && ++head < heads) return;
    head = 0;
    step += S::kTile;
    seek();
  }

 private:
  TS_DEVICE bool is_masked() const { return S::V::template uses<DenseMask>(p_); }

  TS_DEVICE void seek() {
    if (!is_masked()) {
      while (kept.words && step < end && !kept.keeps_any<S::kTile>(column())) step += S::kTile;
      return;
    }
#pragma unroll 1
    while (upcoming_ == 0 && run_ + 32 * S::kTile < end) {
      run_ += 32 * S::kTile;
      upcoming_ = visible_tiles<S>(mask_, heads, run_, end, [&](int consumer) {
        const Task& t = tasks_[consumer];
        return t.any_end > 0 ? mask_.start(t.b, t.head * heads, t.row) : -1;
      });
    }
    step = upcoming_ ? run_ + (__ffs(upcoming_) - 1) * S::kTile : end;
    upcoming_ &= upcoming_ - 1;
  }

  const AttentionProblem& p_;
  const MaskBlocks& mask_;
  const Task* const tasks_;
  const int last_tile_;
  int run_;            // the first of 32 tiles
  unsigned upcoming_;  // those of them that are visible and still to come
};

}  // namespace ts::cuda::sm90
