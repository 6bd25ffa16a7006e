// fp16 and bf16 attention for many queries, on the tensor cores of sm_80 and later.
//
// A thread block of four warps owns 64 or 128 queries of one head and walks the key tiles they can
// see. The next K and V tiles arrive by cp.async while the warps work on the current ones, so a
// tile costs one barrier. Each warp keeps its rows to itself (warp_attention.cuh) and skips tiles
// that are hidden from all of them. Bound by the mma.sync rate, and at small head sizes by
// exponentials.
#include "cuda/warp_attention.cuh"

namespace ts::cuda {
namespace {

// kAdjusted: scores need more than a folded scale and a per-key mask, and registers to do it with.
template <int kDim, bool kAdjusted>
struct Shape {
  static constexpr int kBlocks = kDim > 128 || kAdjusted ? 1 : 2;
  static constexpr int kWarpRows = 16 * kBlocks, kRows = 4 * kWarpRows,
                       kKeys = kDim > 128 ? 32 : 64;
  static constexpr int kTileBytes = kKeys * Tile<kDim>::kPitch,
                       kQBytes = kRows * Tile<kDim>::kPitch;
  static constexpr int kSharedBytes = kQBytes + 4 * kTileBytes;
};

// Heads go in batches whose K and V fit the L2 cache. Within a batch the last queries, which see
// the most keys under a causal mask, start first, so that short blocks fill the end of the run.
struct Schedule {
  unsigned heads, row_blocks, heads_per_batch;

  struct Place {
    unsigned head, row_block;
  };

#if __CUDA_ARCH__ >= 800
  TS_DEVICE Place place(unsigned block) const {
    const unsigned first = block / (heads_per_batch * row_blocks) * heads_per_batch;
    const unsigned count = min(heads_per_batch, heads - first), index = block - first * row_blocks;
    return {first + index % count, row_blocks - 1 - index / count};
  }
#endif
};

template <class T, int kDim, bool kAdjusted>
__global__ __launch_bounds__(kTileThreads, kDim <= 64 ? 3 : 2) void prefill(
    const __grid_constant__ AttentionProblem p, Schedule schedule) {
#if __CUDA_ARCH__ >= 800
  using S = Shape<kDim, kAdjusted>;
  using Layout = Tile<kDim>;
  using Warp = WarpAttention<T, kDim, S::kBlocks, S::kKeys>;
  extern __shared__ __align__(128) char shared[];

  const auto [flat_head, row_block] = schedule.place(blockIdx.x);
  const unsigned b = flat_head / unsigned(p.q_heads()), head = flat_head % unsigned(p.q_heads());
  const int queries = p.queries, block_row = row_block * S::kRows;
  const int warp_offset = __shfl_sync(kFullWarp, threadIdx.x / 32 * S::kWarpRows, 0);
  const int warp_row = block_row + warp_offset;
  const int keys_or_error = p.keys(b), keys = max(keys_or_error, 0);

  const auto keys_of = [&](int query) {
    return p.band.keys_of<int>(min(query, queries - 1), queries, keys);
  };
  const int first_key = keys_of(block_row).begin / S::kKeys * S::kKeys,
            end_key = keys_of(block_row + S::kRows - 1).end;
  const auto top = keys_of(warp_row), bottom = keys_of(warp_row + S::kWarpRows - 1);
  const int any_begin = top.begin, any_end = warp_row < queries ? bottom.end : 0;
  const int all_begin = bottom.begin, all_end = top.end;

  const uint32_t q_tile = shared_address(shared), kv_tiles = q_tile + S::kQBytes;
  const char* const k = p.k.at(b, head / unsigned(p.group), 0);
  const char* const v = p.v.at(b, head / unsigned(p.group), 0);
  const auto tile_of = [&](int key) {
    return kv_tiles + (unsigned(key) / S::kKeys % 2) * 2 * S::kTileBytes;
  };
  const auto fetch = [&](int key) {
    if (key >= end_key) return;
    Layout::template load<S::kKeys>(tile_of(key), end_key - key, p.dim, k + key * p.k.row, p.k.row);
    Layout::template load<S::kKeys>(tile_of(key) + S::kTileBytes, end_key - key, p.v_dim,
                                    v + key * p.v.row, p.v.row);
  };
  const auto wait = [] {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  };

  Layout::template load<S::kRows>(q_tile, queries - block_row, p.dim, p.q.at(b, head, block_row),
                                  p.q.row);
  fetch(first_key);
  wait();

  const uint32_t q_lane = q_tile + warp_offset * Layout::kPitch + Warp::operand_offset();
  const auto load_q = [&](uint32_t (&q)[4], int block, int step) {
    load_matrices(q, Layout::block(q_lane, block, step));
  };
  const auto query_row = [&](int r) {
    return QueryRow{b, head, min(warp_row + Warp::row(r), queries - 1)};
  };
  const auto is_kept = [&](int key) {
    return p.mask.at(b, 0, 0)[min(key, keys - 1) * int(p.mask.column)];
  };
  const float to_log2 = score_to_log2(p);

  Warp warp;
  for (int key = first_key; key < end_key; key += S::kKeys) {
    fetch(key + S::kKeys);
    if (key < any_end && key + S::kKeys > any_begin) {
      const bool per_key_mask = !kAdjusted && p.mask.data;
      char kept_low = 1, kept_high = 1;  // read now, needed after the product
      if (per_key_mask)
        kept_low = is_kept(key + lane_id()), kept_high = is_kept(key + 32 + lane_id());

      warp.multiply_keys(load_q, tile_of(key));
      if constexpr (kAdjusted) warp.adjust(p, query_row, key, keys);
      if (per_key_mask) {
        const uint64_t kept = __ballot_sync(kFullWarp, kept_low) |
                              uint64_t{__ballot_sync(kFullWarp, kept_high)} << 32;
        if (~kept) warp.keep_keys(kept);
      }
      if (key < all_begin || key + S::kKeys > all_end) {
#pragma unroll
        for (int r = 0; r < Warp::kRows; ++r) {
          const auto visible = keys_of(warp_row + Warp::row(r));
          warp.keep_span(r, visible.begin - key, visible.end - key);
        }
      }
      warp.to_weights(to_log2);
      warp.multiply_values(tile_of(key) + S::kTileBytes);
    }
    if (key + S::kKeys < end_key) wait();
  }

  // The result passes through this warp's rows of the Q tile, to leave in 16-byte pieces.
  char* const staging = shared + warp_offset * Layout::kPitch;
  __syncwarp();
#pragma unroll
  for (int r = 0; r < Warp::kRows; ++r) {
    const float factor = normaliser(keys_or_error < 0 ? kNaN : warp.row_sum(r));
#pragma unroll
    for (int i = 0; i < Warp::kColumns; i += 2) {
      const uint32_t pair = pack<T>(warp.value(r, i) * factor, warp.value(r, i + 1) * factor);
      *reinterpret_cast<uint32_t*>(staging + Layout::offset(Warp::row(r), i / 2) +
                                   lane_id() % 4 * 4) = factor == 0.f ? 0 : pair;
    }
  }
  __syncwarp();
  const int chunk = lane_id() % Layout::kChunks;
  char* const out = p.out.at(b, head, warp_row) + 16 * chunk;
#pragma unroll
  for (int step = 0; step < S::kWarpRows; step += 32 / Layout::kChunks) {
    const int r = step + lane_id() / Layout::kChunks;
    if (warp_row + r < queries && chunk * 8 < p.v_dim) {
      *reinterpret_cast<uint4*>(out + r * p.out.row) =
          *reinterpret_cast<const uint4*>(staging + Layout::offset(r, chunk));
    }
  }
#endif
}

template <class T, int kDim, bool kAdjusted>
void launch_prefill(const AttentionProblem& p, const Launcher& launch) {
  using S = Shape<kDim, kAdjusted>;
  constexpr int64_t kCacheBytes = 16 << 20;
  const int64_t heads = p.batch * p.q_heads(), row_blocks = ceil_div(p.queries, S::kRows);
  const int64_t kv_heads_in_cache =
      kCacheBytes / (2 * greater<int64_t>(p.capacity, 1) * (p.dim + p.v_dim));
  const int64_t per_batch =
      p.band.hides_any() ? lesser(greater<int64_t>(kv_heads_in_cache, 1) * p.group, heads) : 1;
  const Schedule schedule{unsigned(heads), unsigned(row_blocks), unsigned(per_batch)};
  launch(prefill<T, kDim, kAdjusted>, heads * row_blocks, kTileThreads, S::kSharedBytes, p,
         schedule);
}

template <class T>
void choose_shape(const AttentionProblem& p, const Launcher& launch) {
  const int size = greater(p.dim, p.v_dim);
  if (scale_is_folded(p) && (!p.mask.data || p.mask_is_per_key())) {
    HeadSizes<32, 64, 96, 128, 256>::round_up(
        size, [&](auto dim) { launch_prefill<T, dim(), false>(p, launch); });
  } else {
    HeadSizes<64, 128, 256>::round_up(size,
                                      [&](auto dim) { launch_prefill<T, dim(), true>(p, launch); });
  }
}

}  // namespace

void attention_prefill(const AttentionProblem& p, const Launcher& launch) {
  if (p.cached) append_to_cache(p, launch);
  (p.q.dtype == TS_FLOAT16 ? choose_shape<__half> : choose_shape<__nv_bfloat16>)(p, launch);
}

}  // namespace ts::cuda
