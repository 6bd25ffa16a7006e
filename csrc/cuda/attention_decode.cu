// fp16 and bf16 attention for a few queries against many keys, on sm_80 and later.
//
// All query heads that share a K/V head become rows of one tensor-core tile, up to 64 of them, so
// each K and V row is read once. The keys are split across thread blocks until the GPU is full,
// and stream through a three-stage cp.async ring. With few rows, the four warps take different
// 16-key slices of each tile and join their results at the end. New tokens are appended to the
// cache by the same launch. Bound by memory.
#include "cuda/attention_rows.cuh"
#include "cuda/warp_attention.cuh"

namespace ts::cuda {
namespace {

constexpr int kStages = 3, kWarps = kTileThreads / 32;
[[maybe_unused]] constexpr int kSlice = 16;  // the kernel is empty before sm_80

template <int kDim>
struct Shape {
  static constexpr int kKeys = kDim > 128 ? kSplitKeys / 2 : kSplitKeys;
  static constexpr int kTileBytes = kKeys * Tile<kDim>::kPitch,
                       kSharedBytes = kStages * 2 * kTileBytes;
  using Work = Share<int, kDecodeRows, kKeys, /*kMayBePacked=*/false>;

  // Takes the ring's place once the keys are done.
  struct WarpResults {
    float values[kWarps][16][kDim + 8];
    float reference[kWarps][16], sum[kWarps][16];
  };
  static_assert(sizeof(WarpResults) <= kSharedBytes);
};

template <class T, int kDim>
__global__ __launch_bounds__(kTileThreads, kDim <= 64 ? 4 : 2) void decode(
    const __grid_constant__ AttentionProblem p, const __grid_constant__ Splits splits) {
#if __CUDA_ARCH__ >= 800
  using S = Shape<kDim>;
  using Layout = Tile<kDim>;
  using Warp = WarpAttention<T, kDim, 1, kSlice>;
  using Weights = typename Warp::Weights;
  extern __shared__ __align__(128) char shared[];

  const typename S::Work work(p, splits);
  const auto tile_of = [&](int key) {
    return shared_address(shared) + unsigned(key) / S::kKeys % kStages * 2 * S::kTileBytes;
  };
  const auto fetch = [&](int key, bool wanted) {
    const auto load = [&](uint32_t tile, const View& cache, const View& fresh, int size) {
      if (!p.cached || key + S::kKeys <= work.keys - p.queries) {
        Layout::template load<S::kKeys>(tile, work.end_key - key, size,
                                        cache.at(work.b, work.kv_head, key), cache.row);
      } else {
        Layout::template gather<S::kKeys>(tile, work.end_key - key, size, [&](int r) {
          return work.key_row(cache, fresh, key + r);
        });
      }
    };
    if (key < work.end_key && wanted) {
      load(tile_of(key), p.k, p.new_k, p.dim);
      load(tile_of(key) + S::kTileBytes, p.v, p.new_v, p.v_dim);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(work.first_key + stage * S::kKeys, true);

  // A padding mask is read a turn before its tile would be fetched, so that no fetch waits for it.
  const auto keeps_any = [&](int tile_key) -> char {
    if (!p.mask_is_per_key() || tile_key >= work.end_key) return 1;
    const auto keeps = [&](int key) {
      return p.mask.at(work.b, 0, 0)[min(key, work.end_key - 1) * p.mask.column];
    };
    return keeps(tile_key + lane_id()) | keeps(tile_key + S::kKeys - 32 + lane_id());
  };
  char upcoming = keeps_any(work.first_key + (kStages - 1) * S::kKeys);
  unsigned skipped = 0;  // bit i: the tile i turns from now

  const int row_groups = work.rows <= 16   ? 1
                         : work.rows <= 32 ? 2
                                           : 4,
            key_groups = kWarps / row_groups;
  const int warp_id = threadIdx.x / 32, warp_row = warp_id / key_groups * 16,
            key_group = warp_id % key_groups;
  const QueryRow rows[2] = {work.row(warp_row + Weights::row(0)),
                            work.row(warp_row + Weights::row(1))};
  uint32_t q[kDim / 16][4];
#pragma unroll
  for (int i = 0; i < kDim / 4; ++i) {
    const int d = Weights::column(i / 2 * 2);
    q[i / 4][i % 4] =
        d < p.dim ? *reinterpret_cast<const uint32_t*>(rows[i % 2].in(p.q) + 2 * d) : 0;
  }
  work.append();
  const float to_log2 = score_to_log2(p);

  Warp warp;
  for (int tile_key = work.first_key; tile_key < work.end_key; tile_key += S::kKeys) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    const bool wanted = __any_sync(kFullWarp, upcoming);
    fetch(tile_key + (kStages - 1) * S::kKeys, wanted);
    upcoming = keeps_any(tile_key + kStages * S::kKeys);
    skipped = skipped >> 1 | !wanted << (kStages - 1);
    if (skipped & 1) continue;
    for (int slice = key_group * kSlice; slice < min(S::kKeys, work.end_key - tile_key);
         slice += key_groups * kSlice) {
      const int key = tile_key + slice;
      const uint32_t k_slice = tile_of(tile_key) + slice * Layout::kPitch;
      Weights scores;
      scores.template add_dots<kDim>(
          [&](uint32_t (&to)[4], int, int step) { memcpy(to, q[step], sizeof to); }, k_slice);
      scores.scale(p);
      scores.bias_and_mask(p, p.mask.data, [&](const View& view, int r, int i) {
        return rows[r].in(view) +
               unsigned(min(key + Weights::column(i), work.keys - 1)) * unsigned(view.column);
      });
#pragma unroll
      for (int r = 0; r < Warp::kRows; ++r) {
        const auto visible = p.band.keys_of<int>(rows[r].query, p.queries, work.keys);
        scores.keep_span(r, visible.begin - key, visible.end - key);
      }
      warp.to_weights(scores, to_log2);
      warp.values.template add_weighted<kDim>(scores, k_slice + S::kTileBytes);
    }
  }

  __syncthreads();
  auto& results = *reinterpret_cast<typename S::WarpResults*>(shared);
#pragma unroll
  for (int r = 0; r < Warp::kRows; ++r) {
    const float sum = warp.row_sum(r);
    if (warp_row + Weights::row(r) >= work.rows) continue;
    if (lane_id() % 4 == 0) {
      results.reference[warp_id][Weights::row(r)] = warp.reference[r];
      results.sum[warp_id][Weights::row(r)] = sum;
    }
#pragma unroll
    for (int i = 0; i < Warp::Values::kColumns; ++i)
      results.values[warp_id][Weights::row(r)][Weights::column(i)] = warp.values(r, i);
  }
  __syncthreads();

  for (int element = threadIdx.x; element < work.rows * kDim; element += kTileThreads) {
    const int row = element / kDim, d = element % kDim, first_warp = row / 16 * key_groups;
    if (d >= p.v_dim) continue;
    float reference = -kInf, sum = 0.f, value = 0.f;
    for (int w = first_warp; w < first_warp + key_groups; ++w)
      reference = fmaxf(reference, results.reference[w][row % 16]);
    for (int w = first_warp; w < first_warp + key_groups; ++w) {
      const float weight = fast_exp2((results.reference[w][row % 16] - pivot(reference)) * to_log2);
      sum += weight * results.sum[w][row % 16];
      value += weight * results.values[w][row % 16][d];
    }
    work.emit(work.row(row), d, value, reference, sum);
  }
#endif
}

}  // namespace

void attention_decode(const AttentionProblem& p, const Splits& splits, const Launcher& launch) {
  HeadSizes<64, 128, 256>::round_up(greater(p.dim, p.v_dim), [&](auto dim) {
    using S = Shape<dim()>;
    launch(p.q.dtype == TS_FLOAT16 ? decode<__half, dim()> : decode<__nv_bfloat16, dim()>,
           S::Work::blocks(p, splits), kTileThreads, S::kSharedBytes, p, splits);
  });
  merge_splits(p, splits, score_to_log2(p), launch);
}

}  // namespace ts::cuda
