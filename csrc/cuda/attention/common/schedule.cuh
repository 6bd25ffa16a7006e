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

template <Variant kVariant>
using VariantOf = std::integral_constant<Variant, kVariant>;

TS_INLINE constexpr bool has_small_blocks(Variant variant) { return variant >= Variant::kSmall; }

template <Variant kVariant>
TS_DEVICE bool drops(const AttentionProblem& p) {
  return kVariant == Variant::kDropped || kVariant == Variant::kSmallDropped ||
         (kVariant == Variant::kFlexible && p.dropout.seed);
}

// Calls body(T{}, head size, variant) with compile-time values. False if no size is large enough.
// This one and the next two are for halves.
template <class Sizes, Variant kVariant, class Body>
bool with_variant(const AttentionProblem& p, Body body) {
  constexpr VariantOf<kVariant> variant;
  return Sizes::round_up(greater(p.dim, p.v_dim), [&](auto dim) {
    p.q.dtype == TS_FLOAT16 ? body(__half{}, dim, variant) : body(__nv_bfloat16{}, dim, variant);
  });
}

inline bool needs_flexible(const AttentionProblem& p) {
  return !scale_is_folded(p) || (p.mask.data && !p.mask_is_per_key());
}

// Chooses among the variants that are not small.
template <class PlainSizes, class FlexibleSizes, class Body>
void with_large_variant(const AttentionProblem& p, Body body) {
  const bool chosen = !needs_flexible(p) &&
                      (p.dropout.seed ? with_variant<HeadSizes<64, 128>, Variant::kDropped>(p, body)
                                      : with_variant<PlainSizes, Variant::kPlain>(p, body));
  if (!chosen) with_variant<FlexibleSizes, Variant::kFlexible>(p, body);
}

// Chooses among them all.
template <class PlainSizes, class SmallSizes, class Body>
void with_any_variant(const AttentionProblem& p, bool few, Body body) {
  const bool chosen = few && !needs_flexible(p) &&
                      (p.dropout.seed ? with_variant<SmallSizes, Variant::kSmallDropped>(p, body)
                                      : with_variant<SmallSizes, Variant::kSmall>(p, body));
  if (!chosen) with_large_variant<PlainSizes, HeadSizes<64, 128, 256>>(p, body);
}

// The same for float32. Its products are slow enough to hide what dropout costs in kFlexible.
template <class PlainSizes, class SmallSizes, class Body>
void with_float32_variant(const AttentionProblem& p, bool few, Body body) {
  const auto with = [&](auto sizes, auto variant) {
    return sizes.round_up(greater(p.dim, p.v_dim), [&](auto dim) { body(float{}, dim, variant); });
  };
  if (!needs_flexible(p) && !p.dropout.seed) {
    if (few && with(SmallSizes{}, VariantOf<Variant::kSmall>{})) return;
    if (with(PlainSizes{}, VariantOf<Variant::kPlain>{})) return;
  }
  with(HeadSizes<64, 128, 256>{}, VariantOf<Variant::kFlexible>{});
}

// Whether `heads` heads of `rows` rows are too few for large blocks.
inline bool are_few(int64_t heads, int64_t rows, const Gpu& gpu) {
  return rows <= 64 || heads * ceil_div(rows, 128) < 2 * gpu.multiprocessors;
}

// Heads go in batches whose streamed operands fit the L2 cache, if that leaves enough blocks to
// fill the GPU twice. Within a batch the blocks that see the most under a causal mask start first,
// so that short ones fill the end of the run. The last batch takes the heads left over.
class Schedule {
 public:
  Schedule() = default;
  Schedule(const AttentionProblem& p, Rowwise rowwise, Heads heads, int rows, const Gpu& gpu)
      : first_head_(heads.first),
        head_step_(heads.step),
        heads_(heads.count),
        row_blocks_(p.row_blocks(rowwise, rows)) {
    constexpr int64_t kCacheBytes = 16 << 20;
    const auto at_least_one = [](int64_t n) { return greater<int64_t>(n, 1); };
    const bool owns_keys = rowwise == Rowwise::kKeys;
    const int64_t sharers = owns_keys ? 1 : p.group,
                  streamed = at_least_one(owns_keys ? p.shared_rows() : p.capacity);
    const int64_t fit = kCacheBytes / (size_of(p.q.dtype) * streamed * (p.dim + p.v_dim)) * sharers,
                  enough = ceil_div(2 * gpu.multiprocessors, at_least_one(row_blocks_));
    const int64_t batch = at_least_one(
        p.band.hides_any() ? lesser(round_up(greater(fit, enough), sharers), heads_) : 1);
    last_first_ = int(at_least_one(heads_ / batch) - 1) * batch;
    batch_ = Divisor(batch);
    last_batch_ = Divisor(at_least_one(heads_ - last_first_));
    batch_blocks_ = Divisor(at_least_one(batch * row_blocks_));
    entry_heads_ = Divisor(owns_keys ? p.kv_heads : p.q_heads());
    group_ = Divisor(sharers);
  }

  TS_INLINE int64_t blocks() const { return heads_ * row_blocks_; }

  struct Place {
    int b, head, kv_head;
    RowBlock block;
  };

  TS_DEVICE Place place(const AttentionProblem& p, Rowwise rowwise, int rows, int block) const {
    const int first = min(batch_blocks_.quotient(block) * int(batch_.value), last_first_),
              index = block - first * int(row_blocks_);
    const Divisor& count = first == last_first_ ? last_batch_ : batch_;
    const int turn = count.quotient(index);
    const int flat = first_head_ + (first + index - turn * int(count.value)) * head_step_;
    const int b = entry_heads_.quotient(flat), head = flat - b * int(entry_heads_.value);
    return {b, head, group_.quotient(head),
            p.row_block(rowwise, rows, b,
                        rowwise == Rowwise::kKeys ? turn : int(row_blocks_) - 1 - turn)};
  }

 private:
  int first_head_, head_step_, last_first_;
  int64_t heads_, row_blocks_;
  Divisor batch_, last_batch_, batch_blocks_, entry_heads_, group_;
};

}  // namespace ts::cuda
