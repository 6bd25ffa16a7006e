// Attention in plain fp32 arithmetic for any type, head size, strides and GPU, with an online
// softmax and no score matrix.
//
// A thread block owns 32 of the query rows that share a K/V head and one split of their keys, and
// streams them 64 at a time (slab.cuh). New tokens are appended by the same launch. Bound by the
// fp32 multiply-add rate and shared-memory reads, or by memory when there are few rows.
#include "cuda/slab.cuh"

namespace ts::cuda {
namespace {

constexpr int kKeys = kSplitKeys;

template <int kValueSlabs>
__global__ __launch_bounds__(kSlabThreads, kValueSlabs <= 2 ? 3 : 2) void general(
    const __grid_constant__ AttentionProblem p, const __grid_constant__ Splits splits) {
  __shared__ __align__(16) SlabRow q_slab[kGeneralRows], kv_slab[kKeys], weights[kGeneralRows];
  __shared__ QueryRow rows[kGeneralRows];
  const Share work(p, splits);
  if (work.rows <= 0) return;
  const int x = square_x(), y = square_y();
  const bool warp_has_rows = int(threadIdx.x / 32 * 8) < work.rows, fp32 = p.q.dtype == TS_FLOAT32;
  if (threadIdx.x < kGeneralRows) rows[threadIdx.x] = work.row(threadIdx.x);
  work.append();
  __syncthreads();

  const auto load_keys = [&](const View& cache, const View& fresh, int size, int64_t key,
                             int first) {
    const bool as_float4 = fp32 && has_aligned_rows(cache, size) && has_aligned_rows(fresh, size);
    const int64_t old = p.cached ? work.keys - p.queries : work.keys;
    load_slab<kKeys>(kv_slab, lesser<int64_t>(kKeys, work.end_key - key), first, size, cache.dtype,
                     as_float4, [&](int r, int d) {
                       return work.key_row(cache, fresh, key + r) +
                              d * (key + r < old ? cache.column : fresh.column);
                     });
  };

  bool q_is_loaded = false;
  Square values[kValueSlabs] = {};
  float reference[4] = {-kInf, -kInf, -kInf, -kInf}, sum[4] = {};
  for (int64_t key = work.first_key; key < work.end_key; key += kKeys) {
    if (are_padding(p, work.b, key, lesser(key + kKeys, work.end_key))) continue;
    Square scores = {};
    for (int first = 0; first < p.dim; first += kSlab) {
      if (!q_is_loaded) {
        q_is_loaded = p.dim <= kSlab;
        load_slab<kGeneralRows>(q_slab, work.rows, first, p.dim, p.q.dtype,
                                fp32 && has_aligned_rows(p.q, p.dim),
                                [&](int r, int d) { return rows[r].in(p.q) + d * p.q.column; });
      }
      load_keys(p.k, p.new_k, p.dim, key, first);
      __syncthreads();
      if (warp_has_rows) add_dots(scores, q_slab, kv_slab, p.dim - first);
      __syncthreads();
    }

    float decay[4] = {};
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (!warp_has_rows) break;
      const QueryRow& row = rows[y + r];
      const int64_t query = row.query - work.extent.first_query;
      const Span visible = p.band.keys_of(query, work.extent.queries, work.keys);
      float most = reference[r];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t j = key + x + 16 * i;
        scores[r][i] = j >= visible.begin && j < visible.end
                           ? final_score(p, scaled_score(p, scores[r][i]), row, j)
                           : -kInf;
        most = fmaxf(most, scores[r][i]);
      }
      most = max_over_lanes<16>(most);
      decay[r] = fast_exp(reference[r] - pivot(most));
      reference[r] = most;
      float added = 0.f;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        added += weights[y + r][x + 16 * i] = fast_exp(scores[r][i] - pivot(most));
      sum[r] = sum[r] * decay[r] + added;
#pragma unroll 1
      for (int j = x; p.dropout.seed && j < kKeys; j += 16) {
        if (!p.dropout.keeps(p.dropout_stream(work.extent.sequence, row.head), query, key + j))
          weights[y + r][j] = 0.f;
      }
    }

#pragma unroll
    for (int slab = 0; slab < kValueSlabs; ++slab) {
      if (slab * kSlab >= p.v_dim) break;
      load_keys(p.v, p.new_v, p.v_dim, key, slab * kSlab);
      __syncthreads();
      if (warp_has_rows) add_weighted(values[slab], decay, weights, kv_slab);
      __syncthreads();
    }
  }

  __shared__ float2 stats[kGeneralRows];
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const float total = sum_over_lanes<16>(sum[r]);
    if (x == 0) stats[y + r] = {reference[r], total};
  }
#pragma unroll
  for (int slab = 0; slab < kValueSlabs; ++slab) {
    emit_slab(
        values[slab], weights, work.rows, p.v_dim - slab * kSlab, [&](int r, int d, float value) {
          work.emit(rows[r], slab * kSlab + d, value * p.dropout.gain, stats[r].x, stats[r].y);
        });
  }
}

}  // namespace

void attention_general(const AttentionProblem& p, const Launcher& launch) {
  const Splits splits = plan_splits(p, launch);
  HeadSizes<64, 128, kMaxHeadSize>::round_up(p.v_dim, [&](auto size) {
    launch(general<size() / kSlab>, Share::blocks(p, splits), kSlabThreads, 0, p, splits);
  });
  merge_splits(p, splits, launch);
}

}  // namespace ts::cuda
