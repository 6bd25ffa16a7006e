// How the tensor-core kernels that own blocks of rows deal out their work.
#pragma once

#include "core/divisor.h"
#include "cuda/primitives/ptx.cuh"
#include "cuda/runtime/launch.h"

namespace ts::cuda {

// Whether `heads` heads of `rows` rows are too few for large blocks.
inline bool are_few(int64_t heads, int64_t rows, const Gpu& gpu) {
  return rows <= 64 || heads * ceil_div(rows, 128) < 2 * gpu.multiprocessors;
}

// Heads go in batches whose streamed operands fit the L2 cache, if that leaves enough blocks to
// fill the GPU twice. Within a batch the blocks that see the most under a causal mask start first,
// so that short ones fill the end of the run. The last batch takes the heads left over. Sequences
// that share a head's bias run side by side, so that it comes from memory once.
class Schedule {
 public:
  Schedule() = default;
  Schedule(const AttentionProblem& p, Rowwise rowwise, Heads heads, int64_t row_blocks,
           const Gpu& gpu)
      : first_head_(heads.first),
        head_step_(heads.step),
        heads_(heads.count),
        row_blocks_(row_blocks) {
    constexpr int64_t kCacheBytes = 16 << 20;
    const auto at_least_one = [](int64_t n) { return greater<int64_t>(n, 1); };
    const bool owns_keys = rowwise == Rowwise::kKeys;
    const int64_t sharers = owns_keys ? 1 : p.group,
                  streamed = at_least_one(owns_keys ? p.shared_rows() : p.capacity);
    const int64_t fit = kCacheBytes / (size_of(p.q.dtype) * streamed * (p.dim + p.v_dim)) * sharers,
                  enough = ceil_div(2 * gpu.multiprocessors, at_least_one(row_blocks_));
    const int64_t batch = at_least_one(p.band.hides_any() || p.mask_is_dense()
                                           ? lesser(round_up(greater(fit, enough), sharers), heads_)
                                           : 1);
    last_first_ = int(at_least_one(heads_ / batch) - 1) * batch;
    batch_ = Divisor(batch);
    last_batch_ = Divisor(at_least_one(heads_ - last_first_));
    batch_blocks_ = Divisor(at_least_one(batch * row_blocks_));
    const int64_t entry_heads = owns_keys ? p.kv_heads : p.q_heads();
    by_heads_ = p.bias.batch == 0 && p.bias.head && p.bias.row && heads_ == p.batch * entry_heads;
    minor_ = Divisor(by_heads_ ? p.batch : entry_heads);
    group_ = Divisor(sharers);
  }

  TS_INLINE int64_t blocks() const { return heads_ * row_blocks_; }

  struct Place {
    int b, head, kv_head;
    int index;  // among the head's blocks of rows
  };

  TS_DEVICE Place place(Rowwise rowwise, int block) const {
    const int first = min(batch_blocks_.quotient(block) * int(batch_.value), last_first_),
              index = block - first * int(row_blocks_);
    const Divisor& count = first == last_first_ ? last_batch_ : batch_;
    const int turn = count.quotient(index);
    const int flat = first_head_ + (first + index - turn * int(count.value)) * head_step_;
    const int major = minor_.quotient(flat), minor = flat - major * int(minor_.value);
    const int head = by_heads_ ? major : minor;
    return {by_heads_ ? minor : major, head, group_.quotient(head),
            rowwise == Rowwise::kKeys ? turn : int(row_blocks_) - 1 - turn};
  }

 private:
  int first_head_, head_step_, last_first_;
  int64_t heads_, row_blocks_;
  Divisor batch_, last_batch_, batch_blocks_, minor_, group_;
  bool by_heads_;
};

}  // namespace ts::cuda
