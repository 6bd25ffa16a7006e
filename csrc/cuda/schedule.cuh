// How the tensor-core kernels that own blocks of rows are specialised and deal out their work.
#pragma once

#include "core/divisor.h"
#include "cuda/launch.h"
#include "cuda/scores.cuh"

namespace ts::cuda {

// The first four need no more than a folded scale, the band and a padding mask. The small ones have
// blocks of half as many rows, to fill the GPU when there are few. kFlexible decides everything at
// run time, and has small blocks to leave registers for it.
enum class Variant { kPlain, kDropped, kSmall, kSmallDropped, kFlexible };

TS_INLINE constexpr bool has_small_blocks(Variant variant) { return variant >= Variant::kSmall; }

template <Variant kVariant>
TS_DEVICE bool drops(const AttentionProblem& p) {
  return kVariant == Variant::kDropped || kVariant == Variant::kSmallDropped ||
         (kVariant == Variant::kFlexible && p.dropout.seed);
}

template <Variant kVariant>
constexpr std::integral_constant<Variant, kVariant> kChosen{};

// Calls body(T{}, head size, variant) with compile-time values, for `heads` heads of `rows` rows.
template <class PlainSizes, class SmallSizes, class Body>
void with_variant(const AttentionProblem& p, int64_t heads, int64_t rows, const Gpu& gpu,
                  Body body) {
  const auto choose = [&](auto sizes, auto variant) {
    return sizes.round_up(greater(p.dim, p.v_dim), [&](auto dim) {
      p.q.dtype == TS_FLOAT16 ? body(__half{}, dim, variant) : body(__nv_bfloat16{}, dim, variant);
    });
  };
  if (scale_is_folded(p) && (!p.mask.data || p.mask_is_per_key())) {
    const bool few = rows <= 64 || heads * ceil_div(rows, 128) < 2 * gpu.multiprocessors;
    const bool chosen = p.dropout.seed
                            ? (few && choose(SmallSizes{}, kChosen<Variant::kSmallDropped>)) ||
                                  choose(HeadSizes<64, 128>{}, kChosen<Variant::kDropped>)
                            : (few && choose(SmallSizes{}, kChosen<Variant::kSmall>)) ||
                                  choose(PlainSizes{}, kChosen<Variant::kPlain>);
    if (chosen) return;
  }
  choose(HeadSizes<64, 128, 256>{}, kChosen<Variant::kFlexible>);
}

// Heads go in batches whose streamed operands fit the L2 cache. Within a batch the blocks that see
// the most under a causal mask start first, so that short ones fill the end of the run.
class Schedule {
 public:
  // `streamed`: how many rows of both operands `sharers` neighbouring heads read between them.
  Schedule(const AttentionProblem& p, Rowwise rowwise, Heads heads, int rows, int64_t streamed,
           int64_t sharers)
      : first_head_(heads.first),
        head_step_(heads.step),
        heads_(heads.count),
        row_blocks_(p.row_blocks(rowwise, rows)) {
    constexpr int64_t kCacheBytes = 16 << 20;
    const auto at_least_one = [](int64_t n) { return greater<int64_t>(n, 1); };
    const int64_t fit = kCacheBytes / (2 * at_least_one(streamed) * (p.dim + p.v_dim));
    const int64_t batch = p.band.hides_any() ? lesser(at_least_one(fit) * sharers, heads.count) : 1;
    batch_ = Divisor(batch);
    last_batch_ = Divisor(at_least_one(heads.count % batch));
    batch_blocks_ = Divisor(at_least_one(batch * row_blocks_));
    entry_heads_ = Divisor(rowwise == Rowwise::kKeys ? p.kv_heads : p.q_heads());
    group_ = Divisor(rowwise == Rowwise::kKeys ? 1 : p.group);
  }

  int64_t blocks() const { return heads_ * row_blocks_; }

  struct Place {
    int b, head, kv_head;
    RowBlock block;
  };

  TS_DEVICE Place place(const AttentionProblem& p, Rowwise rowwise, int rows, int block) const {
    const int first = batch_blocks_.quotient(block) * int(batch_.value),
              index = block - first * int(row_blocks_);
    const Divisor& count = int(heads_) - first < int(batch_.value) ? last_batch_ : batch_;
    const int turn = count.quotient(index);
    const int flat = first_head_ + (first + index - turn * int(count.value)) * head_step_;
    const int b = entry_heads_.quotient(flat), head = flat - b * int(entry_heads_.value);
    return {b, head, group_.quotient(head),
            p.row_block(rowwise, rows, b,
                        rowwise == Rowwise::kKeys ? turn : int(row_blocks_) - 1 - turn)};
  }

 private:
  int first_head_, head_step_;
  int64_t heads_, row_blocks_;
  Divisor batch_, last_batch_, batch_blocks_, entry_heads_, group_;
};

}  // namespace ts::cuda
