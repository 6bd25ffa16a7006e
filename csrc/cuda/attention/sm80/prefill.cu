// Attention for many queries, in every layout, on the tensor cores of sm_80 and later.
//
// A thread block of four warps owns 64 or 128 queries of one head and walks the key tiles that
// neither the band nor a mask hides from them. The next K and V tiles arrive by cp.async
// while the warps work on the current ones, so a tile of halves costs one barrier. Each warp keeps
// its rows to itself (warp_attention.cuh) and skips tiles that are hidden from all of them. Bound
// by the mma.sync rate, and at small head sizes by exponentials, or in float32 by splitting the
// operands (fragment_float32.cuh).
#include "cuda/attention/common/key_mask.cuh"
#include "cuda/attention/common/key_tiles.cuh"
#include "cuda/attention/common/schedule.cuh"
#include "cuda/attention/common/variants.cuh"
#include "cuda/attention/common/warp_attention.cuh"

namespace ts::cuda {
namespace {

template <class T, int kDim, class V>
struct Shape {
  static constexpr int kRowBytes = kDim * sizeof(T);
  static constexpr int kBlocks = kRowBytes > 256 || kHasSmallBlocks<V> ? 1 : 2;
  static constexpr int kWarpRows = 16 * kBlocks, kRows = 4 * kWarpRows,
                       kKeys = lesser(16384 / kRowBytes, 64);
  // With one stage, K and V are each fetched while the warps work on the other.
  static constexpr int kStages = kIsFloat32<T> ? 1 : 2;
  static constexpr int kTileBytes = kKeys * TileOf<T, kDim>::kPitch,
                       kQBytes = kRows * TileOf<T, kDim>::kPitch;
  static constexpr int kSharedBytes = kQBytes + kStages * 2 * kTileBytes;
  static constexpr int kResident = kDim <= 64 && !kIsFloat32<T> ? 3 : 2;
};

template <class T, int kDim, class V, bool kIsRagged>
__global__ __launch_bounds__(kTileThreads, Shape<T, kDim, V>::kResident) void prefill(
    const __grid_constant__ AttentionProblem p, const __grid_constant__ Schedule schedule,
    const __grid_constant__ KeyMask key_mask, const __grid_constant__ MaskBlocks mask) {
#if __CUDA_ARCH__ >= 800
  using S = Shape<T, kDim, V>;
  using Layout = TileOf<T, kDim>;
  using Warp = WarpAttention<T, kDim, S::kBlocks, S::kKeys>;
  using Weights = typename Warp::Weights;
  extern __shared__ __align__(128) char shared[];

  const Schedule::Place place = schedule.place(Rowwise::kQueries, blockIdx.x);
  const RowBlock block = p.row_block(Rowwise::kQueries, S::kRows, place.b, place.index);
  const Extent& extent = block.extent;
  if (block.rows <= 0 || !p.serves(extent)) return;
  if constexpr (V::kPages == Pages::kNever) __builtin_assume(!p.is_paged());
  const unsigned b = place.b, head = place.head;
  const int queries = extent.queries, first_query = extent.first_query, block_row = block.first;
  const int warp_offset = uniform(threadIdx.x / 32 * S::kWarpRows);
  const int warp_row = block_row + warp_offset;
  const int keys_or_error = extent.seen_keys(), keys = max(keys_or_error, 0);

  const auto keys_of = [&](int query) {
    return p.band.keys_of<int>(min(query, queries - 1), queries, keys);
  };
  const int begin_key = keys_of(block_row).begin, end_key = keys_of(block_row + S::kRows - 1).end;
  const auto top = keys_of(warp_row), bottom = keys_of(warp_row + S::kWarpRows - 1);
  const int any_begin = top.begin, any_end = warp_row < queries ? bottom.end : 0;
  const int all_begin = bottom.begin, all_end = top.end;

  const uint32_t q_tile = shared_address(shared), kv_tiles = q_tile + S::kQBytes;
  const KvCache k = p.keys_of(extent, place.kv_head), v = p.values_of(extent, place.kv_head);
  const auto fetch_k = [&](int key, int stage) {
    if (key >= end_key) return;
    load_keys<Layout, S::kKeys, V::kPages>(kv_tiles + stage, k, key, {begin_key, end_key});
  };
  const auto fetch_v = [&](int key, int stage) {
    if (key >= end_key) return;
    load_keys<Layout, S::kKeys, V::kPages>(kv_tiles + stage + S::kTileBytes, v, key,
                                           {begin_key, end_key});
  };

  Layout::template load<S::kRows>(q_tile, queries - block_row, p.dim,
                                  p.q.at(b, head, first_query + block_row), p.q.row);
  const KeyBits kept(kIsRagged ? key_mask : KeyMask{}, b);
  const bool is_masked = V::template uses<DenseMask>(p);
  const auto next_tile = [&](int key) {
    return is_masked ? mask.next_tile<S::kKeys>(mask.start(b, head, block_row), key, end_key)
                     : kept.next_tile<S::kKeys>(key, end_key);
  };
  int key = next_tile(begin_key / S::kKeys * S::kKeys);
  fetch_k(key, 0);
  if (S::kStages == 2) fetch_v(key, 0);
  const uint64_t stream =
      V::template uses<Dropping>(p) ? p.dropout_stream(extent.sequence, head) : 0;
  const float to_log2 = p.to_log2;
  await_copies();

  Warp warp;
  constexpr int kOtherStage = (S::kStages - 1) * 2 * S::kTileBytes;
  for (int stage = 0; key < end_key; stage ^= kOtherStage) {
    const int next = next_tile(key + S::kKeys);
    if (S::kStages == 2) fetch_k(next, stage ^ kOtherStage);
    fetch_v(S::kStages == 2 ? next : key, stage ^ kOtherStage);
    const bool sees = key < any_end && key + S::kKeys > any_begin;
    Weights scores;
    if (sees) {
      const Patch patch{place.b, place.head, warp_row, queries, key, keys};
      const PatchSite<Weights> site{patch, {mask, patch, is_masked}};
      scores.template add_dots<kDim>(q_tile + warp_offset * Layout::kPitch, kv_tiles + stage);
      V::modify(p, scores, site);
      kept.hide(scores, key);
      if (key < all_begin || key + S::kKeys > all_end) scores.keep_band(p.band, patch);
      warp.to_weights(scores, to_log2);
      if (V::template uses<Dropping>(p)) scores.drop(p.dropout, stream, patch);
    }
    if (S::kStages == 1) {
      await_copies();
      fetch_k(next, 0);
    }
    if (sees) warp.values.template add_weighted<kDim>(scores, kv_tiles + stage + S::kTileBytes);
    key = next;
    if (key < end_key) await_copies();
  }

  float factors[Warp::kRows];
  warp.finish_rows(factors, [&](int row, LogSumExp total, bool saves) {
    const int query = warp_row + row;
    return p.finish_row(b, head, first_query + query, total, keys_or_error < 0,
                        saves && query < queries);
  });
  warp.values.store(p.out.at(b, head, first_query + warp_row), p.out.row, queries - warp_row,
                    p.v_dim, shared + warp_offset * Layout::kPitch,
                    [&](int r) { return factors[r]; });
#endif
}

}  // namespace

void attention_prefill(const AttentionProblem& p, const Launcher& launch) {
  const KeyMask key_mask = pack_key_mask(p, launch);
  const MaskBlocks mask = summarise_mask(p, /*by_keys_too=*/false, launch).by_queries;
  const int64_t heads = p.batch * p.q_heads();
  const auto run = [&](auto element, auto dim, auto variant) {
    using T = decltype(element);
    using V = decltype(variant);
    using S = Shape<T, dim(), V>;
    const Schedule schedule(p, Rowwise::kQueries, {0, 1, heads},
                            p.row_blocks(Rowwise::kQueries, S::kRows), launch.gpu());
    // The commonest calls are 5% faster without the code for a padding mask.
    constexpr bool kCommon =
        !kIsFloat32<T> && std::is_same_v<V, Contiguous<Plain>> && (dim() == 64 || dim() == 128);
    launch(key_mask.words ? prefill<T, dim(), V, true> : prefill<T, dim(), V, !kCommon>,
           schedule.blocks(), kTileThreads, S::kSharedBytes, p, schedule, key_mask, mask);
  };
  const bool few = are_few(heads, p.queries, launch.gpu());
  if (p.q.dtype == TS_FLOAT32) {
    // Its products are slow enough to hide what dropout costs in Flexible.
    with_float32_variant<Compiled<Small<Contiguous<Plain>>, 32, 64>,
                         Compiled<Contiguous<Plain>, 32, 64, 128, 256>,
                         Compiled<Flexible, 64, 128, 256>>(p, run, few);
  } else {
    with_half_variant<
        Compiled<Small<Contiguous<Plain>>, 64, 128>, Compiled<Small<Contiguous<Dropped>>, 64, 128>,
        Compiled<Contiguous<Plain>, 32, 64, 96, 128, 256>, Compiled<Contiguous<Dropped>, 64, 128>,
        Compiled<Paged<Plain>, 64, 128, 256>, Compiled<Flexible, 64, 128, 256>>(p, run, few);
  }
}

}  // namespace ts::cuda
