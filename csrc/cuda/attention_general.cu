// Attention in plain fp32 arithmetic for any type, head size, strides and GPU, with an online
// softmax and no score matrix.
//
// A thread block owns 32 of the query rows that share a K/V head and one split of their keys, 64
// keys at a time. Q, K and V pass through shared memory 64 columns at a time. Thread (y, x) holds
// rows 4y to 4y + 3: their scores for keys x, x + 16, ..., and columns 4x to 4x + 3 of every 64
// output columns. New tokens are appended by the same launch. Bound by the fp32 multiply-add rate
// and shared-memory reads, or by memory when there are few rows.
#include "cuda/attention_rows.cuh"

namespace ts::cuda {
namespace {

constexpr int kThreads = 128, kKeys = kSplitKeys, kSlab = 64;
using Work = Share<int64_t, kGeneralRows, kKeys>;
using SlabRow = float[kSlab + 4];  // padded, so that eight rows' float4s lie in different banks

// Copies columns [first, first + kSlab) of `rows` rows to floats; the rest becomes zeros.
template <int kRows, class RowAt>
TS_DEVICE void load_slab(SlabRow* slab, int rows, int first, int size, int dtype, bool as_float4,
                         RowAt row_at) {
  const int x = threadIdx.x % 16 * 4, y = threadIdx.x / 16;
  if (as_float4) {
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const int r = y + 8 * i;
      const bool valid = r < rows && first + x < size;
      *reinterpret_cast<float4*>(&slab[r][x]) =
          valid ? __ldg(reinterpret_cast<const float4*>(row_at(r, first + x))) : float4{};
    }
    return;
  }
#pragma unroll 1
  for (int r = y; r < kRows; r += 8) {
#pragma unroll
    for (int d = x; d < x + 4; ++d)
      slab[r][d] = r < rows && first + d < size ? load_float(row_at(r, first + d), dtype) : 0.f;
  }
}

TS_DEVICE float4 four(const float& first) { return reinterpret_cast<const float4&>(first); }

template <int kValueSlabs>
__global__ __launch_bounds__(kThreads, kValueSlabs <= 2 ? 3 : 2) void general(
    const __grid_constant__ AttentionProblem p, const __grid_constant__ Splits splits) {
  __shared__ __align__(16) SlabRow q_slab[kGeneralRows], kv_slab[kKeys], weights[kGeneralRows];
  __shared__ QueryRow rows[kGeneralRows];
  const Work work(p, splits);
  const int x = threadIdx.x % 16, y = threadIdx.x / 16 * 4;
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

  float values[kValueSlabs][4][4] = {}, reference[4] = {-kInf, -kInf, -kInf, -kInf}, sum[4] = {};
  for (int64_t key = work.first_key; key < work.end_key; key += kKeys) {
    float scores[4][4] = {};
    for (int first = 0; first < p.dim; first += kSlab) {
      if (p.dim > kSlab || key == work.first_key) {
        load_slab<kGeneralRows>(q_slab, work.rows, first, p.dim, p.q.dtype,
                                fp32 && has_aligned_rows(p.q, p.dim),
                                [&](int r, int d) { return rows[r].in(p.q) + d * p.q.column; });
      }
      load_keys(p.k, p.new_k, p.dim, key, first);
      __syncthreads();
#pragma unroll 2
      for (int d = 0; warp_has_rows && d < min(kSlab, p.dim - first); d += 4) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const float4 q = four(q_slab[y + i / 4][d]), k = four(kv_slab[x + i % 4 * 16][d]);
          float& s = scores[i / 4][i % 4];
          s = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, s))));
        }
      }
      __syncthreads();
    }

    float decay[4] = {};
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (!warp_has_rows) break;
      const QueryRow& row = rows[y + r];
      const Span visible = p.band.keys_of(row.query, p.queries, work.keys);
      float most = reference[r];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t j = key + x + 16 * i;
        const bool in_band = j >= visible.begin && j < visible.end;
        float s = scores[r][i] * p.scale;
        if (p.softcap > 0) s = p.softcap * tanhf(s / p.softcap);
        if (in_band && p.bias.data)
          s = add_bias(s, load_float(row.in(p.bias) + j * p.bias.column, p.bias.dtype));
        scores[r][i] = in_band && (!p.mask.data || row.in(p.mask)[j * p.mask.column]) ? s : -kInf;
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
    }

#pragma unroll
    for (int slab = 0; slab < kValueSlabs; ++slab) {
      if (slab * kSlab >= p.v_dim) break;
      load_keys(p.v, p.new_v, p.v_dim, key, slab * kSlab);
      __syncthreads();
      float added[4][4] = {};  // summed per tile, so that rounding errors do not pile up
#pragma unroll 2
      for (int j = 0; warp_has_rows && j < kKeys; j += 4) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const float4 row = four(weights[y + i / 4][j]), v = four(kv_slab[j + i % 4][4 * x]);
          const float weight = i % 4 == 0 ? row.x : i % 4 == 1 ? row.y : i % 4 == 2 ? row.z : row.w;
          float* const to = added[i / 4];
          to[0] += weight * v.x, to[1] += weight * v.y, to[2] += weight * v.z,
              to[3] += weight * v.w;
        }
      }
#pragma unroll
      for (int i = 0; i < 16; ++i)
        values[slab][i / 4][i % 4] =
            values[slab][i / 4][i % 4] * decay[i / 4] + added[i / 4][i % 4];
      __syncthreads();
    }
  }

  // Results pass through shared memory, so that neighbouring threads write neighbouring columns.
  __shared__ float2 stats[kGeneralRows];
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const float total = sum_over_lanes<16>(sum[r]);
    if (x == 0) stats[y + r] = {reference[r], total};
  }
#pragma unroll
  for (int slab = 0; slab < kValueSlabs; ++slab) {
#pragma unroll
    for (int i = 0; i < 16; ++i) weights[y + i / 4][4 * x + i % 4] = values[slab][i / 4][i % 4];
    __syncthreads();
    const int d = threadIdx.x % kSlab;
#pragma unroll 1
    for (int r = threadIdx.x / kSlab; r < work.rows && slab * kSlab + d < p.v_dim;
         r += kThreads / kSlab) {
      work.emit(rows[r], slab * kSlab + d, weights[r][d], stats[r].x, stats[r].y);
    }
    __syncthreads();
  }
}

}  // namespace

void attention_general(const AttentionProblem& p, const Splits& splits, const Launcher& launch) {
  HeadSizes<64, 128, kMaxHeadSize>::round_up(p.v_dim, [&](auto size) {
    launch(general<size() / kSlab>, Work::blocks(p, splits), kThreads, 0, p, splits);
  });
  merge_splits(p, splits, kLog2e, launch);
}

}  // namespace ts::cuda
