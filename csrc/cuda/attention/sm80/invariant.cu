// Attention whose rows do not depend on each other or on the shape of the call, on the tensor cores
// of sm_80 and later. This one kernel serves prompts and single tokens in every layout.
//
// A thread block of four warps owns 64 of the query rows that share a K/V head, so a decode step
// reads each key once. It never splits their keys: each row meets its tiles in order, counted from
// its anchor (anchors.cuh), and decides by itself when to rescale (warp_attention.cuh). Bound by
// the mma.sync rate for prompts, and by memory for a step with enough heads to fill the GPU.
#include "cuda/attention/common/anchors.cuh"
#include "cuda/attention/common/key_tiles.cuh"
#include "cuda/attention/common/variants.cuh"
#include "cuda/attention/common/warp_attention.cuh"

namespace ts::cuda {
namespace {

constexpr int kRows = 64;

template <class T, int kDim>
struct Shape {
  static constexpr int kPitch = TileOf<T, kDim>::kPitch, kKeys = lesser(16384 / kPitch, 64);
  using Anchor = Anchored<kKeys>;

  struct Shared {
    char q[kRows * kPitch], kv[2][2][kKeys * kPitch];
    Anchor anchors[kRows];
  };
  static_assert(sizeof(Shared) <= kLeastSharedBytes || (kIsFloat32<T> && kDim > 128));
};

template <class T, int kDim>
__global__ __launch_bounds__(kTileThreads,
                             2) void invariant(const __grid_constant__ AttentionProblem p,
                                               const __grid_constant__ View kept_spans) {
#if __CUDA_ARCH__ >= 800
  using S = Shape<T, kDim>;
  using Layout = TileOf<T, kDim>;
  using Anchor = typename S::Anchor;
  using Warp = WarpAttention<T, kDim, 1, S::kKeys>;
  using Weights = typename Warp::Weights;
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);

  // The longest rows start first.
  const unsigned kv_heads = p.kv_heads, heads = p.batch * kv_heads, group = p.group;
  const unsigned flat = blockIdx.x % heads, kv_head = flat % kv_heads;
  const RowBlock block = p.row_block(Rowwise::kSharedRows, kRows, flat / kv_heads,
                                     (gridDim.x - 1 - blockIdx.x) / heads);
  if (block.rows <= 0) return;
  const Extent& extent = block.extent;
  const int count = lesser<int64_t>(block.rows, kRows), warp_row = uniform(threadIdx.x / 32 * 16);
  // Rows past the last repeat it, so that they can be computed and ignored.
  const auto row_at = [&](int r) -> SharedRow {
    const unsigned row = block.first + min(r, count - 1);
    return {kv_head * group + row % group, row / group};
  };
  const auto in = [&](const View& view, SharedRow row) {
    return view.at(extent.b, row.head, extent.first_query + row.query);
  };

  const int chunk = threadIdx.x % Layout::kChunks;
#pragma unroll 1
  for (int r = threadIdx.x / Layout::kChunks; r < round_up(count, 16); r += Layout::kRowsPerPass) {
    copy_async(shared_address(shared.q) + Layout::offset(r, chunk), in(p.q, row_at(r)) + 16 * chunk,
               chunk * Layout::kChunkElements < p.dim);
  }
  if (threadIdx.x < kRows) {
    const SharedRow row = row_at(threadIdx.x);
    shared.anchors[threadIdx.x] = Anchor::row(p, kept_spans, extent, row.head, row.query);
  }
  __syncthreads();

  const SharedRow rows[] = {row_at(warp_row + Weights::row(0)), row_at(warp_row + Weights::row(1))};
  const KvCache k = p.keys_of(extent, kv_head), v = p.values_of(extent, kv_head);
  const float to_log2 = p.to_log2;
  Warp warp;
  const auto attend = [&](const Anchor& pass) {
    const SpanOf<int> all{int(pass.seen.begin), int(pass.seen.end)};
    SpanOf<int> seen[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Anchor& own = shared.anchors[warp_row + Weights::row(r)];
      seen[r] = {int(own.seen.begin), own.phase == pass.phase ? int(own.seen.end) : 0};
    }
    const auto fetch = [&](int key, int stage) {
      if (key >= all.end) return;
      load_keys<Layout, S::kKeys>(shared_address(shared.kv[stage][0]), k, key, all);
      load_keys<Layout, S::kKeys>(shared_address(shared.kv[stage][1]), v, key, all);
    };
    int key = pass.first_tile();
    fetch(key, 0);
    for (int stage = 0; key < all.end; key += S::kKeys, stage ^= 1) {
      await_copies();
      fetch(key + S::kKeys, stage ^ 1);
      if (warp_row >= count) continue;
      Weights scores;
      scores.template add_dots<kDim>(shared_address(shared.q) + warp_row * S::kPitch,
                                     shared_address(shared.kv[stage][0]));
      const SharedRowSite<Weights> site{rows, unsigned(extent.b), int(extent.queries), key,
                                        int(extent.keys)};
      Flexible::modify(p, scores, site);
      if (p.mask_is_per_key()) site.apply_mask(p.mask, scores);
      if (__any_sync(kFullWarp, key < max(seen[0].begin, seen[1].begin) ||
                                    key + S::kKeys > min(seen[0].end, seen[1].end))) {
#pragma unroll
        for (int r = 0; r < 2; ++r) scores.keep_span(r, seen[r].begin - key, seen[r].end - key);
      }
      warp.to_weights(scores, to_log2);
      warp.values.template add_weighted<kDim>(scores, shared_address(shared.kv[stage][1]));
    }
    __syncthreads();
  };
#pragma unroll 1
  for (int phase = -1;;) {
    // Without a mask there is one pass, from the first row's keys to the last one's.
    const Anchor pass =
        kept_spans.data
            ? Anchor::pass_after(phase, shared.anchors, count)
            : Anchor{{shared.anchors[0].seen.begin, shared.anchors[count - 1].seen.end}, 0};
    if (pass.phase == phase || pass.phase == S::kKeys) break;
    attend(pass);
    phase = pass.phase;
  }
  await_copies();

  // The rows leave by way of the ring, four columns to a thread.
  constexpr int kRowThreads = kDim / 4;
  static_assert(sizeof shared.kv >= kRows * kDim * sizeof(float));
  auto* const sums = reinterpret_cast<float (*)[kDim]>(shared.kv);
  float* const factors = reinterpret_cast<float*>(shared.anchors);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = warp_row + Weights::row(r);
    const LogSumExp total = warp.total(r);
    if (row >= count) continue;
    warp.values.spill_row(r, sums[row]);
    if (lane_id() % 4 != 0) continue;
    factors[row] = p.finish_row(extent.b, rows[r].head, extent.first_query + rows[r].query, total,
                                extent.seen_keys() < 0, true);
  }
  __syncthreads();
  const int column = threadIdx.x % kRowThreads * 4;
#pragma unroll 1
  for (int r = threadIdx.x / kRowThreads; r < count && column < p.v_dim;
       r += kTileThreads / kRowThreads) {
    store_four<T>(in(p.out, row_at(r)) + sizeof(T) * column,
                  *reinterpret_cast<const float4*>(sums[r] + column), factors[r]);
  }
#endif
}

}  // namespace

void attention_invariant(const AttentionProblem& p, const Launcher& launch) {
  const View kept_spans = find_kept_spans(p, launch);
  with_element_type(p.q.dtype, [&](auto element) {
    HeadSizes<64, 128, 256>::round_up(greater(p.dim, p.v_dim), [&](auto dim) {
      using T = decltype(element);
      launch(invariant<T, dim()>, p.batch * p.kv_heads * p.row_blocks(Rowwise::kSharedRows, kRows),
             kTileThreads, sizeof(typename Shape<T, dim()>::Shared), p, kept_spans);
    });
  });
}

}  // namespace ts::cuda
