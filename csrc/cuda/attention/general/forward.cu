// Attention in plain fp32 arithmetic for any type, head size, strides and GPU, with an online
// softmax and no score matrix.
//
// A thread block owns 32 of the query rows that share a K/V head and one split of their keys, and
// streams them 64 at a time (tile.cuh). The same launch appends new tokens, unless to pages. Bound
// by the fp32 multiply-add rate and shared-memory reads, or by memory when there are few rows.
#include "cuda/attention/common/anchors.cuh"
#include "cuda/attention/general/tile.cuh"

namespace ts::cuda {
namespace {

constexpr int kKeys = kSplitKeys;
using Anchor = Anchored<kKeys>;

template <int kValueTiles>
__global__ __launch_bounds__(kGeneralThreads, kValueTiles <= 2 ? 3 : 2) void general(
    const __grid_constant__ AttentionProblem p, const __grid_constant__ Splits splits,
    const __grid_constant__ View kept_spans) {
  __shared__ __align__(16) TileRow q_tile[kGeneralRows], kv_tile[kKeys], weights[kGeneralRows];
  __shared__ QueryRow rows[kGeneralRows];
  __shared__ Anchor anchors[kGeneralRows];
  const Split work(p, splits);
  if (work.rows <= 0) return;
  const int x = square_x(), y = square_y();
  const bool warp_has_rows = int(threadIdx.x / 32 * 8) < work.rows, fp32 = p.q.dtype == TS_FLOAT32;
  if (threadIdx.x < kGeneralRows) {
    const QueryRow row = rows[threadIdx.x] = work.row(threadIdx.x);
    anchors[threadIdx.x] =
        Anchor::row(p, kept_spans, work.extent, row.head, row.query - work.extent.first_query);
  }
  work.append();
  __syncthreads();

  const KvCache keys = p.keys_of(work.extent, work.kv_head),
                value_rows = p.values_of(work.extent, work.kv_head);
  const auto load_keys = [&](const KvCache& cache, int64_t key, int first) {
    const bool as_float4 = fp32 && has_aligned_rows(cache.stored, cache.size) &&
                           has_aligned_rows(cache.fresh, cache.size);
    load_tile<kKeys>(kv_tile, lesser<int64_t>(kKeys, work.end_key - key), first, cache.size,
                     p.q.dtype, as_float4,
                     [&](int r, int d) { return work.element(cache, key + r, d); });
  };
  const float to_log2 = p.to_log2;

  bool q_is_loaded = false;
  Square values[kValueTiles] = {};
  float reference[4] = {-kInf, -kInf, -kInf, -kInf}, sum[4] = {};
  const auto add_tile = [&](int64_t key, int phase) {
    if (are_padding(p, work.b, key, lesser(key + kKeys, work.end_key))) return;
    Square scores = {};
    for (int first = 0; first < p.dim; first += kTileWidth) {
      if (!q_is_loaded) {
        q_is_loaded = p.dim <= kTileWidth;
        load_tile<kGeneralRows>(q_tile, work.rows, first, p.dim, p.q.dtype,
                                fp32 && has_aligned_rows(p.q, p.dim),
                                [&](int r, int d) { return rows[r].in(p.q) + d * p.q.column; });
      }
      load_keys(keys, key, first);
      __syncthreads();
      if (warp_has_rows) add_dots(scores, q_tile, kv_tile, p.dim - first);
      __syncthreads();
    }

    float decay[4] = {};
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (!warp_has_rows) break;
      const QueryRow& row = rows[y + r];
      const int64_t query = row.query - work.extent.first_query;
      const Span visible = anchors[y + r].phase == phase ? anchors[y + r].seen : Span{};
      float most = reference[r];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t j = key + x + 16 * i;
        scores[r][i] = j >= visible.begin && j < visible.end
                           ? final_score(p, scaled_score(p, scores[r][i]), work.extent, row, j)
                           : -kInf;
        most = fmaxf(most, scores[r][i]);
      }
      most = max_over_lanes<16>(most);
      decay[r] = fast_exp2((reference[r] - pivot(most)) * to_log2);
      reference[r] = most;
      float added = 0.f;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        added += weights[y + r][x + 16 * i] = fast_exp2((scores[r][i] - pivot(most)) * to_log2);
      sum[r] = sum[r] * decay[r] + added;
#pragma unroll 1
      for (int j = x; p.dropout.seed && j < kKeys; j += 16) {
        if (!p.dropout.keeps(p.dropout_stream(work.extent.sequence, row.head), query, key + j))
          weights[y + r][j] = 0.f;
      }
    }

#pragma unroll
    for (int tile = 0; tile < kValueTiles; ++tile) {
      if (tile * kTileWidth >= p.v_dim) break;
      load_keys(value_rows, key, tile * kTileWidth);
      __syncthreads();
      if (warp_has_rows) add_weighted(values[tile], decay, weights, kv_tile);
      __syncthreads();
    }
  };
#pragma unroll 1
  for (int phase = -1;;) {
    const Anchor pass = kept_spans.data ? Anchor::pass_after(phase, anchors, work.rows)
                                        : Anchor{{work.first_key, work.end_key}, 0};
    if (pass.phase == phase || pass.phase == kKeys) break;
    phase = pass.phase;
    for (int64_t key = pass.first_tile(); key < pass.seen.end; key += kKeys) add_tile(key, phase);
  }

  // One column stands in for values that have none, so that their rows are finished too.
  const int columns = max(p.v_dim, 1);
  __shared__ LogSumExp totals[kGeneralRows];
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const float total = sum_over_lanes<16>(sum[r]);
    if (x == 0) totals[y + r] = {reference[r], total};
  }
#pragma unroll
  for (int tile = 0; tile < kValueTiles; ++tile) {
    emit_tile(values[tile], weights, work.rows, columns - tile * kTileWidth,
              [&](int r, int d, float value) {
                work.emit(rows[r], tile * kTileWidth + d, value, totals[r]);
              });
  }
}

}  // namespace

void attention_general(const AttentionProblem& p, const Launcher& launch) {
  const Splits splits = plan_splits(p, launch);
  const View kept_spans = find_kept_spans(p, launch);
  HeadSizes<64, 128, kMaxHeadSize>::round_up(p.v_dim, [&](auto size) {
    launch(general<size() / kTileWidth>, Split::blocks(p, splits), kGeneralThreads, 0, p, splits,
           kept_spans);
  });
  merge_splits(p, splits, launch);
}

}  // namespace ts::cuda
