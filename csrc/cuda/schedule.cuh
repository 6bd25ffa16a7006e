// How the tensor-core kernels that own blocks of rows are specialised and deal out their work.
#pragma once

#include "cuda/launch.h"
#include "cuda/scores.cuh"

namespace ts::cuda {

// kPlain and kDropped need no more than a folded scale, the band and a padding mask. kFlexible
// decides everything at run time, and has smaller blocks to leave registers for it.
enum class Variant { kPlain, kDropped, kFlexible };

template <Variant kVariant>
TS_DEVICE bool drops(const AttentionProblem& p) {
  return kVariant == Variant::kDropped || (kVariant == Variant::kFlexible && p.dropout.seed);
}

// Calls body(T{}, head size, variant) with compile-time values. Smaller blocks are also what fills
// the GPU when there are `few_rows`.
template <class PlainSizes, class Body>
void with_variant(const AttentionProblem& p, bool few_rows, Body body) {
  const int size = greater(p.dim, p.v_dim);
  const auto choose = [&](auto sizes, auto variant) {
    sizes.round_up(size, [&](auto dim) {
      p.q.dtype == TS_FLOAT16 ? body(__half{}, dim, variant) : body(__nv_bfloat16{}, dim, variant);
    });
  };
  const bool simple = scale_is_folded(p) && (!p.mask.data || p.mask_is_per_key()) && !few_rows;
  if (simple && !p.dropout.seed) {
    choose(PlainSizes{}, std::integral_constant<Variant, Variant::kPlain>{});
  } else if (simple && size <= 128) {
    choose(HeadSizes<64, 128>{}, std::integral_constant<Variant, Variant::kDropped>{});
  } else {
    choose(HeadSizes<64, 128, 256>{}, std::integral_constant<Variant, Variant::kFlexible>{});
  }
}

// Whether blocks of 128 rows would leave multiprocessors idle.
inline bool are_few(int64_t heads, int64_t rows, const Gpu& gpu) {
  return rows > 64 && heads * ceil_div(rows, 128) < gpu.multiprocessors;
}

// Heads go in batches whose streamed operands fit the L2 cache. Within a batch the blocks that see
// the most under a causal mask start first, so that short ones fill the end of the run.
struct Schedule {
  unsigned first_head, head_step, heads, row_blocks, heads_per_batch;

  // `streamed`: how many rows of both operands `sharers` neighbouring heads read between them.
  Schedule(const AttentionProblem& p, Heads which, int64_t blocks, int64_t streamed,
           int64_t sharers)
      : first_head(which.first), head_step(which.step), heads(which.count), row_blocks(blocks) {
    constexpr int64_t kCacheBytes = 16 << 20;
    const int64_t fit = kCacheBytes / (2 * greater<int64_t>(streamed, 1) * (p.dim + p.v_dim));
    heads_per_batch =
        p.band.hides_any() ? lesser(greater<int64_t>(fit, 1) * sharers, which.count) : 1;
  }

  struct Place {
    unsigned b, head;
    RowBlock block;
  };

  TS_DEVICE Place place(const AttentionProblem& p, Rowwise rowwise, int rows,
                        unsigned block) const {
    const unsigned first = block / (heads_per_batch * row_blocks) * heads_per_batch;
    const unsigned count = min(heads_per_batch, heads - first), index = block - first * row_blocks;
    const unsigned flat = first_head + (first + index % count) * head_step;
    const bool keys = rowwise == Rowwise::kKeys;
    const unsigned per_entry = keys ? p.kv_heads : p.q_heads(), b = flat / per_entry;
    return {b, flat % per_entry,
            p.row_block(rowwise, rows, b, keys ? index / count : row_blocks - 1 - index / count)};
  }
};

}  // namespace ts::cuda
