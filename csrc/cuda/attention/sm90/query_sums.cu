// The launches before and after the one-pass backward kernel. In each, a thread block takes 64
// queries of one head. Bound by memory.
#include "cuda/attention/sm90/query_sums.cuh"

namespace ts::cuda::sm90 {
namespace {

constexpr int kDim = QuerySums::kDim;

struct QueryTile {
  unsigned b, head;
  int first, rows;

  TS_DEVICE QueryTile(const AttentionProblem& p, const QuerySums& sums, unsigned index)
      : b(index / sums.tiles / unsigned(p.q_heads())),
        head(index / sums.tiles % unsigned(p.q_heads())),
        first(index % sums.tiles * kBox),
        rows(p.queries - first) {}
};

template <class T>
__global__ __launch_bounds__(kTileThreads) void find_terms(
    const __grid_constant__ GradientProblem g, QuerySums sums, QueryTerms* terms) {
  using Layout = Tile<kDim>;
  __shared__ __align__(128) char tiles[2][kBox * Layout::kPitch];
  const AttentionProblem& p = g.forward;
  const QueryTile t(p, sums, blockIdx.x);
  const auto load = [&](char* tile, const View& view) {
    Layout::load<kBox>(shared_address(tile), t.rows, p.v_dim, view.at(t.b, t.head, t.first),
                       view.row);
  };
  load(tiles[0], g.grad_out);
  load(tiles[1], p.out);
  if (threadIdx.x < QuerySums::kPerTile)
    sums.turns[blockIdx.x * QuerySums::kPerTile + threadIdx.x] = 0;
  const int warp_row = threadIdx.x / 32 * 16, query = t.first + warp_row + lane_id();
  const bool exists = lane_id() < 16 && query < p.queries;
  const int64_t flat_row = p.flat_row(t.b, t.head, query);
  const LogSumExp total = exists ? p.log_sum_exp[flat_row] : LogSumExp{};
  await_copies();
  const float dot = dots_of_rows<T, kDim, 1>(shared_address(tiles[0] + warp_row * Layout::kPitch),
                                             shared_address(tiles[1] + warp_row * Layout::kPitch));
  if (exists)
    terms[flat_row] = terms_of<T>(p, total, g.start_row(t.b, t.head, query, total, dot, true));
}

// The last sums come first, since they may still be in the L2 cache.
template <class T>
__global__ __launch_bounds__(kTileThreads) void write_gradient(
    const __grid_constant__ GradientProblem g, QuerySums sums) {
  __shared__ __align__(128) char staging[kBox * Tile<kDim>::kPitch];
  const AttentionProblem& p = g.forward;
  const unsigned index = gridDim.x - 1 - blockIdx.x, first_sum = index * QuerySums::kPerTile;
  const QueryTile t(p, sums, index);
  Fragment<T, 1, kDim> grad;
  if (sums.turns[first_sum] != 0) {
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      const float4 four = __ldcs(&sums.sums[first_sum + n / 8].fours[n % 8][threadIdx.x]);
      memcpy(grad.blocks[0][n], &four, sizeof four);
    }
  }
  const int warp_row = threadIdx.x / 32 * 16;
  grad.store(g.grad_q.at(t.b, t.head, t.first + warp_row), g.grad_q.row, t.rows - warp_row, p.dim,
             staging + warp_row * Tile<kDim>::kPitch,
             [&](int) { return p.scale * p.dropout.gain; });
}

}  // namespace

QuerySums start_query_sums(const GradientProblem& g, QueryTerms* terms, const Launcher& launch) {
  const AttentionProblem& p = g.forward;
  const int64_t tiles = ceil_div(p.queries, kBox), all = p.batch * p.q_heads() * tiles;
  const QuerySums sums{launch.allocate_array<QuerySum>(all * QuerySums::kPerTile),
                       launch.allocate_array<unsigned>(all * QuerySums::kPerTile), int(tiles)};
  launch(p.q.dtype == TS_FLOAT16 ? find_terms<__half> : find_terms<__nv_bfloat16>, all,
         kTileThreads, 0, g, sums, terms);
  return sums;
}

void finish_query_sums(const GradientProblem& g, const QuerySums& sums, const Launcher& launch) {
  const AttentionProblem& p = g.forward;
  launch(p.q.dtype == TS_FLOAT16 ? write_gradient<__half> : write_gradient<__nv_bfloat16>,
         p.batch * p.q_heads() * sums.tiles, kTileThreads, 0, g, sums);
}

}  // namespace ts::cuda::sm90
